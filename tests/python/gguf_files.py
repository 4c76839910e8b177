"""GGUF files, written with the `gguf` package from transformers models and tokenizer.json files."""

import re

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import TokenType

ARCHITECTURES = {"mistral": "llama", "qwen3_moe": "qwen3moe"}
ARCHITECTURES |= {"qwen3_vl_text": "qwen3vl", "qwen3_vl_moe_text": "qwen3vlmoe"}
SHAPE_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "expert_used_count": "num_experts_per_tok",
}

# Where the blocks that the package cannot quantise have their fp16 scales.
SCALES = {
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "IQ4_NL": [0],
    "IQ4_XS": [0],
    "IQ1_M": [48],  # spread over the top nibbles of four 16-bit words
} | {kind: [0] for kind in ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")}


def quantise(values, kind):
    """The stored array. Types that the package cannot quantise get random blocks of the same magnitude."""
    if kind not in SCALES:
        return gguf.quants.quantize(values, Type[kind])
    rng = np.random.default_rng(np.abs(values.flat[:4]).view(np.uint32))
    width, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = rng.integers(0, 256, (values.size // width, size), np.uint8)
    scales = rng.uniform(0.5, 1, (len(blocks), len(SCALES[kind]))) * rng.choice([-1, 1], (len(blocks), 1))
    for _ in range(2):
        for i, at in enumerate(SCALES[kind]):
            half = scales[:, [i]].astype(np.float16)
            if kind == "IQ1_M":
                nibbles = half.view(np.uint16) >> np.array([0, 4, 8, 12]) & 15
                blocks[:, at + 1 :: 2] = blocks[:, at + 1 :: 2] & 15 | nibbles << 4
            else:
                blocks[:, at : at + 2] = half.view(np.uint8)
        scales *= values.std() / dequantise(blocks, kind).std()
    return blocks.reshape(*values.shape[:-1], -1)


def dequantise(stored, kind):
    return gguf.quants.dequantize(stored, Type[kind])


def write(path, metadata, tensors, **options):
    """`tensors` maps a name to a stored array and its type. A value of None leaves its key out."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif isinstance(value, np.ndarray):
            writer.add_key_value(key, value.tolist(), gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)
        elif key != "general.architecture" and value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (stored, kind) in tensors.items():
        writer.add_tensor(name, stored, raw_dtype=Type[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def interleaved(rows, heads):
    """Indices that put the two halves of each head side by side."""
    return np.arange(rows).reshape(heads, 2, -1).swapaxes(1, 2).flatten()


def shape_metadata(config):
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    rope = config.rope_parameters
    scaling = rope if rope["rope_type"] in ("linear", "yarn") else {}
    own = {
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": config.sliding_window if config.model_type == "mistral" else None,
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.scaling.type": scaling.get("rope_type"),
        "rope.scaling.factor": scaling.get("factor"),
        "rope.scaling.original_context_length": scaling.get("original_max_position_embeddings"),
    }
    fields = SHAPE_KEYS | {
        "expert_count": "num_local_experts",
        "expert_feed_forward_length": "moe_intermediate_size",
        "embedding_scale": "embedding_multiplier",
        "attention.scale": "attention_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
    }
    own |= {key: getattr(config, field, None) for key, field in fields.items()}
    return {"general.architecture": architecture} | {f"{architecture}.{key}": own[key] for key in own}


def convert(model, kind_of):
    """Returns metadata and tensors, and rounds the model to match. `kind_of(name)` is a matrix's type."""
    config, metadata, tensors = model.config, shape_metadata(model.config), {}
    architecture = metadata["general.architecture"]
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    heads = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}

    def store(name, values):
        module, rows = name.split(".")[-2], np.arange(len(values))
        if architecture in ("llama", "granitemoe") and module in heads:
            rows = interleaved(len(values), heads[module])
        kind = kind_of(name) if values.ndim > 1 and module != "ffn_gate_inp" else "F32"
        tensors[name] = quantise(values[rows], kind), kind
        values[rows] = dequantise(*tensors[name])

    for name, parameter in model.named_parameters():
        values, layer = parameter.data.numpy(), re.sub(r"model\.layers\.(\d+)\..*", r"blk.\1", name)
        if values.ndim == 3 and ("gate_up" in name or "input_linear" in name):
            for part, half in zip(("gate", "up"), np.split(values, 2, axis=1), strict=True):
                store(f"{layer}.ffn_{part}_exps.weight", half)
        elif values.ndim == 3:
            store(f"{layer}.ffn_down_exps.weight", values)
        elif ".router." in name:
            store(f"{layer}.ffn_gate_inp.weight", values)
        else:
            store(names.get_name(name, try_suffixes=(".weight", ".bias")), values)
    if config.rope_parameters["rope_type"] == "llama3":
        plain = config.rope_parameters["rope_theta"] ** -(
            torch.arange(0, config.head_dim, 2) / config.head_dim
        )
        tensors["rope_freqs.weight"] = (plain / model.model.rotary_emb.inv_freq).numpy(), "F32"
    return metadata, tensors


def tokenizer_metadata(file, pre, size=0, **fields):
    """From the content of a tokenizer.json. Without `pre` it is SentencePiece's, with scores for merges."""
    tokens = {id: token for token, id in file["model"]["vocab"].items()}
    types = {id: TokenType.BYTE if re.fullmatch("<0x..>", tokens[id]) else TokenType.NORMAL for id in tokens}
    for added in file["added_tokens"]:
        special = TokenType.UNKNOWN if added["content"] == "<unk>" else TokenType.CONTROL
        tokens[added["id"]] = added["content"]
        types[added["id"]] = special if added["special"] else TokenType.USER_DEFINED
    ids = range(max(size, len(tokens)))
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in file["model"]["merges"]]
    fields |= {
        "model": {None: "llama", "gemma4": "gemma4"}.get(pre, "gpt2"),
        "pre": None if pre == "gemma4" else pre,
        "tokens": [tokens.get(id, f"[PAD{id}]") for id in ids],
        "token_type": [int(types.get(id, TokenType.UNUSED)) for id in ids],
    }
    if pre:
        fields["merges"] = merges or ["#version: 0.2"]  # the package writes no empty list
    else:
        ranks = {merge.replace(" ", ""): rank for rank, merge in reversed(list(enumerate(merges)))}
        fields["scores"] = [-float(ranks.get(token, 0)) for token in fields["tokens"]]
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
