//! The sharded losses on NCCL: two processes share one GPU, and talk over loopback.

use std::collections::HashMap;
use std::ffi::c_char;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, anyhow, ensure};
use candle_core::cuda::cudarc::nccl::{Comm, Id};
use candle_core::{Device, safetensors};
use candle_fused::{Collective, Nccl};

use crate::harness::{Backend, Draw, Failures, Rerun};
use crate::ops::{LinearCase, LossCase};
use crate::sharding::{Shardable, compare_ranks, run_to_host};

on_backends!([cuda], Shared, [two_processes]);

const PATIENCE: Duration = Duration::from_secs(60);
/// Set in the process of a rank.
const RANK: &str = "CANDLE_FUSED_RANK";
/// Where the ranks leave NCCL's id and their results.
const FOLDER: &str = "CANDLE_FUSED_RANK_FOLDER";

/// The same in every process: a whole case, and the classes of each rank.
fn cases(b: &Backend) -> Vec<(Box<dyn Shardable>, [usize; 2])> {
    let draw = &mut Draw::new(b, 0);
    let mut cases: Vec<(Box<dyn Shardable>, _)> = vec![];
    let shards = [[30_001, 20_256], [17, 44], [60, 1], [0, 61]];
    for (&dtype, shards) in b.floats().iter().zip(shards) {
        let classes = shards[0] + shards[1];
        let loss = LossCase::with_every_option(draw, 5, classes, dtype);
        cases.push((Box::new(loss.clone()), shards));
        cases.push((Box::new(loss.with_probabilities(draw)), shards));
        let rows = if classes < 100 { 300 } else { 5 };
        cases.push((
            Box::new(LinearCase::with_every_option(
                draw,
                [rows, 8, classes],
                dtype,
            )),
            shards,
        ));
    }
    cases
}

fn two_processes(b: &Backend) -> Result<()> {
    if let (Ok(rank), Some(folder)) = (env::var(RANK), env::var_os(FOLDER)) {
        return be_a_rank(b, rank.parse()?, folder.as_ref());
    }
    let folder = env::temp_dir().join(format!("candle-fused-nccl-{}", std::process::id()));
    fs::create_dir(&folder)?;
    let outcome = run_ranks(&folder).and_then(|()| judge(b, &folder));
    fs::remove_dir_all(&folder)?;
    outcome
}

fn run_ranks(folder: &Path) -> Result<()> {
    let start = |rank| {
        let environment = [
            (RANK, rank),
            (
                FOLDER,
                folder
                    .to_str()
                    .context("the temporary folder is not UTF-8")?,
            ),
            // NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
            ("NCCL_HOSTID", rank),
            ("NCCL_SOCKET_IFNAME", "lo"),
            ("NCCL_IB_DISABLE", "1"),
            ("NCCL_RAS_ENABLE", "0"),
        ];
        Rerun::start(
            concat!(module_path!(), "::cuda::two_processes"),
            &environment,
        )
    };
    let ranks = [start("0")?, start("1")?];
    // If one fails, the other only waits for it, so both are heard.
    let mut failures = Failures::default();
    std::thread::scope(|scope| {
        let waiting = ranks.map(|rank| scope.spawn(|| rank.finish(PATIENCE)));
        for (rank, thread) in waiting.into_iter().enumerate() {
            failures.note(
                thread
                    .join()
                    .expect("waiting does not panic")
                    .context(format!("rank {rank}")),
            );
        }
    });
    failures.finish()
}

fn judge(b: &Backend, folder: &Path) -> Result<()> {
    let load = |rank: usize| safetensors::load(folder.join(format!("results{rank}")), &Device::Cpu);
    let (saved, mut failures) = ([load(0)?, load(1)?], Failures::default());
    for (index, (whole, shards)) in cases(b).iter().enumerate() {
        let wants = whole.wants();
        let of_case = |saved: &HashMap<_, candle_core::Tensor>| {
            (0..wants.len())
                .map(|result| saved[&format!("{index}.{result}")].clone())
                .collect()
        };
        let outcome = compare_ranks(&**whole, &wants, &saved.each_ref().map(of_case));
        failures
            .note(outcome.with_context(|| format!("shards {shards:?} of {}", whole.describe())));
    }
    failures.finish()
}

fn be_a_rank(b: &Backend, rank: usize, folder: &Path) -> Result<()> {
    if rank == 0 {
        let id = Id::new().map_err(|error| anyhow!("no NCCL id: {error:?}"))?;
        fs::write(
            folder.join("draft"),
            id.internal().map(|byte| byte.to_ne_bytes()[0]),
        )?;
        fs::rename(folder.join("draft"), folder.join("id"))?;
    }
    wait_for(&folder.join("id"))?;
    let id: [u8; 128] = fs::read(folder.join("id"))?[..].try_into()?;
    let id = Id::uninit(id.map(|byte| c_char::from_ne_bytes([byte])));
    let stream = b.device.as_cuda_device()?.cuda_stream();
    let comm = Comm::from_rank(stream, rank, 2, id)
        .map_err(|error| anyhow!("no communicator: {error:?}"))?;
    #[allow(
        clippy::arc_with_non_send_sync,
        reason = "cudarc's communicator is neither"
    )]
    let comm = Arc::new(comm);
    // SAFETY: only this thread uses the communicator.
    let group: Arc<dyn Collective> = Arc::new(unsafe { Nccl::new(comm) });
    assert_eq!((group.rank(), group.world_size()), (rank, 2));

    let mut saved = HashMap::new();
    for (index, (whole, shards)) in cases(b).iter().enumerate() {
        let case = whole.shard(group.clone(), shards);
        let results = run_to_host(&*case, &b.device).with_context(|| whole.describe())?;
        saved.extend(
            results
                .into_iter()
                .enumerate()
                .map(|(result, tensor)| (format!("{index}.{result}"), tensor)),
        );
    }
    safetensors::save(&saved, folder.join(format!("results{rank}")))?;
    // Dropping the communicator aborts it, perhaps under the other rank's last exchange.
    wait_for(&folder.join(format!("results{}", 1 - rank)))
}

fn wait_for(file: &Path) -> Result<()> {
    let deadline = Instant::now() + PATIENCE / 3;
    while !file.exists() {
        ensure!(
            Instant::now() < deadline,
            "the other rank never wrote {file:?}"
        );
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}
