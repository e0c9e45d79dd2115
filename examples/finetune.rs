//! Fine-tunes a GPT-NeoX model, with gradients through the fused softmax, norm and linear loss.

use std::collections::HashMap;
use std::fs;
use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor, Var};
use candle_fused_examples::batch::Batch;
use candle_fused_examples::checkpoint::Checkpoint;
use candle_fused_examples::cli::{self, ModelArgs};
use candle_fused_examples::model::Model;
use candle_fused_examples::ops::Ops;
use candle_nn::{AdamW, Optimizer};
use clap::Parser;

/// Rounding sends any two runs apart in the end, so `--compare` judges only this many steps.
const COMPARED_STEPS: usize = 10;
const TOLERANCE: f32 = 1e-3;

/// Fine-tunes a model on a text with AdamW, and prints the loss of each step.
#[derive(Parser)]
#[command(name = "finetune")]
pub struct Args {
    /// The text: UTF-8, or UTF-16 with a byte-order mark [default: a short built-in story]
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    /// Optimiser steps; the text starts again when it runs out
    #[arg(long, value_name = "N", default_value_t = 20)]
    steps: usize,
    /// Tokens in a window, of which all but the first are predicted
    #[arg(long, value_name = "TOKENS", default_value_t = 128)]
    context: usize,
    /// Windows in a step
    #[arg(long, value_name = "WINDOWS", default_value_t = 4)]
    batch: usize,
    /// AdamW's learning rate
    #[arg(
        long,
        value_name = "RATE",
        default_value_t = 2e-5,
        allow_negative_numbers = true
    )]
    learning_rate: f64,
    /// Write the tuned model to this new or empty folder, which --model can then load
    #[arg(long, value_name = "FOLDER")]
    save: Option<PathBuf>,
    /// Also train on Candle's own ops, and fail unless the first ten losses match within 1e-3
    #[arg(long)]
    compare: bool,
    #[command(flatten)]
    model: ModelArgs,
}

/// A model in training, with the loss and the time of each step so far.
struct Trainer {
    ops: Ops,
    model: Model,
    vars: HashMap<String, Var>,
    optimizer: AdamW,
    losses: Vec<f32>,
    milliseconds: Vec<f64>,
}

impl Trainer {
    fn new(checkpoint: &Checkpoint, ops: Ops, rate: f64, device: &Device) -> Result<Self> {
        let (model, vars) = checkpoint.trainable_model(ops, device)?;
        Ok(Self {
            ops,
            model,
            optimizer: AdamW::new_lr(vars.values().cloned().collect(), rate)?,
            vars,
            losses: Vec::new(),
            milliseconds: Vec::new(),
        })
    }

    fn loss(&self, batch: &Batch) -> Result<Tensor> {
        let hidden = self.model.hidden(&batch.inputs, None)?;
        let weight = self.model.head.weight();
        Ok(self.ops.linear_cross_entropy(&hidden, weight, batch)?)
    }

    /// Takes a step, and gives its loss and its time in milliseconds.
    fn step(&mut self, batch: &Batch) -> Result<(f32, f64)> {
        let start = Instant::now();
        let loss = self.loss(batch)?;
        self.optimizer.backward_step(&loss)?;
        // Reading the loss waits for the GPU, so the time covers the whole step.
        let loss = loss.to_scalar::<f32>()?;
        let time = 1e3 * start.elapsed().as_secs_f64();
        ensure!(
            loss.is_finite(),
            "the loss became {loss}; try a lower --learning-rate"
        );
        self.losses.push(loss);
        self.milliseconds.push(time);
        Ok((loss, time))
    }

    /// The median leaves out the first step's loading of kernels.
    fn median_milliseconds(&self) -> f64 {
        let mut times = self.milliseconds.clone();
        times.sort_by(f64::total_cmp);
        times[(times.len() - 1) / 2]
    }
}

fn main() -> ExitCode {
    cli::exit_code(run(&Args::parse(), &mut stdout()))
}

/// Does what `args` ask, and writes the results to `out`.
pub fn run(args: &Args, out: &mut dyn Write) -> Result<()> {
    let (steps, rate) = (args.steps, args.learning_rate);
    ensure!(steps > 0, "--steps takes 1 or more, not 0");
    ensure!(args.batch > 0, "--batch takes 1 or more, not 0");
    ensure!(
        rate.is_finite() && rate > 0.,
        "--learning-rate takes a finite number above 0, not {rate}"
    );

    let device = args.model.device()?;
    let checkpoint = Checkpoint::open(&args.model.model)?;
    checkpoint.config.check_context(args.context)?;
    let tokens = checkpoint.read_tokens(args.text.as_deref())?;
    let cannot_save = |folder: &Path| format!("cannot save to {}", folder.display());
    if let Some(folder) = &args.save {
        make_empty_folder(folder).with_context(|| cannot_save(folder))?;
    }
    let mut trainers = vec![Trainer::new(&checkpoint, Ops::Fused, rate, &device)?];
    if args.compare {
        trainers.push(Trainer::new(&checkpoint, Ops::Candle, rate, &device)?);
    }

    writeln!(out, "device: {}", cli::device_name(&device))?;
    writeln!(out, "tokens: {}", tokens.len())?;
    let batches = Batch::cut(&tokens, args.context, args.batch, &device);
    let digits = steps.to_string().len();
    for (step, batch) in (1..=steps).zip(batches.clone().cycle()) {
        let batch = batch?;
        let mut line = format!("step {step:>digits$}/{steps}");
        for trainer in &mut trainers {
            let (loss, time) = trainer.step(&batch)?;
            line += &format!("   {}: loss {loss:.6}, {time:.1} ms", trainer.ops.name());
        }
        writeln!(out, "{line}")?;
    }

    // Each step sees other windows, so only the same batch shows how far the loss fell.
    let fused = &trainers[0];
    let first = batches
        .clone()
        .next()
        .context("the text gives no batch")??;
    let (before, after) = (fused.losses[0], fused.loss(&first)?.to_scalar::<f32>()?);
    writeln!(
        out,
        "first batch: loss {before:.6} before, {after:.6} after"
    )?;
    for trainer in &trainers {
        let (name, time) = (trainer.ops.name(), trainer.median_milliseconds());
        writeln!(out, "median step on {name}: {time:.1} ms")?;
    }
    if let Some(folder) = &args.save {
        let saved = checkpoint.save(&fused.vars, folder);
        saved.with_context(|| cannot_save(folder))?;
        writeln!(out, "saved to {}", folder.display())?;
    }
    if let Some(candle) = trainers.get(1) {
        let steps = steps.min(COMPARED_STEPS);
        let difference = cli::largest_difference(&fused.losses[..steps], &candle.losses);
        let verdict = format!("the first {steps} losses differ by at most {difference:.1e}");
        ensure!(
            difference <= TOLERANCE,
            "{verdict}, which is more than {TOLERANCE:e}"
        );
        writeln!(out, "{verdict}")?;
    }
    Ok(())
}

/// Run before training, so that no run is lost to a bad path and no model is overwritten.
fn make_empty_folder(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    ensure!(
        fs::read_dir(folder)?.next().is_none(),
        "the folder is not empty"
    );
    Ok(())
}
