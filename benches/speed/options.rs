//! What follows the slashes in a case's name. `benches/peers/options.py` gives the peers the same.

use crate::case::Op;
use anyhow::{Context, Result};
use std::{fmt, str::FromStr};

macro_rules! options {
    ($($option:ident $name:literal for $ops:pat => $help:literal,)+) => {
        #[derive(Clone, Copy, PartialEq)]
        pub enum Opt { $($option),+ }

        pub const OPTIONS: &[(Opt, &str, &str)] = &[$((Opt::$option, $name, $help)),+];

        impl Opt {
            pub fn fits(self, op: Op) -> bool {
                use Op::*;
                match self { $(Self::$option => matches!(op, $ops)),+ }
            }
        }
    };
}

options! {
    Causal "causal" for Softmax | Backward => "with a scale, as are the next eleven",
    Window "window" for Softmax | Backward => "causal, over a quarter of the keys",
    Slopes "slopes" for Softmax | Backward => "ALiBi",
    Sinks "sinks" for Softmax | Backward => "one for each head",
    Padding "padding" for Softmax | Backward => "keep_where [batch, 1, 1, keys]",
    Flags "flags" for Softmax | Backward => "a scattered keep_where [batch, 1, queries, keys]",
    TransposedFlags "transposed-flags" for Softmax | Backward => "the same, transposed in memory",
    QueryFlags "query-flags" for Softmax | Backward => "keep_where [batch, 1, queries, 1]",
    PaddingMask "padding-mask" for Softmax | Backward => "an additive mask [batch, 1, 1, keys]",
    Mask "mask" for Softmax | Backward => "an additive causal mask [batch, 1, queries, keys]",
    F32Mask "f32-mask" for Softmax | Backward => "the same in f32",
    Bias "bias" for Softmax | Backward => "an additive bias [1, heads, queries, keys]",
    Log "log" for Softmax | Backward => "log-probabilities",
    ToF32 "to-f32" for Softmax | Backward => "the output's dtype",
    ToBf16 "to-bf16" for Softmax | Backward => "the same",
    Cap "cap" for Softmax | Backward | Loss | LossGrad => "a cap of 50, or of 30 for a loss",
    Smoothing "smoothing" for Loss | LossGrad => "label smoothing of 0.1",
    Weights "weights" for Loss | LossGrad => "class weights",
    ZLoss "z-loss" for Loss | LossGrad => "a z-loss of 1e-4",
    Probabilities "probabilities" for Loss | LossGrad => "as targets, in the logits' dtype",
    F32Probabilities "f32-probabilities" for Loss | LossGrad => "the same in f32",
    U8Ids "u8-ids" for Loss | LossGrad => "the targets' dtype",
    Top "top" for LogProbs(_) => "=N, in place of 20",
    Tokens "tokens" for LogProbs(_) => "=N chosen tokens a row, in place of one",
    Ignored "ignored" for Linear | LinearTrain => "=N percent of the rows, which are skipped",
    ScratchRows "scratch-rows" for Linear | LinearTrain => "=N rows of f32 logits as the budget",
    Spread "spread" for _ => "=N times the usual spread of values, as at a low temperature",
    Transposed "transposed" for _ => "the input's last two dims are swapped in memory",
    Reversed "reversed" for _ => "all of them are",
    Narrowed "narrowed" for _ => "its last dim is all but one of a longer one",
}

pub const SCALE: f64 = 0.125;
pub const SMOOTHING: f64 = 0.1;
pub const Z_LOSS: f64 = 1e-4;
pub const TEMPERATURE: f64 = 0.7;

#[derive(Clone, Default)]
pub struct Options(Vec<(Opt, Option<usize>)>);

impl Options {
    pub fn iter(&self) -> impl Iterator<Item = Opt> {
        self.0.iter().map(|option| option.0)
    }

    pub fn has(&self, wanted: Opt) -> bool {
        self.iter().any(|option| option == wanted)
    }

    pub fn any(&self, wanted: &[Opt]) -> bool {
        self.iter().any(|option| wanted.contains(&option))
    }

    pub fn value(&self, wanted: Opt) -> Option<usize> {
        self.0.iter().find(|option| option.0 == wanted)?.1
    }

    pub fn is_attention(&self) -> bool {
        self.iter()
            .any(|option| option as usize <= Opt::Bias as usize)
    }

    /// Whether an argument is not contiguous.
    pub fn has_layout(&self) -> bool {
        use Opt::*;
        self.any(&[Transposed, Reversed, Narrowed, TransposedFlags, QueryFlags])
    }
}

impl FromStr for Options {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = |word: &str| {
            let (name, value) = word
                .split_once('=')
                .map_or((word, None), |it| (it.0, Some(it.1)));
            let entry = OPTIONS.iter().find(|entry| entry.1 == name);
            let entry = entry.with_context(|| format!("no option {name}; try --help"))?;
            Ok((entry.0, value.map(str::parse).transpose()?))
        };
        let words = text.split('/').filter(|word| !word.is_empty());
        words.map(parse).collect::<Result<_>>().map(Self)
    }
}

impl fmt::Display for Options {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for &(option, value) in &self.0 {
            write!(f, "/{}", OPTIONS[option as usize].1)?;
            value.map_or(Ok(()), |value| write!(f, "={value}"))?;
        }
        Ok(())
    }
}
