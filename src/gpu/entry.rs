//! How a kernel lists its entry points, and the variants of each that are compiled.

use candle_core::DType;

use super::plan::FragmentShape;

/// All the GPU code of one kernel.
pub struct Program {
    #[allow(dead_code, reason = "for Metal, and to generate the headers")]
    pub name: &'static str,
    #[cfg(any(test, feature = "metal-emulator"))]
    pub description: &'static crate::job::Description,
    #[cfg(test)]
    pub entries: &'static [&'static Entry],
    /// Its generated declarations, and its bodies.
    #[cfg(any(feature = "metal", feature = "metal-emulator"))]
    pub metal: [&'static str; 2],
}

/// One pass of a kernel, such as its gradient. Its body in `cuda/ops` and `metal/ops` has its name.
pub struct Entry {
    pub name: &'static str,
    pub body: Body,
    /// The header in `cuda/ops` that has the body, if it is not named after the kernel.
    #[allow(dead_code, reason = "to generate the headers")]
    pub file: &'static str,
    /// What CUDA compiles: dtypes, access, options, the packs of a fragment, and the largest block.
    pub instances: &'static [(&'static [DType], Access, OptionSet, usize, usize)],
    /// The accumulators that one row's state fits in: with no options, and with any.
    pub state_values: [usize; 2],
    /// What a thread holds of a column from the fold to the store: the bytes of one or two values, given
    /// the options and the bytes of an input element.
    pub held_bytes: fn(OptionSet, usize) -> [usize; 2],
    /// The same for what it holds of a whole fragment.
    pub fragment_bytes: fn(OptionSet) -> usize,
    #[cfg(feature = "cuda")]
    pub fatbin: &'static Fatbin<[u8]>,
}

#[cfg(feature = "cuda")]
#[repr(C, align(16))]
pub struct Fatbin<Bytes: ?Sized>(pub Bytes);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body {
    /// An op for the walk, which folds each row into a state.
    Reduce,
    /// The same, and then it writes `OUT`.
    ReduceAndStore,
    /// An op that only writes `OUT`.
    Map,
    /// A function, which the kernel launches by itself.
    Function,
    /// The same, which Metal lacks.
    CudaFunction,
    /// A function too, but on CUDA a struct with the template parameters of an op.
    Kernel,
    /// The same, which Metal lacks.
    CudaKernel,
}

/// How a thread moves its columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    /// Single elements, at any stride.
    Strided,
    /// The same, of several adjacent rows in one load.
    RowPacked,
    /// Single elements, which a thread puts into packs. Only tiny rows have it.
    Gathered,
    /// A pack of adjacent columns in one load.
    Vectorized,
    /// The same, for rows that a warp holds in one fragment each, and that are adjacent in the output.
    Short,
    /// Single elements, of a row that one thread holds in one fragment.
    TinyStrided,
    /// The same for wider rows, which pays only where adjacent threads read adjacent elements.
    TinyColumns,
    /// The same in packs, which must be whole and aligned.
    TinyVectorized,
}

/// Which of the options that cost something for each element are compiled in: the `WITH_` bits of the
/// kernel's description. With fewer, a variant needs fewer registers.
pub type OptionSet = usize;

pub const WITH_NONE: OptionSet = 0;
/// It also has the options that are too rare for a bit of their own.
pub const WITH_ALL: OptionSet = 255;

/// The set of the options whose condition holds.
pub fn option_set<const N: usize>(options: [(OptionSet, bool); N]) -> OptionSet {
    let wanted = options.into_iter().filter(|option| option.1);
    wanted.fold(WITH_NONE, |set, option| set | option.0)
}

pub const F32: &[DType] = &[DType::F32];
pub const F64: &[DType] = &[DType::F64];
pub const HALVES: &[DType] = &[DType::F16, DType::BF16];
pub const F32_AND_HALVES: &[DType] = &[DType::F32, DType::F16, DType::BF16];

/// One compiled form of an entry point.
#[derive(Clone, Copy)]
pub struct Variant {
    pub entry: &'static Entry,
    pub dtype: DType,
    pub access: Access,
    pub options: OptionSet,
    pub fragment: FragmentShape,
}

impl Entry {
    #[allow(dead_code, reason = "for Metal")]
    pub fn has(&self, access: Access) -> bool {
        self.instances.iter().any(|instance| instance.1 == access)
    }

