//! Each error names the op, what it got and what it takes.

mod arguments;
mod limits;
mod norm;
mod ranges;
mod sampler;
mod second_derivatives;
mod softmax;

use candle_core::{DType, Tensor};

use crate::harness::Backend;

fn zeros(b: &Backend, dims: &[usize], dtype: DType) -> Tensor {
    b.full(dims, 0., dtype).expect("a small tensor")
}
