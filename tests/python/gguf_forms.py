"""The keys, names and layouts of llama.cpp's files, for each architecture that gguf_converter writes."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from gguf_families import tiled
from gguf_files import SHAPE_KEYS, interleaved

KEYS = SHAPE_KEYS | {
    "vocab_size": "vocab_size",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "expert_count": "num_local_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
}
ROPE_KEYS = {
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
}
LAYER = r"model\.layers\.(\d+)\."


class Form(NamedTuple):
    """How one architecture is stored."""

    keys: Callable  # config -> its own metadata
    # (config, GGUF name, values) -> the stored tensors by name
    tensors: Callable = lambda config, name, values: {name: values}
    names: tuple = ()  # patterns and replacements, for the names that the `gguf` package does not know
    named_as: str = ""  # the architecture under which the package knows the other names
    extra: Callable = lambda config, originals: ({}, {})  # more metadata and tensors; may remove originals


def fields(config, **keys):
    """A keyword is a field of the config, and its value the GGUF key."""
    return {key: config.get(field) for field, key in keys.items()}


def rope_keys(rope):
    scaling = rope if rope.get("rope_type") in ("linear", "yarn") else {}
    keys = {
        "rope.freq_base": float(rope.get("rope_theta", 1e4)),
        "rope.scaling.type": scaling.get("rope_type"),
    }
    return keys | {key: scaling.get(field) for key, field in ROPE_KEYS.items()}


def rotated(config):
    return {
        "rope.dimension_count": int(config["head_dim"] * config["rope_parameters"]["partial_rotary_factor"])
    }


def paired(config, name, values):
    heads = {"attn_q": "num_attention_heads", "attn_k": "num_key_value_heads"}.get(name.split(".")[-2])
    return {name: values[interleaved(len(values), config[heads])] if heads else values}


def mistral3_keys(config):
    return fields(
        config["rope_parameters"],
        mscale_all_dim="rope.scaling.yarn_log_multiplier",
        llama_4_scaling_beta="attention.temperature_scale",
    )


def gemma3_keys(config):
    ropes = config["rope_parameters"]
    return rope_keys(ropes["full_attention"]) | {
        "rope.freq_base_swa": ropes["sliding_attention"]["rope_theta"],
        "final_logit_softcapping": config["final_logit_softcapping"],
    }


def norms_plus_one(config, name, values):
    return {name: values + 1 if name.endswith("norm.weight") else values}


def phi3_keys(config):
    return rotated(config) | {
        "attention.sliding_window": config["sliding_window"] or 0,
        "rope.scaling.original_context_length": config["original_max_position_embeddings"],
    }


def longrope(config, originals):
    rope, trained = config["rope_parameters"], config["original_max_position_embeddings"]
    if "long_factor" not in rope:
        return {}, {}
    gain = math.sqrt(1 + math.log(config["max_position_embeddings"] / trained) / math.log(trained))
    factors = {
        f"rope_factors_{kind}.weight": np.float32(rope[f"{kind}_factor"]) for kind in ("long", "short")
    }
    return {"rope.scaling.attn_factor": gain}, factors


def minimax_keys(config):
    width = config["intermediate_size"]
    return rotated(config) | {"expert_feed_forward_length": width, "expert_gating_func": 2}


def moe_keys(config):
    """What the models with DeepSeek's experts have in common."""
    mtp = config.get("num_nextn_predict_layers") if config.get("has_mtp") else 0
    return fields(
        config,
        n_routed_experts="expert_count",
        n_shared_experts="expert_shared_count",
        first_k_dense_replace="leading_dense_block_count",
        routed_scaling_factor="expert_weights_scale",
        norm_topk_prob="expert_weights_norm",
    ) | {"block_count": config["num_hidden_layers"] + mtp, "nextn_predict_layers": mtp or None}


def indexer_keys(config):
    return fields(
        config,
        index_n_heads="attention.indexer.head_count",
        index_head_dim="attention.indexer.key_length",
        index_topk="attention.indexer.top_k",
    )


def early_mla_keys(config):
    mscale = config["rope_parameters"].get("mscale_all_dim")
    return moe_keys(config) | {
        "attention.q_lora_rank": config["q_lora_rank"],
        "attention.kv_lora_rank": config["kv_lora_rank"],
        "attention.key_length": config["qk_nope_head_dim"] + config["qk_rope_head_dim"],
        "attention.value_length": config["v_head_dim"],
        "rope.dimension_count": config["qk_rope_head_dim"],
        "rope.scaling.yarn_log_multiplier": mscale and 0.1 * mscale,
        "expert_gating_func": 1 if config["model_type"] == "deepseek_v2" else 2,
    }


