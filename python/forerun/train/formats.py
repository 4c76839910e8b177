"""Reads and writes drafters: in the layout of `speculators`, or in the compact int8 form."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from .dialects import read_shape
from .drafter import Drafter
from .dspark import DSpark, DSparkShape
from .eagle import Eagle
from .errors import TrainError
from .files import replacing, write_json
from .prompts import Json
from .target import Target, Teacher


def stored_tensors(drafter: Drafter, teacher: Teacher, compact: bool) -> dict[str, Tensor]:
    vocabulary = drafter.vocabulary
    tensors = {"d2t": vocabulary - torch.arange(len(vocabulary))}
    for name, weight in drafter.stored_weights().items():
        if compact and weight.ndim == 2:
            scale = weight.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
            tensors[name], tensors[name + "_scale"] = (weight / scale).round().to(torch.int8), scale
        else:
            tensors[name] = weight.bfloat16()
    if not compact:
        tensors["lm_head.weight"] = teacher.head[vocabulary].bfloat16()
        tensors["t2d"] = torch.zeros(len(teacher.head), dtype=torch.bool).index_fill(0, vocabulary, True)
    if isinstance(drafter, Eagle) and not compact:
        tensors["embed_tokens.weight"] = teacher.embedding.bfloat16()
    if isinstance(drafter, DSpark) and len(vocabulary) == len(teacher.head):
        for name in ("d2t", "t2d", "lm_head.weight"):  # this dialect has them only for a reduced vocabulary
            tensors.pop(name, None)
    return {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}


def write_drafter(folder: Path, config: Json, tensors: dict[str, Tensor]) -> None:
    with replacing(folder / "model.safetensors") as partial:
        partial.write_bytes(save(tensors, {"format": "pt"}))
    write_json(folder / "config.json", config)


def read_drafter(folder: Path, target: Target) -> Drafter:
    """Reads either form. A stored embedding or head is left out in favour of the target's."""
    try:
        config = json.loads((folder / "config.json").read_text())
        shape = read_shape(config, target, folder)
        vocab_size = config["transformer_layer_config"]["vocab_size"]
        tensors = load_file(folder / "model.safetensors")
    except (OSError, KeyError, ValueError, SafetensorError) as error:
        raise TrainError(f"cannot read the drafter in {folder}: {error!r}") from error

    wanted = target.config.hidden_size, target.config.vocab_size
    if (shape.width, vocab_size) != wanted or max(shape.aux_layers) > target.config.num_hidden_layers:
        raise TrainError(
            f"the drafter in {folder} has width {shape.width}, {vocab_size} tokens and aux layers "
            f"{shape.aux_layers}, but the target has width {wanted[0]}, {wanted[1]} tokens and "
            f"{target.config.num_hidden_layers} layers; "
            "start from a drafter of this model or of a fine-tune of it"
        )
    offsets = tensors.pop("d2t", torch.zeros(vocab_size, dtype=torch.int64))
    vocabulary = offsets + torch.arange(len(offsets))
    drafter: Drafter = (
        DSpark(shape, vocabulary, vocab_size) if isinstance(shape, DSparkShape) else Eagle(shape, vocabulary)
    )
    weights = {
        name: tensor.float() * tensors.get(name + "_scale", 1.0)
        for name, tensor in tensors.items()
        if name not in ("embed_tokens.weight", "lm_head.weight", "t2d") and not name.endswith("_scale")
    }
    try:
        drafter.load_stored_weights(weights)
    except RuntimeError as error:
        reason = " ".join(str(error).split())
        raise TrainError(
            f"{folder} is not a drafter that can be trained as {drafter.method}: {reason}"
        ) from error
    return drafter
