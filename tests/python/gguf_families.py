"""Qwen3.5, Gemma 4 and gpt-oss as GGUF files have them."""

import re
from types import SimpleNamespace

import gguf
import numpy as np
from gguf_files import SHAPE_KEYS, dequantise, quantise

ARCHITECTURES = {
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4",
    "gpt_oss": "gpt-oss",
}
KEYS = SHAPE_KEYS | {
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
# The package's names for these do not follow from the originals.
NAMES = {
    "linear_attn.dt_bias": "ssm_dt.bias",
    "self_attn.sinks": "attn_sinks.weight",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "fc.weight": "nextn.eh_proj.weight",
    "pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "norm.weight": "nextn.shared_head_norm.weight",
}


def qwen_keys(model, config):
    rope = config["rope_parameters"]
    pairs = int(config["head_dim"] * rope["partial_rotary_factor"]) // 2
    return {
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": 2 * pairs,
        "rope.dimension_sections": [pairs - pairs // 3 * 2, pairs // 3, pairs // 3, 0],
        "ssm.inner_size": config["linear_num_value_heads"] * config["linear_value_head_dim"],
        "full_attention_interval": config["layer_types"].index("full_attention") + 1,
    }


def gemma_keys(model, config):
    layers, ropes = model.model.layers, config["rope_parameters"]
    widths = [layer.self_attn.head_dim for layer in layers]
    kv_heads = [config["num_attention_heads"] // layer.self_attn.num_key_value_groups for layer in layers]
    inner = [layer.mlp.up_proj.out_features for layer in layers]
    keys = {
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config["layer_types"]],
        "attention.head_count_kv": kv_heads if len(set(kv_heads)) > 1 else kv_heads[0],
        "feed_forward_length": inner if len(set(inner)) > 1 else inner[0],
        "expert_used_count": config.get("top_k_experts"),
        "rope.freq_base": float(ropes["full_attention"]["rope_theta"]),
        "rope.freq_base_swa": float(ropes["sliding_attention"]["rope_theta"]),
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys |= {key: widths[-1], key + "_swa": widths[0]}
    return keys


def gpt_oss_keys(model, config):
    rope = config["rope_parameters"]
    return {
        "expert_count": config["num_local_experts"],
        "expert_feed_forward_length": config["intermediate_size"],
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": rope["factor"],
        "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
    }


def tiled(config, size, width):
    """Indices that reorder the trailing value heads from grouped by key head to GGUF's round-robin order."""
    first = size - config["linear_num_value_heads"] * width
    heads = np.arange(first, size).reshape(config["linear_num_key_heads"], -1, width)
    return np.concatenate([np.arange(first), heads.swapaxes(0, 1).flatten()])


def qwen_tensors(config, name, values):
    module, width, index = name.split(".")[-2], config["linear_value_head_dim"], ...
    if name.endswith("ssm_a"):
        values = -np.exp(values)
    elif module.endswith("norm") and module != "ssm_norm":
        values = values + 1
    elif module in ("ssm_conv1d", "ffn_gate_inp_shexp"):
        values = values.squeeze()
    if module in ("attn_qkv", "attn_gate", "ssm_conv1d"):
        index = tiled(config, len(values), width)
    elif module in ("ssm_alpha", "ssm_beta", "ssm_dt") or name.endswith("ssm_a"):
        index = tiled(config, len(values), 1)
    elif module == "ssm_out":
        index = np.s_[:, tiled(config, values.shape[1], width)]
    elif module == "ffn_gate_up_exps":
        halves = zip(("gate", "up"), np.split(values, 2, axis=1), strict=True)
        return [(name.replace("gate_up", part), half, ...) for part, half in halves]
    return [(name, values, index)]


def gpt_oss_tensors(config, name, values):
    values = values.swapaxes(1, 2) if values.ndim == 3 else values
    if "gate_up" not in name:
        return [(name, values, ...)]
    return [(name.replace("gate_up", part), values, np.s_[:, i::2]) for i, part in enumerate(("gate", "up"))]


# For each architecture, a function for its metadata, and one that maps a tensor of the model to the stored
# tensors, each as (name, values, index into the values).
FORMS = {
    "qwen35": (qwen_keys, qwen_tensors),
    "qwen35moe": (qwen_keys, qwen_tensors),
    "gemma4": (gemma_keys, lambda config, name, values: [(name, values, ...)]),
    "gpt-oss": (gpt_oss_keys, gpt_oss_tensors),
}


def convert_assistant(assistant):
    """The metadata and BF16 tensors of a Gemma 4 assistant."""
    body = SimpleNamespace(config=assistant.model.config, model=assistant.model)
    body.state_dict = lambda: {"model." + name: each for name, each in assistant.model.state_dict().items()}
    metadata, tensors = convert_recent(body, lambda _: "BF16")
    metadata = {key.replace("gemma4", "gemma4-assistant"): value for key, value in metadata.items()}
    for name in ("pre_projection.weight", "post_projection.weight"):
        tensors["nextn." + name] = quantise(assistant.state_dict()[name].numpy(), "BF16"), "BF16"
    return metadata | {
        "general.architecture": "gemma4-assistant",
        "gemma4-assistant.embedding_length_out": assistant.config.backbone_hidden_size,
        "gemma4-assistant.final_logit_softcapping": None,
    }, tensors


def convert_recent(model, kind_of, mtp=None):
    """Like gguf_files.convert(), for these families and an optional MTP head."""
    config, originals, tensors = model.config.to_dict(), model.state_dict(), {}
    architecture = ARCHITECTURES[config["model_type"]]
    own_keys, stored_tensors = FORMS[architecture]
    own = {key: config.get(field) for key, field in KEYS.items()} | own_keys(model, config)
    if mtp:
        last = f"model.layers.{own['block_count']}."
        originals |= {last + name.removeprefix("layers.0."): each for name, each in mtp.state_dict().items()}
        own |= {"block_count": own["block_count"] + 1, "nextn_predict_layers": 1}
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, own["block_count"])
    for original, parameter in originals.items():
        if original == "lm_head.weight" and config["tie_word_embeddings"]:
            continue
        whole = names.get_name(original, try_suffixes=(".weight", ".bias"))
        if (found := re.fullmatch(r"model\.layers\.(\d+)\.(?:mlp\.)?(.*)", original)) and found[2] in NAMES:
            whole = f"blk.{found[1]}.{NAMES[found[2]]}"
        for name, values, index in stored_tensors(config, whole, parameter.numpy()):
            is_matrix = values.ndim > 1 and not any(
                word in name for word in ("bias", "conv1d", "ffn_gate_inp")
            )
            kind = kind_of(name) if is_matrix else "F32"
            tensors[name] = quantise(values[index].copy(), kind), kind
            values[index] = dequantise(*tensors[name])
    if architecture == "gemma4":
        turns = model.model.rotary_emb.full_attention_inv_freq.numpy() > 0
        tensors["rope_freqs.weight"] = np.where(turns, 1, 1e30).astype(np.float32), "F32"
    return {"general.architecture": architecture} | {
        f"{architecture}.{key}": own[key] for key in own
    }, tensors
