"""Each case's inputs, and the call that does its work in each peer."""

import math
from collections.abc import Callable, Sequence
from types import FunctionType

import torch
import torch._functorch.config
from figures import Case
from torch import Tensor
from torch.nn import functional

from peers import norms, options, sampling
from peers.options import DTYPES, Call

# The options of benches/speed/case.rs, and the inputs of benches/speed/inputs.rs.
TEMPERATURE = 0.7
TOP_K = 20
STANDARD_DEVIATION = 3.0
MOST_VIEWS = 512

# How many of its first inputs a case gives the gradient for, after its loss.
GRADIENTS = {"loss-grad": 1, "linear": 2}


def inputs(case: Case, device: str, rotation_bytes: int) -> list[list[Tensor]]:
    """Sets of arguments that together cover `rotation_bytes`, to be used in turn."""
    dtype, shape = DTYPES[case.dtype], case.shape

    def random(shape: Sequence[int], deviation: float = STANDARD_DEVIATION) -> Tensor:
        flat = torch.empty(math.prod(shape) + case.offset, dtype=dtype, device=device)
        return flat.normal_(0, deviation)[case.offset :].view(shape).detach()

    if case.op == "linear":
        tokens, width, classes = shape
        targets = torch.randint(classes, (tokens,), device=device)
        weight = random((classes, width), width**-0.5)
        return [[random((tokens, width)), weight, targets]]
    size = math.prod(shape) * dtype.itemsize
    count = min(max(1, math.ceil(rotation_bytes / size)), MOST_VIEWS)
    if case.op == "backward" and case.options:
        masks, wanted = options.masks(case, device), options.output_dtype(case)
        return [[random(shape), random(shape).to(wanted), *masks] for _ in range(count)]
    if case.op == "backward":
        dim = case.dims[0]
        return [[random(shape).softmax(dim), random(shape)] for _ in range(count)]
    if norms.kind(case):
        tensors = 2 if norms.is_backward(case) or case.op == "residual-rms" else 1
        sets = [[random(shape) for _ in range(tensors)] for _ in range(count)]
        parameters = norms.parameters(case, sets[0][0])
        return [each + parameters for each in sets]
    shared = constants(case, device)
    return [[random(shape), *shared] for _ in range(count)]


def constants(case: Case, device: str) -> list[Tensor]:
    """The targets, weights and masks that follow a case's main input."""
    if case.op in ("loss", "loss-grad", "logprobs"):
        return options.targets(case, device)
    return options.masks(case, device)


def uses_autograd(case: Case) -> bool:
    """Whether the case is a backward pass alone, of a graph that is kept."""
    return norms.is_backward(case) or (case.op == "backward" and bool(case.options))


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def forward(case: Case) -> Call | None:
    """A case in PyTorch's own ops, less the gradients."""
    if norms.kind(case):
        return norms.forward(case)
    if case.op == "softmax" or uses_autograd(case):
        return options.softmax(case)
    dim, dims, loss = case.dims[0], case.dims, options.loss(case)

    def backward(y: Tensor, upstream: Tensor) -> list[Tensor]:
        return [torch._softmax_backward_data(upstream, y, dim, y.dtype)]

    def moments(x: Tensor) -> list[Tensor]:
        variance, mean = torch.var_mean(x, dims, correction=0)
        return [mean, variance]

    def logprobs(x: Tensor, tokens: Tensor) -> list[Tensor]:
        z, chosen = widened(x) / TEMPERATURE, tokens[:, None]
        logs = z.log_softmax(-1)
        top = logs.topk(TOP_K)
        return [
            z[:, 0] - logs[:, 0],
            -(logs.exp() * logs).sum(-1),
            logs.gather(-1, chosen),
            (x > x.gather(-1, chosen)).sum(-1) + 1,
            top.values,
            top.indices,
        ]

    def linear(hidden: Tensor, weight: Tensor, targets: Tensor) -> Sequence[Tensor]:
        return loss(widened(functional.linear(hidden, weight)), targets)

    calls: dict[str, Call] = {"backward": backward, "loss": loss, "loss-grad": loss}
    calls |= {"moments": moments, "logprobs": logprobs, "linear": linear}
    return calls.get(case.op)


