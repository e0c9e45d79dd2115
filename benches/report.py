"""Prints Markdown tables from saved figures, and draws share of floor against width.

    python3 benches/report.py benches/results/*h100*.json --plots docs/plots

Several files must come from one kind of machine; a later one's cases replace an earlier's.
The plots need matplotlib.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean

from figures import CONTENDERS, OURS, Case, Figures, Record, Result, load, slug

SWEEPS = ("thin", "sweep", "offsets", "rows", "inner")
TITLES = {
    "softmax": "softmax",
    "backward": "softmax, backward",
    "loss": "loss",
    "loss-grad": "loss and gradient",
    "moments": "moments",
    "layer": "layer norm",
    "layer-backward": "layer norm, backward",
}
# Told apart by their markers too, for readers who cannot tell the colours apart.
COLOURS = ("#0072b2", "#999999", "#d55e00", "#e69f00", "#cc79a7", "#009e73", "#56b4e9")
MARKERS = "ox^sDvP"


def merged(runs: Sequence[Figures]) -> Figures:
    machines = {run["machine"] for run in runs}
    if len(machines) > 1:
        sys.exit(f"the files come from different machines: {sorted(machines)}")
    cases = {(r["group"], r["case"]): r for run in runs for r in run["cases"]}
    figures = runs[0].copy()
    figures["cases"] = list(cases.values())
    figures["calls"] = {k: v for run in runs for k, v in run["calls"].items()}
    return figures


def micros(record: Record, contender: str) -> float | None:
    """The contender's time, if its result was right."""
    result = record["results"].get(contender, {})
    return None if "wrong" in result else result.get("us")


def share(record: Record, contender: str) -> float | None:
    time = micros(record, contender)
    return 100 * record["floor"] / time if time else None


def lead(record: Record, peers: Iterable[str]) -> float | None:
    """How many times as fast this crate is as the fastest of the peers."""
    ours = micros(record, OURS)
    times = [time for peer in peers if (time := micros(record, peer))]
    return min(times) / ours if ours and times else None


def present(records: Sequence[Record]) -> list[str]:
    return [c for c in CONTENDERS if any(r["results"].get(c) for r in records)]


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---"] + ["--:"] * (len(header) - 1)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])


def number(value: float) -> str:
    return f"{value:.1f}" if value < 100 else f"{value:.0f}"


def cell(result: Result, best: float | None, with_memory: bool) -> str:
    if "failed" in result:
        reason = result["failed"].partition(":")[0]
        return reason if reason in ("missing", "out of time") else "failed"
    if "us" not in result:
        return "–"
    text = number(result["us"])
    if "wrong" in result:
        text += " (wrong)"
    elif result["us"] == best:
        text = f"**{text}**"
    if with_memory and "mib" in result:
        text += f" ({number(result['mib'])} MiB)"
    return text


def times_table(records: Sequence[Record]) -> str:
    contenders = present(records)

    def row(record: Record) -> list[str]:
        best = min(filter(None, (micros(record, c) for c in contenders)), default=None)
        with_memory = record["group"] in ("linear", "scaling")
        results = (record["results"].get(c, {}) for c in contenders)
        ours = share(record, OURS)
        return [
            (f"{record['model']}: " if "model" in record else "")
            + f"`{record['case']}`"
            + (" (two reads)" if record.get("reads") == 2 else ""),
            number(record["floor"]) if "floor" in record else "–",
            f"{ours:.0f}%" if ours else "–",
            *(cell(result, best, with_memory) for result in results),
        ]

    return table(["case", "floor", "our share", *contenders], map(row, records))


def shares_table(records: Sequence[Record]) -> str:
    """For each op, this crate's share of floor over the widths from 32 up."""
    rows = []
    for op, title in TITLES.items():
        shares = [
            (value, record["case"])
            for record in records
            if (case := Case.parse(record["case"])).op == op
            and case.width >= 32
            and (value := share(record, OURS))
        ]
        if shares:
            values, (lowest, name) = [value for value, _ in shares], min(shares)
            reached = f"{sum(value >= 85 for value in values)} of {len(values)}"
            mean = f"{geometric_mean(values):.0f}%"
            rows.append([title, mean, reached, f"{lowest:.0f}% on `{name}`"])
    header = ["widths from 32 up", "geometric mean share", "at 85% or more", "lowest"]
    return table(header, rows)


