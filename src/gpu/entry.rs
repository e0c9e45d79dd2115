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
    /// The operands that a thread holds a fragment of, from the fold to the store.
    pub inputs: usize,
    /// Whether those fragments hold accumulators where there are options, rather than as they lie in memory.
    pub holds_acc: bool,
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
    /// A pack of adjacent columns in one load.
    Vectorized,
    /// The same, for rows that a warp holds in one fragment each, and that are adjacent in the output.
    Short,
}

/// Which of the options that cost something for each element are compiled in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum OptionSet {
    None,
    /// A few that earn variants of their own, which need fewer registers.
    Common,
    All,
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
        sets.max().unwrap_or(OptionSet::None)
    }

    /// The instance with the fewest options that will do, with this access or a more general one.
    pub fn instance(&'static self, dtype: DType, access: Access, options: OptionSet) -> Variant {
        let fitting = self
            .instances
            .iter()
            .filter(|it| it.0.contains(&dtype) && it.1 == access && it.2 >= options);
        let Some(&(_, _, options, packs, _)) = fitting.min_by_key(|instance| instance.2) else {
            return match access {
                Access::Short => self.instance(dtype, Access::Vectorized, options),
                Access::Strided => unreachable!("{} has no instance for {dtype:?}", self.name),
                _ => self.instance(dtype, Access::Strided, options),
            };
        };
        let bytes = dtype.size_in_bytes();
        let (pack, rows) = match access {
            Access::Strided => (1, 1),
            Access::RowPacked => (1, 8 / bytes),
            Access::Vectorized | Access::Short => (16 / bytes, 1),
        };
        let held = if self.holds_acc && options != OptionSet::None {
            bytes.max(4)
        } else {
            bytes
        };
        let fragment = FragmentShape {
            pack,
            packs,
            cached_bytes: self.inputs * packs * (pack * rows * held).max(4),
            rows,
            state_values: rows * self.state_values[usize::from(options != OptionSet::None)],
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
    pub fn name(self) -> &'static str {
        match self {
            Self::Strided => "strided",
            Self::RowPacked => "row_packed",
            Self::Vectorized => "vectorized",
            Self::Short => "short",
        }
    }
}

impl Variant {
    /// Its name in the CUDA source: the entry's, the dtype, the access and any options.
    pub fn name(&self) -> String {
        let options = match self.options {
            OptionSet::None => "",
            OptionSet::Common => "_common",
            OptionSet::All => "_all",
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
            inputs: 1,
            holds_acc: false,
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
