//! Times the crate beside Candle's own ops, and beside the floor: the fewest bytes that an op must
//! move, over the bandwidth measured in the same run.

#[cfg(feature = "cuda")]
mod calls;
mod case;
mod check;
mod cliffs;
#[cfg(feature = "cuda")]
mod cuda;
mod groups;
mod inputs;
mod loss;
mod machine;
mod models;
mod norm;
mod options;
mod report;
mod runner;
mod sample;
mod softmax;
mod timing;
mod work;

use anyhow::{Context, Result, bail, ensure};
use candle_core::Device;
use groups::Group;
use inputs::Buffers;
use machine::Machine;
use report::{Printer, Record, rounded};
use runner::Runner;
use serde_json::{Value, json};
use std::num::NonZero;
use std::process::ExitCode;

const USAGE: &str = "\
usage: cargo bench --bench speed [--features cuda|metal] -- [GROUP|CASE]... [OPTION]...

groups  table      the main cases (the default)
        models     on a GPU: calls as models make them
        awkward    layouts, shapes and values that are hard to do fast
        cliffs     random cases, ranked by time over floor; see --seed
        backward   the softmax's backward pass
        options    masks, a window, a cap, smoothing and weights
        logprobs   what a server reports for each token
        patterns   the same on rows that are mostly banned, sorted, or all ties
        sampling   a token for each row, with the usual filters; see --graph
        awkward-sampling  the same with awkward logits, extreme filters, or every option
        small      tensors so small that only the cost of a call counts
        norms      layer, RMS, group and batch norm, forward and backward
        small-norms  the same where only latency counts; see --graph
        linear     the linear loss; its floor is the three matrix products alone
        heads      the same for other vocabularies and budgets
        scaling    ten times the rows
        sweep      widths from 8 to 2^20, at a fixed number of bytes
        thin       fewer widths, in bf16, with Candle's own ops
        offsets    views that start one element past an aligned address
        rows       from one row up, at a vocabulary's width
        inner      a reduced dim that is not the last
        calls      on CUDA: the first call, host time, and keep_device_memory
        all        every group
a case  op:dtype:shape[@dims][+offset][/option]..., as in moments:f32:64x256x56@0,2 or
        softmax:bf16:8x32x512x512/causal/cap; the options are below

