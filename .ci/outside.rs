//! A project outside the checkout that depends on the crate, as a user's would.

use candle_core::{Device, Result, Tensor};

fn main() -> Result<()> {
    let device = Device::cuda_if_available(0)?;
    let logits = Tensor::new(&[[1f32, 2., 3.], [3., 2., 1.]], &device)?;
    let targets = Tensor::new(&[2u32, 0], &device)?;
    let loss = candle_fused::cross_entropy(&logits, &targets)?.to_scalar::<f32>()?;
    assert!((loss - 0.407606).abs() < 1e-5, "the loss is {loss}");
    println!("loss {loss} on {device:?}");
    Ok(())
}
