//! Times whole steps of candle-transformers' models, with random weights, on each copy of them.
//!
//! Any arguments choose the steps and copies whose names hold them all.

mod memory;

use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::DType::{BF16, F16, F32};
use candle_core::{DType, Device, IndexOp, Tensor};
use candle_fused::{CrossEntropy, LinearCrossEntropy, Sampler};
use candle_nn::{AdamW, Optimizer, VarBuilder, VarMap};
use serde_json::from_value;
use whole_models::{Sizes, device, for_each_copy};

const BERT_BASE: Sizes = Sizes {
    vocabulary: 30522,
    width: 768,
    inner_width: 3072,
    layers: 12,
    heads: 12,
    key_heads: 12,
};
const LLAMA_1B: Sizes = Sizes {
    vocabulary: 128256,
    width: 2048,
    inner_width: 8192,
    layers: 16,
    heads: 32,
    key_heads: 8,
};
const QWEN2_HALF_B: Sizes = Sizes {
    vocabulary: 151936,
    width: 896,
    inner_width: 4864,
    layers: 24,
    heads: 14,
    key_heads: 2,
};
const REQUESTS: usize = 32;
const CONTEXT: usize = 128;
const TEMPERATURE: f64 = 0.7;
const TOP_P: f64 = 0.9;
const TIMED_STEPS: usize = 7;

/// It gives a result, to show that it is finite.
type Step = Box<dyn FnMut() -> Result<Tensor>>;

/// A model with random weights, which are variables in the map.
fn initialised<T>(
    dtype: DType,
    device: &Device,
    load: impl Fn(VarBuilder) -> candle_core::Result<T>,
) -> Result<(T, VarMap)> {
    let map = VarMap::new();
    let model = load(VarBuilder::from_varmap(&map, dtype, device))?;
    // Logits then spread by about 3, as a trained model's do.
    if let Some(embedding) = map.data().lock().unwrap().get("model.embed_tokens.weight") {
        embedding.set(&(embedding.as_tensor() * (3. / (embedding.dim(1)? as f64).sqrt()))?)?;
    }
    Ok((model, map))
}

/// The same with constant weights.
fn frozen<T>(
    dtype: DType,
    device: &Device,
    load: impl Fn(VarBuilder) -> candle_core::Result<T>,
) -> Result<T> {
    let (_, map) = initialised(dtype, device, &load)?;
    let variables = map.data().lock().unwrap();
    let weights = variables
        .iter()
        .map(|(name, it)| (name.clone(), it.detach()));
    Ok(load(VarBuilder::from_tensors(
        weights.collect(),
        dtype,
        device,
    ))?)
}

