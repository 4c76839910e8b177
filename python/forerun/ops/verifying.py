"""Compares drafts with the target's tokens, and cuts what was accepted at stops and limits."""

import enum
from typing import NamedTuple

import torch
from torch import Tensor

from ._call import Call, host_range, whole_number
from .trees import MAX_NODES


class Accepted(NamedTuple):
    tokens: Tensor
    """The accepted drafts, then the target's own token, then -1."""
    path: Tensor
    """The node at which each token was sampled, then -1."""
    counts: Tensor
    """[batch], at least 1."""


class Finish(enum.IntEnum):
    RUNNING = 0
    STOP = 1
    LENGTH = 2


class Truncated(NamedTuple):
    counts: Tensor
    finish: Tensor
    """[batch], of Finish."""


def new_accepted(call: Call, depth: int) -> Accepted:
    return Accepted(call.new(call["batch"], depth), call.new(call["batch"], depth), call.new(call["batch"]))


def _verify(
    call: Call, drafts: Tensor, targets: Tensor, draft_counts: Tensor | None, depth: int | None
) -> Accepted:
    call.take("drafts", drafts, "batch nodes-1")
    call.take("targets", targets, "batch nodes")
    call.take_optional("draft_counts", draft_counts, "batch")
    call.within("draft_counts", 0, call["nodes"] - 1)
    nodes = whole_number("the number of nodes in targets", call["nodes"], 1, MAX_NODES)
    accepted = new_accepted(call, nodes if depth is None else whole_number("depth", depth, 1))
    call.run("verify", **accepted._asdict())
    return accepted


def verify_chain(drafts: Tensor, targets: Tensor, draft_counts: Tensor | None = None) -> Accepted:
    """`drafts` is [batch, k], and `targets` [batch, k + 1] has the target's token after each row.

    With targets from sample(), the result is that of plain decoding, at any temperature.
    """
    call = Call()
    call.take_optional("parents", None, "")
    return _verify(call, drafts, targets, draft_counts, None)


def verify_tree(
    drafts: Tensor,
    parents: Tensor,
    targets: Tensor,
    draft_counts: Tensor | None = None,
    depth: int | None = None,
) -> Accepted:
    """As verify_chain(), for `parents` as in a TreeLayout. At most `depth` tokens are emitted."""
    call = Call()
    call.take("parents", parents, "batch nodes")
    if call.checks_values:
        call.within("parents", -1, host_range(call["nodes"]) - 1, "name earlier nodes, or -1")
    return _verify(call, drafts, targets, draft_counts, depth)


def truncate(
    tokens: Tensor,
    counts: Tensor,
    room: Tensor,
    eos_tokens: Tensor | None = None,
    ignore_eos: Tensor | None = None,
    stop_tokens: Tensor | None = None,
) -> Truncated:
    """Cuts each request's first `counts` tokens to its `room`, and after its first end or stop token.

    `eos_tokens` serves all requests, but for those with `ignore_eos`. `stop_tokens` has a row for each,
    padded with -1. A stop on the last token that has room is a stop.
    """
    call = Call()
    call.take("tokens", tokens, "batch depth")
    emitted = call.take("counts", counts, "batch")
    call.take("room", room, "batch")
    call.take_optional("eos_tokens", eos_tokens, "ends")
    call.take_optional("ignore_eos", ignore_eos, "batch", torch.bool)
    call.take_optional("stop_tokens", stop_tokens, "batch stops")
    call.within("counts", 0, call["depth"])
    truncated = Truncated(call.new(call["batch"]), call.new(call["batch"]))
    call.run("truncate", emitted=emitted, **truncated._asdict())
    return truncated
