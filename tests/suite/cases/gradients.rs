//! Gradients by way of `backward()`, as a user gets them.

use anyhow::Result;
use candle_core::DType::{F32, U32};
use candle_core::{Module, Tensor, Var};
use candle_fused::{
    CrossEntropy, Softmax, cross_entropy, log_softmax, log_sum_exp, masked_softmax, moments,
    softmax_last_dim,
};

use super::three_rows;
use crate::harness::{Array, Backend, Draw, gradient_of};

on_every_backend!(
    no_gradient_stops_silently,
    logits_survive_their_gradient,
    a_broadcast_variable_gets_the_sum,
    a_chain_of_ops_agrees_with_candle,
);

fn no_gradient_stops_silently(b: &Backend) -> Result<()> {
    let (xs, zeros) = (b.tensor(&[2], &[0., 1.], F32)?, b.full(&[2], 0., F32)?);
    let first = [0.196612, -0.196612];
    b.known(&first, &|| {
        gradient_of(&xs, &|xs| softmax_last_dim(xs)?.get(0))
    })?;
    b.known(&first, &|| {
        gradient_of(&xs, &|xs| Softmax::new().forward(xs)?.get(0))
    })?;
    b.known(&first, &|| {
        gradient_of(&xs, &|xs| masked_softmax(xs, &zeros)?.get(0))
    })?;
    b.known(&first, &|| {
        gradient_of(&xs, &|mask| masked_softmax(&zeros, mask)?.get(0))
    })?;
    b.known(&[0.731059, -0.731059], &|| {
        gradient_of(&xs, &|xs| log_softmax(xs, 0)?.get(0))
    })?;
    b.known(&[0.268941, 0.731059], &|| {
        gradient_of(&xs, &|xs| log_sum_exp(xs, 0))
    })?;
    b.known(&[0.5, 0.5], &|| {
        gradient_of(&xs, &|xs| Ok(moments(xs, 0)?.0))
    })?;
    b.known(&[-0.5, 0.5], &|| {
        gradient_of(&xs, &|xs| Ok(moments(xs, 0)?.1))
    })?;
    let own_guess = |xs: &Tensor| cross_entropy(xs, &xs.argmax(0)?);
    b.known(&[0.268941, -0.268941], &|| gradient_of(&xs, &own_guess))?;
    // One tensor as both arguments, and a `u8` mask that descends from a variable.
    b.known(&[0.209987, -0.209987], &|| {
        gradient_of(&xs, &|xs| masked_softmax(xs, xs)?.get(0))
    })?;
    b.known(&first, &|| {
        gradient_of(&xs, &|xs| {
            xs.apply_op1(Softmax::new().keep_where(&xs.ge(xs)?))?.get(0)
        })
    })
}

fn logits_survive_their_gradient(b: &Backend) -> Result<()> {
    let (logits, ids) = three_rows(b)?;
    let (before, logits) = (Array::read(&logits)?.values, Var::from_tensor(&logits)?);
    let answer = [
        0.045015, 0.122364, -0.167380, 0., 0., 0., -0.078103, 0.057098, 0.021005,
    ];
    b.known(&answer, &|| {
        gradient_of(&logits, &|logits| cross_entropy(logits, &ids))
    })?;
    b.known(&answer, &|| {
        Ok(CrossEntropy::new().loss_and_grad(&logits, &ids)?.1)
    })?;
    b.known_exactly(&before, &|| Ok(logits.as_tensor().clone()))
}

fn a_broadcast_variable_gets_the_sum(b: &Backend) -> Result<()> {
    let xs = b.tensor(&[2], &[0., 1.], F32)?;
    let thrice = |xs: &Tensor| xs.broadcast_as((3, 2));
    b.known(&[0.806824, 2.193176], &|| {
        gradient_of(&xs, &|xs| log_sum_exp(&thrice(xs)?, 1))
    })?;
    b.known(&[0.268941, 0.731059], &|| {
        gradient_of(&xs, &|xs| log_sum_exp(&thrice(xs)?, (0, 1)))
    })?;
    let first = |xs: &Tensor| candle_fused::softmax_all(&thrice(xs)?)?.narrow(1, 0, 1);
    b.known(&[0.196612, -0.196612], &|| gradient_of(&xs, &first))
}

