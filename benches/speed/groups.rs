//! The named sets of cases.

use crate::case::Case;
use anyhow::{Result, bail};
use candle_core::DType::{self, BF16, F16, F32};

pub const NAMES: [&str; 21] = [
    "models",
    "awkward",
    "cliffs",
    "heads",
    "table",
    "backward",
    "options",
    "logprobs",
    "patterns",
    "sampling",
    "awkward-sampling",
    "small",
    "linear",
    "scaling",
    "thin",
    "sweep",
    "offsets",
    "rows",
    "inner",
    "norms",
    "small-norms",
];

const GPU_TABLE: &str = "
    softmax:f32:8192x1024  softmax:f32:8192x4096  softmax:bf16:1048576x128  softmax:bf16:32768x4096
    softmax:f16:4096x50257  softmax:bf16:4096x131072  softmax:f32:1x151936  softmax:f32:32x151936
    softmax:f32:1x67108864  softmax:bf16:8x32x1024x1024/causal  softmax:f16:32x12x512x512/padding-mask
    loss:f32:4096x4096  loss:bf16:8192x50257  loss:bf16:4096x128256
    loss-grad:f32:4096x4096  loss-grad:bf16:8192x50257  loss-grad:bf16:4096x128256
    moments:f32:5000000  moments:f32:268435456  moments:bf16:32768x4096
    moments:f32:64x256x56x56@0,2,3";
const CPU_TABLE: &str = "
    softmax:f32:512x4096  softmax:bf16:2048x4096  softmax:f32:32x151936
    loss:f32:256x4096  loss:bf16:512x50257  moments:f32:5000000";

const GPU_BACKWARD: &str = "
    backward:f32:8192x4096  backward:bf16:1048576x128  backward:bf16:32768x4096
    backward:f16:4096x50257  backward:bf16:4096x131072";
const CPU_BACKWARD: &str = "backward:f32:512x4096  backward:bf16:2048x4096  backward:f32:32x151936";

const GPU_OPTIONS: &str = "
    softmax:bf16:8x32x1024x1024/window/cap  softmax:bf16:8x32x1024x1024/flags  loss:f32:4096x50257/smoothing/weights";
const CPU_OPTIONS: &str = "
    softmax:f32:2x8x512x512/causal  softmax:f32:2x8x512x512/padding-mask  softmax:bf16:2x8x512x512/window/cap
    softmax:bf16:2x8x512x512/flags  loss:f32:64x50257/smoothing/weights";

const GPU_LOG_PROBS: &str = "
    logprobs:bf16:1x151936  logprobs:bf16:32x151936  logprobs:bf16:256x151936
    logprobs:bf16:4096x128256";
const CPU_LOG_PROBS: &str = "logprobs:bf16:1x151936  logprobs:bf16:32x151936";

const USUAL_SAMPLING: &str = "greedy temperature min-p top-p top-k-top-p";
const AWKWARD_SAMPLING: &str = "
    mixed large-k large-p top-p-flat top-p-peaked top-p-tied top-p-sorted top-p-banned
    top-k-top-p-flat top-k-top-p-peaked top-k-top-p-tied top-k-top-p-sorted";

const SMALL: &str = "
    softmax:f32:1x16  softmax:f32:32x128  softmax:bf16:32x1024  softmax:f32:1x32000
    loss:f32:32x10  loss:f32:32x1000  moments:f32:1x768  moments:f32:32x768";

const GPU_LINEAR: &str = "
    linear:bf16:8192x4096x128256  linear-backward:bf16:8192x4096x128256
    linear-train:bf16:8192x4096x128256  linear-train:bf16:8192x4096x128256/ignored=75";
const CPU_LINEAR: &str = "
    linear:f32:512x256x32000  linear-backward:f32:512x256x32000  linear-train:f32:512x256x32000";

