"""Makes and reads the tensors of the op tests."""

import pytest
import torch


@pytest.fixture(autouse=True, params=["cpu", "cuda"])
def default_device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch finds no GPU")
    torch.manual_seed(0)
    with torch.device(request.param):
        yield request.param


def ints(values):
    return torch.as_tensor(values).int()


def padded(rows, width, fill=-1):
    return [[*row, *[fill] * (width - len(row))] for row in rows]


def lists(result):
    return {name: values.tolist() for name, values in result._asdict().items()}


def random_parents(chance, size, depth):
    """Of a tree whose paths have at most `depth` nodes."""
    parents = [-1]
    while len(parents) < size:
        parents.append(chance.choice([n for n in range(len(parents)) if len(line_to(parents, n)) < depth]))
    return parents


def line_to(parents, node):
    return [] if node < 0 else [*line_to(parents, parents[node]), node]


def paths_of(trees, nodes, depth):
    leaves = [sorted(line_to(tree, n) for n in range(len(tree)) if n not in tree) for tree in trees]
    return ints([padded(rows + [[]] * (nodes - len(rows)), depth) for rows in leaves])
