"""pytorch_model.bin, as torch.save writes it."""

import os
import random
import subprocess
import zipfile
from collections import OrderedDict

import pytest
import torch
from plain_eagle import Eagle
from safetensors.torch import load_file, save_file
from test_eagle import grown_trees
from tiny_models import make_model

DTYPES = {
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.bool: "BOOL",
}
FILE = "pytorch_model.bin"


class Call:
    """Is pickled as a call of the function."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def view(offset, shape, strides):
    """Any view of a storage of 6 floats, unchecked."""
    storage = torch.arange(6.0)._typed_storage()
    return Call(torch._utils._rebuild_tensor_v2, storage, offset, shape, strides, False, OrderedDict())


def listing(tensors):
    def data(tensor):
        return bytes(torch.tensor(tensor.flatten().tolist(), dtype=tensor.dtype).untyped_storage()).hex()

    return [
        f"tensor {name} {DTYPES[t.dtype]} {list(t.shape)} {data(t)}" for name, t in sorted(tensors.items())
    ]


def records_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name.split("/", 1)[1]: archive.read(name) for name in archive.namelist()}


def write_records(path, records):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in records.items():
            archive.writestr(f"top/{name}", content)


@pytest.fixture
def probe(build, tmp_path):
    def run(*folders):
        result = subprocess.run(
            [build / "archive_probe", *(folders or [tmp_path])], capture_output=True, timeout=60
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.decode(errors="replace").splitlines()

    return run


@pytest.mark.parametrize("protocol", [2, 4])
def test_every_dtype_and_view(probe, tmp_path, protocol):
    torch.manual_seed(0)
    tensors = {}
    for dtype, name in DTYPES.items():
        whole = (3 * torch.randn(3, 4, 5)).trunc().to(dtype)
        views = [
            whole,
            whole,
            whole[1],
            whole[:, 1:3],
            whole[..., ::2],
            whole.permute(2, 0, 1),
            whole[2, 3, 4],
        ]
        views += [whole[:, :0], whole[1, :, 2:3].expand(4, 3), torch.empty(0, dtype=dtype)]
        tensors |= {f"{name}.{i}": tensor for i, tensor in enumerate(views)}
    tensors |= {"far": torch.arange(70_000)[69_000::300], "parameter": torch.nn.Parameter(torch.randn(2, 3))}
    torch.save(tensors, tmp_path / FILE, pickle_protocol=protocol)
    assert probe() == listing(tensors)


def test_a_state_dict_and_its_metadata(probe, tmp_path):
    state = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).state_dict()
    assert state._metadata
    torch.save(state, tmp_path / "other.pt")
    (tmp_path / "other.pt").rename(tmp_path / FILE)
    assert probe() == listing(state)


def test_a_drafter_drafts_the_same_from_either_format(build, tmp_path):
    model, target = make_model("llama", num_hidden_layers=7), tmp_path / "target"
    model.save_pretrained(target)
    drafter = Eagle().draw(model, range(0, 40, 5)).save(tmp_path / "drafter", "original")
    expected = grown_trees(build, target, drafter, "cpu")
    torch.save(load_file(drafter / "model.safetensors"), drafter / FILE)
    (drafter / "model.safetensors").unlink()
    assert expected and grown_trees(build, target, drafter, "cpu") == expected


def test_safetensors_come_first(probe, tmp_path):
    torch.save({"a": torch.ones(1)}, tmp_path / FILE)
    save_file({"b": torch.ones(2)}, tmp_path / "model.safetensors")
    assert probe() == listing({"b": torch.ones(2)})


@pytest.mark.parametrize("protocol", [2, 4])
def test_nothing_is_executed(probe, tmp_path, protocol):
    torch.save({"a": Call(os.system, f"touch {tmp_path}/ran")}, tmp_path / FILE, pickle_protocol=protocol)
    assert f"names {os.system.__module__}.system, which is not allowed" in probe()[0]
    write_records(tmp_path / FILE, {"data.pkl": b"\x80\x02cos\nsystem\n."})
    assert "names os.system, which is not allowed" in probe()[0]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (torch.ones(1), "does not hold a dict"),
        ({1: torch.ones(1)}, "a key that is not a name"),
        ({"model": {"a": torch.ones(1)}}, "model is not a plain tensor"),
        ({"a": torch.ones(1).double()}, "names torch.DoubleStorage"),
        ({"a": view(0, (2, 3), (1,))}, "a is not a plain tensor"),
        ({"a": view(1, (2, 3), (3, 1))}, "a reaches beyond its storage"),
        ({"a": view(6, (), ())}, "a reaches beyond its storage"),
        ({"a": view(0, (5,), (2**62,))}, "a reaches beyond its storage"),
        ({"a": view(5, (2,), (-1,))}, "a has a negative"),
        ({"a": view(0, (2**40, 2**40), (0, 0))}, "times the file's size"),
        ({"a": view(2**64, (1,), (1,))}, "beyond 64 bits"),
    ],
)
def test_refused_contents(probe, tmp_path, content, reason):
    torch.save(content, tmp_path / FILE)
    assert reason in probe()[0]


def test_refused_files(probe, tmp_path):
    path, tensors = tmp_path / FILE, {"a": torch.arange(6.0)}
    torch.save(tensors, path, _use_new_zipfile_serialization=False)
    assert "not a zip archive; load it and save it again" in probe()[0]
    torch.save(tensors, path)
    whole, records = path.read_bytes(), records_of(path)
    for content, reason in [
        (b"", "truncated"),
        (whole[: len(whole) // 2], "truncated"),
        (whole[:-10], "truncated"),
        (whole.replace(records["data/0"], bytes(24)), "data/0 is cut short or fails its checksum"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ]:
        path.write_bytes(content)
        assert reason in probe()[0]
    for changed, reason in [
        ({"data.pkl": records["data.pkl"]}, "lacks data/0"),
        (records | {"data/0": bytes(23)}, "a reaches beyond its storage"),
        (records | {"data.pkl": records["data.pkl"][:-1]}, "ends early"),
        (records | {"byteorder": b"big"}, "not little-endian"),
    ]:
        write_records(path, changed)
        assert reason in probe()[0]


def test_the_storages_together_may_not_inflate_beyond_the_limit(probe, tmp_path):
    path = tmp_path / FILE
    torch.save({str(i): torch.zeros(4000)[:1] for i in range(50)}, path)
    records = records_of(path)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in records.items():
            archive.writestr(f"top/{name}", content)
    assert 16000 < 8 * path.stat().st_size < 50 * 16000
    assert "claims 16000 bytes" in probe()[0]


def test_a_garbled_pickle_is_read_or_refused(probe, tmp_path):
    torch.save(torch.nn.Linear(3, 2).state_dict(keep_vars=True), tmp_path / FILE)
    records, draw = records_of(tmp_path / FILE), random.Random(0)
    folders = [tmp_path / str(i) for i in range(len(records["data.pkl"]))]
    for i, folder in enumerate(folders):
        garbled = bytearray(records["data.pkl"])
        garbled[i] = draw.choice(b"\x00\x01\x02\xff()}.KNQRbhqstu\x85\x86\x8a\x93")
        folder.mkdir()
        write_records(folder / FILE, records | {"data.pkl": garbled})
    assert sum(line.startswith("error ") for line in probe(*folders)) > len(folders) / 2