const GPU_HEADS: &str = "
    linear:bf16:8192x768x50257  linear:bf16:8192x1024x30522  linear:bf16:4096x4096x32001
    linear:bf16:16x2048x50257  linear:f16:8191x768x50257  linear:bf16:32768x896x151936
    linear-train:bf16:8192x2048x128256  linear-train:bf16:16384x896x151936";
const CPU_HEADS: &str = "linear:f32:2048x256x1000  linear:f32:2048x256x1000/scratch-rows=64";

const GPU_AWKWARD: &str = "
    softmax:bf16:16777216x3@0,1/narrowed  moments:bf16:16777216x3@0,1/narrowed
    moments:bf16:1048576x4x16@0,2  moments-backward:bf16:1048576x4x16@0,2
    softmax:bf16:4x32x1024x1024/transposed-flags  softmax:bf16:4x32x1024x1024/query-flags
    logprobs:bf16:256x151936  logprobs:bf16:256x151936/tokens=128
    logprobs:bf16:2097152x8/top=2  logprobs:bf16:262144x64/top=8";
const CPU_AWKWARD: &str = "
    softmax:f32:32x151936  softmax:f32:32x151936/spread=4  softmax:f32:32x151936/spread=13
    logprobs:f32:32x151936  logprobs:f32:32x151936/spread=4  logprobs:f32:32x151936/spread=13
    loss-grad:f32:1024x4096  loss-grad:f32:1024x4096/spread=4  loss-grad:f32:1024x4096/spread=13
    backward:f32:1024x4096  backward:f32:1024x4096/spread=4  backward:f32:1024x4096/spread=13
    moments:f32:2048x512x2x2@0,2,3  moments-backward:f32:2048x512x2x2@0,2,3";

const CLIFF_CASES: usize = 100;

const GPU_NORMS: &str = "
    rms:bf16:32768x4096  rms-backward:bf16:32768x4096  rms:bf16:1048576x128  rms-backward:bf16:1048576x128
    rms:bf16:32768x2880  rms-backward:bf16:32768x2880  residual-rms:bf16:32768x4096
    layer:f16:131072x768  layer-backward:f16:131072x768  layer:f32:16384x4096  layer-backward:f32:16384x4096
    layer:bf16:8192x12288  layer-backward:bf16:8192x12288
    layer:bf16:128x192x56x56@1  layer-backward:bf16:128x192x56x56@1
    group:f16:64x320x64x64@1  group-backward:f16:64x320x64x64@1
    group:f16:64x64x64x320  group-backward:f16:64x64x64x320  group:f16:1x128x1024x1024@1
    batch:f32:64x256x56x56@1  batch-backward:f32:64x256x56x56@1
    batch:f16:256x56x56x128  batch-backward:f16:256x56x56x128";
const CPU_NORMS: &str = "
    rms:bf16:2048x4096  rms-backward:bf16:2048x4096  residual-rms:f32:512x4096
    layer:f32:4096x768  layer-backward:f32:4096x768  layer:f32:8x96x56x56@1  layer-backward:f32:8x96x56x56@1
    group:f32:2x320x64x64@1  group-backward:f32:2x320x64x64@1  group:f32:2x64x64x320
    group-backward:f32:2x64x64x320  batch:f32:16x64x56x56@1  batch-backward:f32:16x64x56x56@1
    batch:f32:16x56x56x64  batch-backward:f32:16x56x56x64";
const SMALL_NORMS: &str = "
    rms:bf16:1x4096  rms:bf16:32x4096  residual-rms:bf16:32x4096  layer:f32:512x768
    group:f16:2x320x64x64@1  group:f16:2x1280x8x8@1  batch:f32:32x512x7x7@1";

