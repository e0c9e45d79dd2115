//! The public suite sees only this CPU's best instruction set, and however many threads there are.
//! These tests hold the other sets, and other numbers of threads, to the same answers.

use candle_core::{DType, Device, Result, Tensor, Var};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::cpu::simd::{LANE_LIMIT, MAX_LANES};
use crate::cpu::tuning::{KEPT_BYTES, KEPT_ROW};
use crate::{CrossEntropy, LogProbs, Moments, Reduction, Softmax, log_sum_exp};

/// Values that every float dtype holds exactly.
fn random(dims: &[usize], seed: u64) -> Result<Tensor> {
    let mut rng = StdRng::seed_from_u64(seed);
    let values = (0..dims.iter().product()).map(|_| f64::from(rng.random_range(-127..128)) / 16.);
    Tensor::from_iter(values, &Device::Cpu)?.reshape(dims)
}

/// What each kernel gives for a matrix, forward and backward.
fn results(dims: [usize; 2], transposed: bool, dtype: DType) -> Result<Vec<Vec<f64>>> {
    let [rows, cols] = dims;
    let stored = if transposed { [cols, rows] } else { dims };
    let var = Var::from_tensor(&random(&stored, 1)?.to_dtype(dtype)?)?;
    let x = var.transpose(0, usize::from(transposed))?;
    let bias = random(&[cols], 2)?.to_dtype(dtype)?;
    let ids = Tensor::from_iter((0..rows).map(|row| (row * 7 % cols) as u32), &Device::Cpu)?;

    let masked = Softmax::new().softcap(5.).window(9000, 20);
    let masked = masked.keep_where(&random(&dims, 3)?.gt(-4.)?);
    let loss = CrossEntropy::new().label_smoothing(0.1).z_loss(0.01);
    let mut all = vec![
        x.apply_op1(Softmax::new())?,
        x.apply_op1(Softmax::new().dim(0))?,
        x.apply_op1(Softmax::new().log())?,
        x.apply_op2(&bias, masked)?,
        x.apply_op2(&ids, CrossEntropy::new().reduction(Reduction::None))?,
        x.apply_op2(&ids, loss)?,
        x.apply_op1(Moments::new(1))?,
        x.apply_op1(Moments::new(0))?,
        log_sum_exp(&x, (0, 1))?,
    ];
    for result in all.clone() {
        let grad_out = random(result.dims(), 4)?.to_dtype(result.dtype())?;
        let gradients = (result * grad_out)?.backward()?;
        all.push(gradients.get(&var).expect("it is differentiable").clone());
    }
    let served = LogProbs::new().tokens(&ids).top_k(3).compute(&x)?;
    all.push(served.entropy);
    all.extend(
        [served.token_ranks, served.top_ids, served.top_logprobs]
            .into_iter()
            .flatten(),
    );

    let values = |result: &Tensor| result.to_dtype(DType::F64)?.flatten_all()?.to_vec1();
    all.iter().map(values).collect()
}

#[test]
fn every_instruction_set_agrees_with_the_best() -> Result<()> {
    let shapes = [[37, 3], [19, 21], [16, 64], [35, 301], [3, 9001]];
    let dtypes = [
        (DType::F64, 1e-12),
        (DType::F32, 1e-5),
        (DType::F16, 1e-3),
        (DType::BF16, 8e-3),
    ];
    for (dims, transposed) in shapes
        .into_iter()
        .flat_map(|dims| [(dims, false), (dims, true)])
    {
        LANE_LIMIT.set(MAX_LANES);
        let expected = results(dims, transposed, DType::F64)?;
        for (lanes, (dtype, tolerance)) in
            [16, 8, 1].into_iter().flat_map(|n| dtypes.map(|d| (n, d)))
        {
            LANE_LIMIT.set(lanes);
            let got = results(dims, transposed, dtype)?;
            for (result, (got, expected)) in got.iter().zip(&expected).enumerate() {
                let largest = expected.iter().fold(0., |max, value| value.abs().max(max));
                for (got, expected) in got.iter().zip(expected) {
                    assert!(
                        (got - expected).abs() <= tolerance * largest,
                        "result {result} of {dtype:?} {dims:?}, transposed: {transposed}, {lanes} lanes: \
                         got {got}, expected {expected}"
                    );
                }
            }
        }
    }
    Ok(())
}

/// With fewer lanes, more of the tail is added to the lane that has the peak.
#[test]
fn no_instruction_set_loses_a_long_tail() -> Result<()> {
    for (lanes, width) in [(16, KEPT_BYTES / 4), (8, KEPT_ROW), (1, KEPT_ROW)] {
        let xs = (0..width).map(|col| if col == 0 { 0f32 } else { -23. });
        let xs = Tensor::from_iter(xs, &Device::Cpu)?;
        let expected = 1. / (1. + (width - 1) as f64 * (-23f64).exp());
        LANE_LIMIT.set(lanes);
        let peak: f32 = xs.apply_op1(Softmax::new())?.get(0)?.to_scalar()?;
        assert!(
            (f64::from(peak) - expected).abs() < 1e-6,
            "{lanes} lanes: {peak}"
        );
    }
    Ok(())
}

#[test]
fn the_number_of_threads_changes_no_bit() -> Result<()> {
    for (dims, transposed) in [
        ([1, 400_003], false),
        ([5, 90_001], false),
        ([130, 3001], true),
        ([30_000, 9], false),
    ] {
        let run = |threads| {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
            let pool = pool.expect("threads can be started");
            pool.install(|| results(dims, transposed, DType::F32))
        };
        let alone = run(1)?;
        for threads in [2, 3] {
            assert!(run(threads)? == alone, "{dims:?} on {threads} threads");
        }
    }
    Ok(())
}
