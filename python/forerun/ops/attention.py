"""The engine's paged attention. A row has the same bits in a prompt, alone, or at any node of a tree."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import _core
from ..errors import Error
from ._call import INT32_MAX, Call, whole_number
from .layers import activations_of
from .trees import TreeLayout


class Plan(NamedTuple):
    """One round's rows, for all layers. Only PagedKv reads it."""

    runs: Tensor
    rows: Tensor
    near_cells: Tensor
    block_table: Tensor
    starts: Tensor
    blocks: int  # of the cache that made it
    fetch_early: bool


class PagedKv:
    """A bfloat16 KV cache, in the layout of its device's kernels. The caller allocates its blocks."""

    block_size = _core.BLOCK_TOKENS

    def __init__(
        self,
        layers: int,
        blocks: int,
        query_heads: int,
        kv_heads: int,
        width: int,
        device: torch.device | str,
    ) -> None:
        self.layers = whole_number("layers", layers, 1)
        self.blocks = whole_number("blocks", blocks, 1, INT32_MAX // self.block_size)
        self.query_heads = whole_number("query_heads", query_heads, 1)
        self.kv_heads = whole_number("kv_heads", kv_heads, 1)
        self.width = whole_number("width", width, 2)
        if query_heads % kv_heads != 0 or width % 2 != 0:
            raise Error("query_heads must be a multiple of kv_heads, and width must be even")
        call = Call()
        try:
            device = torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise Error(f'device is {device!r}, but must be "cpu", "cuda" or such a torch.device') from error
        call.check("device", torch.empty(0, device=device), "size")
        self.device = call.device
        self._stride = call.backend.head_stride(query_heads, kv_heads, width)
        shape = layers, blocks, kv_heads, 2, self.block_size * self._stride
        self._cache = torch.zeros(shape, dtype=torch.bfloat16, device=self.device)
        self._no_turn = (torch.arange(width, device=self.device) < width // 2).float()  # cosines, then sines
        # The first kernel with a plan waits for all before it. Later ones may start early.
        self._settled: Plan | None = None

    def plan(
        self,
        starts: Tensor,
        lengths: Tensor,
        block_table: Tensor,
        rows: int,
        tree: TreeLayout | None = None,
        is_prompt: Tensor | None = None,
        fetch_early: bool = False,
    ) -> Plan:
        """Request i has `lengths` cached tokens, and the new rows from starts[i] up to starts[i + 1].

        Those are its `tree`'s first nodes, or follow each other if there is no tree or `is_prompt` is set.
        The remaining `rows` are padding: they store nothing, and their results mean nothing.

        With `fetch_early`, a GPU reads cached keys while earlier kernels still run. That is your promise that
        `block_table` stays as it is, and that no request counts as cached what another stores in this plan.
        """
        call = Call(self.device, "the cache")
        starts = call.take_starts(starts, whole_number("rows", rows, 0))
        call.take_paging(lengths, block_table, self.block_size)
        whole_number("the width of block_table", call["table_blocks"], 1)
        call.take_optional("is_prompt", is_prompt, "batch", torch.bool)
        parents = offsets = None
        if tree is not None:
            parents, offsets = self._take_tree(call, tree, starts, is_prompt)
        if call.checks_values:
            call.require_room(starts.diff(), self.blocks)
        plan = Plan(
            call.new(call["batch"], _core.RUN_BYTES, dtype=torch.uint8),
            call.new(rows, _core.ROW_BYTES, dtype=torch.uint8),
            call.new(rows, _core.NEAR_KEYS),
            block_table.contiguous(),
            starts,
            self.blocks,
            bool(fetch_early),
        )
        call.run("plan", parents=parents, offsets=offsets, **plan._asdict())
        return plan

    def store(self, plan: Plan, layer: int, keys: Tensor, values: Tensor) -> None:
        """Caches keys and values, both bfloat16 [rows, kv_heads, width]. The keys already have RoPE."""
        call = self._call(plan)
        keys = call.check("keys", keys, "rows kv_heads width", torch.bfloat16)
        values = call.check("values", values, "rows kv_heads width", torch.bfloat16)
        both = call.matrix(torch.cat([keys, values], 1).flatten(1), torch.float32)
        self._run(call, "store", plan, layer, keys_and_values=both, no_turn=self._no_turn)

    def attend(self, plan: Plan, layer: int, queries: Tensor, window: int = 0) -> Tensor:
        """Call after store(). The rotated queries and the result are bfloat16 [rows, query_heads, width].

        Scores are divided by sqrt(width). With a sliding `window`, a row sees only that many keys.
        """
        call = self._call(plan)
        queries = call.check("queries", queries, "rows query_heads width", torch.bfloat16)
        rows, heads, width = queries.shape
        if self._stride > width:
            queries = torch.nn.functional.pad(queries, (0, self._stride - width))
        queries = call.matrix(
            queries.flatten(1), torch.bfloat16 if call.backend.has_bf16_queries() else torch.float32
        )
        length = plan.block_table.shape[1] * self.block_size
        scratch = call.new(
            call.backend.attention_scratch_bytes(heads, self.kv_heads, width, rows, length), dtype=torch.uint8
        )
        out = call.new_matrix(rows, heads * width, activations_of(call))
        window = whole_number("window", window, 0)
        self._run(call, "attend", plan, layer, queries=queries, window=window, scratch=scratch, out=out)
        return out.view(rows, heads, width).bfloat16()

    def commit(self, plan: Plan, path: Tensor, counts: Tensor) -> None:
        """Keeps each tree's accepted `path`, in all layers. Then add `counts` to the lengths."""
        call = self._call(plan)
        path, counts = call.take("path", path, "batch depth"), call.take("counts", counts, "batch")
        if call.checks_values:
            call.require_path(path, counts, plan.starts.diff())
        self._run(
            call, "commit", plan, 0, outcomes=call.new(call["batch"], _core.OUTCOME_BYTES, dtype=torch.uint8)
        )

    @staticmethod
    def _take_tree(
        call: Call, tree: TreeLayout, starts: Tensor, is_prompt: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if not isinstance(tree, TreeLayout):
            raise Error(f"tree is a {type(tree).__name__}, but must come from tree_layout()")
        parents = call.take("tree.parents", tree.parents, "batch nodes")
        offsets = call.take("tree.offsets", tree.offsets, "batch nodes")
        if call["nodes"] > _core.MAX_NODES or tree.children.shape[1] > _core.NEAR_KEYS:
            raise Error(
                f"tree has room for {call['nodes']} nodes and a depth of {tree.children.shape[1]}, and the "
                f"most are {_core.MAX_NODES} and {_core.NEAR_KEYS}; a chain of any length needs no tree"
            )
        if call.checks_values:
            fits = starts.diff() <= tree.sizes
            call.require(
                "starts",
                fits if is_prompt is None else fits | is_prompt,
                "give a tree no more rows than nodes",
            )
        return parents, offsets

    def _call(self, plan: Plan) -> Call:
        if not isinstance(plan, Plan) or plan.rows.device != self.device or plan.blocks > self.blocks:
            raise Error("plan must come from plan() of a cache on the same device, with no more blocks")
        sizes = {"query_heads": self.query_heads, "kv_heads": self.kv_heads, "width": self.width}
        return Call(self.device, "the cache's plan", rows=len(plan.rows), batch=len(plan.runs), **sizes)

    def _run(self, call: Call, op: str, plan: Plan, layer: int, **more: object) -> None:
        more |= {"layer": whole_number("layer", layer, 0, self.layers - 1), **plan._asdict()}
        if call["rows"] > 0:
            more |= {"cache": self._cache, "query_heads": self.query_heads, "width": self.width}
            call.run(op, self._settled is plan, **more)
            self._settled = plan if plan.fetch_early and op != "commit" else None
