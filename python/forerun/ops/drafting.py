"""The inputs of EAGLE or MTP after a round: each committed row, with the token that followed it.

`tokens` is the target's input, in which request i has the rows from starts[i] up to starts[i + 1]. Any after
the last request are padding. `next_tokens` has each request's last emitted token, or the first of its next
prompt chunk. All outputs keep the number of rows, so no shape depends on what was accepted.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ._call import Call


class CompactRows(NamedTuple):
    rows: Tensor
    """The target's row for each of the drafter's, to gather features with. Padding has row 0 and token 0."""
    tokens: Tensor
    starts: Tensor
    last_rows: Tensor
    """[batch]: the rows whose logits give the first drafts."""


class CatchUpInputs(NamedTuple):
    """As CompactRows, and where each row goes. Padding has position 0 and slot -1."""

    rows: Tensor
    tokens: Tensor
    starts: Tensor
    last_rows: Tensor
    positions: Tensor
    slots: Tensor


class PaddedRows(NamedTuple):
    tokens: Tensor
    """Rejected rows have token 0."""
    last_rows: Tensor
    """[batch]: the index to sample."""


def _take_target(call: Call, tokens: Tensor, starts: Tensor, next_tokens: Tensor) -> Tensor:
    call.take("tokens", tokens, "rows", key="target_tokens")
    starts = call.take_starts(starts, call["rows"], key="target_starts")
    call.take("next_tokens", next_tokens, "batch")
    return starts


def _take_chains(
    tokens: Tensor, starts: Tensor, draft_ends: Tensor, counts: Tensor, next_tokens: Tensor
) -> Call:
    call = Call()
    starts = _take_target(call, tokens, starts, next_tokens)
    draft_ends = call.take("draft_ends", draft_ends, "batch")
    counts = call.take("counts", counts, "batch")
    if call.checks_values:
        drafts = draft_ends.diff(prepend=draft_ends.new_zeros(1))
        fits = (drafts == 0) | (drafts > 0) & (drafts < starts.diff())
        call.require("draft_ends", fits, "be a running sum, with fewer drafts than rows for each request")
        call.require(
            "counts", (drafts == 0) | (counts >= 1) & (counts <= drafts + 1), "be from 1 to the drafts + 1"
        )
    return call


def _new_rows(call: Call) -> CompactRows:
    return CompactRows(
        call.new(call["rows"]), call.new(call["rows"]), call.new_starts(), call.new(call["batch"])
    )


def drop_rejected(
    tokens: Tensor, starts: Tensor, draft_ends: Tensor, counts: Tensor, next_tokens: Tensor
) -> CompactRows:
    """For chains: closes the gaps that rejected rows leave.

    `draft_ends` is the inclusive sum of each request's drafts, and `counts` has the tokens that each emitted.
    A request without drafts, such as a prompt chunk, keeps all its rows.
    """
    call = _take_chains(tokens, starts, draft_ends, counts, next_tokens)
    kept = _new_rows(call)
    call.run("drop_rejected", **kept._asdict())
    return kept


def pad_rejected(
    tokens: Tensor, starts: Tensor, draft_ends: Tensor, counts: Tensor, next_tokens: Tensor
) -> PaddedRows:
    """As drop_rejected(), but every row stays where it is."""
    call = _take_chains(tokens, starts, draft_ends, counts, next_tokens)
    padded = PaddedRows(call.new(call["rows"]), call.new(call["batch"]))
    call.run("pad_rejected", **padded._asdict())
    return padded


def catch_up_inputs(
    tokens: Tensor,
    starts: Tensor,
    is_prompt: Tensor,
    path: Tensor,
    counts: Tensor,
    next_tokens: Tensor,
    lengths: Tensor,
    block_table: Tensor,
    block_size: int,
) -> CatchUpInputs:
    """For prompt chunks and trees in one batch. A chunk keeps all its rows, and a tree its accepted `path`.

    `lengths` has each request's cached tokens before the round.
    """
    call = Call()
    starts = _take_target(call, tokens, starts, next_tokens)
    is_prompt = call.take("is_prompt", is_prompt, "batch", torch.bool)
    path, counts = call.take("path", path, "batch depth"), call.take("counts", counts, "batch")
    call.take_paging(lengths, block_table, block_size)
    if call.checks_values:
        call.require_path(path, counts.masked_fill(is_prompt, 0), starts.diff())
        call.require_room(torch.where(is_prompt, starts.diff(), counts))
    inputs = CatchUpInputs(*_new_rows(call), call.new(call["rows"]), call.new(call["rows"]))
    call.run("catch_up_inputs", **inputs._asdict())
    return inputs