def with_gradients(case: Case, call: Call | None) -> Call | None:
    """Follows a loss with autograd, if the case asks for gradients."""
    if call is not None and uses_autograd(case):
        return norms.backward(call, of_others=norms.is_backward(case))
    count = GRADIENTS.get(case.op)
    if call is None or count is None:
        return call

    def both(*arguments: Tensor) -> list[Tensor]:
        variables = [x.requires_grad_() for x in arguments[:count]]
        (loss,) = call(*arguments)
        return [loss, *torch.autograd.grad(loss, variables)]

    return both


def pytorch(case: Case) -> Call | None:
    if sampling.kind(case):
        return sampling.pytorch(case)
    return with_gradients(case, forward(case))


def compiled(case: Case) -> Call | None:
    call = forward(case)
    if not isinstance(call, FunctionType):
        return None
    # Or a backward pass would overwrite what its forward pass saved, and could run only once.
    torch._functorch.config.donated_buffer = False
    # Dynamo caches by code object. With its own, a call skips the other shapes' guards.
    code = call.__code__.replace()
    alone = FunctionType(code, call.__globals__, closure=call.__closure__)
    alone.__defaults__ = call.__defaults__
    return with_gradients(case, torch.compile(alone, dynamic=False, fullgraph=True))


def liger(case: Case) -> Call | None:
    """Its Triton kernels. The gradient overwrites the logits, so later calls see that."""
    if norms.kind(case):
        return with_gradients(case, norms.liger(case))
    from liger_kernel import ops
    from liger_kernel.ops.softmax import _softmax_backward
    from liger_kernel.ops.utils import calculate_settings

    def softmax(x: Tensor) -> list[Tensor]:
        return [ops.LigerSoftmaxFunction.apply(x)]

    def backward(y: Tensor, upstream: Tensor) -> list[Tensor]:
        return [_softmax_backward(upstream, y, *calculate_settings(case.width), False)]

    def loss(x: Tensor, targets: Tensor, weights: Tensor | None = None) -> list[Tensor]:
        z_loss = options.Z_LOSS if case.has("z-loss") else 0.0
        smoothing = options.SMOOTHING if case.has("smoothing") else 0.0
        cap = options.LOSS_CAP if case.has("cap") else None
        settings = (weights, -100, z_loss, smoothing, "mean", cap)
        return [ops.LigerCrossEntropyFunction.apply(x, targets, *settings)[0]]

    def linear(hidden: Tensor, weight: Tensor, targets: Tensor) -> list[Tensor]:
        function = ops.LigerFusedLinearCrossEntropyFunction
        return [function.apply(hidden, weight, targets)[0]]

    if case.op == "linear":
        return with_gradients(case, linear)
    calls: dict[str, Call] = {"loss": loss, "loss-grad": loss}
    if not case.options:
        calls |= {"softmax": softmax, "backward": backward}
    if case.has("probabilities", "f32-probabilities"):
        return None
    return with_gradients(case, calls.get(case.op)) if case.is_matrix else None


def quack(case: Case) -> Call | None:
    if norms.kind(case):
        return with_gradients(case, norms.quack(case))
    from quack.cross_entropy import cross_entropy_fwd
    from quack.softmax import softmax_bwd, softmax_fwd

    # It holds each row in a cluster's shared memory.
    if not case.is_matrix or case.options or case.width > 2**20:
        return None

    def softmax(x: Tensor) -> list[Tensor]:
        return [softmax_fwd(x)]

    def backward(y: Tensor, upstream: Tensor) -> list[Tensor]:
        return [softmax_bwd(upstream, y)]

    def loss(x: Tensor, targets: Tensor) -> list[Tensor]:
        return [cross_entropy_fwd(x, targets).mean()]

    # Its one-pass gradient is that of the sum; equal class weights make it the mean's.
    shares = torch.full((case.width,), 1 / case.shape[0], device="cuda")

    def loss_and_grad(x: Tensor, targets: Tensor) -> list[Tensor]:
        losses, gradient = cross_entropy_fwd(x, targets, weight=shares, return_dx=True)
        return [losses.sum(), gradient]

    calls: dict[str, Call] = {"softmax": softmax, "backward": backward}
    calls |= {"loss": loss, "loss-grad": loss_and_grad}
    return calls.get(case.op)


def flashinfer(case: Case) -> Call | None:
    return sampling.flashinfer(case) if sampling.kind(case) else norms.flashinfer(case)


PEERS: dict[str, Callable[[Case], Call | None]] = {
    "PyTorch": pytorch,
    "torch.compile": compiled,
    "Liger": liger,
    "quack": quack,
    "FlashInfer": flashinfer,
}
