"""Runs this crate, Candle and the peers on the same cases, and saves the figures.

    python3 benches/compare.py --cuda table thin    # with every peer
    python3 benches/compare.py table sweep          # on the CPU: PyTorch

`cargo bench --bench speed -- --help` lists the groups. Needs Python 3.11 and PyTorch.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

from figures import Figures, Record, Result, load, save, slug
from peers.worker import PROCESSES, Setup, Worker
from report import SWEEPS, markdown

ROOT = Path(__file__).resolve().parent.parent
# Each peer's package, and its share of the cores while they all compile.
PEERS = {
    "PyTorch": ("torch", 0.0),
    "quack": ("quack-kernels", 0.125),
    "Liger": ("liger-kernel", 0.125),
    "FlashInfer": ("flashinfer-python", 0.0),
    "torch.compile": ("triton", 0.75),
}
MOST_WORKERS = 16
# These compare the crate with itself.
NO_PEERS = ("awkward", "cliffs", "heads", "patterns", "awkward-sampling", "scaling")
# On a GPU the peers would compile for an hour on these; `thin` stands in for them.
LONG_SWEEPS = ("sweep", "offsets", "rows", "inner")
COMPILING_SHARE_OF_TIME = 0.6
# A peer that takes longer over one case counts as hung.
SECONDS_TO_COMPILE = 300.0
SECONDS_TO_MEASURE = 30.0

# Saves the result of a peer on a case.
Recorder = Callable[[str, str, Result], None]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("groups", nargs="*", default=["table"], help="groups or single cases")
    add("--cuda", action="store_true", help="run on the GPU")
    add("--binary", type=Path, help="a built benchmark to run in place of cargo")
    add("--peer", action="append", choices=PEERS, help="only this peer; repeatable")
    add("--filter", action="append", default=[], help="only cases that hold this text")
    add("--no-candle", action="store_true", help="leave out Candle's own ops")
    add("--graph", action="store_true", help="time replays of a CUDA graph")
    add("--ms", type=float, help="how long to time each case")
    add("--seconds", type=float, default=3600, help="give up on the peers after this")
    add("--out", type=Path, help="default: benches/results/<machine>.json")
    return parser.parse_args()


def run_rust(args: argparse.Namespace) -> Figures:
    cargo = ["cargo", "bench", "--manifest-path", str(ROOT / "Cargo.toml")]
    cargo += ["--bench", "speed", *(["--features", "cuda"] if args.cuda else []), "--"]
    command = [str(args.binary.resolve())] if args.binary else cargo
    command += args.groups
    command += [word for text in args.filter for word in ("--filter", text)]
    command += [] if args.cuda else ["--cpu"]
    command += ["--no-candle"] if args.no_candle else []
    command += ["--graph"] if args.graph else []
    command += ["--ms", str(args.ms)] if args.ms else []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "figures.json"
        # It also fails when one case does, and then its figures say which.
        subprocess.run([*command, "--json", str(path)], check=False)
        if not path.exists():
            sys.exit("the Rust benchmark saved no figures")
        figures = load(path)
    if figures["cuda"] != args.cuda:
        sys.exit("--cuda needs a benchmark built with --features cuda")
    return figures


def versions(peers: list[str]) -> dict[str, str]:
    found = {}
    for package, _ in map(PEERS.__getitem__, peers):
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = "missing"
    return found


def compile_all(
    workers: list[Worker], cases: list[str], deadline: float, record: Recorder
) -> None:
    """Shares each peer's cases among its workers, which all compile at once."""
    queues = {worker.peer: deque(cases) for worker in workers}

    def warm(worker: Worker) -> dict[str, Result]:
        results = {}
        while (left := deadline - time.monotonic()) > 0:
            try:
                case = queues[worker.peer].popleft()
            except IndexError:
                break
            # Some grace, since a worker that is stopped must start anew to be timed.
            results[case] = worker.warm(case, min(left + 10, SECONDS_TO_COMPILE))
        return results

    with ThreadPoolExecutor(len(workers)) as threads:
        for worker, results in zip(workers, threads.map(warm, workers), strict=True):
            for case, result in results.items():
                if "failed" in result:
                    record(worker.peer, case, result)


def measure_all(
    workers: list[Worker], ms: dict[str, float], deadline: float, record: Recorder
) -> None:
    """Lets one worker at a time measure those of the cases that it has compiled."""
    for worker in workers:
        for case in filter(ms.__contains__, worker.warmed):
            if (left := deadline - time.monotonic()) <= 0:
                return
            result = worker.measure(case, ms[case], min(left, SECONDS_TO_MEASURE))
            record(worker.peer, case, result)
        worker.release()


def run_peers(
    peers: list[str],
    figures: Figures,
    compared: list[Record],
    deadline: float,
    record: Recorder,
) -> None:
    setup = Setup(
        device="cuda" if figures["cuda"] else "cpu",
        threads=1 if figures["cuda"] else figures["threads"],
        rotation_bytes=figures["rotation_bytes"],
        graph=figures.get("graph", False),
        tuning_lock=PROCESSES.Lock(),
    )
    cores = min(os.cpu_count() or 1, MOST_WORKERS)
    workers = [
        Worker(peer, setup)
        for peer in peers
        for _ in range(max(1, round(cores * PEERS[peer][1])))
    ]
    # The tables go first, so that only a sweep can run out of time.
    tables: dict[str, float] = {}
    sweeps: dict[str, float] = {}
    for entry in sorted(compared, key=lambda entry: entry["group"] in SWEEPS):
        if entry["case"] not in tables:
            stage = sweeps if entry["group"] in SWEEPS else tables
            stage[entry["case"]] = figures["ms"][entry["group"]]

    start = time.monotonic()
    compiled = start + COMPILING_SHARE_OF_TIME * (deadline - start)
    compile_all(workers, [*tables, *sweeps], compiled, record)
    print(
        f"\nthe peers had compiled after {time.monotonic() - start:.0f} s", flush=True
    )
    for stage in (tables, sweeps):
        measure_all(workers, stage, deadline, record)
    print(f"and were timed after {time.monotonic() - start:.0f} s\n", flush=True)
    for worker in workers:
        worker.stop()


def main() -> None:
    args = arguments()
    deadline = time.monotonic() + args.seconds
    figures = run_rust(args)
    out = args.out or ROOT / "benches" / "results" / f"{slug(figures)}.json"
    peers = args.peer or (list(PEERS) if args.cuda else ["PyTorch"])
    figures["versions"] = versions(peers)

    alone = NO_PEERS + (LONG_SWEEPS if args.cuda else ())
    compared = [entry for entry in figures["cases"] if entry["group"] not in alone]
    for unmeasured in compared:
        for peer in peers:
            unmeasured["results"][peer] = {"failed": "out of time"}
    save(figures, out)

    def record(peer: str, case: str, result: Result) -> None:
        for entry in compared:
            if entry["case"] == case:
                entry["results"][peer] = result
        save(figures, out)

    run_peers(peers, figures, compared, deadline, record)
    print(markdown(figures))
    print(f"saved {out}")


if __name__ == "__main__":
    main()
