//! Continues a prompt with `Sampler`, and reports each token's log-probability and alternatives with `LogProbs`.

use std::io::{Write, stdout};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, IndexOp, Tensor};
use candle_fused::{CrossEntropy, LogProbs, Reduction, Sampler};
use candle_fused_examples::checkpoint::Checkpoint;
use candle_fused_examples::cli::{self, ModelArgs};
use candle_fused_examples::model::{Cache, Model};
use candle_fused_examples::ops::Ops;
use candle_fused_examples::vocabulary::Vocabulary;
use clap::Parser;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde::Serialize;

/// How far `--check` lets a log-probability from the cache lie from that of one pass.
const TOLERANCE: f32 = 1e-3;

/// Continues a prompt, with the log-probability and the alternatives of each token.
#[derive(Parser)]
#[command(name = "generate")]
pub struct Args {
    /// The text to continue
    #[arg(
        long,
        default_value = "The ferry left the island",
        allow_hyphen_values = true
    )]
    prompt: String,
    /// How many of the likeliest tokens to list at each step, up to 1024
    #[arg(long, value_name = "K", default_value_t = 5)]
    top_logprobs: usize,
    /// The most tokens to generate
    #[arg(long, value_name = "N", default_value_t = 32)]
    max_tokens: usize,
    /// Sample at this temperature; 0 always takes the likeliest token
    #[arg(long, default_value_t = 0., allow_negative_numbers = true)]
    temperature: f64,
    /// Sample from only this many of the likeliest tokens; 0 is off
    #[arg(long, value_name = "K", default_value_t = 0)]
    top_k: usize,
    /// Sample from only the likeliest tokens that add up to this probability
    #[arg(
        long,
        value_name = "P",
        default_value_t = 1.,
        allow_negative_numbers = true
    )]
    top_p: f64,
    /// Sample from only the tokens with at least this share of the largest probability
    #[arg(
        long,
        value_name = "P",
        default_value_t = 0.,
        allow_negative_numbers = true
    )]
    min_p: f64,
    /// Weaken the logit of each token in the text so far by this factor; 1 is off
    #[arg(
        long,
        value_name = "R",
        default_value_t = 1.,
        allow_negative_numbers = true
    )]
    repeat_penalty: f64,
    /// Draw the same random numbers in each run
    #[arg(long)]
    seed: Option<u64>,
    /// Print JSON in the shape of the `logprobs` field of an OpenAI chat completion
    #[arg(long)]
    json: bool,
    /// Score the result again in one pass, and fail unless the log-probabilities match within 1e-3
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    model: ModelArgs,
}

/// OpenAI's `logprobs` field.
#[derive(Serialize)]
struct Report<'a> {
    content: &'a [Step],
    refusal: Option<()>,
}

/// A generated token, and the likeliest ones in its place.
#[derive(Serialize)]
struct Step {
    #[serde(flatten)]
    chosen: Token,
    top_logprobs: Vec<Token>,
}

#[derive(Serialize)]
struct Token {
    #[serde(skip)]
    id: u32,
    token: String,
    logprob: f32,
    bytes: Vec<u8>,
}

fn main() -> ExitCode {
    cli::exit_code(run(&Args::parse(), &mut stdout()))
}

/// Does what `args` ask, and writes the results to `out`.
pub fn run(args: &Args, out: &mut dyn Write) -> Result<()> {
    let (temperature, top, most) = (args.temperature, args.top_logprobs, args.max_tokens);
    ensure!(
        temperature.is_finite() && temperature >= 0.,
        "--temperature takes a finite number from 0 up, not {temperature}"
    );
    ensure!(top <= 1024, "--top-logprobs takes 0 to 1024, not {top}");
    ensure!(most > 0, "--max-tokens takes 1 or more, not 0");
    let sampler = args.sampler()?;
    let mut rng = args
        .seed
        .map_or_else(StdRng::from_os_rng, StdRng::seed_from_u64);

    let device = args.model.device()?;
    let checkpoint = Checkpoint::open(&args.model.model)?;
    let (config, vocabulary) = (&checkpoint.config, &checkpoint.vocabulary);
    let mut ids = vocabulary.encode([Ok(args.prompt.clone())])?;
    let (prompt, room) = (ids.len(), config.max_position_embeddings);
    ensure!(prompt > 0, "the prompt is empty");
    ensure!(
        prompt.saturating_add(most) <= room,
        "the prompt's {prompt} tokens and --max-tokens {most} are more than the {room} that this \
         model can hold"
    );

    let model = checkpoint.model(Ops::Fused, &device)?;
    let op = LogProbs::new().temperature(temperature).top_k(top);
    let mut cache = model.cache();
    let mut unseen = Tensor::new(ids.as_slice(), &device)?;
    let mut steps = Vec::new();
    if !args.json {
        writeln!(out, "{:<18} {:>8}  alternatives", "token", "logprob")?;
    }
    while steps.len() < most {
        let logits = next_logits(&model, &unseen, &mut cache)?;
        let uniform = Tensor::new(&[rng.random::<f32>()], &device)?;
        let so_far = Tensor::new(ids.as_slice(), &device)?;
        unseen = logits.apply_op2(&uniform, sampler.clone().generated(&so_far))?;
        let step = Step::new(&op, &logits, &unseen, vocabulary)?;
        if !args.json {
            writeln!(out, "{}", step.table_row())?;
        }
        let id = step.chosen.id;
        ids.push(id);
        steps.push(step);
        if config.is_end(id) {
            break;
        }
    }

    if args.json {
        let report = Report {
            content: &steps,
            refusal: None,
        };
        writeln!(out, "{}", serde_json::to_string(&report)?)?;
    } else {
        writeln!(out, "\n{}", vocabulary.decode(&ids)?)?;
    }
    if args.check {
        check(&model, &ids, &steps, temperature, &device)?;
    }
    Ok(())
}

