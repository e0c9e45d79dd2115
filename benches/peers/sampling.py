"""The call that samples in each peer, from the same logits."""

from collections.abc import Callable, Sequence

import torch
from figures import Case
from torch import Tensor

# As in benches/speed/sample.rs.
TEMPERATURE = 0.7
MIN_P = 0.05
TOP_P = 0.9
TOP_K = 50
FILTERS = ("greedy", "temperature", "min-p", "top-p", "top-k-top-p")

Call = Callable[..., Sequence[Tensor]]


def kind(case: Case) -> str | None:
    return case.op.removeprefix("sample-") if case.op.startswith("sample-") else None


def probabilities(case: Case, logits: Tensor) -> tuple[Tensor, Tensor | None]:
    """After the filters, and with their ids if they are sorted."""
    scores, ids = logits.float() / TEMPERATURE, None
    if kind(case) == "top-k-top-p":
        scores, ids = scores.topk(TOP_K)
    elif kind(case) == "top-p":
        scores, ids = scores.sort(descending=True)
    shares = scores.softmax(-1)
    if ids is not None:
        return shares * (shares.cumsum(-1) - shares < TOP_P), ids
    if kind(case) == "min-p":
        return shares * (shares >= MIN_P * shares.amax(-1, keepdim=True)), None
    return shares, None


def pytorch(case: Case) -> Call | None:
    def draw(logits: Tensor) -> list[Tensor]:
        if kind(case) == "greedy":
            return [logits.argmax(-1)]
        shares, ids = probabilities(case, logits)
        # As in vLLM, since torch.multinomial waits for the GPU.
        noise = torch.empty_like(shares).exponential_()
        places = (shares / noise).argmax(-1, keepdim=True)
        return [(places if ids is None else ids.gather(-1, places)).squeeze(-1)]

    return draw if kind(case) in FILTERS else None


def flashinfer(case: Case) -> Call | None:
    from flashinfer import sampling

    # With these it can be captured in a graph.
    fixed = {"seed": 1, "offset": 0}

    def draw(logits: Tensor) -> list[Tensor]:
        if kind(case) == "top-k-top-p":
            scores = logits.float() / TEMPERATURE
            from_logits = sampling.top_k_top_p_sampling_from_logits
            return [from_logits(scores, TOP_K, TOP_P, **fixed)]
        shares = sampling.softmax(logits.float(), TEMPERATURE)
        if kind(case) == "min-p":
            return [sampling.min_p_sampling_from_probs(shares, MIN_P, **fixed)]
        if kind(case) == "top-p":
            return [sampling.top_p_sampling_from_probs(shares, TOP_P, **fixed)]
        return [sampling.sampling_from_probs(shares, **fixed)]

    return draw if kind(case) in FILTERS[1:] else None


def check(case: Case, logits: Tensor, tokens: Tensor) -> str:
    """Each peer has its own random numbers, so this asks only that a token is kept."""
    shares, ids = probabilities(case, logits)
    ordered = logits if ids is None else logits.gather(-1, ids)
    least = ordered.masked_fill(shares == 0, torch.inf).amin(-1)
    if kind(case) == "greedy":
        least = logits.amax(-1)
    drawn = logits.gather(-1, tokens.long()[:, None]).squeeze(-1)
    return "" if bool((drawn >= least).all()) else "it drew a dropped token"
