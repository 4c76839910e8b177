"""What all ops have in common: refusals, streams and graphs, and the benchmark."""

import inspect
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from forerun import Error, ops
from forerun.ops._call import Call
from forerun.ops.bench import cases
from forerun.ops.bench.__main__ import report
from on_device import default_device, ints  # noqa: F401

TINY = cases.Shape(100, 64, 128, 4, 2, 64, layers=2, context=32, cold_bytes=1)


def all_calls():
    """A valid call of every op, as a partial."""
    x, floats = torch.randn(5, 64).bfloat16(), torch.rand(5, 4, 100)
    cache = ops.PagedKv(1, 10, 4, 2, 64, torch.get_default_device())
    table, counts = ints(range(10)).view(5, 2), ints([1] * 5)
    plan = partial(cache.plan, ints(range(6)), 3 * counts, table, 5)
    keys, path = torch.randn(5, 2, 64).bfloat16(), ints([[0, 2, 3]] * 5)
    cache.store(plan(), 0, keys, keys)
    return cases.index_cases(5) | {
        "sample": partial(ops.sample, floats[:, 0], torch.arange(5), counts, torch.ones(5), 5 * counts),
        "reject_chain": partial(
            ops.reject_chain, path, floats[:, :3], floats, torch.arange(5), counts, counts
        ),
        "compact_kv": partial(ops.compact_kv, torch.randn(2, 10, 4, 2, 8), table, counts, path, 3 * counts),
        "linear": partial(ops.Linear(torch.randn(7, 64).bfloat16()), x),
        "rms_norm": partial(ops.rms_norm, x, x[0]),
        "plan": plan,
        "store": partial(cache.store, plan(), 0, keys, keys),
        "attend": partial(cache.attend, plan(), 0, keys.repeat(1, 2, 1)),
        "commit": partial(cache.commit, plan(), path, counts),
    }


def tensor_arguments():
    for work in all_calls().values():
        arguments = inspect.signature(work.func).bind(*work.args, **work.keywords).arguments
        for name, value in arguments.items():
            if isinstance(value, torch.Tensor):
                yield work.func, arguments, name, value


def test_a_wrong_tensor_is_named(default_device):  # noqa: F811
    for op, arguments, name, value in tensor_arguments():
        faults = [value.tolist(), value[None, None], value.to("meta")]
        faults += [value.double()] if name != "cache" else []
        faults += [value.cpu()] if default_device == "cuda" and len(arguments) > 1 else []
        faults += [torch.cat([value, value])] if name in ("counts", "positions", "targets", "values") else []
        for wrong in faults:
            with pytest.raises(Error, match=rf"\b{name}\b"):
                op(**arguments | {name: wrong})


def test_wrong_values_are_named_on_the_cpu(default_device):  # noqa: F811
    if default_device != "cpu":
        pytest.skip("values are not checked on a GPU")
    one, table = ints([1]), ints([[0, 1]])
    cache = ops.PagedKv(1, 2, 1, 1, 8, "cpu")
    plan = cache.plan(ints([0, 2]), one, table, 2)
    for call, message in [
        (lambda: ops.tree_layout(ints([[[0, 1], [0, 2]]])), "paths must name nodes below 2"),
        (lambda: ops.tree_layout(ints([[[0, 2, 1]]]), 3), "paths must start at 0 and rise"),
        (lambda: ops.tree_layout(ints([[[0, 1, 3], [0, 2, 3]]]), 4), "paths must give a node one parent"),
        (lambda: ops.verify_tree(table[:, :1], table, table), "parents must name earlier nodes"),
        (lambda: ops.pad_rejected(ints([5, 6]), ints([0, 2]), one, 0 * one, one), "counts must be from 1"),
        (lambda: ops.drop_rejected(one, ints([0, 2]), one, one, one), "starts must rise"),
        (lambda: ops.commit_slots(8 * one, one, table, 4, 1), "lengths must leave room"),
        (
            lambda: ops.compact_kv(torch.ones(1, 1, 1, 1, 1), table, 0 * one, table, 2 * one),
            "block_table must",
        ),
        (lambda: ops.sample(torch.ones(1, 2), one.long(), one, top_p=2), "top_p is 2"),
        (
            lambda: ops.reject_chain(one[None], -torch.ones(1, 1, 2), torch.ones(1, 2, 2), one.long(), one),
            "draft_probs",
        ),
        (lambda: cache.plan(ints([0, 1]), 16 * one, table + 1, 1), "block_table must name blocks below 2"),
        (
            lambda: cache.plan(ints([0, 1]), one, table, 1, ops.tree_layout(ints([[range(18)]]), 18)),
            "depth of 17",
        ),
        (lambda: cache.commit(plan, ints([[0, 2]]), 2 * one), "path must name rows of its own request"),
        (lambda: ops.PagedKv(1, 1, 1, 1, 8, "cpu").commit(plan, table, one), "with no more blocks"),
        (lambda: ops.PagedKv(1, 1, 1, 1, 8, "gpu"), "device is 'gpu'"),
    ]:
        with pytest.raises(Error, match=message):
            call()


def test_a_new_thread_may_call_first():
    multiply = all_calls()["linear"]
    expected = multiply().tolist()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(multiply).result().tolist() == expected


def test_unchecked_values_stay_inside_the_outputs(monkeypatch):
    """As on a GPU. Every output lies between two guards. PagedKv trusts its indices, and is left out."""
    work_with = [entry for entry in tensor_arguments() if not inspect.ismethod(entry[0])]
    guarded = []

    def new(call, *shape, dtype=torch.int32):
        guarded.append(torch.full([2048 + torch.Size(shape).numel()], 77, dtype=dtype))
        return guarded[-1][1024:-1024].view(shape)

    monkeypatch.setattr(Call, "checks_values", False)
    monkeypatch.setattr(Call, "new", new)
    for op, arguments, name, value in work_with:
        for limit in [3, 100, 2**31] * 4 if value.dtype == torch.int32 else []:
            op(**arguments | {name: torch.randint(-limit, limit, value.shape).int()})
            assert all((memory[:1024] == 77).all() and (memory[-1024:] == 77).all() for memory in guarded), (
                op,
                name,
            )
            guarded.clear()


def test_a_graph_on_another_stream_reads_its_inputs_at_each_replay(default_device):  # noqa: F811
    if default_device != "cuda":
        pytest.skip("only a GPU has graphs")
    for name, work in all_calls().items():
        inputs = [value for value in work.args if isinstance(value, torch.Tensor)]
        kept = [value.clone() for value in inputs]
        expected = work()
        changed = [value.clone() for value in inputs]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for value, original in zip(inputs, kept, strict=True):
                value.copy_(original)
            result = work()
        for value in inputs:
            value.zero_()
        graph.replay()
        assert all(map(torch.equal, inputs, changed)), name
        if name != "plan" and expected is not None:  # a plan's structs have gaps
            assert all(map(torch.equal, result, expected)), name


def test_the_benchmark_covers_every_op(capsys):
    report(TINY, [2, 70], [1, 3], 1)
    lines = capsys.readouterr().out
    for name in [*cases.index_cases(1), "sample, greedy", "reject_chain", "compact_kv", "64 x 128, 3 rows"]:
        assert re.search(rf"^{name} +\d+\.\d +\d", lines, re.MULTILINE)
    assert "3 requests of 1 rows" in lines