def mla_keys(config):
    keys, types = early_mla_keys(config) | indexer_keys(config), config.get("indexer_types")
    return keys | {
        "attention.head_count_kv": 1,
        "attention.key_length": config["kv_lora_rank"] + config["qk_rope_head_dim"],
        "attention.value_length": config["kv_lora_rank"],
        "attention.key_length_mla": keys["attention.key_length"],
        "attention.value_length_mla": keys["attention.value_length"],
        "attention.indexer.types": types and [kind == "full" for kind in types],
    }


def split_kv_b(config, name, values):
    if "attn_kv_b" not in name:
        return {name: values}
    heads = values.reshape(config["num_attention_heads"], -1, values.shape[1])
    keys, values = np.split(heads, [config["qk_nope_head_dim"]], axis=1)
    return {name.replace("kv_b", "k_b"): keys.swapaxes(1, 2), name.replace("kv_b", "v_b"): values}


def qwen_keys(config):
    keys = fields(
        config,
        num_experts="expert_count",
        shared_expert_intermediate_size="expert_shared_feed_forward_length",
        linear_conv_kernel_dim="ssm.conv_kernel",
        linear_key_head_dim="ssm.state_size",
        linear_num_key_heads="ssm.group_count",
        linear_num_value_heads="ssm.time_step_rank",
    )
    inner = config["linear_num_value_heads"] * config["linear_value_head_dim"]
    return keys | rotated(config) | {"ssm.inner_size": inner}


def early_qwen3_next(config, name, values):
    if name.endswith("ssm_a"):
        return {name: -np.exp(values)}
    if "conv1d" in name or "gate_inp_shexp" in name:
        return {name: values.squeeze()}
    return {name: values + 1 if "norm" in name and "ssm_norm" not in name else values}


def split_qkvz(config, name, values):
    if "ssm_in" not in name:
        return early_qwen3_next(config, name, values)
    heads = values.reshape(config["linear_num_key_heads"], -1, values.shape[1])
    keys, half = config["linear_key_head_dim"], heads.shape[1] // 2
    *qkv, z = (
        part.reshape(-1, values.shape[1]) for part in np.split(heads, [keys, 2 * keys, keys + half], 1)
    )
    return {name.replace("ssm_in", "attn_qkv"): np.vstack(qkv), name.replace("ssm_in", "attn_gate"): z}


def by_layer(types, kinds, value):
    return [value if kind in kinds else 0 for kind in types]


def kv_heads(config, types):
    heads = by_layer(types, ("attention", "full_attention"), config["num_key_value_heads"])
    return {"attention.head_count_kv": heads}


def mamba2(config, name, values):
    if name.endswith(("ssm_a", "ssm_d")):
        return {name: (-np.exp(values) if name.endswith("a") else values)[:, None]}
    if "ssm_norm" in name:
        return {name: values.reshape(config.get("n_groups") or config["mamba_n_groups"], -1)}
    return paired(config, name, values.squeeze() if "conv1d" in name else values)


def nemotron_keys(config):
    types = config["layers_block_type"] + ["attention"] * config["has_mtp"]
    has_experts = "moe" in types
    width = config["moe_intermediate_size" if has_experts else "intermediate_size"]
    keys = moe_keys(config | {"num_hidden_layers": len(config["layers_block_type"])}) | kv_heads(
        config, types
    )
    keys |= fields(
        config,
        layer_norm_epsilon="attention.layer_norm_rms_epsilon",
        moe_shared_expert_intermediate_size="expert_shared_feed_forward_length",
        moe_latent_size="moe_latent_size",
        conv_kernel="ssm.conv_kernel",
        ssm_state_size="ssm.state_size",
        n_groups="ssm.group_count",
        mamba_num_heads="ssm.time_step_rank",
    )
    keys |= {
        "feed_forward_length": by_layer(
            config["layers_block_type"] + ["moe"] * config["has_mtp"], ("mlp", "moe"), width
        ),
        "ssm.inner_size": config["mamba_num_heads"] * config["mamba_head_dim"],
        "rope.dimension_count": config["hidden_size"] // config["num_attention_heads"],
    }
    return keys if has_experts else keys | {key: None for key in KEYS | keys if key.startswith("expert")}


def nemotron_mtp(config, originals):
    """Makes one block of the two MTP layers."""
    layer = len(config["layers_block_type"])
    own = {
        "0.enorm": "enorm",
        "0.hnorm": "hnorm",
        "0.eh_proj": "eh_proj",
        "1.final_layernorm": "shared_head_norm",
    }
    names = {f"mtp.layers.{module}.weight": f"nextn.{stored}" for module, stored in own.items()}
    names["mtp.layers.1.norm.weight"] = "post_attention_norm"
    tensors = {
        f"blk.{layer}.{names[name]}.weight": originals.pop(name) for name in names if name in originals
    }
    for name in list(originals):
        originals[re.sub(r"^mtp\.layers\.\d", f"backbone.layers.{layer}", name)] = originals.pop(name)
    return {}, tensors


