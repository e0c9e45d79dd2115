use anyhow::{Context, Result};
use candle_core::cuda::cudarc::driver::{CudaGraph, sys};
use candle_core::{DType, Tensor, WithDType};
use candle_fused::{LogProbs, LogProbsOutput, Sampler};
use rand::{Rng, rngs::StdRng};

pub struct Request {
    /// Seeded by the request, whose tokens then do not depend on the rest of the batch.
    pub rng: StdRng,
    pub temperature: f32,
    pub top_k: u32,
    pub top_p: f32,
}

pub struct DecodeStep {
    graph: CudaGraph,
    inputs: [Tensor; 4],
    pub tokens: Tensor,
    pub report: LogProbsOutput,
}

impl DecodeStep {
    /// The model writes each step's logits `[requests, classes]` into this tensor.
    pub fn capture(logits: &Tensor) -> Result<Self> {
        let ones = |dtype| Tensor::ones(logits.dim(0)?, dtype, logits.device());
        let (uniforms, temperatures) = (ones(DType::F32)?, ones(DType::F32)?);
        let (top_k, top_p) = (ones(DType::U32)?, ones(DType::F32)?);
        let sampler = Sampler::new().temperature(&temperatures);
        let sampler = sampler.top_k(&top_k).top_p(&top_p);
        let log_probs = LogProbs::new().temperatures(&temperatures).top_k(5);
        let step = || -> Result<_> {
            let tokens = logits.apply_op2(&uniforms, sampler.clone())?;
            Ok((log_probs.clone().tokens(&tokens).compute(logits)?, tokens))
        };
        step()?; // The warm-up call.

        let stream = logits.device().as_cuda_device()?.cuda_stream();
        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let outputs = step();
        // The outputs are allocated inside the graph. This flag lets it be launched again and again.
        let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        let graph = stream.end_capture(flags)?.context("nothing was captured")?;
        let (report, tokens) = outputs?;
        let inputs = [uniforms, temperatures, top_k, top_p];
        Ok(Self {
            graph,
            inputs,
            tokens,
            report,
        })
    }

    pub fn run(&self, requests: &mut [Request]) -> Result<()> {
        let [uniforms, temperatures, top_k, top_p] = &self.inputs;
        refill(uniforms, requests.iter_mut().map(|r| r.rng.random::<f32>()))?;
        refill(temperatures, requests.iter().map(|r| r.temperature))?;
        refill(top_k, requests.iter().map(|r| r.top_k))?;
        refill(top_p, requests.iter().map(|r| r.top_p))?;
        Ok(self.graph.launch()?)
    }
}

/// New contents, at the captured address.
fn refill<T: WithDType>(tensor: &Tensor, values: impl Iterator<Item = T>) -> Result<()> {
    Ok(tensor.slice_set(&Tensor::from_iter(values, tensor.device())?, 0, 0)?)
}
