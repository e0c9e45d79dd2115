"""The softmax and the loss with the options of benches/speed/options.rs."""

import math
from collections.abc import Callable, Sequence

import torch
from figures import Case
from torch import Tensor
from torch.nn import functional

SCALE = 0.125
SOFTMAX_CAP = 50.0
LOSS_CAP = 30.0
SMOOTHING = 0.1
Z_LOSS = 1e-4
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
MASKS = ("padding-mask", "mask", "f32-mask", "bias")
ATTENTION = ("causal", "window", "slopes", "sinks", "padding", "flags", *MASKS)

Call = Callable[..., Sequence[Tensor]]


def output_dtype(case: Case) -> torch.dtype:
    names = (name for name in DTYPES if case.has(f"to-{name}"))
    return DTYPES[next(names, case.dtype)]


def masks(case: Case, device: str) -> list[Tensor]:
    """Any flags, and then any additive mask."""
    if not case.has(*ATTENTION):
        return []
    batch, head, query, key = (
        torch.arange(size, device=device).view(
            [-1 if d == dim else 1 for d in range(4)]
        )
        for dim, size in enumerate(case.shape)
    )
    queries, keys = case.shape[2:]
    unpadded = key < keys - batch * keys // (2 * case.shape[0])
    causal = unpadded & (key <= query + keys - queries)
    dtype = DTYPES[case.dtype]
    makers: dict[str, Callable[[], Tensor]] = {
        "padding": lambda: unpadded,
        "flags": lambda: (batch * 31 + query * 17 + key**2) % 101 >= 20,
        "padding-mask": lambda: unpadded.log().to(dtype),
        "mask": lambda: causal.log().to(dtype),
        "f32-mask": causal.log,
        "bias": lambda: ((head * 7 + query * 3 + key) % 16 / 4 - 2).to(dtype),
    }
    return [make() for name, make in makers.items() if case.has(name)]


def softmax(case: Case) -> Call:
    has = {name: case.has(name) for name in (*ATTENTION, "cap", "log")}
    is_attention, adds, dim = case.has(*ATTENTION), case.has(*MASKS), case.dims[0]
    window = math.ceil(case.width / 4) if has["window"] else case.width
    dtype = output_dtype(case)

    def call(x: Tensor, *given: Tensor) -> list[Tensor]:
        z = x * SCALE if is_attention else x
        if has["cap"]:
            z = (z / SOFTMAX_CAP).tanh() * SOFTMAX_CAP
        if adds:
            z = z + given[-1]
        if has["padding"] or has["flags"]:
            z = torch.where(given[0], z, -math.inf)
        if is_attention:
            heads, queries, keys = x.shape[1:]
            head = torch.arange(heads, device=x.device)[:, None, None]
            key = torch.arange(keys, device=x.device)
            behind = key[keys - queries :, None] - key
        if has["slopes"]:
            z = z - (torch.exp2(-8 * (head + 1) / heads) * behind.abs()).to(z.dtype)
        if has["causal"] or has["window"]:
            z = torch.where((behind >= 0) & (behind < window), z, -math.inf)
        if has["sinks"]:
            z = torch.cat([z, (head % 4).to(z.dtype).expand(*z.shape[:-1], 1)], -1)
        # The check is in f64.
        wanted = x.dtype if x.dtype == torch.float64 else dtype
        inner = torch.promote_types(z.dtype, wanted)
        y = z.log_softmax(dim, inner) if has["log"] else z.softmax(dim, inner)
        return [(y[..., :-1] if has["sinks"] else y).to(wanted)]

    return call


def targets(case: Case, device: str) -> list[Tensor]:
    """The targets, and then any class weights."""
    dtype = DTYPES[case.dtype]
    if case.has("probabilities", "f32-probabilities"):
        first = torch.rand(case.shape, device=device) * (2 / case.width)
        first = first.to(dtype) if case.has("probabilities") else first
    else:
        rows = [size for dim, size in enumerate(case.shape) if dim not in case.dims]
        first = torch.randint(case.width, rows, device=device)
    weights = 0.5 + torch.arange(case.width, device=device) % 8 / 8
    return [first, weights.to(dtype)] if case.has("weights") else [first]


def loss(case: Case) -> Call:
    caps, has_z_loss = case.has("cap"), case.has("z-loss")
    smoothing = SMOOTHING if case.has("smoothing") else 0.0

    def call(x: Tensor, given: Tensor, weights: Tensor | None = None) -> list[Tensor]:
        z = (x / LOSS_CAP).tanh() * LOSS_CAP if caps else x
        # The check, which is in f64, avoids a mean that takes seconds on millions of rows.
        by_row = x.dtype == torch.float64 and weights is None
        result = functional.cross_entropy(
            z,
            given,
            weights,
            reduction="none" if by_row else "mean",
            label_smoothing=smoothing,
        )
        result = result.mean() if by_row else result
        return [
            result + Z_LOSS * z.logsumexp(1).square().mean() if has_z_loss else result
        ]

    return call