def granite_keys(config):
    keys = fields(
        config,
        embedding_multiplier="embedding_scale",
        attention_multiplier="attention.scale",
        residual_multiplier="residual_scale",
        logits_scaling="logit_scale",
        shared_intermediate_size="expert_shared_feed_forward_length",
        mamba_d_conv="ssm.conv_kernel",
        mamba_d_state="ssm.state_size",
        mamba_n_groups="ssm.group_count",
        mamba_n_heads="ssm.time_step_rank",
    )
    return (
        keys
        | kv_heads(config, config["layer_types"])
        | {
            "ssm.inner_size": config["mamba_expand"] * config["hidden_size"],
            "rope.scaling.finetuned": config["position_embedding_type"] == "rope",
        }
    )


def granite_tensors(config, name, values):
    if not config["num_local_experts"]:
        name = name.replace("_shexp", "")
    if "gate_up" not in name:
        return mamba2(config, name, values)
    halves = zip(("gate", "up"), np.split(values, 2, axis=-2), strict=True)
    return {name.replace("gate_up", part): half for part, half in halves}


GRANITE = Form(
    granite_keys,
    granite_tensors,
    (
        (LAYER + r"block_sparse_moe\.input_linear\.weight", r"blk.\1.ffn_gate_up_exps.weight"),
        (LAYER + r"shared_mlp\.input_linear\.weight", r"blk.\1.ffn_gate_up_shexp.weight"),
    ),
    "granitehybrid",
)


def lfm2_keys(config):
    return kv_heads(config, config["layer_types"]) | fields(
        config,
        norm_eps="attention.layer_norm_rms_epsilon",
        conv_L_cache="shortconv.l_cache",
        num_experts="expert_count",
        num_dense_layers="leading_dense_block_count",
    )


def lfm2_width(config, originals):
    return {"feed_forward_length": len(originals["model.layers.0.feed_forward.w1.weight"])}, {}


def lfm2_tensors(config, name, values):
    return {name: values.squeeze() if "shortconv.conv" in name else values}


def deepseek4_keys(config):
    ratios = [config["compress_rates"].get(kind, 0) for kind in config["layer_types"]]
    keys = moe_keys(config) | indexer_keys(config) | rope_keys(config["rope_parameters"]["compress"])
    keys |= fields(
        config,
        q_lora_rank="attention.q_lora_rank",
        o_groups="attention.output_group_count",
        o_lora_rank="attention.output_lora_rank",
        qk_rope_head_dim="rope.dimension_count",
        rope_theta="rope.freq_base",
        compress_rope_theta="attention.compress_rope_freq_base",
        hc_mult="hyper_connection.count",
        hc_sinkhorn_iters="hyper_connection.sinkhorn_iterations",
        hc_eps="hyper_connection.epsilon",
    )
    return keys | {
        "attention.compress_ratios": ratios,
        "hash_layer_count": config["mlp_layer_types"].count("hash_moe"),
        "swiglu_clamp_exp": [config["swiglu_limit"]] * len(ratios),
        "expert_gating_func": 4,
    }


def in_layers(names):
    return tuple((LAYER + pattern, r"blk.\1." + stored) for pattern, stored in names.items())


DEEPSEEK4_NAMES = (
    ("head.weight", "output.weight"),
    (r"model.hc_head.hc_(\w+)", r"output_hc_\1.weight"),
    *in_layers(
        {
            r"(hc_\w+|attn_norm|ffn_norm)(.weight)?": r"\2.weight",
            "attn.attn_sink": "attn_sinks.weight",
            "attn.wq_([ab]).weight": r"attn_q_\2.weight",
            "attn.q_norm.weight": "attn_q_a_norm.weight",
            "attn.wkv.weight": "attn_kv.weight",
            "attn.norm.weight": "attn_kv_a_norm.weight",
            "attn.wo_([ab]).weight": r"attn_output_\2.weight",
            r"(?:attn.)?(attn|indexer).compressor.w?(\w+)(.weight)?": r"\2_compressor_\3.weight",
            "attn.indexer.wq_b.weight": "indexer.attn_q_b.weight",
            "attn.indexer.weights_proj.weight": "indexer.proj.weight",
            "ffn.gate.weight": "ffn_gate_inp.weight",
            "ffn.gate.bias": "exp_probs_b.bias",
            "ffn.gate.tid2eid": "ffn_gate_tid2eid.weight",
        }
        | {
            f"ffn.{module}.w{number}.weight": f"ffn_{part}_{stored}.weight"
            for module, stored in (("experts", "exps"), ("shared_experts", "shexp"))
            for number, part in enumerate(("gate", "down", "up"), 1)
        }
    ),
)