fn a_chain_of_ops_agrees_with_candle(b: &Backend) -> Result<()> {
    let (values, ids) = (
        Draw::new(b, 0).normal(&[4, 6], 1.0),
        Array::new(&[4], vec![0., 5., 2., 2.]),
    );
    let cpu = candle_core::Device::Cpu;
    let host_ids = ids.to_tensor(U32, &cpu)?;
    let answer = gradient_of(&values.to_tensor(F32, &cpu)?, &|xs| {
        let centred = xs.broadcast_sub(&xs.mean_keepdim(0)?)?;
        let normed = centred.broadcast_div(&centred.sqr()?.mean_keepdim(0)?.sqrt()?)?;
        let mixed = (candle_nn::ops::softmax(&normed, 1)? + xs)?;
        candle_nn::loss::cross_entropy(&mixed, &host_ids)
    })?;
    let (xs, ids) = (
        values.to_tensor(F32, &b.device)?,
        ids.to_tensor(U32, &b.device)?,
    );
    let fused = |xs: &Tensor| {
        let (mean, variance) = moments(xs, 0)?;
        let normed = xs.broadcast_sub(&mean)?.broadcast_div(&variance.sqrt()?)?;
        cross_entropy(&(softmax_last_dim(&normed)? + xs)?, &ids)
    };
    b.known(&Array::read(&answer)?.values, &|| gradient_of(&xs, &fused))
}

/// The CPU takes a softmax's gradient from the saved result, wherever that is safe.
mod from_the_result {
    use anyhow::{Result, ensure};
    use candle_core::CustomOp1;
    use candle_core::DType::{BF16, F16, F32, F64};
    use candle_fused::{Softmax, softmax_last_dim};

    use crate::harness::{Array, Backend, Draw, INF, Input, NAN, gradient_of};
    use crate::ops::SoftmaxCase;

    on_backends!(
        [cpu],
        Shared,
        [
            a_confident_row_of_halves_keeps_its_gradient,
            rounding_errors_that_line_up,
            probabilities_that_underflow_in_f16,
            garbage_among_rows_that_lie_side_by_side,
            garbage_in_one_row_changes_no_bit_of_the_others,
            a_probability_of_zero_may_be_kept_or_dropped,
            a_huge_upstream_does_not_reach_a_dropped_position,
            a_stand_in_for_the_result_is_not_read,
        ]
    );

    fn case(xs: Input, upstream: Array) -> SoftmaxCase {
        SoftmaxCase {
            upstream: Some(Input::new(upstream, xs.dtype)),
            ..SoftmaxCase::new(xs)
        }
    }

    /// The first probability, 0.9982, is saved as 1.
    fn a_confident_row_of_halves_keeps_its_gradient(b: &Backend) -> Result<()> {
        let xs = b.tensor(&[3], &[0., -7., -7.], BF16)?;
        b.known_within(1e-2, 0., &[1.8171e-3, -9.0857e-4, -9.0857e-4], &|| {
            gradient_of(&xs, &|xs| softmax_last_dim(xs)?.get(0))
        })
    }

    /// Two long tails cancel in `Σ p · g`, but their rounding errors do not, and a peak magnifies them.
    fn rounding_errors_that_line_up(b: &Backend) -> Result<()> {
        for width in [100_001, 300_001] {
            let (dims, lower) = ([4, width], -0.5f64);
            let pattern = |peak: fn(usize) -> f64, tails: [f64; 2]| {
                Array::from_fn(&dims, |i| match i % dims[1] {
                    0 => peak(i / dims[1]),
                    col => tails[col % 2],
                })
            };
            let xs = pattern(|row| 11.5 + row as f64 / 4., [0., lower]);
            let upstream = pattern(|_| 0., [lower.exp(), -1.]);
            b.check(&case(Input::new(xs, BF16), upstream))?;
        }
        Ok(())
    }

