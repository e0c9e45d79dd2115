//! Scores a text with a GPT-NeoX model, through the fused softmax, moments and loss.

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::Device;
use candle_fused_examples::batch::{self, Batch};
use candle_fused_examples::checkpoint::Checkpoint;
use candle_fused_examples::cli::{self, ModelArgs};
use candle_fused_examples::ops::Ops;
use candle_fused_examples::progress::Progress;
use clap::Parser;

/// Windows are batched up to this many tokens, which bounds the memory that the logits take.
const BATCH_TOKENS: usize = 2048;

/// Prints the mean loss and the perplexity of a text.
#[derive(Parser)]
#[command(name = "perplexity")]
pub struct Args {
    /// The text: UTF-8, or UTF-16 with a byte-order mark [default: a short built-in story]
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    #[command(flatten)]
    model: ModelArgs,
    /// Tokens in a window, of which all but the first are predicted
    #[arg(long, value_name = "TOKENS", default_value_t = 512)]
    context: usize,
    /// Also run the model on Candle's own ops, and print both times
    #[arg(long)]
    compare: bool,
}

struct Score {
    mean_loss: f64,
    seconds: f64,
}

fn main() -> ExitCode {
    cli::exit_code(run(&Args::parse(), &mut stdout()))
}

/// Does what `args` ask, and writes the results to `out`.
pub fn run(args: &Args, out: &mut dyn Write) -> Result<()> {
    let device = args.model.device()?;
    let checkpoint = Checkpoint::open(&args.model.model)?;
    checkpoint.config.check_context(args.context)?;
    let tokens = checkpoint.read_tokens(args.text.as_deref())?;
    let predicted = batch::predicted(tokens.len(), args.context);
    let score = |ops| score(&checkpoint, ops, &tokens, args.context, &device);

    let fused = score(Ops::Fused)?;
    writeln!(out, "device: {}", cli::device_name(&device))?;
    writeln!(out, "tokens: {} ({predicted} predicted)", tokens.len())?;
    writeln!(out, "mean loss: {:.6}", fused.mean_loss)?;
    writeln!(out, "perplexity: {:.3}", fused.mean_loss.exp())?;
    let speed = predicted as f64 / fused.seconds;
    writeln!(out, "tokens a second: {speed:.0}")?;

    if args.compare {
        for (ops, score) in [(Ops::Fused, fused), (Ops::Candle, score(Ops::Candle)?)] {
            let (name, time, loss) = (ops.name(), 1e3 * score.seconds, score.mean_loss);
            writeln!(out, "time on {name}: {time:.1} ms (loss {loss:.6})")?;
        }
    }
    Ok(())
}

fn score(
    checkpoint: &Checkpoint,
    ops: Ops,
    tokens: &[u32],
    context: usize,
    device: &Device,
) -> Result<Score> {
    let model = checkpoint.model(ops, device)?;
    let mean_loss = |batch: &Batch| -> Result<f32> {
        let logits = model.logits(&batch.inputs)?;
        Ok(ops.cross_entropy(&logits, batch)?.to_scalar()?)
    };
    let batches = Batch::cut(tokens, context, (BATCH_TOKENS / context).max(1), device);

    // A GPU loads each kernel on its first use, which for a short text would be all of the time.
    if !device.is_cpu() {
        for batch in batches.clone().take(2) {
            mean_loss(&batch?)?;
        }
    }

    let predicted = batch::predicted(tokens.len(), context);
    let progress = Progress::new(format!("scoring on {}", ops.name()), predicted as u64);
    let start = Instant::now();
    let (mut total, mut done) = (0., 0);
    for batch in batches {
        let batch = batch?;
        total += f64::from(mean_loss(&batch)?) * batch.predicted as f64;
        ensure!(!total.is_nan(), "the model's weights give a loss of NaN");
        done += batch.predicted as u64;
        progress.set_done(done);
    }
    Ok(Score {
        mean_loss: total / predicted as f64,
        seconds: start.elapsed().as_secs_f64(),
    })
}
