"""The norms' inputs, and the call that does their work in each peer."""

from collections.abc import Callable, Sequence
from weakref import WeakValueDictionary

import torch
from figures import Case
from torch import Tensor
from torch.nn import functional

# As in benches/speed/norm.rs.
GROUPS = 32
EPS = 1e-5
KINDS = ("rms", "residual-rms", "layer", "group", "batch")

Call = Callable[..., Sequence[Tensor]]


def kind(case: Case) -> str | None:
    name = case.op.removesuffix("-backward")
    return name if name in KINDS else None


def is_backward(case: Case) -> bool:
    return kind(case) is not None and case.op.endswith("-backward")


def parameters(case: Case, like: Tensor) -> list[Tensor]:
    channels = torch.arange(case.width, device=like.device)
    both = [0.5 + channels % 8 / 8, channels % 5 / 4 - 0.5]
    return [each.to(like.dtype) for each in both[: 1 if "rms" in case.op else 2]]


def forward(case: Case) -> Call:
    """With the channels last, PyTorch gets a view in its channels-last format."""
    dim, shape = case.dims[0], (case.width,)

    def rms(x: Tensor, weight: Tensor) -> list[Tensor]:
        y = functional.rms_norm(x.movedim(dim, -1), shape, weight, EPS)
        return [y.movedim(-1, dim)]

    def residual_rms(x: Tensor, residual: Tensor, weight: Tensor) -> list[Tensor]:
        total = x + residual
        return [*rms(total, weight), total]

    def layer(x: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
        y = functional.layer_norm(x.movedim(dim, -1), shape, weight, bias, EPS)
        return [y.movedim(-1, dim)]

    def group(x: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
        y = functional.group_norm(x.movedim(dim, 1), GROUPS, weight, bias, EPS)
        return [functional.silu(y).movedim(1, dim)]

    def batch(x: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
        y = functional.batch_norm(
            x.movedim(dim, 1), None, None, weight, bias, training=True, eps=EPS
        )
        return [y.movedim(1, dim)]

    calls: list[Call] = [rms, residual_rms, layer, group, batch]
    return dict(zip(KINDS, calls, strict=True))[str(kind(case))]


def backward(call: Call, of_others: bool) -> Call:
    """Autograd alone. The forward pass runs once for each input, and its graph is kept."""
    inputs: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
    graphs: dict[int, tuple[Tensor, list[Tensor]]] = {}

    def gradients(x: Tensor, upstream: Tensor, *others: Tensor) -> Sequence[Tensor]:
        if inputs.get(id(x)) is not x:
            for stale in graphs.keys() - inputs.keys():
                del graphs[stale]
            tracked, constant = ((x, *others), ()) if of_others else ((x,), others)
            variables = [each.detach().requires_grad_() for each in tracked]
            y = call(*variables, *constant)[0]
            inputs[id(x)], graphs[id(x)] = x, (y, variables)
        y, variables = graphs[id(x)]
        return list(torch.autograd.grad(y, variables, upstream, retain_graph=True))

    return gradients


def liger(case: Case) -> Call | None:
    from liger_kernel import ops

    def rms(x: Tensor, weight: Tensor) -> list[Tensor]:
        return [ops.LigerRMSNormFunction.apply(x, weight, EPS, 0.0, "gemma", False)]

    def residual_rms(x: Tensor, residual: Tensor, weight: Tensor) -> list[Tensor]:
        return list(ops.LigerFusedAddRMSNormFunction.apply(x, residual, weight, EPS))

    def layer(x: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
        return [ops.LigerLayerNormFunction.apply(x, weight, bias, EPS)]

    calls: dict[str, Call] = {"rms": rms, "residual-rms": residual_rms, "layer": layer}
    return calls.get(str(kind(case))) if case.is_matrix else None


def quack(case: Case) -> Call | None:
    from quack.rmsnorm import layernorm_fwd, rmsnorm

    def rms(x: Tensor, weight: Tensor) -> list[Tensor]:
        return [rmsnorm(x, weight, eps=EPS)]

    def residual_rms(x: Tensor, residual: Tensor, weight: Tensor) -> list[Tensor]:
        return list(rmsnorm(x, weight, residual=residual, eps=EPS, prenorm=True))

    # It takes these in f32 only.
    weight, bias = parameters(
        Case("layer", "f32", case.shape, case.dims, 0, ()),
        torch.empty(0, device="cuda"),
    )

    def layer(x: Tensor, *_: Tensor) -> list[Tensor]:
        return [layernorm_fwd(x, weight, bias, eps=EPS)]

    calls: dict[str, Call] = {"rms": rms, "rms-backward": rms}
    calls |= {"residual-rms": residual_rms, "layer": layer}
    return calls.get(case.op) if case.is_matrix else None


def flashinfer(case: Case) -> Call | None:
    """With a residual it works in place, so later calls see its results."""
    from flashinfer.norm import fused_add_rmsnorm, rmsnorm

    def rms(x: Tensor, weight: Tensor) -> list[Tensor]:
        return [rmsnorm(x, weight, EPS)]

    def residual_rms(x: Tensor, residual: Tensor, weight: Tensor) -> list[Tensor]:
        fused_add_rmsnorm(x, residual, weight, EPS)
        return [x, residual]

    calls: dict[str, Call] = {"rms": rms, "residual-rms": residual_rms}
    return calls.get(case.op) if case.is_matrix and case.dtype != "f32" else None