def qwen4_keys(config):
    types = config["layer_types"]
    keys = qwen_keys(config) | fields(
        config,
        hc_count="hyper_connection.count",
        hc_lowrank="hyper_connection.low_rank",
        indexer_n_heads="attention.indexer.head_count",
        indexer_head_dim="attention.indexer.key_length",
        indexer_budget="attention.indexer.top_k",
        ngram_size="ple.ngram_size",
        heads_per_ngram="ple.heads_per_ngram",
        ple_conv_kernel_size="ple.conv_kernel",
        eos_token_id="ple.eos_token_id",
    )
    return keys | {
        "full_attention_interval": types.index("indexed_attention") + 1,
        "attention.compress_ratios": by_layer(types, ["indexed_attention"], config["indexer_compress_ratio"]),
        "ple.layers": [layer - 1 for layer in config["ple_layer_ids"]],
    }


def ngram_table(config, originals):
    """The hashes go to the metadata, and the table's shards into one tensor."""
    own = {
        name.split("ple_embedding.")[1]: originals.pop(name)
        for name in list(originals)
        if "ple_embedding." in name
    }
    table = np.vstack([own[f"ngram_embedding.shard_{i}.weight"] for i in range(config["split_ngram_parts"])])
    return {
        "ple.layer_multipliers": own["layer_multipliers"],
        "ple.head_offsets": own["ngram_heads_offsets"],
        "ple.head_vocab_sizes": own["ngram_heads_vocab_sizes"],
        "embedding_length_per_layer_input": table.shape[1],
    }, {"per_layer_token_embd.weight": table}


def qwen4_tensors(config, name, values):
    width = config["linear_value_head_dim"]
    if "indexer.qk" in name:
        queries, key = np.split(values, [-config["indexer_head_dim"]])
        return {name.replace("qk", "q"): queries, name.replace("qk", "k"): key}
    if re.search("attn_qkv|attn_gate|ssm_conv1d", name):
        values = values[tiled(config, len(values), width)]
    elif re.search("ssm_(a|beta|dt)", name):
        values = values[tiled(config, len(values), 1)]
    elif "ssm_out" in name:
        values = values[:, tiled(config, values.shape[1], width)]
    return early_qwen3_next(config, name, values)


QWEN4_NAMES = (
    (r"model.hyper_connection_mixer.\w+_(\w+).weight", r"output_hc_\1.weight"),
    *in_layers(
        {
            r"attn_hyper_connection.\w+_(norm|down|up|inject)\w*.weight": r"hc_attn_\2.weight",
            r"mlp_hyper_connection.\w+_(norm|down|up|inject)\w*.weight": r"hc_ffn_\2.weight",
            r"ple.(\w+?)(_proj)?.weight": r"ple_\2.weight",
            "self_attn.indexer.index_qk_proj.weight": "indexer.qk_proj.weight",
            "self_attn.indexer.([qk])_layernorm.weight": r"indexer.\2_norm.weight",
        }
    ),
)


FORMS = {
    "llama": Form(lambda _: {}, paired),
    "smollm3": Form(lambda _: {}, paired),
    "mistral3": Form(mistral3_keys, paired),
    "gemma3": Form(gemma3_keys, norms_plus_one),
    "phi3": Form(phi3_keys, extra=longrope),
    "minimax-m2": Form(minimax_keys),
    "deepseek2": Form(mla_keys, split_kv_b, named_as="glm-dsa"),
    "deepseek2 early": Form(early_mla_keys),
    "deepseek32": Form(mla_keys, split_kv_b, named_as="glm-dsa"),
    "glm-dsa": Form(mla_keys, split_kv_b),
    "glm4moe": Form(lambda config: moe_keys(config) | rotated(config) | {"expert_gating_func": 2}),
    "qwen3next": Form(qwen_keys, split_qkvz),
    "qwen3next early": Form(qwen_keys, early_qwen3_next),
    "nemotron_h": Form(nemotron_keys, mamba2),
    "nemotron_h_moe": Form(nemotron_keys, mamba2, extra=nemotron_mtp),
    "granite": GRANITE,
    "granitemoe": GRANITE,
    "granitehybrid": GRANITE,
    "deepseek4": Form(deepseek4_keys, names=DEEPSEEK4_NAMES, named_as="deepseek2"),
    "qwen4exp": Form(qwen4_keys, qwen4_tensors, QWEN4_NAMES, "qwen35moe", ngram_table),
    "lfm2": Form(lfm2_keys, lfm2_tensors, extra=lfm2_width),
    "lfm2moe": Form(lambda config: lfm2_keys(config) | {"expert_gating_func": 2}, lfm2_tensors),
}
