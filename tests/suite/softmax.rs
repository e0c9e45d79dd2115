//! The options of `Softmax`, one at a time against written answers, and then in every combination.

use anyhow::Result;
use candle_core::DType::{BF16, F16, F32, U8, U32};
use candle_core::{D, Module};
use candle_fused::Softmax;

use crate::harness::{Array, Backend, Draw, Failures, INF, Input, NAN};
use crate::ops::SoftmaxCase;

on_every_backend!(
    scale_comes_before_the_cap,
    queries_stand_at_the_end_of_the_keys,
    windows,
    key_lengths_stand_for_the_keys,
    alibi_goes_by_head,
    sinks_join_the_normaliser,
    a_setter_replaces_its_value,
    one_op_serves_many_shapes,
    every_combination_of_options,
    attention_at_a_real_size,
    a_long_tail_beside_a_peak,
);

const THIRD: f64 = 1. / 3.;

fn scale_comes_before_the_cap(b: &Backend) -> Result<()> {
    let (xs, mask) = (
        b.tensor(&[2], &[0., 4.], F32)?,
        b.tensor(&[2], &[0., 1.], F32)?,
    );
    b.known(&[0.119203, 0.880797], &|| {
        xs.apply_op1(Softmax::new().scale(0.5))
    })?;
    // The scores are 0 and 2·tanh(1) + 1.
    b.known(&[0.074248, 0.925752], &|| {
        xs.apply_op2(&mask, Softmax::new().scale(0.5).softcap(2.))
    })
}

fn queries_stand_at_the_end_of_the_keys(b: &Backend) -> Result<()> {
    let causal = Softmax::new().causal();
    let (cached, overlong) = (b.full(&[2, 3], 0., F32)?, b.full(&[3, 2], 0., F32)?);
    b.known(&[0.5, 0.5, 0., THIRD, THIRD, THIRD], &|| {
        causal.forward(&cached)
    })?;
    // With no dim for them, there is one query.
    b.known(&[0., 0.5, 0.5], &|| {
        causal.clone().window(1, 0).forward(&cached.get(0)?)
    })?;
    b.known(&[0., 0., 1., 0., 0.5, 0.5], &|| causal.forward(&overlong))
}

fn windows(b: &Backend) -> Result<()> {
    let xs = b.full(&[3, 3], 0., F32)?;
    let window = |left, right| Softmax::new().window(left, right);
    b.known(&[1., 0., 0., 0.5, 0.5, 0., 0., 0.5, 0.5], &|| {
        window(1, 0).forward(&xs)
    })?;
    b.known(&[0.5, 0.5, 0., 0., 0.5, 0.5, 0., 0., 1.], &|| {
        window(0, 1).forward(&xs)
    })?;
    b.known(&[1., 0., 0., 0., 1., 0., 0., 0., 1.], &|| {
        window(0, 1).causal().forward(&xs)
    })?;
    b.known(&[THIRD; 9], &|| window(usize::MAX, usize::MAX).forward(&xs))
}

fn key_lengths_stand_for_the_keys(b: &Backend) -> Result<()> {
    let (xs, lengths) = (
        b.full(&[3, 2, 3], 0., F32)?,
        b.tensor(&[3], &[2., 0., 99.], U32)?,
    );
    let op = Softmax::new().key_lengths(&lengths);
    b.known(
        &[[0.5, 0.5, 0., 0.5, 0.5, 0.], [0.; 6], [THIRD; 6]].concat(),
        &|| op.forward(&xs),
    )?;
    let causal = [
        [1., 0., 0., 0.5, 0.5, 0.],
        [0.; 6],
        [0.5, 0.5, 0., THIRD, THIRD, THIRD],
    ];
    b.known(&causal.concat(), &|| op.clone().causal().forward(&xs))
}

fn alibi_goes_by_head(b: &Backend) -> Result<()> {
    let (xs, slopes) = (
        b.full(&[4, 2, 2], 0., F32)?,
        b.tensor(&[2], &[1., 0.], F16)?,
    );
    let sloped = [0.731059, 0.268941, 0.268941, 0.731059];
    b.known(&[sloped, [0.5; 4], sloped, [0.5; 4]].concat(), &|| {
        Softmax::new().alibi(&slopes).forward(&xs)
    })
}

fn sinks_join_the_normaliser(b: &Backend) -> Result<()> {
    let xs = b.tensor(&[2], &[0., -INF], F32)?.broadcast_as((5, 1, 2))?;
    let sinks = b.tensor(&[5], &[0., 1., -INF, INF, NAN], F32)?;
    // A sink is neither scaled nor capped.
    let op = Softmax::new().sinks(&sinks).scale(3.).softcap(0.5);
    b.known(&[0.5, 0., 0.268941, 0., 1., 0., NAN, 0., NAN, 0.], &|| {
        op.forward(&xs)
    })?;

    // Slopes and sinks need not agree on the number of heads.
    let draw = &mut Draw::new(b, 0);
    let case = SoftmaxCase {
        alibi: Some(Input::of(&[2], &[0.5, 0.1], F32)),
        sinks: Some(Input::of(&[3], &[-1., 0., 2.], BF16)),
        ..SoftmaxCase::new(draw.normal_input(&[2, 6, 3, 5], 1.0, F32))
    };
    b.check(&case.with_gradient(draw))
}