for_each_copy! {
    use transformers::generation::LogitsProcessor;
    use transformers::models::{bert, llama, qwen2, stable_diffusion::resnet};

    pub const STEPS: [fn(&Device, bool) -> Result<Step>; 4] = [encode, residual_block, decode, train];

    fn encode(device: &Device, _: bool) -> Result<Step> {
        let config = from_value(BERT_BASE.config("gelu"))?;
        let model = frozen(F16, device, |vb| bert::BertModel::load(vb, &config))?;
        let tokens = BERT_BASE.tokens(32, 512, device)?;
        let (types, mask) = (tokens.zeros_like()?, tokens.ones_like()?);
        Ok(Box::new(move || Ok(model.forward(&tokens, &types, Some(&mask))?)))
    }

    fn residual_block(device: &Device, _: bool) -> Result<Step> {
        let config = resnet::ResnetBlock2DConfig { temb_channels: None, ..Default::default() };
        let block = frozen(F16, device, |vb| resnet::ResnetBlock2D::new(vb, 128, config))?;
        let xs = Tensor::randn(0f32, 1., (1, 128, 512, 512), device)?.to_dtype(F16)?;
        Ok(Box::new(move || Ok(block.forward(&xs, None)?)))
    }

    fn decode(device: &Device, has_recipes: bool) -> Result<Step> {
        let config = from_value::<llama::LlamaConfig>(LLAMA_1B.config("silu"))?.into_config(false);
        let model = frozen(BF16, device, |vb| llama::Llama::load(vb, &config))?;
        let mut cache = llama::Cache::new(true, BF16, &config, device)?;
        model.forward(&LLAMA_1B.tokens(REQUESTS, CONTEXT, device)?, 0, &mut cache)?;
        let (last, device) = (LLAMA_1B.tokens(REQUESTS, 1, device)?, device.clone());
        let mut processor = LogitsProcessor::new(0, Some(TEMPERATURE), Some(TOP_P));
        let sampler = Sampler::new().temperature(TEMPERATURE).top_p(TOP_P);
        Ok(Box::new(move || {
            let logits = model.forward(&last, CONTEXT, &mut cache.clone())?;
            let _tokens: Vec<u32> = match has_recipes {
                true => logits.apply_op2(&Tensor::rand(0f32, 1., REQUESTS, &device)?, sampler.clone())?.to_vec1()?,
                false => (0..REQUESTS).map(|row| processor.sample(&logits.i(row)?)).collect::<Result<_, _>>()?,
            };
            Ok(logits)
        }))
    }

    fn train(device: &Device, has_recipes: bool) -> Result<Step> {
        let config = from_value(QWEN2_HALF_B.config("silu"))?;
        let (mut model, map) = initialised(BF16, device, |vb| qwen2::Model::new(&config, vb))?;
        let head = map.data().lock().unwrap()["model.embed_tokens.weight"].clone();
        let mut optimizer = AdamW::new_lr(map.all_vars(), 1e-5)?;
        let tokens = QWEN2_HALF_B.tokens(4, 513, device)?;
        let (inputs, targets) = (tokens.i((.., ..512))?.contiguous()?, tokens.i((.., 1..))?.contiguous()?);
        Ok(Box::new(move || {
            let hidden = model.forward(&inputs, 0, None)?;
            model.clear_kv_cache();
            let loss = match has_recipes {
                true => LinearCrossEntropy::new(CrossEntropy::new()).forward_train(&hidden, &head, &targets)?,
                false => {
                    let logits = hidden.flatten_to(1)?.matmul(&head.t()?)?;
                    nn::loss::cross_entropy(&logits.to_dtype(F32)?, &targets.flatten_all()?)?
                }
            };
            optimizer.backward_step(&loss)?;
            Ok(loss.detach())
        }))
    }
}

/// The median milliseconds, and the peak bytes with the weights.
fn measure(device: &Device, mut step: Step) -> Result<(f64, u64)> {
    let result = step()?.to_dtype(F32)?.flatten_all()?.to_vec1::<f32>()?;
    ensure!(
        result.iter().all(|value| value.is_finite()),
        "the result is not finite"
    );
    device.synchronize()?;
    memory::take_peak(device)?;
    let mut times = vec![];
    for _ in 0..TIMED_STEPS {
        let start = Instant::now();
        step()?;
        device.synchronize()?;
        times.push(start.elapsed().as_secs_f64() * 1e3);
    }
    times.sort_by(f64::total_cmp);
    Ok((times[TIMED_STEPS / 2], memory::take_peak(device)?))
}

fn main() -> Result<()> {
    let (device, filters) = (device()?, Vec::from_iter(std::env::args().skip(1)));
    candle_fused::keep_device_memory(&device)?;
    for (nth, step) in ["bert", "vae", "llama", "qwen2"].into_iter().enumerate() {
        // Stock Candle gives most weights no gradient, so it cannot train.
        let baseline = if step == "qwen2" {
            ("slow", slow::STEPS)
        } else {
            ("stock", stock::STEPS)
        };
        for (copy, steps) in [
            baseline,
            ("one-line", one_line::STEPS),
            ("recipes", recipes::STEPS),
        ] {
            let name = format!("{step} {copy}");
            if filters.iter().all(|text| name.contains(text)) {
                let (millis, peak) = measure(&device, steps[nth](&device, copy == "recipes")?)?;
                println!("{name:<16}{millis:>9.2} ms{:>9} MiB", peak >> 20);
            }
        }
    }
    Ok(())
}
