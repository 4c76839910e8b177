"""Small random models of Qwen3.5, Gemma 4 and gpt-oss."""

import torch
from expert_models import YARN, draw, edit_tensors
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
}


def temper(model):
    """Rescales random weights to exercise each family.

    Qwen3.5's state decays slowly, Gemma's attention scores stay moderate, and gpt-oss's gates get clamped.
    """
    for name, values in model.state_dict().items():
        kind = model.config.model_type
        if name.endswith("A_log"):
            values.uniform_(-5, 0)
        elif name.endswith("layer_scalar"):
            values.uniform_(0.7, 1.3)
        elif name.endswith("q_norm.weight") and "gemma" in kind:
            values *= 0.25
        elif "norm" in name and "linear_attn" not in name and "qwen" in kind:
            values -= 1
        elif name.endswith("gate_up_proj_bias"):
            values.normal_(0, 3)
        elif name.endswith("down_proj"):
            values *= 0.125 if kind == "gpt_oss" else 1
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
