"""Writes the seeds that are not text: binary_seeds.py CORPORA, a folder with one folder for each target."""

import struct
import sys
import zipfile
from pathlib import Path

from image_seeds import image_seeds


def text(value: str) -> bytes:
    return b"\x8c" + bytes([len(value)]) + value.encode()


def integers(*values: int) -> bytes:
    """Pickles each integer in eight bytes, so that a mutation can reach any value."""
    return b"".join(b"\x8a\x08" + value.to_bytes(8, "little") for value in values)


def tensor(kind: str, storage: str, offset: int, shape: list[int], strides: list[int]) -> bytes:
    identity = b"(" + text("storage") + f"ctorch\n{kind}Storage\n".encode() + text(storage) + b"NNtQ"
    view = integers(offset) + b"(" + integers(*shape) + b"t(" + integers(*strides) + b"t"
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + identity + view + b"\x89}tR"


def gguf_value(value: object) -> tuple[int, bytes]:
    """Returns the value's GGUF type id and its bytes."""
    if isinstance(value, str):
        return 8, struct.pack("<Q", len(value.encode())) + value.encode()
    if isinstance(value, list):
        kinds, items = zip(*map(gguf_value, value), strict=True)
        return 9, struct.pack("<IQ", kinds[0], len(value)) + b"".join(items)
    kind, form = {bool: (7, "?"), int: (4, "<I"), float: (6, "<f")}[type(value)]
    return kind, struct.pack(form, value)


Tensors = dict[str, tuple[int, list[int]]]  # by name: the GGML type id and the shape


def gguf_header(metadata: dict[str, object], tensors: Tensors, tensor_bytes: int) -> bytes:
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata))
    for key, value in metadata.items():
        kind, content = gguf_value(value)
        header += gguf_value(key)[1] + struct.pack("<I", kind) + content
    for i, (name, (kind, shape)) in enumerate(tensors.items()):
        header += gguf_value(name)[1] + struct.pack(
            f"<I{len(shape)}QIQ", len(shape), *shape, kind, tensor_bytes * i
        )
    return header + bytes(-len(header) % 32)


def gguf(metadata: dict[str, object], tensors: Tensors) -> bytes:
    return gguf_header(metadata, tensors, 96) + bytes(96 * len(tensors))


def model_seed(architecture: str, own: dict[str, object], layer: dict[str, list[int]]) -> bytes:
    """The GGUF header of a one-layer model. Matrices are in Q4_0, and all else in F32."""
    sizes = dict.fromkeys(["context_length", "embedding_length", "feed_forward_length"], 32)
    own = {
        "block_count": 1,
        "attention.head_count": 2,
        "attention.layer_norm_rms_epsilon": 1e-5,
        **sizes,
        **own,
    }
    layer = layer | {"attn_norm": [32]} | {f"ffn_{part}": [32, 32] for part in ("gate", "up", "down")}
    shapes = {"token_embd": [32, 5], "output_norm": [32]} | {
        f"blk.0.{name}": shape for name, shape in layer.items()
    }
    tensors = {
        name + ("" if name.endswith(("ssm_a", "bias")) else ".weight"): (
            2 * (len(shape) > 1 and shape[0] % 32 == 0),
            shape,
        )
        for name, shape in shapes.items()
    }
    metadata = {"general.architecture": architecture, **{f"{architecture}.{key}": own[key] for key in own}}
    return gguf_header(metadata, tensors, 2048)


def gguf_model_seeds() -> dict[str, bytes]:
    attention = {f"attn_{part}": [32, 32] for part in ("q", "k", "v", "output")}
    counts = {"time_step_rank": 2, "inner_size": 64, "group_count": 1, "state_size": 8, "conv_kernel": 2}
    recurrent: dict[str, object] = {
        "rope.dimension_count": 4,
        **{f"ssm.{key}": counts[key] for key in counts},
    }
    delta = {"attn_qkv": [32, 80], "attn_gate": [32, 64], "ssm_out": [64, 32], "ssm_conv1d": [2, 80]}
    delta |= {"ssm_alpha": [32, 2], "ssm_beta": [32, 2], "ssm_a": [2], "ssm_dt.bias": [2], "ssm_norm": [32]}
    return {
        "gguf_model/llama": model_seed("llama", {}, attention | {"ffn_norm": [32]}),
        "gguf_model/qwen35": model_seed("qwen35", recurrent, delta | {"post_attention_norm": [32]}),
    }


def gguf_seeds() -> dict[str, bytes]:
    sizes = ["block_count", "context_length", "embedding_length", "feed_forward_length"]
    shape = dict.fromkeys(sizes, 32) | {"attention.head_count": 2, "attention.layer_norm_rms_epsilon": 1e-5}
    shape |= {"rope.scaling.factor": 2.0}
    model = {"general.architecture": "llama", "general.alignment": 32, "general.sampling.temp": 0.5}
    model |= {f"llama.{key}": value for key, value in shape.items()} | {"tokenizer.chat_template": "{{ a }}"}
    tensors = {"token_embd.weight": (2, [32, 5]), "rope_freqs.weight": (0, [8])}
    both = {"tokens": ["<s>", "a", "b", "ab", "<0x20>"], "token_type": [3, 1, 1, 1, 6], "bos_token_id": 0}

    def with_tokenizer(**own: object) -> bytes:
        return gguf(model | {f"tokenizer.ggml.{key}": value for key, value in (both | own).items()}, tensors)

    def part(number: int) -> bytes:
        split: dict[str, object] = {"split.no": number, "split.count": 2, "split.tensors.count": 2}
        return gguf(split, {f"t{number}": (8, [32, 1, 2])})

    return {
        "gguf/byte_level": with_tokenizer(model="gpt2", pre="qwen2", merges=["a b"], add_bos_token=True),
        "gguf/sentencepiece": with_tokenizer(model="llama", scores=[0.0, -1.0, -2.0, -3.0, 0.0]),
        "gguf/split": part(0) + b"NEXT PART" + part(1),
    }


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
    for name, content in (seeds | gguf_seeds() | gguf_model_seeds() | image_seeds()).items():
        (corpora / name).parent.mkdir(parents=True, exist_ok=True)
        (corpora / name).write_bytes(content)
    with zipfile.ZipFile(corpora / "torch_archive/whole", "w") as archive:
        archive.writestr("m/data.pkl", small)
        archive.writestr("m/byteorder", "little")
        archive.writestr("m/data/0", bytes(96), zipfile.ZIP_DEFLATED)


if __name__ == "__main__":
    main()
