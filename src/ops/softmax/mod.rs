//! Softmax: the builder and its drop-in functions.

mod checks;
mod mask;
mod passes;
mod sinks;
mod write_into;

use candle_core::shape::Dim;
use candle_core::{DType, Module, Result, Tensor};

use super::dims::Reduced;
use crate::locks::Argument;

const OP: &str = "softmax";

/// The softmax of `z = softcap(scale · x) + alibi + mask` along one dim, in one kernel.
///
/// Apply it with `apply_op1`, with `apply_op2` to add a mask or a bias, or as a [`Module`]. All the
/// options combine. A position that an option drops, or whose input or mask is −inf, has
/// probability 0 and gradient 0, even if that leaves nothing in its row.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use candle_fused::Softmax;
///
/// let scores = Tensor::zeros((2, 2), DType::F32, &Device::Cpu)?;
/// let probs = scores.apply_op1(Softmax::new().scale(0.125).causal())?;
/// assert_eq!(probs.to_vec2::<f32>()?, [[1.0, 0.0], [0.5, 0.5]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
///
/// # Positions
///
/// For scores `[.., heads, queries, keys]`, query `i` stands at `p = i + keys − queries`, as it does
/// with a key-value cache, and `j` is the key. The options that speak of these need the last dim.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Softmax {
    dim: Reduced,
    log: bool,
    scale: Option<f64>,
    softcap: Option<f64>,
    keep_where: Option<Argument>,
    drop_where: Option<Argument>,
    key_lengths: Option<Argument>,
    causal: bool,
    window: Option<(usize, usize)>,
    alibi: Option<Argument>,
    sinks: Option<Argument>,
    output_dtype: Option<DType>,
}

impl Softmax {
    /// A plain softmax over the last dim.
    pub fn new() -> Self {
        Self::default()
    }

    /// The dim to normalise over.
    pub fn dim(mut self, dim: impl Dim) -> Self {
        self.dim = Reduced::new(dim);
        self
    }

    /// Gives log-probabilities.
    pub fn log(mut self) -> Self {
        self.log = true;
        self
    }

    /// Multiplies the input by a positive number, up to 8.5e37 (4.4e307 for f64).
    pub fn scale(mut self, scale: f64) -> Self {
        self.scale = Some(scale);
        self
    }

    /// Maps each scaled value `v` to `cap · tanh(v / cap)`, leaving ±inf as they are.
    pub fn softcap(mut self, cap: f64) -> Self {
        self.softcap = Some(cap);
        self
    }

    /// Drops the positions where a `u8`, `u32` or `i64` tensor, broadcast to the input, is zero.
    pub fn keep_where(mut self, mask: &Tensor) -> Self {
        self.keep_where = Some(Argument::new("keep_where", mask));
        self
    }

    /// Drops the positions where a `u8`, `u32` or `i64` tensor, broadcast to the input, is not zero.
    pub fn drop_where(mut self, mask: &Tensor) -> Self {
        self.drop_where = Some(Argument::new("drop_where", mask));
        self
    }

    /// Keeps `j < length`, for `u32` lengths that broadcast to the dims before `queries`.
    ///
    /// The length, at most `keys`, then stands for `keys` in a query's position. That serves a
    /// preallocated cache and ragged batches.
    pub fn key_lengths(mut self, lengths: &Tensor) -> Self {
        self.key_lengths = Some(Argument::new("key_lengths", lengths));
        self
    }

    /// Keeps `j ≤ p`.
    pub fn causal(mut self) -> Self {
        self.causal = true;
        self
    }

    /// Keeps `p − left ≤ j ≤ p + right`. Hugging Face's `sliding_window` of `W` is `window(W - 1, 0)`.
    pub fn window(mut self, left: usize, right: usize) -> Self {
        self.window = Some((left, right));
        self
    }

    /// Adds `−slopes[h] · |p − j|`, where `h` is the index along the third dim from the end, modulo
    /// the number of slopes, which must divide that dim.
    pub fn alibi(mut self, slopes: &Tensor) -> Self {
        self.alibi = Some(Argument::new("alibi", slopes));
        self
    }

    /// Lets `logits[h]`, as given, join the normaliser of each row, with `h` as for
    /// [`alibi`](Self::alibi). A sink has no output. They may track gradients if the op is applied
    /// with [`Module::forward`].
    pub fn sinks(mut self, logits: &Tensor) -> Self {
        self.sinks = Some(Argument::new("sinks", logits));
        self
    }

    /// Gives f32 from a half input, or a half from f32.
    pub fn output_dtype(mut self, dtype: DType) -> Self {
        self.output_dtype = Some(dtype);
        self
    }
}

impl Module for Softmax {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        match &self.sinks {
            Some(sinks) if sinks.track_op() => self.learn_sinks(xs, sinks),
            _ => xs.apply_op1(self.clone()),
        }
    }
}

/// The softmax along `dim`.
pub fn softmax(xs: &Tensor, dim: impl Dim) -> Result<Tensor> {
    xs.apply_op1(Softmax::new().dim(dim))
}

/// The softmax along the last dim.
pub fn softmax_last_dim(xs: &Tensor) -> Result<Tensor> {
    xs.apply_op1(Softmax::new())
}

/// The logarithm of the softmax along `dim`.
pub fn log_softmax(xs: &Tensor, dim: impl Dim) -> Result<Tensor> {
    xs.apply_op1(Softmax::new().dim(dim).log())
}

/// One distribution over every element, in the shape of `xs`.
pub fn softmax_all(xs: &Tensor) -> Result<Tensor> {
    xs.apply_op1(Softmax {
        dim: Reduced::All,
        ..Softmax::new()
    })
}

/// The softmax of `xs + mask` along the last dim. The mask broadcasts to `xs`, in its dtype or f32.
pub fn masked_softmax(xs: &Tensor, mask: &Tensor) -> Result<Tensor> {
    super::check::same_device(OP, xs, [("the mask", mask)])?;
    xs.apply_op2(mask, Softmax::new())
}