/// Powers of two, their neighbours, primes, and the sizes of image patches (49, 197, 577), audio
/// frames (80, 1500) and vocabularies.
const WIDTHS: &[usize] = &[
    8, 16, 31, 32, 33, 49, 64, 65, 80, 127, 128, 129, 197, 256, 257, 512, 577, 768, 1023, 1024,
    1025, 1500, 2048, 2053, 3000, 4095, 4096, 4097, 8191, 8192, 8193, 12289, 16384, 16385, 32000,
    32768, 32771, 50257, 65536, 65537, 100003, 128256, 131072, 131073, 151936, 262144, 262147,
    524288, 1048573, 1048576,
];
/// Few enough for peers that compile a kernel for each width.
const THIN_WIDTHS: &[usize] = &[
    8, 32, 128, 197, 1024, 1500, 4096, 8191, 32000, 50257, 131072, 262144, 1048576,
];
const OFFSET_WIDTHS: &[usize] = &[32, 128, 1024, 4096, 32000, 128256];
const VOCABULARY: usize = 151936;
/// The length of a reduced dim, and the number of elements after it.
const INNER: &[(usize, usize)] = &[
    (8, 4096),
    (21, 65536),
    (64, 64),
    (150, 3136),
    (1000, 49),
    (1024, 1024),
    (4096, 8),
    (4096, 1024),
    (32000, 128),
];
const SWEPT_OPS: [&str; 7] = [
    "softmax",
    "backward",
    "loss",
    "loss-grad",
    "moments",
    "layer",
    "layer-backward",
];
const TABLE_MILLIS: f64 = 50.0;

pub struct Group {
    pub name: String,
    /// Printed as a grid of shares rather than a table of times.
    pub grid: bool,
    /// How long each case is timed.
    pub millis: f64,
    /// Candle's own ops would take minutes on a GPU's long sweeps.
    pub with_candle: bool,
    /// Each case, with its model, or in a grid the label of its line.
    pub cases: Vec<(String, Case)>,
}

/// The bytes of each input in a sweep.
pub fn sweep_bytes(gpu: bool) -> usize {
    if gpu { 512 << 20 } else { 16 << 20 }
}

impl Group {
    /// Any `widths` given replace those of a sweep over widths. The seed is that of the search for cliffs.
    pub fn named(name: &str, gpu: bool, widths: Option<&[usize]>, seed: u64) -> Result<Self> {
        let table = |on_gpu, on_cpu| Self::table(name, if gpu { on_gpu } else { on_cpu });
        let count =
            |dtype: DType, of: usize| (sweep_bytes(gpu) / dtype.size_in_bytes() / of).max(1);
        let dtypes: &[DType] = if gpu { &[F32, F16, BF16] } else { &[F32, BF16] };
        let by_width = |usual, dtypes, offset: &str| {
            Self::grid(name, widths.unwrap_or(usual), dtypes, |&width, dtype| {
                let shape = format!("{}x{width}{offset}", count(dtype, width));
                (format!("{width}{offset}"), shape)
            })
        };
        let mut group = match name {
            "models" => {
                let calls = if gpu { crate::models::CALLS } else { &[] };
                let cases = calls
                    .iter()
                    .map(|&(model, case)| Ok((model.to_string(), case.parse()?)));
                Ok(Self::of(name, cases.collect::<Result<_>>()?))
            }
            "cliffs" => {
                let cases =
                    crate::cliffs::draw(seed, CLIFF_CASES, sweep_bytes(gpu) / 16).into_iter();
                Ok(Self::of(
                    name,
                    cases.map(|case| (String::new(), case)).collect(),
                ))
            }
            "awkward" => table(GPU_AWKWARD, CPU_AWKWARD),
            "heads" => table(GPU_HEADS, CPU_HEADS),
            "table" => table(GPU_TABLE, CPU_TABLE),
            "backward" => table(GPU_BACKWARD, CPU_BACKWARD),
            "options" => table(GPU_OPTIONS, CPU_OPTIONS),
            "logprobs" => table(GPU_LOG_PROBS, CPU_LOG_PROBS),
            "patterns" => Self::table(name, &patterns(if gpu { &[1, 256] } else { &[1] })),
            "sampling" => Self::table(name, &sampling(gpu, USUAL_SAMPLING)),
            "awkward-sampling" => Self::table(name, &sampling(gpu, AWKWARD_SAMPLING)),
            "small" => Self::table(name, SMALL),
            "norms" => table(GPU_NORMS, CPU_NORMS),
            "small-norms" => Self::table(name, SMALL_NORMS),
            "linear" => table(GPU_LINEAR, CPU_LINEAR),
            "scaling" => Self::table(name, &ten_times_the_rows(gpu)),
            "thin" => by_width(THIN_WIDTHS, &[BF16], ""),
            "sweep" => by_width(if gpu { WIDTHS } else { THIN_WIDTHS }, dtypes, ""),
            "offsets" => by_width(OFFSET_WIDTHS, dtypes, "+1"),
            "rows" => {
                let powers: Vec<_> = (0..=if gpu { 12 } else { 5 }).collect();
                Self::grid(name, &powers, dtypes, |power, _| {
                    let shape = format!("{}x{VOCABULARY}", 1 << power);
                    (shape.clone(), shape)
                })
            }
            "inner" => Self::grid(name, INNER, dtypes, |&(width, inner), dtype| {
                let outer = count(dtype, width * inner);
                let label = format!("{width}x{inner}");
                (label, format!("{outer}x{width}x{inner}@1"))
            }),
            _ => bail!("no group {name}: there are {}", NAMES.join(", ")),
        }?;
        group.with_candle = match name {
            "awkward" | "cliffs" | "awkward-sampling" | "scaling" | "inner" => false,
            "heads" | "sweep" | "offsets" | "rows" => !gpu,
            _ => true,
        };
        group.millis = match name {
            "linear" if gpu => 400.0,
            "cliffs" => 5.0,
            // Python's first launch in a batch is slow, which a short batch would hold against it.
            "thin" if gpu => 25.0,
            _ if gpu && group.grid => 10.0,
            _ => TABLE_MILLIS,
        };
        Ok(group)
    }

