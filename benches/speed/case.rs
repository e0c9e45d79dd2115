//! One thing to time, its name, and the fewest bytes that it must move.

use crate::norm::{GROUPS, Norm};
use crate::options::{Opt, Options};
use crate::sample::{FILTERS, Filter};
use anyhow::{Context, Result, bail, ensure};
use candle_core::DType;
use std::sync::LazyLock;
use std::{fmt, str::FromStr};

/// What a cluster holds of a row: sixteen blocks, each with 128 KiB of registers and shared memory.
/// The floor of a wider row counts a second read.
const CLUSTER_BYTES: usize = 16 * (128 << 10);

#[derive(Clone, Copy, PartialEq)]
pub enum Op {
    Softmax,
    /// The softmax's backward pass alone.
    Backward,
    Loss,
    LossGrad,
    Moments,
    MomentsBackward,
    LogProbs(Logits),
    Sample(Filter, Logits),
    /// `loss_and_grads`, on a shape of tokens, width and classes.
    Linear,
    /// The same through `backward()`.
    LinearBackward,
    /// The same through `forward_train` and `backward()`.
    LinearTrain,
    Norm(Norm),
    /// The gradients of the input, the weight and any bias.
    NormBackward(Norm),
}

/// Random rows, and those on which a search for the best tokens could be slow.
#[derive(Clone, Copy, PartialEq)]
pub enum Logits {
    Random,
    /// All but one token in 97 are −inf.
    Banned,
    /// Rising, so that each logit beats all before it.
    Sorted,
    Tied,
    /// A hundredth of the usual spread, and five times it.
    Flat,
    Peaked,
}

const PATTERNS: [(Logits, &str); 6] = [
    (Logits::Random, ""),
    (Logits::Banned, "-banned"),
    (Logits::Sorted, "-sorted"),
    (Logits::Tied, "-tied"),
    (Logits::Flat, "-flat"),
    (Logits::Peaked, "-peaked"),
];

const PLAIN_NAMES: [(Op, &str); 18] = [
    (Op::Softmax, "softmax"),
    (Op::Backward, "backward"),
    (Op::Loss, "loss"),
    (Op::LossGrad, "loss-grad"),
    (Op::Moments, "moments"),
    (Op::MomentsBackward, "moments-backward"),
    (Op::Linear, "linear"),
    (Op::LinearTrain, "linear-train"),
    (Op::LinearBackward, "linear-backward"),
    (Op::Norm(Norm::Rms), "rms"),
    (Op::Norm(Norm::ResidualRms), "residual-rms"),
    (Op::Norm(Norm::Layer), "layer"),
    (Op::Norm(Norm::Group), "group"),
    (Op::Norm(Norm::Batch), "batch"),
    (Op::NormBackward(Norm::Rms), "rms-backward"),
    (Op::NormBackward(Norm::Layer), "layer-backward"),
    (Op::NormBackward(Norm::Group), "group-backward"),
    (Op::NormBackward(Norm::Batch), "batch-backward"),
];

/// Names that stand for an op with options.
const SHORTHANDS: [(&str, &str, &str); 5] = [
    ("causal", "softmax", "causal"),
    ("padded", "softmax", "padding-mask"),
    ("windowed", "softmax", "window/cap"),
    ("masked", "softmax", "flags"),
    ("smoothed", "loss", "smoothing/weights"),
];

static NAMES: LazyLock<Vec<(Op, String)>> = LazyLock::new(|| {
    let mut names = Vec::from(PLAIN_NAMES.map(|(op, name)| (op, name.to_string())));
    for (logits, pattern) in PATTERNS {
        names.push((Op::LogProbs(logits), format!("logprobs{pattern}")));
        names.extend(FILTERS.map(|(filter, name)| {
            (
                Op::Sample(filter, logits),
                format!("sample-{name}{pattern}"),
            )
        }));
    }
    names
});

impl Op {
    pub fn name(self) -> &'static str {
        let entry = NAMES.iter().find(|(op, _)| *op == self);
        &entry.expect("every op has a name").1
    }

    pub fn is_linear(self) -> bool {
        matches!(self, Op::Linear | Op::LinearBackward | Op::LinearTrain)
    }
}

