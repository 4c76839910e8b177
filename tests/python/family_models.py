"""Small random models of the families that tiny_models and expert_models do not cover."""

import re

import torch
from expert_models import EXPERTS, LATENT, SPARSE, YARN, draw, edit_tensors
from tiny_models import VOCABULARY, edit_json, make_model

QWEN = {
    "num_hidden_layers": 4,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 36,
}
EAGER = {"experts_implementation": "eager"}
GEMMA = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 21,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": VOCABULARY,
    "final_logit_softcapping": 4.0,
}
UNPADDED = {"pad_token_id": None}
WINDOWS = {"num_hidden_layers": 4, "layer_types": GEMMA["layer_types"], "sliding_window": 21}
GLM = {"n_routed_experts": 12, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.8}
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.2, 1.5, 1.9, 2.0, 3.0],
    "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 9.0],
}
DEEPSEEK_V4 = EXPERTS | {
    "num_hidden_layers": 4,
    "layer_types": [
        "sliding_attention",
        *["compressed_sparse_attention", "heavily_compressed_attention"] * 2,
    ][:4],
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 32},
    "mlp_layer_types": ["hash_moe", "moe", "moe", "moe"],
    "num_key_value_heads": 1,
    "head_dim": 80,
    "partial_rotary_factor": 0.1,
    "q_lora_rank": 20,
    "o_groups": 2,
    "o_lora_rank": 14,
    "sliding_window": 11,
    "n_routed_experts": 8,
    "swiglu_limit": 1.5,
    "index_n_heads": 16,
    "index_head_dim": 20,
    "index_topk": 9,
    "compress_rope_theta": 900.0,
    "rope_parameters": YARN,
    "intermediate_size": EXPERTS["moe_intermediate_size"],
    "num_nextn_predict_layers": 0,
}
NEMOTRON = {
    "mamba_num_heads": 4,
    "mamba_head_dim": 36,
    "n_groups": 2,
    "ssm_state_size": 10,
    "chunk_size": 32,
    "n_routed_experts": 6,
    "moe_shared_expert_intermediate_size": 40,
} | EXPERTS
GRANITE = EAGER | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "mamba_n_heads": 4,
    "mamba_d_state": 10,
    "mamba_chunk_size": 32,
    "shared_intermediate_size": 40,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.7,
}
LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "block_multiple_of": 8}
QWEN4 = QWEN | {
    "layer_types": ["linear_attention", "indexed_attention"] * 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.5},
    "hc_lowrank": 10,
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 20,
    "indexer_budget": 36,
    "indexer_compress_ratio": 4,
    "rms_norm_eps": 1e-3,  # as for qwen3.5-yarn
}
NGRAMS = {"ple_layer_ids": [1, 3], "ngram_vocab_size_base": 50, "heads_per_ngram": 2, "split_ngram_parts": 4}
FAMILIES = {
    "qwen3.5": ("qwen3_5_text", QWEN | {"head_dim": 256, "tie_word_embeddings": True}),
    "qwen3.5-yarn": (
        "qwen3_5_text",
        QWEN
        | {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}, "attention_bias": True}
        | {"layer_types": ["full_attention", "linear_attention"] * 2, "linear_conv_kernel_dim": 3}
        | {"rms_norm_eps": 1e-3},  # else normalising the first token's tiny output amplifies rounding
    ),
    "qwen3.5-experts": (
        "qwen3_5_moe_text",
        QWEN
        | EAGER
        | {"num_experts": 6, "num_experts_per_tok": 3}
        | {"moe_intermediate_size": 24, "shared_expert_intermediate_size": 20},
    ),
    "qwen3.5-alike-experts": (  # as published: the shared expert runs as one more routed expert
        "qwen3_5_moe_text",
        QWEN
        | EAGER
        | {"num_experts": 6, "num_experts_per_tok": 3}
        | {"moe_intermediate_size": 24, "shared_expert_intermediate_size": 24}
        | {"rms_norm_eps": 1e-3},  # as for qwen3.5-yarn
    ),
    "gemma": ("gemma4_text", GEMMA | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    "gemma-shared": (
        "gemma4_text",
        GEMMA | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 10},
    ),
    "gemma-unified": ("gemma4_unified_text", {key: GEMMA[key] for key in GEMMA if "per_layer" not in key}),
    "gemma-experts": (
        "gemma4_text",
        GEMMA
        | EAGER
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 24},
    ),
    "gpt-oss": (
        "gpt_oss",
        EAGER
        | {"hidden_size": 64, "intermediate_size": 96, "num_local_experts": 6, "num_experts_per_tok": 3}
        | {"sliding_window": 9, "rope_parameters": YARN | {"truncate": False}},
    ),
    "smollm3": ("smollm3", UNPADDED | {"num_hidden_layers": 3, "no_rope_layer_interval": 2}),
    "ministral": ("ministral", WINDOWS),
    "ministral3": (
        "ministral3",
        UNPADDED
        | {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "gemma3": (
        "gemma3_text",
        WINDOWS
        | {"query_pre_attn_scalar": 40, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
        | {"rope_local_base_freq": 100.0},
    ),
    "phi3": ("phi3", UNPADDED | {"sliding_window": 21, "original_max_position_embeddings": 256}),
    "glm4-moe": ("glm4_moe", EXPERTS | GLM | {"attention_bias": True, "use_qk_norm": True}),
    "glm4-moe-lite": ("glm4_moe_lite", LATENT | GLM | {"v_head_dim": 32}),
    "glm-moe-dsa": (
        "glm_moe_dsa",
        LATENT | GLM | SPARSE | {"num_hidden_layers": 3, "index_topk_pattern": "FSF", "index_topk": 60},
    ),
    "minimax-m2": (
        "minimax_m2",
        EAGER | {"num_local_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 24, "rotary_dim": 6},
    ),
    "qwen3-next": (
        "qwen3_next",
        QWEN
        | EXPERTS
        | {
            "num_experts": 6,
            "shared_expert_intermediate_size": 20,
            "mlp_only_layers": [1],
            "rms_norm_eps": 1e-3,
        },
    ),
    "deepseek-v4": ("deepseek_v4", DEEPSEEK_V4),
    "nemotron-h": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M-*EM", "num_hidden_layers": 5}),
    "nemotron-latent": (
        "nemotron_h",
        NEMOTRON
        | {"hybrid_override_pattern": "M*E", "num_hidden_layers": 3, "moe_latent_size": 20, "use_bias": True}
        | {"time_step_limit": (0.3, 1.0)},
    ),
    "granite-dense": (
        "granite",
        {key: GRANITE[key] for key in GRANITE if "multiplier" in key}
        | {"logits_scaling": 1.7, "mlp_bias": True},
    ),
    "granite4": ("granitemoehybrid", GRANITE | {"num_local_experts": 6, "intermediate_size": 24}),
    "granite4-dense": (
        "granitemoehybrid",
        GRANITE | {"num_local_experts": 0, "position_embedding_type": "rope"},
    ),
    "lfm2": ("lfm2", LFM2 | {"conv_bias": True}),
    "lfm2-experts": ("lfm2_moe", LFM2 | EXPERTS | {"num_experts": 6, "num_dense_layers": 1}),
    "qwen4": ("qwen4_text", QWEN4 | {"hc_count": 3}),
    "qwen4-experts": (
        "qwen4_exp_text",
        QWEN4
        | EXPERTS
        | NGRAMS
        | {"num_experts": 6, "shared_expert_intermediate_size": 24, "output_gate_type": "sigmoid"},
    ),
}


def temper(model):
    """Rescales random weights to exercise each family.

    Recurrent state decays slowly, the attention scores of Gemma and GLM stay moderate, and gpt-oss's gates
    get clamped.
    """
    for name, values in model.state_dict().items():
        kind = model.config.model_type
        if name.endswith("A_log"):
            values.uniform_(-5, 0)
        elif name.endswith("layer_scalar"):
            values.uniform_(0.7, 1.3)
        elif name.endswith("q_norm.weight") and "gemma4" in kind:
            values *= 0.25
        elif re.search(r"q_norm|q_b_proj", name) and "glm" in kind and "indexer" not in name:
            values *= 0.5
        elif "norm" in name and "linear_attn" not in name and ("qwen" in kind or "gemma3" in kind):
            values -= 1
        elif name.endswith("tid2eid"):
            values.copy_(
                torch.rand(len(values), model.config.n_routed_experts).argsort()[:, : values.shape[1]]
            )
        elif name.endswith("expert_bias"):
            values.normal_(0, 0.2)
        elif name.endswith("gate_up_proj_bias"):
            values.normal_(0, 3)
        elif name.endswith("down_proj"):
            values *= 0.125 if kind == "gpt_oss" else 1
        if values.is_floating_point():
            values.copy_(values.bfloat16())
    return model


def make_recent(name, **changes):
    family, settings = FAMILIES[name]
    return temper(draw(make_model(family, **settings | changes)))


def make_multimodal(folder, architecture, model_type):
    """Rewrites a text model's checkpoint as the language model of a multimodal one."""
    edit_tensors(
        folder,
        lambda own: (
            {
                name.replace("model.language_model.", "model.").replace(
                    "model.", "model.language_model.", 1
                ): values
                for name, values in own.items()
            }
            | {"model.visual.patch.weight": torch.ones(2, 2)}
        ),
    )
    text = (folder / "config.json").read_text()
    (folder / "config.json").write_text(f'{{"text_config": {text}}}')
    edit_json(folder / "config.json", architectures=[architecture], model_type=model_type)


def round_to_mxfp4(model, folder):
    """Writes random MXFP4 experts to the checkpoint, and their dequantised values into the model."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    packed = {}
    for name, values in model.state_dict().items():
        if values.ndim == 3:
            experts, inputs, outputs = values.shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(3, blocks.shape[:3], dtype=torch.uint8) + (118 if "down" in name else 121)
            values.copy_(convert_moe_packed_tensors(blocks, scales))
            packed |= {name + "_blocks": blocks, name + "_scales": scales}
    edit_tensors(folder, lambda own: {name: each for name, each in own.items() if each.ndim != 3} | packed)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
