"""Commits to a paged KV cache of your own layout. A slot is block * block_size + offset.

`lengths` has each request's cached tokens before the round, and node j of its tree lies at index lengths + j.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import Error
from ._call import Call, host_range, whole_number
from .trees import MAX_NODES


class CommitSlots(NamedTuple):
    positions: Tensor
    """[batch, width]"""
    slots: Tensor
    """[batch, width], with -1 for a row that is not to be stored."""


def commit_slots(
    lengths: Tensor, counts: Tensor, block_table: Tensor, block_size: int, width: int
) -> CommitSlots:
    """Where each request's next `counts` rows go, in a fixed shape whose unused entries are -1."""
    call = Call()
    call.take_paging(lengths, block_table, block_size)
    counts = call.take("counts", counts, "batch")
    call.within("counts", 0, whole_number("width", width, 0))
    call.require_room(counts)
    result = CommitSlots(call.new(call["batch"], width), call.new(call["batch"], width))
    call.run("commit_slots", **result._asdict())
    return result


def compact_kv(cache: Tensor, block_table: Tensor, lengths: Tensor, path: Tensor, counts: Tensor) -> None:
    """Moves the keys and values of each accepted `path` to the indices of their positions, in place.

    `cache` is [layers, blocks, block_size, heads, width], of any type. Only its last axis must be contiguous,
    so a permuted view serves for another layout. Keys and values may count as layers or as heads.
    """
    call = Call()
    cache = call.check("cache", cache, "layers blocks block_size heads width")
    if cache.stride(-1) != 1:
        raise Error("cache must be contiguous in its last axis, since it is changed in place")
    whole_number("the number of cells in cache", call["blocks"] * call["block_size"], 1)
    call.take_paging(lengths, block_table, call["block_size"])
    path, counts = call.take("path", path, "batch depth"), call.take("counts", counts, "batch")
    whole_number("the depth of path", call["depth"], 1, MAX_NODES)
    if call.checks_values:
        call.require_path(path, counts)
        last = path.masked_fill(host_range(call["depth"]) >= counts[:, None], -1).amax(1)
        call.require_room(last + 1, call["blocks"])
    call.run("compact_kv", cache=cache.view(torch.uint8))