fn a_setter_replaces_its_value(b: &Backend) -> Result<()> {
    let (xs, none, all) = (
        b.tensor(&[1, 2], &[0., 1.], F32)?,
        b.full(&[2], 0., U8)?,
        b.full(&[2], 1., U8)?,
    );
    let first = Softmax::new()
        .dim(7)
        .scale(-1.)
        .window(0, 0)
        .keep_where(&none)
        .drop_where(&all)
        .output_dtype(U8);
    let op = first
        .dim(D::Minus1)
        .scale(1.)
        .window(5, 5)
        .keep_where(&all)
        .drop_where(&none)
        .output_dtype(F32);
    b.known(&[0.268941, 0.731059], &|| op.forward(&xs))
}

fn one_op_serves_many_shapes(b: &Backend) -> Result<()> {
    let op = Softmax::new().dim(D::Minus2);
    for (dims, dtype) in [(&[2, 5][..], F32), (&[3, 4, 1], F16), (&[1, 2, 8, 3], BF16)] {
        let xs = b.full(dims, 1., dtype)?;
        b.known(
            &vec![1. / dims[dims.len() - 2] as f64; xs.elem_count()],
            &|| op.forward(&xs),
        )?;
    }
    Ok(())
}

fn every_combination_of_options(b: &Backend) -> Result<()> {
    let (draw, mut failures) = (&mut Draw::new(b, 0), Failures::default());
    for choice in (0..1 << 12).step_by(b.size(1, 67)) {
        let set = |option: u32| choice >> option & 1 == 1;
        let dtype = draw.one_of(&[F32, F16, BF16]);
        let all = SoftmaxCase::with_every_option(draw, 3, 19, dtype);
        let case = SoftmaxCase {
            log: set(0),
            scale: all.scale.filter(|_| set(1)),
            softcap: all.softcap.filter(|_| set(2)),
            mask: all.mask.filter(|_| set(3)),
            mask_gradient: set(3),
            keep_where: all.keep_where.filter(|_| set(4)),
            drop_where: all.drop_where.filter(|_| set(5)),
            key_lengths: all.key_lengths.filter(|_| set(6)),
            causal: set(7),
            window: all.window.filter(|_| set(8)),
            alibi: all.alibi.filter(|_| set(9)),
            sinks: all.sinks.filter(|_| set(10)),
            output_dtype: set(11).then_some(if dtype == F32 { BF16 } else { F32 }),
            ..all
        };
        failures.note(b.planned().check(&case.with_gradient(draw)));
    }
    failures.finish()
}

fn attention_at_a_real_size(b: &Backend) -> Result<()> {
    let (draw, mut failures) = (&mut Draw::new(b, 0), Failures::default());
    let slopes = Input::new(Array::from_fn(&[4], |h| 0.25f64.powi(h as i32 + 1)), F32);
    for (queries, keys) in [
        (b.size(256, 20), 256),
        (b.size(40, 3), 1031),
        (1, b.size(32_768, 4_100)),
    ] {
        let scaled = SoftmaxCase {
            scale: Some(0.125),
            causal: true,
            ..SoftmaxCase::new(draw.normal_input(&[1, 4, queries, keys], 20.0, BF16))
                .with_gradient(draw)
        };
        failures.note(b.check(&SoftmaxCase {
            window: Some((99, 0)),
            softcap: Some(50.),
            ..scaled.clone()
        }));
        failures.note(b.check(&SoftmaxCase {
            alibi: Some(slopes.clone()),
            ..scaled.clone()
        }));
        failures.note(b.check(&scaled));
    }
    failures.finish()
}

/// Each term of the tail is too small to change a sum that has the peak in it. The widths lie on
/// both sides of the most that the CPU sums as one tile.
fn a_long_tail_beside_a_peak(b: &Backend) -> Result<()> {
    let (draw, most) = (&mut Draw::new(b, 0), b.size(1 << 18, 1 << 12));
    for (width, dtype) in [(most, F32), (most + 1, F32), (most + 1, BF16)] {
        let tail = |i| [-16.75, -19.5, -23.][i / width];
        let xs = Array::from_fn(&[3, width], |i| if i % width == 0 { 0. } else { tail(i) });
        for log in [false, true] {
            let case = SoftmaxCase::new(Input::new(xs.clone(), dtype));
            b.planned()
                .check(&SoftmaxCase { log, ..case }.with_gradient(draw))?;
        }
    }
    Ok(())
}
