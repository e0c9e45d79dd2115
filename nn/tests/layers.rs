//! What is replaced gives what Candle's differentiable forms do, gradients included.

use candle_core::DType::{BF16, F32};
use candle_core::{Device, Module, ModuleT, Result, Tensor, Var};
use candle_fused_nn as fused;
use candle_nn::{BatchNormConfig, VarBuilder, VarMap};

fn device() -> Result<Device> {
    match () {
        () if cfg!(feature = "cuda") => Device::new_cuda(0),
        () if cfg!(feature = "metal") => Device::new_metal(0),
        () => Ok(Device::Cpu),
    }
}

/// Irregular values that are the same in each run.
fn values(dims: &[usize], phase: f32, device: &Device) -> Result<Tensor> {
    let count = dims.iter().product();
    let values = (0..count).map(|i| 2. * (phase + (i * i) as f32 * 0.37).sin());
    Tensor::from_iter(values, device)?.reshape(dims)
}

#[track_caller]
fn assert_close(got: &Tensor, want: &Tensor) -> Result<()> {
    assert_eq!((got.dims(), got.dtype()), (want.dims(), want.dtype()));
    let norm = |xs: &Tensor| xs.sqr()?.sum_all()?.sqrt()?.to_scalar::<f32>();
    let (error, size) = (norm(&(got - want)?)?, norm(want)?);
    assert!(size > 0. && error <= 1e-4 * size, "got {got}, want {want}");
    Ok(())
}

type Function<'a> = &'a dyn Fn(&[Tensor]) -> Result<Tensor>;

#[track_caller]
fn assert_agree(
    device: &Device,
    shapes: &[&[usize]],
    ours: Function,
    candles: Function,
) -> Result<()> {
    let mut inputs = vec![];
    for (phase, dims) in shapes.iter().enumerate() {
        inputs.push(Var::from_tensor(&values(dims, phase as f32, device)?)?.into_inner());
    }
    let (got, want) = (ours(&inputs)?, candles(&inputs)?);
    assert_close(&got, &want)?;
    let upstream = values(want.dims(), 9., device)?;
    let (got, want) = (
        (got * &upstream)?.backward()?,
        (want * &upstream)?.backward()?,
    );
    for input in &inputs {
        assert_close(
            got.get(input).expect("a gradient was lost"),
            want.get(input).expect("Candle's"),
        )?;
    }
    Ok(())
}

#[test]
fn the_softmax_and_the_loss() -> Result<()> {
    use candle_nn::ops::{log_softmax, softmax};
    let (device, shape): (_, &[&[usize]]) = (&device()?, &[&[3, 5]]);
    assert_agree(
        device,
        shape,
        &|x| fused::ops::softmax_last_dim(&x[0]),
        &|x| softmax(&x[0], 1),
    )?;
    assert_agree(
        device,
        shape,
        &|x| fused::ops::softmax::<usize>(&x[0], 0),
        &|x| softmax(&x[0], 0),
    )?;
    assert_agree(
        device,
        shape,
        &|x| fused::ops::log_softmax(&x[0], 0),
        &|x| log_softmax(&x[0], 0),
    )?;
    let ids = Tensor::new(&[4u32, 0, 2], device)?;
    let loss = |logits: &Tensor| fused::loss::cross_entropy(logits, &ids);
    assert_agree(device, shape, &|x| loss(&x[0]), &|x| {
        candle_nn::loss::cross_entropy(&x[0], &ids)
    })?;
    assert_eq!(
        loss(&values(&[3, 5], 0., device)?.to_dtype(BF16)?)?.dtype(),
        BF16
    );
    Ok(())
}

#[test]
fn layer_norms_take_any_parameters_that_broadcast() -> Result<()> {
    use candle_nn::ops::{layer_norm_slow, rms_norm_slow};
    let device = &device()?;
    let shapes: [&[usize]; 5] = [&[6], &[3, 6], &[1], &[3, 1], &[2, 1, 1, 6]];
    for weight in shapes {
        let rms = |x: &[Tensor]| fused::RmsNorm::new(x[1].clone(), 1e-3).forward(&x[0]);
        assert_agree(device, &[&[2, 3, 6], weight], &rms, &|x| {
            rms_norm_slow(&x[0], &x[1], 1e-3)
        })?;
        for bias in shapes {
            let layer = |x: &[Tensor]| {
                fused::LayerNorm::new(x[1].clone(), x[2].clone(), 1e-3).forward(&x[0])
            };
            assert_agree(device, &[&[2, 3, 6], weight, bias], &layer, &|x| {
                layer_norm_slow(&x[0], &x[1], &x[2], 1e-3)
            })?;
        }
    }
    Ok(())
}

