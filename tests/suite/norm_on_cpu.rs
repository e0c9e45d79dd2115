//! The edges of the CPU's kernels for contiguous rows, and for the channels last.

use anyhow::Result;
use candle_core::DType::{BF16, F32};

use crate::harness::{Backend, Draw};
use crate::ops::NormCase;
use crate::ops::NormKind::{Group, Layer, Rms};

on_backends!(
    [cpu],
    Shared,
    [
        inputs_and_gradients_whose_products_overflow,
        inputs_and_gradients_whose_products_underflow,
        silu_over_several_tiles,
        channels_that_fit_a_vector,
        channels_that_outgrow_a_tile,
    ]
);

fn check_scaled(b: &Backend, of_input: f64, of_upstream: f64) -> Result<()> {
    [Layer, Rms].into_iter().try_for_each(|kind| {
        let mut case = NormCase::new(&mut Draw::new(b, 0), kind, &[5, 300], 1, F32);
        case.xs = case.xs.with_values(|x| x * of_input);
        case.upstream = case.upstream.map(|it| it.with_values(|g| g * of_upstream));
        b.check(&NormCase { eps: 0., ..case })
    })
}

fn inputs_and_gradients_whose_products_overflow(b: &Backend) -> Result<()> {
    check_scaled(b, 1e16, 1e24)
}

fn inputs_and_gradients_whose_products_underflow(b: &Backend) -> Result<()> {
    check_scaled(b, 1e-15, 1e-31)
}

/// Between the passes, an f32 output keeps the gradient of SiLU's input, and a half does not.
fn silu_over_several_tiles(b: &Backend) -> Result<()> {
    [F32, BF16].into_iter().try_for_each(|dtype| {
        let case = NormCase::new(&mut Draw::new(b, 0), Group(2), &[2, 6, 301], 1, dtype);
        b.check(&case.silu())
    })
}

fn check_channels_last(b: &Backend, dims: &[usize], groups: usize) -> Result<()> {
    let case = NormCase::new(&mut Draw::new(b, 0), Group(groups), dims, 2, F32);
    b.check(&case)?;
    b.check(&case.silu())
}

fn channels_that_fit_a_vector(b: &Backend) -> Result<()> {
    check_channels_last(b, &[3, 21, 6], 2)
}

fn channels_that_outgrow_a_tile(b: &Backend) -> Result<()> {
    // Long groups are walked, and short ones read as columns.
    check_channels_last(b, &[2, 16, 8202], 2)?;
    check_channels_last(b, &[2, 16, 8202], 1367)
}