/// The logits `[1, classes]` of the token that follows the cache and then `unseen`.
fn next_logits(model: &Model, unseen: &Tensor, cache: &mut Cache) -> Result<Tensor> {
    let hidden = model.hidden(&unseen.unsqueeze(0)?, Some(cache))?;
    let last = hidden.i((0, unseen.elem_count() - 1..))?;
    Ok(last.apply(&model.head)?)
}

impl Args {
    /// It checks the flags here, so that a bad one is reported before the model loads.
    fn sampler(&self) -> Result<Sampler> {
        let (top_p, min_p, penalty) = (self.top_p, self.min_p, self.repeat_penalty);
        ensure!(
            top_p > 0. && top_p <= 1.,
            "--top-p takes a number above 0 and up to 1, not {top_p}"
        );
        ensure!(
            (0. ..=1.).contains(&min_p),
            "--min-p takes 0 to 1, not {min_p}"
        );
        ensure!(
            penalty.is_finite() && penalty > 0.,
            "--repeat-penalty takes a finite number above 0, not {penalty}"
        );
        let sampler = Sampler::new()
            .repetition_penalty(penalty)
            .temperature(self.temperature);
        Ok(sampler.top_k(self.top_k).top_p(top_p).min_p(min_p))
    }
}

impl Step {
    /// Only the figures in the report leave the device, never the logits.
    fn new(op: &LogProbs, logits: &Tensor, id: &Tensor, vocabulary: &Vocabulary) -> Result<Self> {
        ensure!(
            id.to_vec1::<u32>()? != [u32::MAX],
            "the model's weights give logits of NaN or infinity"
        );
        let output = op.clone().tokens(id).compute(logits)?;
        let tokens = |ids: Option<Tensor>, logprobs: Option<Tensor>| -> Result<Vec<Token>> {
            let (ids, logprobs) = ids.zip(logprobs).context("LogProbs left out a result")?;
            let ids = ids.flatten_all()?.to_vec1()?;
            let logprobs = logprobs.flatten_all()?.to_vec1()?;
            let token = |(id, logprob)| Token::new(id, logprob, vocabulary);
            ids.into_iter().zip(logprobs).map(token).collect()
        };
        Ok(Self {
            chosen: tokens(Some(id.clone()), output.token_logprobs)?.remove(0),
            top_logprobs: tokens(output.top_ids, output.top_logprobs)?,
        })
    }

    fn table_row(&self) -> String {
        let mut row = format!("{:<18} {:>8.4}", self.chosen.quoted(), self.chosen.logprob);
        for token in &self.top_logprobs {
            row += &format!(
                "  {:<18}",
                format!("{} {:.2}", token.quoted(), token.logprob)
            );
        }
        row.trim_end().to_string()
    }
}

impl Token {
    fn new(id: u32, logprob: f32, vocabulary: &Vocabulary) -> Result<Self> {
        let bytes = vocabulary.bytes(id)?;
        // A token that is part of a character is shown as its bytes.
        let token = match str::from_utf8(&bytes) {
            Ok(text) => text.to_string(),
            Err(_) => bytes.escape_ascii().to_string(),
        };
        Ok(Self {
            id,
            token,
            logprob,
            bytes,
        })
    }

    fn quoted(&self) -> String {
        if self.token.as_bytes() == self.bytes {
            format!("{:?}", self.token)
        } else {
            format!("\"{}\"", self.token)
        }
    }
}

/// Scores the generated tokens with no cache, and through the loss in place of `LogProbs`.
fn check(
    model: &Model,
    ids: &[u32],
    steps: &[Step],
    temperature: f64,
    device: &Device,
) -> Result<()> {
    let prompt = ids.len() - steps.len();
    let inputs = Tensor::new(&ids[..ids.len() - 1], device)?.unsqueeze(0)?;
    let hidden = model.hidden(&inputs, None)?.i((0, prompt - 1..))?;
    let targets = Tensor::new(&ids[prompt..], device)?;
    let scale = if temperature == 0. {
        1.
    } else {
        1. / temperature
    };
    let loss = CrossEntropy::new().scale(scale).reduction(Reduction::None);
    let losses = hidden.apply(&model.head)?.apply_op2(&targets, loss)?;

    let cached: Vec<f32> = steps.iter().map(|step| step.chosen.logprob).collect();
    let difference = cli::largest_difference(&cached, &losses.neg()?.to_vec1()?);
    ensure!(
        difference <= TOLERANCE,
        "one pass gives log-probabilities that differ by {difference:.1e}, more than {TOLERANCE:e}"
    );
    let device = cli::device_name(device);
    eprintln!("check passed on {device}: one pass differs by at most {difference:.1e}");
    Ok(())
}
