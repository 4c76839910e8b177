"""The matmul, the norm and attention: close to PyTorch, and the same bits in any company."""

import random

import pytest
import torch
from forerun import ops
from on_device import default_device, ints, line_to, padded, paths_of, random_parents  # noqa: F401
from safetensors import safe_open


def normal(*shape):
    return torch.randn(shape).bfloat16()


def error(values, expected):
    return ((values.double() - expected).norm() / expected.norm()).item()


def assert_rows_stand_alone(op, x):
    whole = op(x)
    for rows in slice(0, 1), slice(3, 10), slice(5, 69), slice(0, None, 2), slice(0, 0):
        assert torch.equal(op(x[rows]), whole[rows])


@pytest.mark.parametrize(("quantization", "limit"), [(None, 1e-5), ("int8", 0.02), ("int4", 0.12)])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 3), (77, 130), (320, 1024)])
def test_linear(outputs, inputs, quantization, limit):
    weight, bias, x = normal(outputs, inputs), normal(outputs), normal(150, inputs)
    layer = ops.Linear(weight, bias, quantization)
    assert error(layer(x), x.double() @ weight.double().T + bias) < limit
    assert_rows_stand_alone(layer, x)


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-6), (torch.bfloat16, 3e-3)])
@pytest.mark.parametrize("width", [1, 70, 4096])
def test_rms_norm(width, dtype, limit):
    x, weight = normal(150, width).to(dtype), normal(width)
    result = ops.rms_norm(x, weight, 0.01, dtype)
    expected = torch.nn.functional.rms_norm(x.double(), [width], weight.double(), 0.01)
    assert result.dtype == dtype and error(result, expected) < limit
    assert_rows_stand_alone(lambda rows: ops.rms_norm(rows, weight, 0.01, dtype), x)


class Attention:
    """Two layers and three requests, each with rows of (query, key, value)."""

    def __init__(self, width, window):
        self.cache = ops.PagedKv(2, 90, 6, 2, width, torch.get_default_device())
        self.table = ints(torch.randperm(90).view(3, 30))
        self.window = window

    def run(self, lengths, rows, **options):
        starts = ints([0, *(len(own) for own in rows)]).cumsum(0).int()
        packed = torch.cat([*rows, torch.full_like(rows[0][:1], torch.nan)])  # with a row of padding
        self.plan = self.cache.plan(starts, ints(lengths), self.table, len(packed), **options)
        self.cache.store(self.plan, 1, packed[:, 6:8], packed[:, 8:])
        self.cache.store(self.plan, 0, packed[:, 8:], packed[:, 6:8])
        out = self.cache.attend(self.plan, 1, packed[:, :6], self.window)
        return out[:-1].split([len(own) for own in rows])


def plain_attention(rows, window):
    queries, keys, values = rows.double().transpose(0, 1).split([6, 2, 2])
    seen = torch.ones(len(rows), len(rows)).tril().triu(1 - (window or len(rows))).bool()
    mixed = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, seen, enable_gqa=True)
    return mixed.transpose(0, 1)


@pytest.mark.parametrize(("width", "window"), [(128, 0), (64, 50), (12, 0)])
def test_a_node_of_a_tree_has_the_bits_of_a_prompts_row(width, window):
    chance = random.Random(width)
    lengths, trees = [300, 0, 37], [random_parents(chance, 64, 17), list(range(-1, 16)), list(range(-1, 69))]
    texts, nodes = (
        [normal(length, 10, width) for length in lengths],
        [normal(len(t), 10, width) for t in trees],
    )
    live, fresh = Attention(width, window), Attention(width, window)
    live.run([0] * 3, texts)
    layout = ops.tree_layout(paths_of([*trees[:2], [-1]], 64, 17))
    results = live.run(
        lengths, nodes, tree=layout, is_prompt=torch.tensor([False, False, True]), fetch_early=True
    )

    for _ in range(3):
        lines = [line_to(tree, chance.randrange(len(tree))) for tree in trees]
        whole = [torch.cat([text, own[line]]) for text, own, line in zip(texts, nodes, lines, strict=True)]
        for rows, prompt, result, line in zip(whole, fresh.run([0] * 3, whole), results, lines, strict=True):
            assert error(prompt, plain_attention(rows, window)) < 0.01
            assert torch.equal(result[line], prompt[-len(line) :])

    assert lines[0] != list(range(len(lines[0])))
    live.cache.commit(live.plan, ints(padded(lines, 70)), ints([len(line) for line in lines]))
    more = [normal(20, 10, width) for _ in trees]
    after = [engine.run([len(rows) for rows in whole], more) for engine in (live, fresh)]
    assert torch.equal(torch.cat(after[0]), torch.cat(after[1]))


def test_linear_holds_a_real_checkpoints_weights_value_by_value(smol):
    """A back end may store bf16 in fewer bits, but must round nothing."""
    with safe_open(smol / "model.safetensors", "pt") as file:
        for name in file.keys():  # noqa: SIM118
            if name.endswith("proj.weight") and int(name.split(".")[2]) % 10 == 9:
                weight = file.get_tensor(name).to(torch.get_default_device())
                one_hot = torch.eye(weight.shape[1], dtype=torch.bfloat16)
                assert torch.equal(ops.Linear(weight)(one_hot), weight.float().T), name