--filter TEXT    only cases whose name holds TEXT; repeat it to allow several
--widths N,N     sweep these widths instead
--seed N         draw other cases for `cliffs`
--no-candle      leave out Candle's own ops, which are slow
--ms N           time each case for N ms (default: 50 for most, 10 in a GPU's long sweeps)
--tune SETTINGS  override thresholds of the GPU plan, as name=value,name=value; repeat it to
                 compare settings side by side, with \"\" for the defaults
--graph          on CUDA, time replays of a graph, which leaves out the host's time
--json FILE      save the figures
--cpu            use the CPU even if a GPU is compiled in";

#[derive(Default)]
struct Args {
    names: Vec<String>,
    cases: String,
    filters: Vec<String>,
    widths: Option<Vec<usize>>,
    seed: u64,
    tunings: Vec<String>,
    millis: Option<f64>,
    json: Option<String>,
    no_candle: bool,
    graph: bool,
    cpu: bool,
    help: bool,
}

impl Args {
    fn parse(mut words: impl Iterator<Item = String>) -> Result<Self> {
        let mut args = Self::default();
        while let Some(word) = words.next() {
            let mut value = || words.next().context(format!("{word} needs a value"));
            match word.as_str() {
                "--filter" => args.filters.push(value()?),
                "--widths" => {
                    let list = value()?;
                    let widths = list.split(',').map(|width| width.parse().map(NonZero::get));
                    args.widths = Some(widths.collect::<Result<_, _>>().context("--widths")?);
                }
                "--tune" => {
                    let settings = value()?;
                    runner::tuned(&settings, || Ok(())).context("--tune")?;
                    args.tunings.push(settings);
                }
                "--seed" => args.seed = value()?.parse().context("--seed")?,
                "--ms" => args.millis = Some(value()?.parse().context("--ms")?),
                "--json" => args.json = Some(value()?),
                "--no-candle" => args.no_candle = true,
                "--graph" => args.graph = true,
                "--cpu" => args.cpu = true,
                "--help" | "-h" => args.help = true,
                "--bench" => {} // Cargo adds this.
                "all" => {
                    args.names.extend(groups::NAMES.map(String::from));
                    args.names.push("calls".to_string());
                }
                option if option.starts_with('-') => bail!("no option {option}; try --help"),
                case if case.contains(':') => args.cases += &format!("{case} "),
                name => args.names.push(name.to_string()),
            }
        }
        let positive = |millis: f64| millis > 0.0 && millis.is_finite();
        ensure!(args.millis.is_none_or(positive), "--ms must be positive");
        if args.names.is_empty() && args.cases.is_empty() {
            args.names.push("table".to_string());
        }
        if args.tunings.is_empty() {
            args.tunings.push(String::new());
        }
        Ok(args)
    }

    fn device(&self) -> candle_core::Result<Device> {
        match self.cpu {
            #[cfg(feature = "cuda")]
            false if self.graph => cuda::device_for_graphs(),
            false if cfg!(feature = "cuda") => Device::new_cuda(0),
            false if cfg!(feature = "metal") => Device::new_metal(0),
            _ => Ok(Device::Cpu),
        }
    }

    fn groups(&self, gpu: bool) -> Result<Vec<Group>> {
        let names = self.names.iter().filter(|name| *name != "calls");
        let named = names.map(|name| Group::named(name, gpu, self.widths.as_deref(), self.seed));
        let groups = named.chain([Group::table("cases", &self.cases)]);
        let mut groups = groups.collect::<Result<Vec<_>>>()?;
        for group in &mut groups {
            // Candle's own ops copy their shapes from the host, which a graph cannot capture.
            group.with_candle &= !self.no_candle && !self.graph && self.tunings.len() == 1;
            group.millis = self.millis.unwrap_or(group.millis);
            group.cases.retain(|(_, case)| {
                let name = case.to_string();
                self.filters.is_empty() || self.filters.iter().any(|text| name.contains(text))
            });
        }
        groups.retain(|group| !group.cases.is_empty());
        Ok(groups)
    }

    fn calls(&self, device: &Device) -> Result<Vec<(String, f64)>> {
        let wanted = self.names.iter().any(|name| name == "calls");
        match device {
            #[cfg(feature = "cuda")]
            Device::Cuda(_) if wanted => return calls::measure(device),
            _ if wanted => println!("calls: measured on CUDA only"),
            _ => {}
        }
        Ok(Vec::new())
    }
}

/// The cases measured so far, and the faults among them.
#[derive(Default)]
struct Outcome {
    cases: Vec<Value>,
    faults: Vec<String>,
}

fn run_group(runner: &mut Runner, group: &Group, args: &Args, outcome: &mut Outcome) -> Result<()> {
    let device = runner.machine.device.clone();
    let printer = Printer::start(group, args.tunings.len());
    let mut records = Vec::new();
    for line in group.cases.chunk_by(|a, b| group.grid && a.0 == b.0) {
        let start = records.len();
        for (label, case) in line {
            let measured = runner.measure(case, group.with_candle, group.millis);
            let record = Record { case, measured };
            outcome.cases.push(record.json(group, label, &args.tunings));
            outcome.faults.extend(record.fault());
            records.push(record);
            let usable = device.synchronize();
            usable.with_context(|| format!("{case} left the device unusable"))?;
        }
        printer.line(&line[0].0, &records[start..]);
    }
    match &*group.name {
        "scaling" => report::print_growth(&records),
        "cliffs" => report::print_slowest(&records),
        _ => {}
    }
    Ok(())
}

fn run(args: &Args) -> Result<()> {
    let device = args.device()?;
    ensure!(device.is_cuda() || !args.graph, "--graph needs CUDA");
    let groups = args.groups(!device.is_cpu())?;
    let mut calls = serde_json::Map::new();
    for (name, micros) in args.calls(&device)? {
        println!("{name:<62}{micros:>10.2} µs");
        calls.insert(name, rounded(micros));
    }

    // Or each wait between batches would give the outputs' memory back to the driver.
    candle_fused::keep_device_memory(&device)?;
    let mut runner = Runner {
        buffers: Buffers::new(&device),
        machine: Machine::measure(device)?,
        tunings: args.tunings.clone(),
        graph: args.graph,
    };
    let machine = &runner.machine;
    let (copy, read) = (machine.copy_rate / 1e3, machine.read_rate / 1e3);
    println!("{}: copy {copy:.0} GB/s, read {read:.0} GB/s", machine.name);
    println!(
        "µs a call. ! a wrong result; * the floor counts a second read; MiB beyond the inputs"
    );
    if args.tunings != [""] {
        for (number, settings) in args.tunings.iter().enumerate() {
            println!("#{number} {settings:?}");
        }
    }

    let mut outcome = Outcome::default();
    let run = |group| run_group(&mut runner, group, args, &mut outcome);
    let finished = groups.iter().try_for_each(run);
    if let Some(path) = &args.json {
        let millis = groups.iter().map(|group| (&group.name, group.millis));
        let figures = json!({
            "machine": runner.machine.name,
            "cuda": runner.machine.device.is_cuda(),
            "graph": args.graph,
            "threads": rayon::current_num_threads(),
            "rotation_bytes": runner.buffers.rotation_bytes(),
            "ms": Value::from_iter(millis),
            "copy_gb_s": rounded(copy),
            "read_gb_s": rounded(read),
            "calls": calls,
            "cases": outcome.cases,
        });
        std::fs::write(path, figures.to_string()).with_context(|| format!("writing {path}"))?;
    }
    for fault in outcome.faults.iter().take(12) {
        println!("{fault}");
    }
    finished?;
    let faults = outcome.faults.len();
    ensure!(faults == 0, "{faults} cases failed or gave a wrong result");
    Ok(())
}

fn main() -> ExitCode {
    let result = Args::parse(std::env::args().skip(1)).and_then(|args| {
        if args.help {
            println!("{USAGE}\n");
            for (_, name, help) in options::OPTIONS {
                println!("/{name:<19}{help}");
            }
            return Ok(());
        }
        run(&args)
    });
    if let Err(error) = &result {
        eprintln!("error: {}", report::first_line(error));
    }
    ExitCode::from(u8::from(result.is_err()))
}
