//! Under the `cuda` feature, compiles each file of `cuda/` to machine code for one GPU, plus PTX
//! for newer ones.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::Mutex;

/// The slowest come first, so that the cores finish together.
const UNITS: [&str; 7] = [
    "loss_gradient",
    "softmax_gradient",
    "softmax",
    "loss",
    "moments",
    "log_probs",
    "total",
];

const NO_NVCC: &str = "the `cuda` feature needs nvcc, which was not found. Install the CUDA toolkit \
    (12.0 or newer) and put its bin folder on PATH, or set CUDA_HOME or NVCC";
const NO_GPU: &str = "found no GPU to compile for. Set CUDA_COMPUTE_CAP, such as to 90 for an H100";

fn main() -> ExitCode {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return ExitCode::SUCCESS;
    }
    let units = UNITS.map(|unit| format!("{unit}.cu"));
    for source in units.iter().map(String::as_str).chain(["core", "ops"]) {
        println!("cargo::rerun-if-changed=cuda/{source}");
    }
    if let Err(cause) = compile_all() {
        eprintln!("candle-fused: {cause}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn compile_all() -> Result<(), String> {
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    let (nvcc, capability) = (find_nvcc()?, capability()?);
    println!("cargo::rustc-env=CANDLE_FUSED_CAPABILITY={capability}");

    // Clippy has an output folder of its own, and nothing that it builds can run.
    let linting = env::var("RUSTC_WORKSPACE_WRAPPER").is_ok_and(|it| it.contains("clippy-driver"));
    let units = Mutex::new(UNITS.iter());
    let next = || units.lock().ok()?.next();
    let work = || {
        std::iter::from_fn(next).try_for_each(|unit| {
            let fatbin = out.join(format!("{unit}.fatbin"));
            match linting {
                true => std::fs::write(fatbin, []).map_err(|cause| cause.to_string()),
                false => compile(&nvcc, capability, unit, &fatbin),
            }
        })
    };
    let jobs = env::var("NUM_JOBS").map_or(1, |jobs| jobs.parse().unwrap_or(1));
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..jobs.min(UNITS.len()))
            .map(|_| scope.spawn(work))
            .collect();
        let mut outcomes = workers.into_iter().map(|worker| worker.join());
        outcomes.try_for_each(|outcome| outcome.map_err(|_| "a compiler thread panicked")?)
    })
}

fn compile(nvcc: &Path, capability: u32, unit: &str, fatbin: &Path) -> Result<(), String> {
    let (source, arch) = (format!("cuda/{unit}.cu"), format!("compute_{capability}"));
    let mut command = Command::new(nvcc);
    command
        .args(["-std=c++17", "--fatbin", &source, "-o"])
        .arg(fatbin);
    command.arg(format!(
        "-gencode=arch={arch},code=[sm_{capability},{arch}]"
    ));
    if let Some(compiler) = setting("NVCC_CCBIN") {
        command.args(["-allow-unsupported-compiler", "-ccbin", &compiler]);
    }
    let output = command
        .output()
        .map_err(|cause| format!("{NO_NVCC} ({cause})"))?;
    let log = String::from_utf8_lossy(&output.stderr);
    match output.status.success() {
        true => Ok(()),
        false => Err(format!(
            "nvcc failed on {source} for sm_{capability}:\n{log}"
        )),
    }
}

fn find_nvcc() -> Result<PathBuf, String> {
    let named = setting("NVCC").map(PathBuf::from);
    let toolkits = ["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT"].map(setting);
    let in_toolkits = toolkits
        .iter()
        .flatten()
        .map(|at| Path::new(at).join("bin/nvcc"));
    let usual = ["nvcc", "/usr/local/cuda/bin/nvcc", "/opt/cuda/bin/nvcc"].map(PathBuf::from);
    let runs = |nvcc: &PathBuf| Command::new(nvcc).arg("--version").output().is_ok();
    let found = named.into_iter().chain(in_toolkits).chain(usual).find(runs);
    found.ok_or(NO_NVCC.into())
}

/// As in 90. With several GPUs it is the oldest, whose PTX the others can run.
fn capability() -> Result<u32, String> {
    let text = match setting("CUDA_COMPUTE_CAP") {
        Some(text) => text,
        None => {
            let query = ["--query-gpu=compute_cap", "--format=csv,noheader"];
            let output = Command::new("nvidia-smi").args(query).output();
            let output = output.ok().filter(|output| output.status.success());
            String::from_utf8_lossy(&output.ok_or(NO_GPU)?.stdout).into()
        }
    };
    let parse = |line: &str| line.replace(|c: char| !c.is_ascii_digit(), "").parse().ok();
    let oldest = text.lines().filter_map(parse).min();
    oldest.filter(|&capability| capability >= 75).ok_or(format!(
        "the kernels need compute capability 75 or newer, given as in CUDA_COMPUTE_CAP=90, got {text:?}"
    ))
}

fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.is_empty())
}
