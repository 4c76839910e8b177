"""The calls that are timed, on seeded random inputs of the shapes that Qwen3-8B has."""

import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention

from ... import ops

Work = Callable[[], object]

NODES, DEPTH = 64, 8
BLOCK = ops.PagedKv.block_size


@dataclass(frozen=True)
class Shape:
    vocabulary: int = 151_936
    hidden: int = 4096
    intermediate: int = 12_288
    heads: int = 32
    kv_heads: int = 8
    width: int = 128
    layers: int = 36
    context: int = 1024
    cold_bytes: int = 200 << 20  # operands rotate through this many bytes, which no cache holds


def ints(values: object) -> Tensor:
    return torch.as_tensor(values).int()


def random_paths(batch: int) -> Tensor:
    """Trees of NODES nodes, whose deepest path has at most DEPTH."""
    chance = random.Random(0)
    trees = []
    for _ in range(min(batch, 64)):
        lines = [[0]]
        while len(lines) < NODES:
            lines.append([*chance.choice([line for line in lines if len(line) < DEPTH]), len(lines)])
        inner = {line[-2] for line in lines[1:]}
        rows = [line + [-1] * (DEPTH - len(line)) for line in sorted(lines) if line[-1] not in inner]
        trees.append(rows + [[-1] * DEPTH] * (NODES - len(rows)))
    return ints(trees).repeat(-(-batch // 64), 1, 1)[:batch].contiguous()


def index_cases(batch: int) -> dict[str, Work]:
    """The ops that touch only indices and masks."""
    paths = random_paths(batch)
    tree = ops.tree_layout(paths)
    tokens, targets = (ints(torch.randint(3, (batch, NODES))) for _ in range(2))
    drafts, ones = tokens[:, 1:].contiguous(), ints([1] * batch)
    accepted = ops.verify_tree(drafts, tree.parents, targets, depth=DEPTH)
    steps, lengths = ints(torch.arange(batch + 1)), 1000 * ones
    table = ints(torch.arange(batch * 72).view(batch, 72))
    chain_drafts, chain_targets = drafts[:, : DEPTH - 1].contiguous(), targets[:, :DEPTH].contiguous()
    chains = chain_targets.flatten(), steps * DEPTH, steps[1:] * (DEPTH - 1), accepted.counts, ones
    is_prompt = steps[1:] % 8 == 0
    verified = tokens.flatten(), steps * NODES, is_prompt, accepted.path, accepted.counts, ones
    return {
        "tree_layout": partial(ops.tree_layout, paths),
        "level_inputs": partial(ops.level_inputs, paths, drafts, 3),
        "pack_slots": partial(ops.pack_slots, tree.masks, tree.sizes, steps[:-1].flip(0)),
        "catch_up_inputs": partial(ops.catch_up_inputs, *verified, lengths, table, BLOCK),
        "drop_rejected": partial(ops.drop_rejected, *chains),
        "pad_rejected": partial(ops.pad_rejected, *chains),
        "verify_chain": partial(ops.verify_chain, chain_drafts, chain_targets),
        "verify_tree": partial(ops.verify_tree, drafts, tree.parents, targets, depth=DEPTH),
        "truncate": partial(ops.truncate, accepted.tokens, accepted.counts, 3 * ones, ints([2])),
        "commit_slots": partial(ops.commit_slots, lengths, accepted.counts, table, BLOCK, DEPTH),
    }


def in_turns(make: Callable[[], Work], size: int, shape: Shape) -> Work:
    works = itertools.cycle([make() for _ in range(-(-shape.cold_bytes // size))])
    return lambda: next(works)()


def scan_cases(batch: int, shape: Shape) -> Iterator[tuple[str, Work, int]]:
    """The memory-bound ops, each with the least bytes that it must move."""
    rows = 4 * batch
    seeds, positions = torch.arange(rows), ints(torch.arange(rows))

    def sampling(temperature: float, top_k: int, top_p: float) -> Work:
        logits = 3 * torch.randn(rows, shape.vocabulary)
        return partial(ops.sample, logits, seeds, positions, temperature, top_k, top_p)

    size = 4 * rows * shape.vocabulary
    for name, settings in {"greedy": (0, 0, 1), "T = 1": (1, 0, 1), "top-k and top-p": (1, 50, 0.9)}.items():
        yield f"sample, {name}", in_turns(partial(sampling, *settings), size, shape), size

    def rejection() -> Work:
        p = (3 * torch.randn(batch, 4, shape.vocabulary)).softmax(-1)
        q = p[:, :3].roll(1, -1).contiguous()
        return partial(ops.reject_chain, ints(q.argmax(-1)), q, p, seeds[:batch], positions[:batch])

    size = 2 * 4 * batch * shape.vocabulary  # the row of p and the row of q at which a chain fails
    yield "reject_chain", in_turns(rejection, size, shape), size

    def compaction() -> Work:
        cache = torch.zeros(2 * shape.layers, batch, BLOCK, shape.kv_heads, shape.width, dtype=torch.bfloat16)
        path, table = ints([[0, 5, 9, 13]] * batch), positions[:batch, None]
        return partial(ops.compact_kv, cache, table, ints([0] * batch), path, ints([4] * batch))

    size = 2 * 3 * batch * 2 * shape.layers * shape.kv_heads * shape.width * 2
    yield "compact_kv", in_turns(compaction, size, shape), size


def matmul_cases(all_rows: list[int], shape: Shape) -> Iterator[tuple[str, Work, Work]]:
    """Forerun's matmul, then PyTorch's, which is cuBLAS on a GPU."""
    qkv = (shape.heads + 2 * shape.kv_heads) * shape.width
    for outputs, inputs in (
        (qkv, shape.hidden),
        (shape.hidden,) * 2,
        (2 * shape.intermediate, shape.hidden),
        (shape.hidden, shape.intermediate),
    ):
        copies = -(-shape.cold_bytes // (2 * outputs * inputs))
        weights = [torch.randn(outputs, inputs, dtype=torch.bfloat16) for _ in range(copies)]
        ours = itertools.cycle([ops.Linear(weight) for weight in weights])
        theirs = itertools.cycle([partial(linear, weight=weight) for weight in weights])
        for rows in all_rows:
            x = torch.randn(rows, inputs, dtype=torch.bfloat16)
            yield (
                f"{outputs} x {inputs}, {rows} rows",
                partial(call_next, ours, x),
                partial(call_next, theirs, x),
            )


def call_next(layers: Iterator[Callable[[Tensor], Tensor]], x: Tensor) -> Tensor:
    return next(layers)(x)


def attention_cases(all_rows: list[int], shape: Shape) -> Iterator[tuple[str, Work, Work]]:
    """One request of n rows, and n requests of one row. PyTorch gets dense keys and no mask."""
    for batch, rows in dict.fromkeys([*((1, rows) for rows in all_rows), *((rows, 1) for rows in all_rows)]):
        size = 4 * batch * shape.context * shape.kv_heads * shape.width
        ours, theirs = (in_turns(partial(make, batch, rows, shape), size, shape) for make in (paged, fused))
        yield f"{batch} requests of {rows} rows", ours, theirs


def paged(batch: int, rows: int, shape: Shape) -> Work:
    blocks = shape.context // BLOCK
    cache = ops.PagedKv(
        1, batch * blocks, shape.heads, shape.kv_heads, shape.width, torch.get_default_device()
    )
    table, steps = ints(torch.randperm(batch * blocks).view(batch, blocks)), ints(torch.arange(batch + 1))
    keys = torch.randn(batch * shape.context, shape.kv_heads, shape.width, dtype=torch.bfloat16)
    cache.store(cache.plan(steps * shape.context, ints([0] * batch), table, len(keys)), 0, keys, keys)
    plan = cache.plan(
        steps * rows, ints([shape.context - rows] * batch), table, batch * rows, fetch_early=True
    )
    queries = torch.randn(batch * rows, shape.heads, shape.width, dtype=torch.bfloat16)
    cache.attend(plan, 0, queries)  # the timed calls are those of a round's later layers
    return partial(cache.attend, plan, 0, queries)


def fused(batch: int, rows: int, shape: Shape) -> Work:
    keys, values = torch.randn(2, batch, shape.kv_heads, shape.context, shape.width, dtype=torch.bfloat16)
    queries = torch.randn(batch, shape.heads, rows, shape.width, dtype=torch.bfloat16)
    return partial(scaled_dot_product_attention, queries, keys, values, enable_gqa=True)
