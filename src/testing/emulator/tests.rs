//! Shows that the emulator can fail, by planting bugs in the real kernels.

use candle_core::{DType, Device, Result, Tensor, bail};

use super::{Library, with_library, with_metal_emulator};
use crate::gpu::Program;
use crate::kernels::{PROGRAMS, log_probs, sample, softmax, total};
use crate::metal::source;
use crate::{LogProbs, Sampler, Softmax};

/// A call that checks its own result, and the kernel that it runs.
type Probe = (fn() -> Result<()>, &'static Program);

static MASKED_SOFTMAX: Probe = (masked_softmax, &softmax::gpu::PROGRAM);
static DISTANT_ROWS: Probe = (distant_rows, &softmax::gpu::PROGRAM);
static TOP_K: Probe = (top_k, &log_probs::gpu::PROGRAM);
static TOP_P: Probe = (top_p, &sample::gpu::PROGRAM);
static MEAN_LOSS: Probe = (mean_loss, &total::gpu::PROGRAM);

/// Enough for several SIMD-groups, and no whole number of packs.
const COLS: usize = 3001;

/// All near −200, and all different.
fn logits() -> Vec<f32> {
    let logit = |col: usize| -200. - (col * 1237 % COLS) as f32 / 512.;
    (0..COLS).map(logit).collect()
}

fn masked_softmax() -> Result<()> {
    let mask = |set: fn(usize) -> bool| {
        Tensor::from_iter((0..COLS).map(|col| u8::from(set(col))), &Device::Cpu)
    };
    let (keep, drop) = (mask(|col| col % 3 != 0)?, mask(|col| col % 5 == 0)?);
    let op = Softmax::new().keep_where(&keep).drop_where(&drop);
    let got = Tensor::new(logits(), &Device::Cpu)?.apply_op1(op)?;

    let mut powers: Vec<_> = logits().into_iter().map(|x| f64::from(x).exp()).collect();
    for col in (0..COLS).filter(|col| col % 3 == 0 || col % 5 == 0) {
        powers[col] = 0.;
    }
    let sum: f64 = powers.iter().sum();
    let close =
        |(got, power): (f32, f64)| (f64::from(got) - power / sum).abs() <= 1e-5 * power / sum;
    if !got.to_vec1()?.into_iter().zip(powers).all(close) {
        bail!("wrong probabilities");
    }
    Ok(())
}

/// With this k, the list of candidates overflows both at once and little by little.
fn top_k() -> Result<()> {
    let logits = logits();
    let row = Tensor::from_slice(&logits, (1, COLS), &Device::Cpu)?;
    let got = LogProbs::new().top_k(100).compute(&row)?.top_ids.unwrap();
    let mut ids: Vec<_> = (0..COLS as u32).collect();
    ids.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
    if got.to_vec2::<u32>()? != [&ids[..100]] {
        bail!("wrong ids");
    }
    Ok(())
}

/// Only the best token is left, whatever the uniform.
fn top_p() -> Result<()> {
    let row = Tensor::from_vec(logits(), (1, COLS), &Device::Cpu)?;
    let op = Sampler::new().top_k(20).top_p(0.01);
    let got = row.apply_op2(&Tensor::new(&[0.9f32], &Device::Cpu)?, op)?;
    if got.to_vec1::<u32>()? != [0] {
        bail!("wrong ids");
    }
    Ok(())
}

fn mean_loss() -> Result<()> {
    let row = Tensor::from_vec(logits(), (1, COLS), &Device::Cpu)?;
    crate::cross_entropy(&row, &Tensor::new(&[0u32], &Device::Cpu)?).map(drop)
}

/// The mask's last row starts past 2^32. Its pages are never touched, but for the three flags.
fn distant_rows() -> Result<()> {
    const STRIDE: usize = (1 << 31) + 4;
    let mut flags = vec![0u8; 2 * STRIDE + 4];
    for row in 0..3 {
        flags[row * STRIDE + row] = 1;
    }
    let flags = Tensor::from_vec(flags, 2 * STRIDE + 4, &Device::Cpu)?;
    let op = Softmax::new().keep_where(&flags.unfold(0, 4, STRIDE)?);
    let got = Tensor::ones((3, 4), DType::F32, &Device::Cpu)?.apply_op1(op)?;
    if got.to_vec2::<f32>()? != [[1., 0., 0., 0.], [0., 1., 0., 0.], [0., 0., 1., 0.]] {
        bail!("wrong probabilities");
    }
    Ok(())
}

/// `probe` must pass, and once each `(right, wrong)` is replaced it must fail with one of `causes`.
#[track_caller]
fn assert_caught((probe, program): Probe, edits: &[(&str, &str)], causes: &[&str]) {
    with_metal_emulator(probe).unwrap();
    let text = source::text(program);
    for (right, _) in edits {
        assert_eq!(text.matches(right).count(), 1, "occurrences of {right}");
    }
    let edits = edits
        .iter()
        .map(|&(right, wrong)| (right.into(), wrong.into()))
        .collect();
    let library = Box::leak(Box::new(Library {
        edits,
        ..Library::default()
    }));
    let error = with_library(library, probe).expect_err("the bug was missed");
    let error = error.to_string();
    assert!(causes.iter().any(|cause| error.contains(cause)), "{error}");
}

const BARRIER: &str = "threadgroup_barrier(mem_flags::mem_threadgroup);";
/// Which one it is depends on the order of the threads.
const RACE: &[&str] = &["a race in threadgroup memory", "nobody has written"];

#[test]
fn catches_each_removed_barrier() {
    // The softmax has only the one that all walks share.
    assert_caught(MASKED_SOFTMAX, &[(BARRIER, "")], RACE);

    // Without a barrier between atomics, threads read different counts and part ways.
    let causes = [RACE, &["wait at lines", "wrong ids"]].concat();
    for program in PROGRAMS {
        let body = program.metal[1];
        for (at, _) in body.match_indices(BARRIER) {
            let mut probes = [TOP_K, TOP_P].into_iter();
            let probe = probes.find(|probe| probe.1.metal[1] == body);
            let edit = (&body[at..], &body[at + BARRIER.len()..]);
            assert_caught(probe.expect("a barrier is not probed"), &[edit], &causes);
        }
    }
}

#[test]
fn catches_a_barrier_that_orders_the_wrong_memory() {
    let edit = ("mem_threadgroup);\n    state", "mem_device);\n    state");
    assert_caught(MASKED_SOFTMAX, &[edit], RACE);
}

#[test]
fn catches_a_shuffle_that_some_lanes_skip() {
    let right = "state = op.merge(state, shuffle_state(";
    let wrong = format!("if (group.rank < lane_mask) {right}");
    assert_caught(MASKED_SOFTMAX, &[(right, &wrong)], &["lanes of a SIMD"]);
}

#[test]
fn catches_a_max_that_starts_at_zero() {
    let edit = ("float maximum = -INF;", "float maximum = 0.0f;");
    assert_caught(MASKED_SOFTMAX, &[edit], &["wrong probabilities"]);
}

#[test]
fn catches_swapped_buffers() {
    let edits = [
        ("keep_buffer [[buffer(8)]]", "keep_buffer [[buffer(9)]]"),
        ("drop_buffer [[buffer(9)]]", "drop_buffer [[buffer(8)]]"),
    ];
    assert_caught(MASKED_SOFTMAX, &edits, &["wrong probabilities"]);
}

#[test]
fn catches_swapped_fields() {
    let edit = ("long left;\n    long right;", "long right;\n    long left;");
    assert_caught(MASKED_SOFTMAX, &[edit], &["the host disagrees"]);
}

#[test]
fn catches_an_offset_of_32_bits() {
    let edit = ("long offsets[STRIDED];", "uint offsets[STRIDED];");
    assert_caught(DISTANT_ROWS, &[edit], &["wrong probabilities"]);
}

#[test]
fn catches_a_read_past_the_end() {
    let right = "map.is_valid(e + i) ? get(map.col(e + i)) : padding";
    let wrong = "get(map.col(e + i)) + 0.0f * padding";
    assert_caught(MASKED_SOFTMAX, &[(right, wrong)], &["a read outside"]);
}

#[test]
fn catches_a_misaligned_vector() {
    let right = "return reinterpret_cast<device float4*>(buffer)";
    let wrong = "return reinterpret_cast<device float4*>(buffer + 4)";
    assert_caught(MASKED_SOFTMAX, &[(right, wrong)], &["misaligned"]);
}

#[test]
fn catches_a_wrong_address_space() {
    let edit = ("device float* factors", "thread float* factors");
    assert_caught(MEAN_LOSS, &[edit], &["cannot initialize"]);
}

/// What Metal 3.0 forbids, and C++ cannot be made to.
fn offence(line: &str) -> Option<&'static str> {
    let code = line.split("//").next().unwrap_or(line);
    let in_space = |text: &str| {
        let spaces = ["device ", "constant ", "thread ", "threadgroup "];
        spaces.iter().any(|space| text.contains(space))
    };
    let mut declarators = code.match_indices(['*', '&']).filter_map(|(at, _)| {
        let ends_type = code[..at].ends_with(|c: char| c.is_alphanumeric() || c == '>');
        code[..at]
            .rsplit(['(', ',', '{'])
            .next()
            .filter(|_| ends_type)
    });
    let is_global = code.starts_with("const") || code.contains("static ");
    if !declarators.all(in_space) {
        Some("a pointer or reference with no address space")
    } else if is_global && !code.contains("constant ") {
        Some("a global outside the constant address space")
    } else if code.contains("struct ") && code.contains(" : ") {
        Some("a derived class")
    } else if code.contains("](") || code.contains("] {") {
        Some("a lambda")
    } else {
        None
    }
}

#[test]
fn the_kernels_keep_to_the_language() {
    for line in PROGRAMS
        .iter()
        .map(|program| source::text(program))
        .collect::<String>()
        .lines()
    {
        assert_eq!(offence(line), None, "{line}");
    }
    for line in [
        "void f(device float* a, float* b) {",
        "void f(const Row<1>& row) {",
        "constexpr int LANES = 32;",
        "struct Softmax : Scores {",
        "each([&](int e) { sum += e; });",
    ] {
        assert!(offence(line).is_some(), "{line}");
    }
}