def leads(records: Sequence[Record]) -> Iterator[str]:
    peers = [contender for contender in present(records) if contender != OURS]
    rivals = {peer: [peer] for peer in peers}
    if len(peers) > 1:
        rivals = {"the best peer for each case": peers} | rivals
    for title, among in rivals.items():
        ratios = [(ratio, r["case"]) for r in records if (ratio := lead(r, among))]
        if ratios:
            mean, (lowest, name) = geometric_mean(r for r, _ in ratios), min(ratios)
            yield (
                f"- Against {title}: {mean:.2f}× in the geometric mean of "
                f"{len(ratios)} cases, and {lowest:.2f}× at the least (`{name}`)."
            )


def faults(records: Sequence[Record]) -> Iterator[str]:
    """How often each contender failed or was wrong, with the first reason."""
    counts: Counter[tuple[str, str]] = Counter()
    examples: dict[tuple[str, str], str] = {}
    for record in records:
        for contender, result in record["results"].items():
            if reason := result.get("failed") or result.get("wrong"):
                key = contender, "failed" if "failed" in result else "was wrong"
                counts[key] += 1
                examples.setdefault(key, f"`{record['case']}`: {reason}")
    for key, count in counts.items():
        yield f"- {' '.join(key)} on {count} of {len(records)}, first {examples[key]}"


def markdown(figures: Figures) -> str:
    rates = (
        f"copy {figures['copy_gb_s']:.0f} GB/s, read {figures['read_gb_s']:.0f} GB/s"
    )
    versions = "".join(f", {k} {v}" for k, v in figures.get("versions", {}).items())
    parts = [f"{figures['machine']}: {rates}{versions}. Times are in µs."]
    for group in dict.fromkeys(record["group"] for record in figures["cases"]):
        records = [record for record in figures["cases"] if record["group"] == group]
        body = shares_table(records) if group in SWEEPS else times_table(records)
        parts += [f"### {group}", body, "\n".join([*leads(records), *faults(records)])]
    if figures["calls"]:
        rows = ([name, f"{us:.1f}"] for name, us in figures["calls"].items())
        parts += ["### calls", table(["", "µs"], rows)]
    return "\n\n".join(filter(None, parts))


def curve(figures: Figures, contender: str, op: str, dtype: str) -> dict[int, float]:
    """Share of floor by width."""
    points = {}
    for record in figures["cases"]:
        case = Case.parse(record["case"])
        swept = record["group"] in ("thin", "sweep")
        if swept and (case.op, case.dtype) == (op, dtype):
            if value := share(record, contender):
                points[case.width] = value
            elif record["results"].get(contender):
                points.setdefault(case.width, float("nan"))  # A gap in the line.
    return dict(sorted(points.items()))


def plot(figures: Figures, dtype: str, path: Path) -> bool:
    """Draws a panel for each op, if the figures hold a sweep in this dtype."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(15, 6.4), layout="constrained")
    *panels, corner = figure.subplots(2, 4, sharey=True).flat
    lines = {}
    for panel, (op, title) in zip(panels, TITLES.items(), strict=True):
        for name, colour, marker in zip(CONTENDERS, COLOURS, MARKERS, strict=True):
            if points := curve(figures, name, op, dtype):
                (lines[name],) = panel.plot(
                    list(points),
                    list(points.values()),
                    color=colour,
                    marker=marker,
                    markersize=3.5,
                    linewidth=2.2 if name == OURS else 1.1,
                    zorder=3 if name == OURS else 2,
                )
        panel.axhline(100, color="black", linewidth=0.7, linestyle=":")
        panel.set_xscale("log", base=2)
        ticks = [2**power for power in range(5, 21, 5)]
        panel.set_xticks(ticks, ["32", "1024", "32768", "1048576"])
        panel.set(title=title, xlabel="row width")
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(axis="y", alpha=0.25)
    if not lines:
        return False
    panels[0].set_ylim(bottom=0)
    for panel in panels[::4]:
        panel.set_ylabel("share of floor, %")
    corner.axis("off")
    names = [name for name in CONTENDERS if name in lines]
    heading = f"{figures['machine']}, {dtype}\nhigher is faster\n"
    handles = [lines[name] for name in names]
    corner.legend(handles, names, title=heading, loc="center", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path, help="saved figures")
    parser.add_argument("--plots", type=Path, help="a folder to draw the plots in")
    args = parser.parse_args()
    figures = merged([load(path) for path in args.files])
    print(markdown(figures))
    for dtype in ("bf16", "f16", "f32") if args.plots else ():
        path = args.plots / f"{slug(figures)}-{dtype}.png"
        if plot(figures, dtype, path):
            print(f"drew {path}", file=sys.stderr)


if __name__ == "__main__":
    main()
