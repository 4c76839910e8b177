"""Drafters on disk: the EAGLE-3 dialect of `speculators`, and its compact form."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from .drafter import Drafter, Shape, default_taps
from .errors import TrainError
from .files import replacing, write_json
from .prompts import Json
from .target import Target, Teacher

FLAGS = ("norm_before_residual", "fc_norm", "norm_output")
LAYER_KEYS = {
    "width": "hidden_size",
    "inner_width": "intermediate_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_width": "head_dim",
    "norm_eps": "rms_norm_eps",
}


def describe(drafter: Drafter, target: Target, command: str) -> Json:
    shape = drafter.shape
    return {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 4}],
            "verifier": {"name_or_path": target.name, "architectures": target.config.architectures or []},
        },
        "transformer_layer_config": {
            "model_type": "llama",
            "num_hidden_layers": 1,
            **{key: getattr(shape, field) for field, key in LAYER_KEYS.items()},
            "hidden_act": "silu",
            "attention_bias": False,
            "mlp_bias": False,
            "rope_parameters": {"rope_type": "default", "rope_theta": shape.rope_theta},
            "rope_theta": shape.rope_theta,
            "max_position_embeddings": target.config.max_position_embeddings,
            "vocab_size": target.config.vocab_size,
            "tie_word_embeddings": False,
        },
        "draft_vocab_size": len(drafter.vocabulary),
        "target_hidden_size": shape.width,
        "eagle_aux_hidden_state_layer_ids": list(shape.taps),
        **{flag: getattr(shape, flag) for flag in FLAGS},
        "norm_before_fc": False,
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
        "forerun": {"format": 1, "target": target.fingerprint, "command": command},
    }


def stored_tensors(drafter: Drafter, teacher: Teacher, compact: bool) -> dict[str, Tensor]:
    vocabulary = drafter.vocabulary
    tensors = {"d2t": vocabulary - torch.arange(len(vocabulary))}
    for name, weight in drafter.state_dict().items():
        if compact and weight.ndim == 2:
            scale = weight.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
            tensors[name], tensors[name + "_scale"] = (weight / scale).round().to(torch.int8), scale
        else:
            tensors[name] = weight.bfloat16()
    if not compact:
        tensors["embed_tokens.weight"] = teacher.embedding.bfloat16()
        tensors["lm_head.weight"] = teacher.head[vocabulary].bfloat16()
        tensors["t2d"] = torch.zeros(len(teacher.head), dtype=torch.bool).index_fill(0, vocabulary, True)
    return {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}


def write_drafter(folder: Path, config: Json, tensors: dict[str, Tensor]) -> None:
    with replacing(folder / "model.safetensors") as partial:
        partial.write_bytes(save(tensors, {"format": "pt"}))
    write_json(folder / "config.json", config)


def read_drafter(folder: Path, target: Target) -> Drafter:
    """Reads either form. A stored embedding or head is left out in favour of the target's."""
    try:
        config = json.loads((folder / "config.json").read_text())
        if config.get("speculators_model_type") != "eagle3":
            raise TrainError(f'{folder} is not a drafter with "speculators_model_type": "eagle3"')
        shape = read_shape(config, target)
        vocab_size = config["transformer_layer_config"]["vocab_size"]
        tensors = load_file(folder / "model.safetensors")
    except (OSError, KeyError, ValueError, SafetensorError) as error:
        raise TrainError(f"cannot read the drafter in {folder}: {error!r}") from error

    wanted = target.config.hidden_size, target.config.vocab_size
    if (shape.width, vocab_size) != wanted or max(shape.taps) > target.config.num_hidden_layers:
        raise TrainError(
            f"the drafter in {folder} has width {shape.width}, {vocab_size} tokens and taps {shape.taps}, "
            f"but the target has width {wanted[0]}, {wanted[1]} tokens and {target.config.num_hidden_layers} "
            "layers; start from a drafter of this model or of a fine-tune of it"
        )
    offsets = tensors.pop("d2t", torch.zeros(vocab_size, dtype=torch.int64))
    drafter = Drafter(shape, offsets + torch.arange(len(offsets)))
    weights = {
        name: tensor.float() * tensors.get(name + "_scale", 1.0)
        for name, tensor in tensors.items()
        if name not in ("embed_tokens.weight", "lm_head.weight", "t2d") and not name.endswith("_scale")
    }
    try:
        drafter.load_state_dict(weights)
    except RuntimeError as error:
        reason = " ".join(str(error).split())
        raise TrainError(f"{folder} is not a drafter of one Llama layer: {reason}") from error
    return drafter


def read_shape(config: Json, target: Target) -> Shape:
    layer = config["transformer_layer_config"]
    layer = {"head_dim": layer["hidden_size"] // layer["num_attention_heads"]} | layer
    taps = config.get("eagle_aux_hidden_state_layer_ids") or default_taps(target.config.num_hidden_layers)
    return Shape(
        **{field: layer[key] for field, key in LAYER_KEYS.items()},
        rope_theta=(layer.get("rope_parameters") or layer).get("rope_theta", 10_000.0),
        taps=tuple(taps),
        **{flag: config.get(flag, False) for flag in FLAGS},
    )