    /// From cases written out, with white space between them.
    pub fn table(name: &str, cases: &str) -> Result<Self> {
        let cases = cases.split_whitespace();
        let cases = cases.map(|text| Ok((String::new(), text.parse()?)));
        Ok(Self::of(name, cases.collect::<Result<_>>()?))
    }

    fn of(name: &str, cases: Vec<(String, Case)>) -> Self {
        Self {
            name: name.to_string(),
            grid: false,
            millis: TABLE_MILLIS,
            with_candle: true,
            cases,
        }
    }

    /// Every swept op and dtype on each line; `describe` gives a line's label and shape.
    fn grid<T>(
        name: &str,
        lines: &[T],
        dtypes: &[DType],
        describe: impl Fn(&T, DType) -> (String, String),
    ) -> Result<Self> {
        let mut cases = Vec::new();
        for line in lines {
            for op in SWEPT_OPS {
                for &dtype in dtypes {
                    let (label, shape) = describe(line, dtype);
                    cases.push((label, format!("{op}:{}:{shape}", dtype.as_str()).parse()?));
                }
            }
        }
        Ok(Self {
            grid: true,
            ..Self::of(name, cases)
        })
    }
}

fn patterns(rows: &[usize]) -> String {
    let mut cases = String::new();
    for rows in rows {
        for pattern in ["", "-banned", "-sorted", "-tied"] {
            cases += &format!("logprobs{pattern}:bf16:{rows}x{VOCABULARY} ");
        }
    }
    cases
}

fn sampling(gpu: bool, names: &str) -> String {
    let mut cases = String::new();
    for rows in if gpu { &[1, 32, 256][..] } else { &[1, 32] } {
        for name in names.split_whitespace() {
            cases += &format!("sample-{name}:bf16:{rows}x{VOCABULARY} ");
        }
    }
    cases
}

fn ten_times_the_rows(gpu: bool) -> String {
    let mut cases = String::new();
    for op in SWEPT_OPS {
        for width in [4096, 50257] {
            let rows = sweep_bytes(gpu) / 8 / width;
            cases += &format!("{op}:bf16:{rows}x{width} {op}:bf16:{rows}0x{width} ");
        }
    }
    cases
}
