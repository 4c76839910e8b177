"""The index ops against plain Python, on seeded random batches."""

import random
from itertools import accumulate

import pytest
import torch
from forerun import ops
from on_device import default_device, ints, line_to, lists, padded, paths_of, random_parents  # noqa: F401

# Requests, the most nodes, and the most on a path.
SHAPES = [(1, 1, 1), (5, 9, 4), (150, 33, 6), (3, 200, 40)]


@pytest.fixture(params=SHAPES, ids=str)
def forest(request):
    batch, nodes, depth = request.param
    chance = random.Random(batch)
    trees = [
        random_parents(chance, chance.choice([nodes, chance.randint(1, nodes)]), depth) for _ in range(batch)
    ]
    return chance, trees, nodes, depth


def words(bits, nodes):
    number = sum(1 << bit for bit in bits).to_bytes(4 * -(-nodes // 32), "little")
    return [int.from_bytes(number[i : i + 4], "little", signed=True) for i in range(0, len(number), 4)]


def random_table(chance, batch, blocks):
    order = chance.sample(range(batch * blocks), batch * blocks)
    return [order[i * blocks :][:blocks] for i in range(batch)]


def random_line(chance, tree):
    return line_to(tree, chance.randrange(len(tree)))


def test_tree_layout(forest):
    _, trees, nodes, depth = forest
    layout = lists(ops.tree_layout(paths_of(trees, nodes, depth)))
    for i, tree in enumerate(trees):
        lines = [line_to(tree, node) for node in range(len(tree))] + [[]] * (nodes - len(tree))
        assert layout["masks"][i] == [words(line, nodes) for line in lines]
        assert layout["offsets"][i] == [max(len(line) - 1, 0) for line in lines]
        assert layout["leaves"][i] == [node not in tree for node in range(nodes)]
        levels = [
            [tree.count(n) for n in sorted(set(tree[1:])) if len(lines[n]) == d] for d in range(1, depth)
        ]
        assert layout["children"][i] == padded(levels, nodes, 0)
    assert (layout["parents"], layout["sizes"]) == (padded(trees, nodes), [len(tree) for tree in trees])


@pytest.mark.parametrize("level", [1, 2, 5])
def test_level_inputs(forest, level):
    _, trees, nodes, depth = forest
    drafts = torch.randint(1000, (len(trees), nodes - 1)).int()
    inputs = lists(ops.level_inputs(paths_of(trees, nodes, depth), drafts, level))
    for i, (tree, tokens) in enumerate(zip(trees, drafts.tolist(), strict=True)):
        lines = [line_to(tree, node)[1:] for node in range(len(tree))]
        run = sorted({n for line in lines if len(line) == level + 1 for n in line[:-1]})
        rest = nodes - len(run)
        assert {name: values[i] for name, values in inputs.items()} == {
            "nodes": run + [-1] * rest,
            "tokens": [tokens[n - 1] for n in run] + [0] * rest,
            "parents": [tree[n] for n in run] + [0] * rest,
            "offsets": [len(lines[n]) - 1 for n in run] + [0] * rest,
            "masks": [words(map(run.index, lines[n]), nodes) for n in run] + [words([], nodes)] * rest,
            "sizes": len(run),
        }


def test_pack_slots(forest):
    chance, trees, nodes, _ = forest
    table, sizes = torch.randint(99, (len(trees), nodes, 3)).int(), [len(tree) for tree in trees]
    slots = chance.choices(range(-1, len(trees)), k=len(trees) + 2)
    rows = [table[slot, : sizes[slot]].tolist() if slot >= 0 else [] for slot in slots]
    expected = padded([sum(rows, [])], len(slots) * nodes, [-7] * 3)[0]
    packed = ops.pack_slots(table, ints(sizes), ints(slots), fill=-7)
    assert lists(packed) == {"rows": expected, "starts": [0, *accumulate(map(len, rows))]}
    assert torch.equal(ops.pack_slots(table[..., 1], ints(sizes), ints(slots), -7).rows, packed.rows[:, 1])


def test_verification(forest):
    chance, trees, nodes, depth = forest
    drafts, targets = (torch.randint(2, (len(trees), size)).int() for size in (nodes - 1, nodes))
    counts = [chance.randrange(len(tree)) for tree in trees]
    chains = [list(range(-1, nodes - 1))] * len(trees)
    for parents, sizes, accepted in [
        (
            trees,
            [nodes] * len(trees),
            ops.verify_tree(drafts, ints(padded(trees, nodes)), targets, depth=depth),
        ),
        (trees, counts, ops.verify_tree(drafts, ints(padded(trees, nodes)), targets, ints(counts))),
        (chains, counts, ops.verify_chain(drafts, targets, ints(counts))),
    ]:
        paths = []
        for tree, size, drafted, picked in zip(
            parents, sizes, drafts.tolist(), targets.tolist(), strict=True
        ):
            paths.append(path := [0])
            for node in range(1, min(size + 1, len(tree))):
                if tree[node] == path[-1] and drafted[node - 1] == picked[path[-1]]:
                    path.append(node)
        width = accepted.path.shape[1]
        tokens = [picked[path].tolist() for picked, path in zip(targets, paths, strict=True)]
        assert lists(accepted) == {
            "tokens": padded(tokens, width),
            "path": padded(paths, width),
            "counts": [len(path) for path in paths],
        }


def test_truncation_is_that_of_one_token_at_a_time():
    batch, depth = 300, 70
    tokens, stops = torch.randint(60, (batch, depth)).int(), torch.randint(-1, 60, (batch, 2)).int()
    counts, room = torch.randint(depth + 1, (2, batch)).int()
    ignores = torch.rand(batch) < 0.5
    cut = ops.truncate(tokens, counts, room, ints([0, 1]), ignores, stops)
    expected = []
    for row, count, left, ignore, own in zip(
        *(x.tolist() for x in (tokens, counts, room, ignores, stops)), strict=True
    ):
        kept, finish = 0, 0 if left else 2
        while kept < count and not finish:
            kept += 1
            finish = 1 if row[kept - 1] in own + [0, 1] * (not ignore) else 2 if kept == left else 0
        expected.append([kept, finish])
    assert torch.stack(cut, 1).tolist() == expected and {finish for _, finish in expected} == {0, 1, 2}
    assert torch.equal(ops.truncate(tokens, counts, room).counts, counts.minimum(room))


def test_catch_up_of_prompts_and_trees(forest):
    chance, trees, nodes, depth = forest
    is_prompt = [chance.random() < 0.3 for _ in trees]
    sizes = [
        chance.randint(0, 150) if prompt else len(tree) for prompt, tree in zip(is_prompt, trees, strict=True)
    ]
    starts, lengths = [0, *accumulate(sizes)], [chance.randrange(20) for _ in trees]
    lines, table = [random_line(chance, tree) for tree in trees], random_table(chance, len(trees), 35)
    tokens = [1000 + row for row in range(starts[-1] + 5)]
    inputs = ops.catch_up_inputs(
        ints(tokens),
        ints(starts),
        torch.tensor(is_prompt),
        ints(padded(lines, depth)),
        ints([len(line) for line in lines]),
        ints(range(len(trees))),
        ints(lengths),
        ints(table),
        5,
    )
    expected = {name: [] for name in inputs._fields} | {"starts": [0]}
    for i, line in enumerate(lines):
        rows = [starts[i] + node for node in (range(sizes[i]) if is_prompt[i] else line)]
        positions = range(lengths[i], lengths[i] + len(rows))
        expected["rows"] += rows
        expected["tokens"] += [*(tokens[row] for row in rows), i][1:]
        expected["positions"] += positions
        expected["slots"] += [table[i][position // 5] * 5 + position % 5 for position in positions]
        expected["starts"].append(len(expected["rows"]))
        expected["last_rows"].append(max(len(expected["rows"]) - 1, 0))
    for name, fill in {"rows": 0, "tokens": 0, "positions": 0, "slots": -1}.items():
        expected[name] = padded([expected[name]], len(tokens), fill)[0]
    assert lists(inputs) == expected


def test_both_forms_of_rejected_rows_agree():
    chance = random.Random(0)
    drafts = [chance.choice([0, chance.randint(1, 7)]) for _ in range(200)]
    sizes = [count + 1 if count else chance.randint(1, 90) for count in drafts]
    counts = [chance.randint(1, count + 1) if count else 0 for count in drafts]
    starts = [0, *accumulate(sizes)]
    rows = [
        range(start, start + (count or size))
        for start, count, size in zip(starts, counts, sizes, strict=False)
    ]
    batch = (
        ints(range(starts[-1] + 3)),
        ints(starts),
        ints([*accumulate(drafts)]),
        ints(counts),
        -ints(range(200)),
    )
    compact, in_place = ops.drop_rejected(*batch), ops.pad_rejected(*batch)
    kept = compact.rows[: compact.starts[-1]]
    assert kept.tolist() == [row for own in rows for row in own]
    assert compact.tokens[: len(kept)].tolist() == [x for i, own in enumerate(rows) for x in [*own[1:], -i]]
    assert torch.equal(in_place.tokens[kept], compact.tokens[: len(kept)])
    assert torch.equal(in_place.last_rows, compact.rows[compact.last_rows])
    assert in_place.tokens.count_nonzero() == compact.tokens.count_nonzero()


@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 64), (torch.uint8, 3)])
def test_compact_kv_in_any_layout(forest, dtype, width):
    chance, trees, nodes, depth = forest
    blocks = nodes // 4 + 3
    table, lengths = random_table(chance, len(trees), blocks), [chance.randrange(8) for _ in trees]
    lines = [random_line(chance, tree) for tree in trees]
    heads_first = torch.randint(200, (2, len(trees) * blocks, 3, 4, width)).to(dtype)
    cache = heads_first.transpose(2, 3)
    before = cache.flatten(1, 2).clone()
    expected = before.clone()
    for own, length, line in zip(table, lengths, lines, strict=True):
        cells = [own[index // 4] * 4 + index % 4 for index in range(length, 4 * blocks)]
        expected[:, cells[: len(line)]] = before[:, [cells[node] for node in line]]
    ops.compact_kv(
        cache, ints(table), ints(lengths), ints(padded(lines, depth)), ints([len(x) for x in lines])
    )
    assert torch.equal(cache.flatten(1, 2), expected)


def test_an_empty_batch():
    none, grid = ints([]), ints([]).view(0, 3)
    assert ops.tree_layout(none.view(0, 4, 2)).masks.shape == (0, 4, 1)
    assert ops.pack_slots(grid, none, none).starts.tolist() == [0]
    assert ops.drop_rejected(none, ints([0]), none, none, none).starts.tolist() == [0]
    assert ops.verify_chain(grid[:, :2], grid).tokens.shape == (0, 3)
    assert ops.sample(grid.float(), none.long(), none).tokens.shape == (0,)
