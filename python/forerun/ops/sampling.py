"""Sampling whose noise is a function of a seed, a position and a token id."""

import math
from typing import NamedTuple, SupportsFloat

import torch
from torch import Tensor

from .. import _core
from ..errors import Error
from ._call import INT32_MAX, Call, whole_number
from .verifying import Accepted, new_accepted

FLOATS = torch.float32, torch.bfloat16, torch.float16


class Sampled(NamedTuple):
    tokens: Tensor
    logprobs: Tensor
    """The sampled tokens' log-probabilities, before temperature and filters."""


def _setting(
    call: Call, name: str, value: Tensor | float, dtype: torch.dtype, low: int, high: float
) -> object:
    if isinstance(value, Tensor):
        taken = call.take(name, value, "rows", dtype)
        call.within(name, low, high)
        return taken
    if dtype == torch.int32:
        return whole_number(name, value, low)
    if not isinstance(value, SupportsFloat) or not low <= float(value) <= high:
        raise Error(f"{name} is {value!r}, but must be a number from {low} to {high}, or a tensor of them")
    return float(value)


def sample(
    logits: Tensor,
    seeds: Tensor,
    positions: Tensor,
    temperature: Tensor | float = 1.0,
    top_k: Tensor | int = 0,
    top_p: Tensor | float = 1.0,
    min_p: Tensor | float = 0.0,
) -> Sampled:
    """The token that the engine would pick from each row of `logits`, for the seed (int64) and its position.

    The position is the sampled token's own, one after its row's. Each setting is one number, or one for each
    row. A drafter that samples with the same seeds and positions tends to guess the same tokens. A row with a
    NaN gives any token, and NaN as its log-probability.
    """
    call = Call()
    logits = call.check("logits", logits, "rows vocabulary", *FLOATS)
    whole_number("the vocabulary of logits", call["vocabulary"], 1, _core.MAX_VOCABULARY)
    call.take("seeds", seeds, "rows", torch.int64)
    call.take("positions", positions, "rows")
    settings = {
        "temperature": _setting(call, "temperature", temperature, torch.float32, 0, math.inf),
        "top_k": _setting(call, "top_k", top_k, torch.int32, -1, INT32_MAX),
        "top_p": _setting(call, "top_p", top_p, torch.float32, 0, 1),
        "min_p": _setting(call, "min_p", min_p, torch.float32, 0, 1),
    }
    sampled = Sampled(call.new(call["rows"]), call.new(call["rows"], dtype=torch.float32))
    call.run("sample", logits=call.matrix(logits, torch.float32), **settings, **sampled._asdict())
    return sampled


def reject_chain(
    drafts: Tensor,
    draft_probs: Tensor,
    target_probs: Tensor,
    seeds: Tensor,
    positions: Tensor,
    draft_counts: Tensor | None = None,
) -> Accepted:
    """Classic speculative sampling, which keeps the target's distribution but not its text.

    `drafts` [batch, k] were drawn from `draft_probs` [batch, k, vocabulary], and `target_probs` has k + 1
    rows for each. `positions` has that of each first draft. The noise is independent of sample()'s.
    """
    call = Call()
    call.take("drafts", drafts, "batch k")
    q = call.check("draft_probs", draft_probs, "batch k vocabulary", *FLOATS)
    p = call.check("target_probs", target_probs, "batch k+1 vocabulary", *FLOATS)
    whole_number("the vocabulary of target_probs", call["vocabulary"], 1, _core.MAX_VOCABULARY)
    call.take("seeds", seeds, "batch", torch.int64)
    call.take("positions", positions, "batch")
    call.take_optional("draft_counts", draft_counts, "batch")
    call.within("drafts", -1, call["vocabulary"] - 1)
    call.within("draft_counts", 0, call["k"])
    if call.checks_values:
        for name, probs in ("draft_probs", q), ("target_probs", p):
            call.require(name, probs.amin(-1) >= 0, "hold probabilities, not logits")
        call.require("target_probs", p.amax(-1) > 0, "give some token a chance")
    accepted = new_accepted(call, call["k"] + 1)
    p, q = (call.matrix(probs.flatten(0, 1), torch.float32) for probs in (p, q))
    call.run("reject_chain", target_probs=p, draft_probs=q, **accepted._asdict())
    return accepted
