"""Worked examples of the index ops."""

import pytest
import torch
from forerun import ops
from on_device import default_device, ints, lists, padded  # noqa: F401

# The choices [[0], [1], [2], [0, 0], [0, 1], [2, 0], [0, 0, 0], [2, 0, 0]].
STATIC = [[0, 1, 4, 7], [0, 1, 5, -1], [0, 2, -1, -1], [0, 3, 6, 8]]
TOKENS = [100, 11, 12, 13, 21, 22, 23, 31, 32]


def test_a_static_tree_from_its_paths_to_the_next_catch_up():
    paths, drafts = ints([STATIC]), ints([TOKENS[1:]])
    tree = ops.tree_layout(paths, nodes=9)
    assert lists(tree) == {
        "masks": [[[1], [3], [5], [9], [19], [35], [73], [147], [329]]],
        "offsets": [[0, 1, 1, 1, 2, 2, 2, 3, 3]],
        "parents": [[-1, 0, 0, 0, 1, 1, 3, 4, 6]],
        "leaves": [[0, 0, 1, 0, 0, 1, 0, 1, 1]],
        "children": [padded([[3], [2, 1], [1, 1]], 4, 0)],
        "sizes": [9],
    }
    for level, nodes, offsets, masks in (
        (1, [1, 3], [0, 0], [1, 2]),
        (2, [1, 3, 4, 6], [0, 0, 1, 1], [1, 2, 5, 10]),
    ):
        assert lists(ops.level_inputs(paths, drafts, level)) == {
            "nodes": padded([nodes], 9),
            "tokens": padded([[TOKENS[node] for node in nodes]], 9, 0),
            "parents": padded([[0, 0, 1, 3][: len(nodes)]], 9, 0),
            "offsets": padded([offsets], 9, 0),
            "masks": padded([[[mask] for mask in masks]], 9, [0]),
            "sizes": [len(nodes)],
        }

    accepted = ops.verify_tree(drafts, tree.parents, ints([[13, 21, 5, 23, 31, 6, 77, 7, 8]]), depth=4)
    assert lists(accepted) == {"tokens": [[13, 23, 77, -1]], "path": [[0, 3, 6, -1]], "counts": [3]}

    cached, table = ints([5]), ints([[0, 1, 2, 3]])
    cache = torch.arange(16.0).view(1, 4, 4, 1, 1)
    ops.compact_kv(cache, table, cached, accepted.path, accepted.counts)
    assert cache.flatten().tolist() == [0, 1, 2, 3, 4, 5, 5 + 3, 5 + 6, *range(8, 16)]

    verified = ints(TOKENS), ints([0, 9]), torch.tensor([False]), accepted.path, accepted.counts, ints([77])
    assert lists(ops.catch_up_inputs(*verified, cached, table, 4)) == {
        "rows": [0, 3, 6] + [0] * 6,
        "tokens": [13, 23, 77] + [0] * 6,
        "starts": [0, 3],
        "last_rows": [2],
        "positions": [5, 6, 7] + [0] * 6,
        "slots": [5, 6, 7] + [-1] * 6,
    }


def test_a_reranked_tree():
    tree = lists(ops.tree_layout(ints([[[0, 1, 3, 5], [0, 2, 4, 6]]]), nodes=7))
    assert (tree["parents"], tree["offsets"]) == ([[-1, 0, 0, 1, 2, 3, 4]], [[0, 1, 1, 2, 2, 3, 3]])
    assert tree["masks"] == [[[1], [3], [5], [11], [21], [43], [85]]]


def test_mask_words_are_signed():
    masks = ops.tree_layout(ints([[range(34)]]), nodes=34).masks[0].tolist()
    assert (masks[30], masks[31], masks[33]) == ([2147483647, 0], [-1, 0], [-1, 3])


def test_chains_with_a_prompt_chunk_among_them():
    tokens = ints([10, 11, 12, 13, 20, 21, 22, 23, 24, 30, 31, 32, 40, 41, 42, 43])
    positions = ints([*range(7, 11), *range(5), *range(15, 18), *range(30, 34)])
    batch = tokens, ints([0, 4, 9, 12, 16]), ints([3, 3, 5, 8]), ints([2, 0, 3, 1]), ints([19, 25, 39, 49])
    compact, kept = ops.drop_rejected(*batch), ops.pad_rejected(*batch)
    assert lists(compact) == {
        "rows": [0, 1, 4, 5, 6, 7, 8, 9, 10, 11, 12] + [0] * 5,
        "tokens": [11, 19, 21, 22, 23, 24, 25, 31, 32, 39, 49] + [0] * 5,
        "starts": [0, 2, 7, 10, 11],
        "last_rows": [1, 6, 9, 10],
    }
    assert lists(kept) == {
        "tokens": [11, 19, 0, 0, 21, 22, 23, 24, 25, 31, 32, 39, 49, 0, 0, 0],
        "last_rows": [1, 8, 11, 12],
    }
    assert positions[compact.rows][:11].tolist() == [7, 8, 0, 1, 2, 3, 4, 15, 16, 17, 30]
    for last in positions[compact.rows][compact.last_rows], positions[kept.last_rows]:
        assert (last + 1).tolist() == [9, 5, 18, 31]


def test_greedy_chains():
    accepted = ops.verify_chain(ints([[5, 6, 7]] * 3), ints([[5, 6, 9, 4], [8, 6, 7, 4], [5, 6, 7, 4]]))
    assert accepted.tokens.tolist() == padded([[5, 6, 9], [8], [5, 6, 7, 4]], 4)
    assert accepted.counts.tolist() == [3, 1, 4]


@pytest.mark.parametrize(
    ("tokens", "count", "room", "ignores", "expected"),
    [
        ([7, 2, 9], 3, 10, False, (2, ops.Finish.STOP)),
        ([7, 2, 9], 3, 10, True, (3, ops.Finish.RUNNING)),
        ([7, 8, 2], 3, 2, False, (2, ops.Finish.LENGTH)),
        ([7, 2, 9], 3, 2, False, (2, ops.Finish.STOP)),
        ([7, 2, 2], 1, 10, False, (1, ops.Finish.RUNNING)),
        ([7, 2, 9], 3, 0, False, (0, ops.Finish.LENGTH)),
    ],
)
def test_truncation(tokens, count, room, ignores, expected):
    cut = ops.truncate(ints([tokens]), ints([count]), ints([room]), ints([2]), torch.tensor([ignores]))
    assert (cut.counts.item(), cut.finish.item()) == expected


def test_slots_cross_blocks_and_skip_rejected_rows():
    crossing = ops.commit_slots(ints([6, 4]), ints([3, 3]), ints([[7, 2, 9]] * 2), 4, 3)
    assert lists(crossing) == {"positions": [[6, 7, 8], [4, 5, 6]], "slots": [[10, 11, 36], [8, 9, 10]]}
    block = ops.commit_slots(ints([100]), ints([3]), ints([range(8)]), 16, 8)
    assert lists(block) == {"positions": [list(range(100, 108))], "slots": padded([[100, 101, 102]], 8)}
