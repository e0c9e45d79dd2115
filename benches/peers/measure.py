"""Checks and times one peer, by the method of benches/speed/timing.rs."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from figures import Case, Result
from torch import Tensor

from peers import sampling, work
from peers.options import Call

BATCHES = 5
SLOW_MICROS = 500e3
CALLS_IN_A_GRAPH = 64
# Relative to each output's norm, and wide enough for any honest implementation.
TOLERANCES = {"f32": 2e-4, "f16": 1e-2, "bf16": 5e-2}
F16_UNDERFLOW = 6e-8


class Bench:
    def __init__(
        self, peer: str, device: str, rotation_bytes: int, graph: bool
    ) -> None:
        self.graph = graph
        self.peer, self.device, self.rotation_bytes = peer, device, rotation_bytes
        self.calls: dict[Case, Call | None] = {}
        if graph:
            # A backward pass runs on the stream of its forward pass, and the default
            # stream cannot be captured.
            torch.cuda.set_stream(torch.cuda.Stream())

    def call(self, case: Case) -> Call | None:
        if case not in self.calls:
            self.calls[case] = work.PEERS[self.peer](case)
        return self.calls[case]

    def synchronize(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()

    def release(self) -> Result:
        """Leaves the GPU's memory to the other processes."""
        torch.cuda.empty_cache()
        return {}

    def warm(self, case: Case) -> Result:
        """Makes the peer compile its kernels. Other processes may be doing the same."""
        call = self.call(case)
        if call is not None and self.peer != "PyTorch":
            call(*work.inputs(case, self.device, rotation_bytes=0)[0])
            self.synchronize()
        return self.release()

    def measure(self, case: Case, ms: float) -> Result:
        call, reference = self.call(case), work.pytorch(case)
        if call is None or reference is None:
            return {}
        inputs = work.inputs(case, self.device, self.rotation_bytes)
        # Before the peer runs, since it may overwrite its input.
        expected = reference(*map(in_f64, inputs[0]))
        expected = [output.detach() for output in expected]

        result: Result = {}
        if self.device == "cuda":
            before = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
        outputs = call(*inputs[0])
        if self.device == "cuda":
            peak = torch.cuda.max_memory_allocated() - before
            result["mib"] = round(peak / 2**20, 2)
        if sampling.kind(case):
            wrong = sampling.check(case, inputs[0][0], outputs[0])
        else:
            wrong = check(case, outputs, expected)
        if wrong:
            result["wrong"] = wrong
        del outputs, expected

        turns = itertools.cycle(inputs)
        if work.uses_autograd(case):
            for arguments in inputs:
                call(*arguments)
        timer = self.time_replays if self.graph else self.time
        result["us"] = round(timer(lambda: call(*next(turns)), ms), 2)
        return result

    def time_replays(self, call: Callable[[], object], ms: float) -> float:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            for _ in range(CALLS_IN_A_GRAPH):
                call()
        return self.time(graph.replay, ms) / CALLS_IN_A_GRAPH

    def time(self, call: Callable[[], object], ms: float) -> float:
        def batch(calls: int) -> float:
            self.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                call()
            self.synchronize()
            return (time.perf_counter() - start) * 1e6 / calls

        # The check has disturbed the allocator's cache, which one call restores.
        if (estimate := batch(1)) < SLOW_MICROS:
            estimate = batch(1)
        if estimate > SLOW_MICROS:
            return estimate
        calls = math.ceil(ms * 1e3 / BATCHES / estimate)
        batches = min(int(2e3 * ms / estimate) | 1, BATCHES)
        return statistics.median(batch(calls) for _ in range(batches))


def in_f64(x: Tensor) -> Tensor:
    return x.double() if x.is_floating_point() else x


def check(case: Case, outputs: Sequence[Tensor], expected: Sequence[Tensor]) -> str:
    """How the outputs miss PyTorch's in f64, or nothing."""
    pairs = list(zip(outputs, expected, strict=True))
    if case.op == "logprobs":
        pairs.pop()  # PyTorch gives the ids of equal logits in any order.
    for index, (output, exact) in enumerate(pairs):
        root_count = math.sqrt(exact.numel())
        error = float(torch.dist(output.detach().double(), exact.double()))
        size = float(exact.double().norm())
        if case.op == "moments" and index == 0:
            size += work.STANDARD_DEVIATION * root_count  # The mean is near 0.
        underflow = F16_UNDERFLOW * root_count if case.dtype == "f16" else 0
        tolerance = TOLERANCES["bf16" if case.has("to-bf16") else case.dtype]
        if not error <= tolerance * size + underflow:
            return f"output {index}: relative error {error / size:.1e}"
    return ""
