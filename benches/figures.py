"""The saved figures of a run, and the names of its cases."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NotRequired, TypedDict

OURS = "candle-fused"
CONTENDERS = (
    OURS,
    "Candle",
    "PyTorch",
    "torch.compile",
    "Liger",
    "quack",
    "FlashInfer",
)


class Result(TypedDict, total=False):
    """One contender on one case. Empty if it offers no such op."""

    us: float
    mib: float
    wrong: str
    failed: str


class Record(TypedDict):
    group: str
    case: str
    model: NotRequired[str]
    floor: NotRequired[float]
    reads: NotRequired[int]
    results: dict[str, Result]


class Figures(TypedDict):
    machine: str
    cuda: bool
    graph: NotRequired[bool]
    threads: int
    rotation_bytes: int
    ms: dict[str, float]
    copy_gb_s: float
    read_gb_s: float
    calls: dict[str, float]
    versions: NotRequired[dict[str, str]]
    cases: list[Record]


@dataclass(frozen=True)
class Case:
    """Written op:dtype:shape[@dims][+offset][/option]..., as in the Rust benchmark."""

    op: str
    dtype: str
    shape: tuple[int, ...]
    dims: tuple[int, ...]
    offset: int
    options: tuple[str, ...]

    @staticmethod
    def parse(name: str) -> "Case":
        name, *options = name.split("/")
        op, dtype, rest = name.split(":")
        rest, _, offset = rest.partition("+")
        sizes, _, dims = rest.partition("@")
        shape = tuple(map(int, sizes.split("x")))
        reduced = tuple(map(int, dims.split(","))) if dims else (len(shape) - 1,)
        return Case(op, dtype, shape, reduced, int(offset or 0), tuple(options))

    def has(self, *options: str) -> bool:
        return any(option in self.options for option in options)

    @property
    def width(self) -> int:
        return math.prod(self.shape[dim] for dim in self.dims)

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) == 2 and self.dims == (1,)


def slug(figures: Figures) -> str:
    return re.sub(r"\W+", "-", figures["machine"].lower()).strip("-")


def load(path: Path) -> Figures:
    figures: Figures = json.loads(path.read_text())
    return figures


def save(figures: Figures, path: Path) -> None:
    """Writes a case a line, which keeps both the file and its diffs small."""
    header = {key: value for key, value in figures.items() if key != "cases"}
    lines = (json.dumps(case, separators=(",", ":")) for case in figures["cases"])
    cases = ",\n".join(lines)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'{json.dumps(header)[:-1]}, "cases": [\n{cases}\n]}}\n')