#[test]
fn group_norm() -> Result<()> {
    assert_agree(
        &device()?,
        &[&[2, 6, 3, 2], &[6], &[1, 6, 1, 1]],
        &|x| fused::GroupNorm::new(x[1].clone(), x[2].clone(), 6, 3, 1e-5)?.forward(&x[0]),
        &|x| candle_nn::GroupNorm::new(x[1].clone(), x[2].clone(), 6, 3, 1e-5)?.forward(&x[0]),
    )
}

#[test]
fn batch_norm_trains_and_infers_as_candle_does() -> Result<()> {
    let device = &device()?;
    for (affine, remove_mean) in [(true, true), (false, true), (true, false)] {
        let config = BatchNormConfig {
            affine,
            remove_mean,
            momentum: 0.3,
            ..Default::default()
        };
        let maps = [VarMap::new(), VarMap::new()];
        let [first, second] = maps
            .each_ref()
            .map(|map| VarBuilder::from_varmap(map, F32, device));
        let (ours, candles) = (
            fused::batch_norm(4, config, first)?,
            candle_nn::batch_norm(4, config, second)?,
        );
        for train in [true, true, false] {
            assert_agree(
                device,
                &[&[3, 4, 5]],
                &|x| ours.forward_t(&x[0], train),
                &|x| candles.forward_t(&x[0], train),
            )?;
        }
        // A training step before `backward()` leaves the gradient of an earlier inference alone.
        let both = |layer: &dyn ModuleT, xs: &Tensor| {
            layer.forward_t(xs, false)? + layer.forward_t(xs, true)?
        };
        assert_agree(device, &[&[3, 4, 5]], &|x| both(&ours, &x[0]), &|x| {
            both(&candles, &x[0])
        })?;

        let [saved, wanted] = maps
            .each_ref()
            .map(|map| map.data().lock().unwrap().clone());
        assert_eq!(saved.len(), wanted.len());
        for (name, want) in wanted {
            assert_close(&(saved[&name].as_tensor() + 1.)?, &(want.as_tensor() + 1.)?)?;
        }
    }
    Ok(())
}

#[test]
fn running_statistics() -> Result<()> {
    let device = &device()?;
    let layer = fused::batch_norm(
        1,
        1e-5,
        VarBuilder::from_varmap(&VarMap::new(), F32, device),
    )?;
    layer.forward_train(&Tensor::new(&[[1f32], [2.], [6.]], device)?)?;
    let alone = layer.forward_train(&Tensor::new(&[[1f32]], device)?);
    assert!(alone.is_err_and(|error| error.to_string().contains("more than one value")));
    assert_close(layer.running_mean(), &Tensor::new(&[0.3f32], device)?)?;
    assert_close(layer.running_var(), &Tensor::new(&[1.6f32], device)?)?;

    let conv = fused::Conv2d::new(values(&[1, 2, 1, 1], 1., device)?, None, Default::default());
    let xs = values(&[1, 2, 3, 3], 2., device)?;
    assert_close(
        &conv.absorb_bn(&layer)?.forward(&xs)?,
        &layer.forward_t(&conv.forward(&xs)?, false)?,
    )
}

#[test]
fn rope_has_a_gradient() -> Result<()> {
    use candle_nn::rotary_emb::{rope_i_slow, rope_slow};
    use fused::rotary_emb::{rope, rope_i, rope_thd};
    let (device, shape): (_, &[&[usize]]) = (&device()?, &[&[2, 3, 4, 6]]);
    let angles = values(&[5, 3], 0., device)?;
    let (cos, sin) = (&angles.cos()?, &angles.sin()?);
    assert_agree(device, shape, &|x| rope(&x[0], cos, sin), &|x| {
        rope_slow(&x[0], cos, sin)
    })?;
    assert_agree(device, shape, &|x| rope_i(&x[0], cos, sin), &|x| {
        rope_i_slow(&x[0], cos, sin)
    })?;
    let by_position =
        |x: &[Tensor]| rope_thd(&x[0].transpose(1, 2)?.contiguous()?, cos, sin)?.transpose(1, 2);
    assert_agree(device, shape, &by_position, &|x| rope_slow(&x[0], cos, sin))?;

    let learned = rope(
        &values(shape[0], 0., device)?,
        Var::from_tensor(cos)?.as_tensor(),
        sin,
    )?;
    assert!(
        learned
            .backward()
            .is_err_and(|error| error.to_string().contains("cos and sin"))
    );
    Ok(())
}
