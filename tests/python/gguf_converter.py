"""Converts a small checkpoint's folder to GGUF, in one of the forms of gguf_forms."""

import json
import re

import gguf
import numpy as np
import torch
from expert_models import edit_tensors
from gguf_files import quantise
from gguf_forms import FORMS, KEYS, rope_keys
from safetensors.torch import load_file

# The endings that llama.cpp's converter changes before it looks a name up.
ENDINGS = {"correction_bias": "correction.bias", "dt_bias": "dt_proj.bias", "expert_bias": "expert_bias.bias"}
ALWAYS_F32 = re.compile(r"ffn_gate_inp|conv1d|shortconv\.conv|ssm_(a|d|norm)\b|_ape|hc_\w*fn")


def snap(folder):
    """Rounds a folder's matrices to values that both bf16 and Q8_0 hold exactly, in any order."""

    def snapped(values):
        if values.ndim < 2 or not values.is_floating_point() or not values.any():
            return values
        step = 2 ** (values.float().abs().max() / 127).log2().ceil()
        return ((values.float() / step).round() * step).to(values.dtype)

    edit_tensors(folder, lambda tensors: {name: snapped(values) for name, values in tensors.items()})
    return folder


def exact_q8_0(values):
    """Each block's scale is a power of two."""
    blocks = values.reshape(-1, 32)
    steps = 2 ** np.ceil(np.log2(np.abs(blocks).max(1, keepdims=True).clip(2**-7) / 127))
    codes = (blocks / steps).astype(np.int8)
    assert np.array_equal(codes * steps, blocks)
    stored = np.hstack([steps.astype(np.float16).view(np.uint8), codes.view(np.uint8)])
    return stored.reshape(*values.shape[:-1], -1)


def stored_as(kind, name, values):
    values = np.ascontiguousarray(values)
    if values.dtype.kind == "i":
        return values.astype(np.int32), "I32"
    if values.ndim == 1 or ALWAYS_F32.search(name):
        return values, "F32"
    if kind == "Q8_0":
        return (exact_q8_0(values), kind) if values.shape[-1] % 32 == 0 else stored_as("BF16", name, values)
    return quantise(values, kind), kind


def read_stacked(folder):
    """A folder's tensors, with the experts of each layer stacked."""
    tensors, experts = {}, {}
    for name, values in load_file(folder / "model.safetensors").items():
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy()
        if found := re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", name):
            experts.setdefault(found[1] + found[3], {})[int(found[2])] = values
        else:
            tensors[name] = values
    return tensors | {name: np.stack([own[i] for i in range(len(own))]) for name, own in experts.items()}


def gguf_name(form, known, original):
    for pattern, replacement in form.names:
        if found := re.fullmatch(pattern, original):
            return found.expand(replacement)
    for ending, replacement in ENDINGS.items():
        original = original.replace(ending, replacement)
    if re.search(r"(block_sparse_moe|feed_forward)\.experts", original):
        original = re.sub(r"model\.(layers\.\d+)\.\w+", r"\1.feed_forward", original)
    original = re.sub(r"backbone(.*)mixer\.experts", r"model\1mlp.experts", original)
    name = known.get_name(original, try_suffixes=(".weight", ".bias"))
    assert name, original
    return name


def convert_folder(folder, form_name, kind="Q8_0"):
    """Returns metadata and tensors. For Q8_0, the folder must have gone through snap()."""
    config, form = json.loads((folder / "config.json").read_text()), FORMS[form_name]
    architecture, originals = form_name.split()[0], read_stacked(folder)
    config["has_mtp"] = any(name.endswith("eh_proj.weight") for name in originals)
    own = {key: config.get(field) for key, field in KEYS.items()} | rope_keys(
        config.get("rope_parameters") or {}
    )
    more, tensors = form.extra(config, originals)
    own |= form.keys(config) | more
    number = next(
        key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == (form.named_as or architecture)
    )
    known = gguf.get_tensor_name_map(number, own["block_count"])
    for original, values in originals.items():
        tensors |= form.tensors(config, gguf_name(form, known, original), values)
    metadata = {"general.architecture": architecture} | {f"{architecture}.{key}": own[key] for key in own}
    return metadata, {name: stored_as(kind, name, values) for name, values in tensors.items()}