/// Written `op:dtype:shape[@dims][+offset][/option]...`, as in `moments:f32:64x256x56x56@0,2,3`.
#[derive(Clone)]
pub struct Case {
    pub op: Op,
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// The dims to reduce, or that of a norm's channels; by default the last.
    pub dims: Vec<usize>,
    /// How many elements past an aligned address the input starts.
    pub offset: usize,
    pub options: Options,
}

impl Case {
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn width(&self) -> usize {
        self.dims.iter().map(|&dim| self.shape[dim]).product()
    }

    pub fn rows(&self) -> usize {
        self.elements() / self.width()
    }

    /// The shape less the reduced dims.
    pub fn row_shape(&self) -> Vec<usize> {
        let kept = (0..self.shape.len()).filter(|dim| !self.dims.contains(dim));
        kept.map(|dim| self.shape[dim]).collect()
    }

    pub fn top_k(&self) -> usize {
        self.options.value(Opt::Top).unwrap_or(20)
    }

    pub fn tokens(&self) -> usize {
        self.options.value(Opt::Tokens).unwrap_or(1)
    }

    /// How often the floor reads each row.
    pub fn reads(&self) -> usize {
        let held = match self.op {
            Op::Softmax | Op::LossGrad | Op::MomentsBackward => self.width(),
            Op::Backward => 2 * self.width(),
            Op::Norm(kind) => kind.count(self),
            Op::NormBackward(kind) => 2 * kind.count(self),
            _ => 0,
        };
        1 + usize::from(held * self.dtype.size_in_bytes() > CLUSTER_BYTES)
    }

    /// The fewest bytes read and written, or `None` where arithmetic sets the floor.
    pub fn traffic(&self) -> Option<(usize, usize)> {
        let size = self.dtype.size_in_bytes();
        let (all, one_a_row) = (self.elements() * size, self.rows() * 4);
        let read = all * self.reads();
        let (kept, masks) = self.softmax_reads();
        let output_size = self.output_dtype().size_in_bytes();
        let targets = match self.probability_dtype() {
            Some(dtype) => self.elements() * dtype.size_in_bytes(),
            None if self.options.has(Opt::U8Ids) => self.rows(),
            None => one_a_row,
        };
        Some(match self.op {
            Op::Softmax => (
                kept * size * self.reads() + masks,
                self.elements() * output_size,
            ),
            Op::Backward => (kept * (size + output_size) * self.reads() + masks, all),
            Op::Norm(Norm::ResidualRms) => (read + all, 2 * all),
            Op::Norm(_) | Op::MomentsBackward => (read, all),
            Op::NormBackward(_) => (2 * read, all),
            Op::Loss | Op::Sample(..) => (read + targets, 0),
            Op::LogProbs(_) => {
                let tokens = self.tokens() * one_a_row;
                (read + tokens, 2 * ((1 + self.top_k()) * one_a_row + tokens))
            }
            Op::LossGrad => (read + targets, all),
            Op::Moments => (read, 2 * one_a_row),
            Op::Linear | Op::LinearBackward | Op::LinearTrain => return None,
        })
    }

    fn reduces_last_dim(&self) -> bool {
        self.dims == [self.shape.len() - 1]
    }

