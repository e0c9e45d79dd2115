//! Small models with random weights give stock Candle's outputs, and the gradients of its slow ops.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use candle_core::DType::F32;
use candle_core::{Device, Module, Tensor, Var};
use candle_nn::{VarBuilder, VarMap};
use serde_json::from_value;
use whole_models::{Sizes, device, for_each_copy};

const SMALL: Sizes = Sizes {
    vocabulary: 50,
    width: 32,
    inner_width: 48,
    layers: 2,
    heads: 4,
    key_heads: 2,
};

/// Irregular values from −1 to 1 that are the same in each run.
fn noise(dims: &[usize], seed: usize, device: &Device) -> Result<Tensor> {
    let value = |i: usize| (((i + seed) as f64).sin() * 43758.5).fract() as f32;
    Ok(Tensor::from_iter((0..dims.iter().product()).map(value), device)?.reshape(dims)?)
}

for_each_copy! {
    use transformers::models::{bert, gemma, llama, qwen2, resnet, stable_diffusion::vae};

    pub fn llama(vb: nn::VarBuilder) -> Result<Tensor> {
        let config = from_value::<llama::LlamaConfig>(SMALL.config("silu"))?.into_config(false);
        let mut cache = llama::Cache::new(false, F32, &config, vb.device())?;
        let tokens = SMALL.tokens(2, 7, vb.device())?;
        Ok(llama::Llama::load(vb, &config)?.forward(&tokens, 0, &mut cache)?)
    }

    pub fn qwen2(vb: nn::VarBuilder) -> Result<Tensor> {
        let (config, tokens) = (from_value(SMALL.config("silu"))?, SMALL.tokens(2, 7, vb.device())?);
        Ok(qwen2::ModelForCausalLM::new(&config, vb)?.forward(&tokens, 0)?)
    }

    pub fn gemma(vb: nn::VarBuilder) -> Result<Tensor> {
        let (config, tokens) = (from_value(SMALL.config("gelu_pytorch_tanh"))?, SMALL.tokens(2, 7, vb.device())?);
        Ok(gemma::Model::new(false, &config, vb)?.forward(&tokens, 0)?)
    }

    pub fn bert(vb: nn::VarBuilder) -> Result<Tensor> {
        let (config, tokens) = (from_value(SMALL.config("gelu"))?, SMALL.tokens(2, 7, vb.device())?);
        let unpadded = Tensor::new(&[[1u32; 7], [1, 1, 1, 1, 0, 0, 0]], vb.device())?;
        Ok(bert::BertModel::load(vb, &config)?.forward(&tokens, &tokens.zeros_like()?, Some(&unpadded))?)
    }

    pub fn resnet(vb: nn::VarBuilder) -> Result<Tensor> {
        let images = noise(&[2, 3, 32, 32], 0, vb.device())?;
        Ok(resnet::resnet18(5, vb)?.forward(&images)?)
    }

    pub fn vae(vb: nn::VarBuilder) -> Result<Tensor> {
        let images = noise(&[1, 3, 8, 8], 0, vb.device())?;
        let config = vae::AutoEncoderKLConfig { block_out_channels: vec![8, 16], norm_num_groups: 4, ..Default::default() };
        let model = vae::AutoEncoderKL::new(vb, 3, 3, config)?;
        Ok(model.decode(&model.encode(&images)?.sample()?)?)
    }
}

type Model = fn(VarBuilder) -> Result<Tensor>;

/// Those for which `is_trained` holds are variables.
fn random_weights(
    model: Model,
    is_trained: fn(&str) -> bool,
    device: &Device,
) -> Result<HashMap<String, Tensor>> {
    let map = VarMap::new();
    model(VarBuilder::from_varmap(&map, F32, device))?;
    let mut weights = HashMap::new();
    for (name, initial) in map.data().lock().unwrap().iter() {
        let noise = noise(
            initial.dims(),
            name.bytes().map(usize::from).sum::<usize>() * 1000,
            device,
        )?;
        let mut weight = match initial.dims() {
            [_] if name.ends_with("weight") || name.ends_with("running_var") => {
                noise.affine(0.3, 1.)?
            }
            [_] => (noise * 0.3)?,
            dims => (noise * (3. / dims[1..].iter().product::<usize>() as f64).sqrt())?,
        };
        // A variance of nearly 0 takes the chance out of the VAE's sample.
        if name == "quant_conv.bias" {
            weight = weight.slice_scatter0(&Tensor::full(-60f32, 4, device)?, 4)?;
        }
        if is_trained(name) {
            weight = Var::from_tensor(&weight)?.into_inner();
        }
        weights.insert(name.clone(), weight);
    }
    Ok(weights)
}

fn norm(xs: &Tensor) -> Result<f32> {
    Ok(xs.sqr()?.sum_all()?.sqrt()?.to_scalar()?)
}

fn compare([stock, slow, fused @ ..]: [Model; 4], is_trained: fn(&str) -> bool) -> Result<()> {
    let device = device()?;
    let weights = random_weights(stock, is_trained, &device)?;
    let run = |model: Model| model(VarBuilder::from_tensors(weights.clone(), F32, &device));
    let want = run(stock)?;
    let backward =
        |output: Tensor| anyhow::Ok((output * noise(want.dims(), 1, &device)?)?.backward()?);
    let slow = backward(run(slow)?)?;
    let mut wanted = vec![];
    for (name, weight) in weights.iter().filter(|(_, weight)| weight.track_op()) {
        wanted.push((
            name,
            weight,
            slow.get(weight)
                .with_context(|| format!("the slow ops lose {name}"))?,
        ));
    }
    // Some gradients, such as that of a key's bias, are 0 but for rounding.
    let mean = wanted.iter().map(|it| norm(it.2)).sum::<Result<f32>>()? / wanted.len() as f32;
    ensure!(mean > 0.);

    for model in fused {
        let got = run(model)?;
        let error = norm(&(&got - &want)?)? / norm(&want)?;
        ensure!(error < 2e-5, "the output is off by {error:e}");
        let gradients = backward(got)?;
        for &(name, weight, want) in &wanted {
            let got = gradients
                .get(weight)
                .with_context(|| format!("{name} has no gradient"))?;
            let error = norm(&(got - want)?)? / norm(want)?.max(0.1 * mean);
            ensure!(error < 1e-4, "the gradient of {name} is off by {error:e}");
        }
    }
    Ok(())
}

macro_rules! tests {
    ($($model:ident: $is_trained:expr,)+) => {$(
        #[test]
        fn $model() -> Result<()> {
            compare([stock::$model, slow::$model, one_line::$model, recipes::$model], $is_trained)
        }
    )+};
}

tests! {
    llama: |_| true,
    qwen2: |_| true,
    gemma: |_| true,
    bert: |_| true,
    // Candle has no gradient for the overlapping max pool that follows the first convolution.
    resnet: |name| !name.contains("running") && !name.starts_with("conv1") && !name.starts_with("bn1"),
    vae: |_| true,
}

/// Or the tests above would show nothing.
#[test]
fn stock_candle_loses_gradients() -> Result<()> {
    let device = device()?;
    let weights = random_weights(stock::llama, |_| true, &device)?;
    let gradients =
        stock::llama(VarBuilder::from_tensors(weights.clone(), F32, &device))?.backward()?;
    ensure!(
        gradients
            .get(&weights["model.layers.0.self_attn.q_proj.weight"])
            .is_none()
    );
    Ok(())
}