    pub fn most_options(&self) -> OptionSet {
        let sets = self.instances.iter().map(|instance| instance.2);
        sets.max().unwrap_or(WITH_NONE)
    }

    /// The instance with the fewest options that will do, with this access or a more general one.
    pub fn instance(&'static self, dtype: DType, access: Access, options: OptionSet) -> Variant {
        let fitting = self
            .instances
            .iter()
            .filter(|it| it.0.contains(&dtype) && it.1 == access && it.2 & options == options);
        let Some(&(_, _, options, packs, _)) = fitting.min_by_key(|it| it.2.count_ones()) else {
            return match access {
                Access::Short => self.instance(dtype, Access::Vectorized, options),
                Access::Strided => unreachable!("{} has no instance for {dtype:?}", self.name),
                _ => self.instance(dtype, Access::Strided, options),
            };
        };
        let bytes = dtype.size_in_bytes();
        let (pack, rows) = match access.thread_map() {
            Access::Strided => (1, 1),
            Access::RowPacked => (1, 8 / bytes),
            Access::Gathered => (4, 1),
            _ => (16 / bytes, 1),
        };
        let held = (self.held_bytes)(options, bytes)
            .into_iter()
            .filter(|&bytes| bytes > 0)
            .map(|bytes| packs * (pack * rows * bytes).max(4));
        let fragment = FragmentShape {
            pack,
            packs,
            cached_bytes: held.sum::<usize>() + (self.fragment_bytes)(options),
            rows,
            state_values: rows * self.state_values[usize::from(options != WITH_NONE)],
        };
        Variant {
            entry: self,
            dtype,
            access,
            options,
            fragment,
        }
    }
}

impl Access {
    /// The one whose thread map it has.
    pub fn thread_map(self) -> Self {
        match self {
            Self::TinyStrided => Self::Strided,
            Self::TinyColumns => Self::Gathered,
            Self::TinyVectorized => Self::Vectorized,
            other => other,
        }
    }

    pub fn is_tiny(self) -> bool {
        self != self.thread_map()
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Strided => "strided",
            Self::RowPacked => "row_packed",
            Self::Gathered => "gathered",
            Self::Vectorized => "vectorized",
            Self::Short => "short",
            Self::TinyStrided => "tiny_strided",
            Self::TinyColumns => "tiny_columns",
            Self::TinyVectorized => "tiny_vectorized",
        }
    }
}

impl Variant {
    /// Its name in the CUDA source: the entry's, the dtype, the access and any options.
    pub fn name(&self) -> String {
        let options = match self.options {
            WITH_NONE => String::new(),
            WITH_ALL => "_all".to_owned(),
            bits => format!("_with_{bits}"),
        };
        format!(
            "{}_{}_{}{options}",
            self.entry.name,
            self.dtype.as_str(),
            self.access.name()
        )
    }
}

/// The defaults of an [`Entry`], with the machine code that `build.rs` made for it.
macro_rules! entry {
    ($name:literal, $body:expr) => {
        Entry {
            name: $name,
            body: $body,
            file: "",
            instances: &[],
            state_values: [1, 1],
            held_bytes: |_, bytes| [bytes, 0],
            fragment_bytes: |_| 0,
            #[cfg(feature = "cuda")]
            fatbin: {
                use $crate::gpu::entry::Fatbin;
                static IMAGE: &Fatbin<[u8]> = &Fatbin(*include_bytes!(concat!(
                    env!("OUT_DIR"),
                    "/",
                    $name,
                    ".fatbin"
                )));
                IMAGE
            },
        }
    };
}

/// The [`Program`] of the `Options` in scope. Any further names are more files in `metal/ops`.
macro_rules! program {
    ($name:literal, [$($entry:path),+] $(, $more:literal)*) => {
        Program {
            name: $name,
            #[cfg(any(test, feature = "metal-emulator"))]
            description: <Options as $crate::job::Described>::DESCRIPTION,
            #[cfg(test)]
            entries: &[$(&$entry),+],
            #[cfg(any(feature = "metal", feature = "metal-emulator"))]
            metal: [
                include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/metal/generated/", $name, ".metal")),
                concat!(
                    include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/metal/ops/", $name, ".metal")),
                    $(include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/metal/ops/", $more, ".metal"))),*
                ),
            ],
        }
    };
}

pub(crate) use {entry, program};
