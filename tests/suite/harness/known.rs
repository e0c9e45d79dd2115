//! Checks against answers that are written out, and so owe nothing to the reference.

use std::panic::Location;

use anyhow::{Context, Result, ensure};
use candle_core::{Tensor, Var};

use super::{Array, Backend, Want};

type Compute<'a> = &'a dyn Fn() -> candle_core::Result<Tensor>;

impl Backend {
    /// For answers given to six decimals. Zeros must be exact.
    #[track_caller]
    pub fn known(&self, answer: &[f64], compute: Compute) -> Result<()> {
        self.known_within(1e-5, 5e-7, answer, compute)
    }

    #[track_caller]
    pub fn known_exactly(&self, answer: &[f64], compute: Compute) -> Result<()> {
        self.known_within(0.0, 0.0, answer, compute)
    }

    /// A half result may be one unit in the last place further off, unless no error is allowed at all.
    #[track_caller]
    pub fn known_within(
        &self,
        relative: f64,
        absolute: f64,
        answer: &[f64],
        compute: Compute,
    ) -> Result<()> {
        let place = Location::caller();
        let outcome = self.each_strategy(&|_| {
            let got = compute()?;
            ensure!(
                got.elem_count() == answer.len(),
                "got {:?}, want {} values",
                got.dims(),
                answer.len()
            );
            let array = Array::new(got.dims(), answer.to_vec());
            let want = Want::within(array, got.dtype(), relative, absolute);
            want.exact_where(&|i| answer[i] == 0.0 || relative + absolute == 0.0)
                .check(&got)
        });
        outcome.with_context(|| place.to_string())
    }
}

/// The gradient of the sum of `f(xs)`, by way of `backward()`.
pub fn gradient_of(
    xs: &Tensor,
    f: &dyn Fn(&Tensor) -> candle_core::Result<Tensor>,
) -> candle_core::Result<Tensor> {
    let xs = Var::from_tensor(xs)?;
    let gradient = f(&xs)?.backward()?.remove(&xs);
    gradient.ok_or_else(|| candle_core::Error::msg("the gradient stopped"))
}
