"""Writes the seeds that are not text: binary_seeds.py CORPORA, a folder with one folder for each target."""

import sys
import zipfile
from pathlib import Path


def text(value: str) -> bytes:
    return b"\x8c" + bytes([len(value)]) + value.encode()


def integers(*values: int) -> bytes:
    """Each takes eight bytes, so that a mutation can reach any value."""
    return b"".join(b"\x8a\x08" + value.to_bytes(8, "little") for value in values)


def tensor(kind: str, storage: str, offset: int, shape: list[int], strides: list[int]) -> bytes:
    identity = b"(" + text("storage") + f"ctorch\n{kind}Storage\n".encode() + text(storage) + b"NNtQ"
    view = integers(offset) + b"(" + integers(*shape) + b"t(" + integers(*strides) + b"t"
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + identity + view + b"\x89}tR"


def main() -> None:
    parameter = (
        b"ctorch._utils\n_rebuild_parameter\n" + tensor("Half", "1", 0, [2, 3], [0, 1]) + b"\x88}\x87R"
    )
    strided = tensor("Float", "0", 1, [2, 3, 2], [1, 4, 2])
    small = b"}" + text("a") + tensor("Long", "0", 0, [3, 4], [4, 1]) + b"s."
    entries = text("a") + strided + b"q\x01" + text("b") + b"h\x01" + text("c") + parameter
    header = b'{"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'
    seeds = {
        "torch_archive/small": small,
        "torch_archive/ordered": b"\x80\x02ccollections\nOrderedDict\n)R(" + entries + b"u}b.",
        "safetensors/whole": len(header).to_bytes(8, "little") + header + b"0",
    }
    corpora = Path(sys.argv[1])
    for name, content in seeds.items():
        (corpora / name).parent.mkdir(parents=True, exist_ok=True)
        (corpora / name).write_bytes(content)
    with zipfile.ZipFile(corpora / "torch_archive/whole", "w") as archive:
        archive.writestr("m/data.pkl", small)
        archive.writestr("m/byteorder", "little")
        archive.writestr("m/data/0", bytes(96), zipfile.ZIP_DEFLATED)


if __name__ == "__main__":
    main()
