"""From tree paths to masks and to a drafter's passes, in TensorRT-LLM's layouts.

`paths` is [batch, paths, depth]: a row of rising node numbers from the root, 0, to each leaf, padded with -1.
Node j may see node k if bit k % 32 of word k // 32 of its mask is set.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import Error
from ._call import INT32_MAX, Call, host_range, whole_number

MAX_NODES = 8192  # a GPU keeps three words of shared memory for each


class TreeLayout(NamedTuple):
    masks: Tensor
    """[batch, nodes, words]"""
    offsets: Tensor
    """[batch, nodes]: each node's depth, which is added to the root's position."""
    parents: Tensor
    """[batch, nodes], with -1 for the root and for an absent node."""
    leaves: Tensor
    """[batch, nodes] int8: 0 for a node that has children, else 1."""
    children: Tensor
    """[batch, depth - 1, paths]: for each level, the child counts of the nodes that have any, then zeros."""
    sizes: Tensor
    """[batch]: the nodes, with the root."""


class LevelInputs(NamedTuple):
    """Each request's `sizes` rows come first. The others have the node -1 and zeros."""

    nodes: Tensor
    """[batch, nodes]"""
    tokens: Tensor
    parents: Tensor
    """The node whose state from the drafter is each row's other input."""
    offsets: Tensor
    """From the position of the drafter's first new row."""
    masks: Tensor
    """[batch, nodes, words], with a bit for each row."""
    sizes: Tensor


class Packed(NamedTuple):
    rows: Tensor
    starts: Tensor
    """[batch + 1]"""


def _take_paths(call: Call, paths: Tensor, nodes: int | None) -> int:
    paths = call.take("paths", paths, "batch paths depth")
    if call["depth"] == 0:
        raise Error("paths has no room for the root; its last axis must be at least 1")
    nodes = whole_number("the number of nodes", call["paths"] if nodes is None else nodes, 1, MAX_NODES)
    if call.checks_values:
        call.within("paths", -1, nodes - 1, f"name nodes below {nodes}, or -1")
        above = torch.cat([torch.full_like(paths[..., :1], -1), paths[..., :-1]], -1)
        follows = torch.where(host_range(call["depth"]) == 0, paths == 0, (above >= 0) & (paths > above))
        call.require("paths", follows | (paths < 0), "start at 0 and rise")
        named, above = paths.flatten(1).long() + 1, above.flatten(1)
        parents = above.new_zeros(len(paths), nodes + 1).scatter(1, named, above)
        call.require(
            "paths",
            (parents.gather(1, named) == above).view_as(paths) | (paths < 0),
            "give a node one parent",
        )
    return nodes


def tree_layout(paths: Tensor, nodes: int | None = None) -> TreeLayout:
    """`nodes` is the most in a tree, by default the number of paths, as in TensorRT-LLM."""
    call = Call()
    nodes = _take_paths(call, paths, nodes)
    batch = call["batch"]
    layout = TreeLayout(
        masks=call.new(batch, nodes, -(-nodes // 32)),
        offsets=call.new(batch, nodes),
        parents=call.new(batch, nodes),
        leaves=call.new(batch, nodes, dtype=torch.int8),
        children=call.new(batch, call["depth"] - 1, call["paths"]),
        sizes=call.new(batch),
    )
    call.run("tree_layout", **layout._asdict())
    return layout


def level_inputs(paths: Tensor, drafts: Tensor, level: int) -> LevelInputs:
    """For the drafter's pass over the nodes of depth `level` that have children, and their ancestors.

    `drafts` is [batch, nodes - 1], without the root. Entries of deeper nodes are not read.
    """
    call = Call()
    call.take("drafts", drafts, "batch nodes-1")
    batch, nodes = call["batch"], _take_paths(call, paths, call["nodes"])
    inputs = LevelInputs(
        nodes=call.new(batch, nodes),
        tokens=call.new(batch, nodes),
        parents=call.new(batch, nodes),
        offsets=call.new(batch, nodes),
        masks=call.new(batch, nodes, -(-nodes // 32)),
        sizes=call.new(batch),
    )
    call.run("level_inputs", level=whole_number("level", level, 1, MAX_NODES), **inputs._asdict())
    return inputs


def pack_slots(table: Tensor, sizes: Tensor, slots: Tensor, fill: int = 0) -> Packed:
    """Puts the first sizes[s] rows of table[s] end to end, for each s of `slots`, and `fill` after them all.

    `table` is [slots, rows] or [slots, rows, words]. The slot -1 has no rows, as suits a prompt among trees.
    """
    call = Call()
    is_flat = isinstance(table, Tensor) and table.ndim == 2
    table = call.take("table", table, "all_slots rows" if is_flat else "all_slots rows words")
    call.take("sizes", sizes, "all_slots")
    call.take("slots", slots, "batch")
    call.within("sizes", 0, call["rows"])
    call.within("slots", -1, call["all_slots"] - 1)
    table = table[..., None] if is_flat else table
    rows, starts = call.new(call["batch"] * call["rows"], table.shape[2]), call.new_starts()
    fill = whole_number("fill", fill, -INT32_MAX - 1)
    call.run("pack_slots", table=table, fill=fill, packed=rows, starts=starts)
    return Packed(rows[:, 0] if is_flat else rows, starts)