    fn validate(&self) -> Result<()> {
        let rank = self.shape.len();
        let floats = [DType::F32, DType::F16, DType::BF16];
        ensure!(floats.contains(&self.dtype), "takes f32, f16 or bf16");
        let count = self.shape.iter().try_fold(1usize, |n, &d| n.checked_mul(d));
        ensure!(
            matches!(count, Some(1..)),
            "the shape is empty or too large"
        );
        ensure!(
            self.dims.is_sorted_by(|a, b| a < b) && self.dims.iter().all(|&dim| dim < rank),
            "the dims must rise, and stay below {rank}"
        );
        ensure!(
            self.options.iter().all(|it| it.fits(self.op)),
            "an option is not for this op"
        );
        ensure!(
            rank > 1 || !self.options.has_layout(),
            "a layout needs two dims"
        );
        let last = self.reduces_last_dim();
        let (fits, needs) = match self.op {
            Op::Moments | Op::MomentsBackward => return Ok(()),
            Op::Softmax
                if self.dims.len() == rank
                    && self.options.iter().all(|it| it.fits(Op::Moments)) =>
            {
                return Ok(());
            }
            Op::LogProbs(_) => (
                last && rank == 2
                    && self.width() >= self.top_k()
                    && self.top_k().min(self.tokens()) > 0,
                "rows x classes, with enough classes for the top k",
            ),
            Op::Sample(..) => (last && rank == 2, "rows x classes"),
            Op::Norm(Norm::Group) | Op::NormBackward(Norm::Group) => (
                matches!(self.dims[..], [dim] if dim > 0) && self.width().is_multiple_of(GROUPS),
                "one dim after the first, with a multiple of 32 channels",
            ),
            op if op.is_linear() => (last && rank == 3, "tokens x width x classes"),
            _ if self.options.is_attention() => (
                last && rank == 4 && self.shape[2] <= self.shape[3],
                "batch x heads x queries x keys, with no more queries than keys",
            ),
            _ => (self.dims.len() == 1, "one dim"),
        };
        let masks = [Opt::PaddingMask, Opt::Mask, Opt::F32Mask, Opt::Bias];
        let flags = [
            Opt::Padding,
            Opt::Flags,
            Opt::TransposedFlags,
            Opt::QueryFlags,
        ];
        for kind in [masks, flags] {
            ensure!(
                self.options.iter().filter(|it| kind.contains(it)).count() <= 1,
                "two masks are of one kind"
            );
        }
        let output = self.output_dtype();
        ensure!(
            [self.dtype, output].contains(&DType::F32) || output == self.dtype,
            "one dtype must be f32"
        );
        ensure!(
            self.width() <= 256 || !self.options.has(Opt::U8Ids),
            "u8 ids take up to 256 classes"
        );
        ensure!(fits, "{} takes {needs}", self.op.name());
        Ok(())
    }
}

impl FromStr for Case {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let numbers = |list: &str, separator| {
            let parsed = list.split(separator).map(str::parse::<usize>);
            parsed.collect::<Result<Vec<_>, _>>()
        };
        let parse = || {
            let [op, dtype, rest] = text.split(':').collect::<Vec<_>>()[..] else {
                bail!("a case is written op:dtype:shape[@dims][+offset][/option]...");
            };
            let (rest, options) = rest.split_once('/').unwrap_or((rest, ""));
            let shorthand = SHORTHANDS.iter().find(|it| it.0 == op);
            let (op, implied) = shorthand.map_or((op, ""), |it| (it.1, it.2));
            let Some(&(op, _)) = NAMES.iter().find(|(_, name)| name == op) else {
                let names: Vec<_> = NAMES.iter().map(|(_, name)| name.as_str()).collect();
                bail!("the ops are {}", names.join(", "));
            };
            let (rest, offset) = rest.split_once('+').unwrap_or((rest, "0"));
            let last = rest.matches('x').count().to_string();
            let (shape, dims) = rest.split_once('@').unwrap_or((rest, &last));
            let case = Case {
                op,
                dtype: dtype.parse()?,
                shape: numbers(shape, 'x')?,
                dims: numbers(dims, ',')?,
                offset: offset.parse()?,
                options: format!("{implied}/{options}").parse()?,
            };
            case.validate().map(|()| case)
        };
        parse().with_context(|| format!("case {text}"))
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let join = |list: &[usize], separator| {
            let words: Vec<_> = list.iter().map(usize::to_string).collect();
            words.join(separator)
        };
        let (op, dtype) = (self.op.name(), self.dtype.as_str());
        write!(f, "{op}:{dtype}:{}", join(&self.shape, "x"))?;
        if !self.reduces_last_dim() {
            write!(f, "@{}", join(&self.dims, ","))?;
        }
        if self.offset > 0 {
            write!(f, "+{}", self.offset)?;
        }
        write!(f, "{}", self.options)
    }
}
