use anyhow::{Result, ensure};
use candle_core::DType::BF16;
use candle_core::Tensor;
use candle_fused::{LogProbs, Sampler};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::decode_step::{DecodeStep, Request};
use crate::harness::{Backend, Draw};
use crate::log_probs::given;

on_backends!(
    [cuda],
    OwnProcess,
    [each_request_gets_the_tokens_that_it_would_alone]
);

fn each_request_gets_the_tokens_that_it_would_alone(b: &Backend) -> Result<()> {
    let (draw, dims) = (&mut Draw::new(b, 0), [4, b.size(151_936, 3_000)]);
    let logits = Tensor::zeros(&dims, BF16, &b.device)?;
    let step = DecodeStep::capture(&logits)?;
    let request = |seed, temperature, top_k, top_p| Request {
        rng: StdRng::seed_from_u64(seed),
        temperature,
        top_k,
        top_p,
    };
    let mut requests = [
        request(1, 0., 0, 1.),
        request(2, 0.7, 50, 0.9),
        request(3, 1., 0, 0.5),
        request(4, 2., 0, 1.),
    ];
    for _ in 0..8 {
        requests.rotate_left(1);
        let uniforms = requests
            .each_ref()
            .map(|request| request.rng.clone().random::<f32>());
        logits.slice_set(&draw.normal(&dims, 3.).to_tensor(BF16, &b.device)?, 0, 0)?;
        step.run(&mut requests)?;
        let tokens = step.tokens.to_vec1::<u32>()?;
        let logprobs = given(step.report.token_logprobs.clone())?.to_vec1::<f32>()?;

        for (row, request) in requests.iter().enumerate() {
            let alone = Sampler::new()
                .temperature(request.temperature)
                .top_k(request.top_k)
                .top_p(request.top_p);
            let token = logits
                .get(row)?
                .apply_op2(&Tensor::new(uniforms[row], &b.device)?, alone)?;
            ensure!(
                token.to_scalar::<u32>()? == tokens[row],
                "row {row} got another token"
            );
            let report = LogProbs::new()
                .temperature(request.temperature.into())
                .tokens(&token);
            let logprob =
                given(report.compute(&logits.get(row)?)?.token_logprobs)?.to_scalar::<f32>()?;
            ensure!(
                (logprob - logprobs[row]).abs() < 1e-4,
                "row {row} got another log-probability"
            );
        }
    }
    Ok(())
}
