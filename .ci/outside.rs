//! A project outside the checkout that depends on both crates, as a user's would.

use candle_core::{Device, Result, Tensor, Var};

fn main() -> Result<()> {
    let device = Device::cuda_if_available(0)?;
    let logits = Tensor::new(&[[1f32, 2., 3.], [3., 2., 1.]], &device)?;
    let targets = Tensor::new(&[2u32, 0], &device)?;
    let loss = candle_fused::cross_entropy(&logits, &targets)?.to_scalar::<f32>()?;
    assert!((loss - 0.407606).abs() < 1e-5, "the loss is {loss}");

    // Stock candle-nn has no gradient here.
    let logits = Var::from_tensor(&logits)?;
    let gradients = candle_nn::ops::softmax_last_dim(&logits)?.backward()?;
    assert!(gradients.get(&logits).is_some());
    println!("loss {loss} on {device:?}");
    Ok(())
}