    /// The tail is saved with few digits or as 0, and the upstream gradient makes it count.
    fn probabilities_that_underflow_in_f16(b: &Backend) -> Result<()> {
        for width in [9, 100, 8000] {
            for (tail, upstream) in [(-12., 1.), (-16., 100.), (-17.5, 1.), (-17.5, 6e4)] {
                for (dims, dim) in [([3, width], 1), ([width, 19], 0)] {
                    let is_peak = |i: usize| [i / dims[1], i % dims[1]][dim] == 0;
                    let pattern = |peak, tail| {
                        Array::from_fn(&dims, |i| if is_peak(i) { peak } else { tail })
                    };
                    let xs = Input::new(pattern(0., tail), F16);
                    let dim = Some(dim);
                    b.check(&SoftmaxCase {
                        dim,
                        ..case(xs, pattern(0.01, upstream))
                    })?;
                }
            }
        }
        Ok(())
    }

    /// The last vector of a line overlaps the one before it, and either may need the input again.
    fn garbage_among_rows_that_lie_side_by_side(b: &Backend) -> Result<()> {
        let draw = &mut Draw::new(b, 0);
        for (width, rows) in [(5, 9), (70, 17), (300, 37), (3, 2051)] {
            for dtype in [F32, BF16, F16, F64] {
                let dims = [3, width, rows];
                let [mut xs, mut upstream] = [(); 2].map(|()| draw.normal(&dims, 2.0));
                for (line, row) in [0, rows - 7, rows - 1].into_iter().enumerate() {
                    let at = (line * width + 1) * rows + row;
                    (xs.values[at], upstream.values[at]) = (-INF, NAN);
                }
                b.check(&SoftmaxCase {
                    dim: Some(1),
                    ..case(Input::new(xs, dtype), upstream)
                })?;
            }
        }
        Ok(())
    }

    /// NaN upstream spoils the first row, where a probability underflows, and not the second.
    fn a_probability_of_zero_may_be_kept_or_dropped(b: &Backend) -> Result<()> {
        let draw = &mut Draw::new(b, 0);
        for width in [40, 20_001, 300_001] {
            for dtype in [F32, BF16, F64] {
                let [mut xs, mut upstream] = [(); 2].map(|()| draw.normal(&[3, width], 1.0));
                for (at, x, g) in [(5, -1e4, NAN), (6, -INF, 1.), (2 * width - 1, -INF, NAN)] {
                    (xs.values[at], upstream.values[at]) = (x, g);
                }
                b.check(&case(Input::new(xs, dtype), upstream))?;
            }
        }
        Ok(())
    }

    /// Dense rows are taken in runs, and one that needs its input again is then done alone.
    fn garbage_in_one_row_changes_no_bit_of_the_others(b: &Backend) -> Result<()> {
        let (draw, width) = (&mut Draw::new(b, 0), 83);
        for dtype in [F32, BF16, F16] {
            let [mut xs, mut upstream] = [(); 2].map(|()| draw.normal(&[9, width], 3.0));
            xs.values[4 * width] = -INF;
            let (xs, mut others) = (xs.to_tensor(dtype, &b.device)?, vec![]);
            for garbage in [1., NAN] {
                upstream.values[4 * width] = garbage;
                let upstream = upstream.to_tensor(dtype, &b.device)?;
                let gradient = gradient_of(&xs, &|xs| softmax_last_dim(xs)? * &upstream)?;
                let mut values = Array::read(&gradient)?.values;
                ensure!(values.drain(4 * width..5 * width).all(f64::is_finite));
                others.push(values);
            }
            ensure!(others[0] == others[1], "in {dtype:?}");
        }
        Ok(())
    }

    fn a_stand_in_for_the_result_is_not_read(b: &Backend) -> Result<()> {
        let (xs, upstream) = (
            b.tensor(&[2], &[0., 1.], F32)?,
            b.tensor(&[2], &[1., 0.], F32)?,
        );
        for stand_in in [&xs, &upstream, &b.full(&[], 0., F32)?] {
            b.known(&[0.196612, -0.196612], &|| {
                let gradient = CustomOp1::bwd(&Softmax::new(), &xs, stand_in, &upstream)?;
                Ok(gradient.expect("a softmax has a gradient"))
            })?;
        }
        Ok(())
    }

    fn a_huge_upstream_does_not_reach_a_dropped_position(b: &Backend) -> Result<()> {
        let upstream = Array::new(&[2], vec![-3e38, 3e38]);
        b.check(&case(Input::of(&[2], &[0., -INF], F32), upstream))
    }
}
