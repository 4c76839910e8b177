"""Each GGUF architecture against the safetensors that its file was converted from."""

import expert_models
import numpy as np
import pytest
import torch
from command import few_sanitized
from family_models import FAMILIES, LONGROPE, make_recent
from gguf_converter import convert_folder, snap, stored_as
from gguf_files import write
from oracle import relative_errors
from test_experts import PROMPTS
from test_gguf import draft_scores
from test_models import MANY, our_logits
from tiny_models import edit_json

# Rows of whole blocks, so that the matrices are quantised.
BLOCKS = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
GEMMA3 = {"num_hidden_layers": 7, "layer_types": None, "query_pre_attn_scalar": 16}
GEMMA3_27B = GEMMA3 | {"num_hidden_layers": 62, "head_dim": 8, "intermediate_size": 32}
EXPERTS = {"moe_intermediate_size": 32}
# GGUF has one key for both of YaRN's scales.
MLA = EXPERTS | {"kv_lora_rank": 64, "q_lora_rank": 32, "qk_nope_head_dim": 32, "v_head_dim": 24}
MLA |= {"head_dim": 12, "rope_parameters": expert_models.YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}}
V3_GROUPS = {"n_routed_experts": 256, "n_group": 8, "topk_group": 4, "num_experts_per_tok": 8}
QWEN = EXPERTS | {
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "shared_expert_intermediate_size": 64,
}
NEMOTRON = EXPERTS | {"mamba_head_dim": 32, "head_dim": 32, "moe_shared_expert_intermediate_size": 64}
GRANITE = {"shared_intermediate_size": 96, "mamba_n_groups": 1}
UNMIXED = GRANITE | {"layer_types": ["full_attention"] * 3, "position_embedding_type": "rope"}
DEEPSEEK4 = {"head_dim": 80, "q_lora_rank": 32, "o_lora_rank": 16, "intermediate_size": 32} | EXPERTS
DEEPSEEK4["compress_rates"] = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
# The form in gguf_forms, the model in expert_models or family_models, and changes to it.
MODELS = {
    "mixtral": ("llama", "mixtral", {}),
    "mixtral-window": ("llama", "mixtral-window", {}),
    "smollm3": ("smollm3", "smollm3", {"num_hidden_layers": 5, "no_rope_layer_interval": 4}),
    "gemma3": ("gemma3", "gemma3", GEMMA3 | {"final_logit_softcapping": 4.0}),
    "gemma3-27b": ("gemma3", "gemma3", GEMMA3_27B),
    "phi3": ("phi3", "phi3", {}),
    "phi3-longrope": (
        "phi3",
        "phi3",
        {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32, "sliding_window": None},
    ),
    "ministral3": ("mistral3", "ministral3", {}),
    "minimax-m2": ("minimax-m2", "minimax-m2", {}),
    "v2": ("deepseek2", "v2", MLA),
    "v2-lite-early": (
        "deepseek2 early",
        "v2-lite",
        MLA | {"q_lora_rank": None, "n_group": 1, "topk_group": 1},
    ),
    "v3": ("deepseek2", "v3", MLA),
    "v3-early": ("deepseek2 early", "v3", MLA | V3_GROUPS),
    "glm-4.7-flash": ("deepseek2", "glm4-moe-lite", MLA | {"rope_parameters": None}),
    "v3.2": ("deepseek32", "v3.2", MLA),
    "glm-dsa": ("glm-dsa", "glm-moe-dsa", MLA | {"index_topk": 9}),
    "glm-5.2": (
        "glm-dsa",
        "glm-moe-dsa",
        MLA
        | {
            "index_topk": 9,
            "num_hidden_layers": 7,
            "index_topk_pattern": "FFFSSSF",
            "max_position_embeddings": 2**20,
        },
    ),
    "glm4moe": ("glm4moe", "glm4-moe", EXPERTS),
    "qwen3next": ("qwen3next", "qwen3-next", QWEN | {"mlp_only_layers": []}),
    "qwen3next-early": ("qwen3next early", "qwen3-next", QWEN | {"mlp_only_layers": []}),
    "nemotron-h": ("nemotron_h", "nemotron-h", NEMOTRON | {"hybrid_override_pattern": "M-*-M"}),
    "nemotron-moe": ("nemotron_h_moe", "nemotron-h", NEMOTRON | {"hybrid_override_pattern": "ME*EM"}),
    "nemotron-latent": (
        "nemotron_h_moe",
        "nemotron-h",
        NEMOTRON | {"hybrid_override_pattern": "M*E", "num_hidden_layers": 3, "moe_latent_size": 32},
    ),
    "granitehybrid": ("granitehybrid", "granite4", GRANITE | {"intermediate_size": 32}),
    "granitehybrid-dense": ("granitehybrid", "granite4-dense", GRANITE),
    "granite": ("granite", "granite4-dense", UNMIXED),
    "granitemoe-shared": ("granitemoe", "granite4", UNMIXED | {"intermediate_size": 32}),
    "lfm2": ("lfm2", "lfm2", {"conv_bias": False}),
    "lfm2moe": ("lfm2moe", "lfm2-experts", EXPERTS),
    "deepseek4": ("deepseek4", "deepseek-v4", DEEPSEEK4),
    "qwen4": (
        "qwen4exp",
        "qwen4-experts",
        QWEN | {"ple_layer_ids": [3], "hc_lowrank": 32, "ple_embed_dim": 128},
    ),
}


def made(name, **more):
    _, model, changes = MODELS[name]
    make = make_recent if model in FAMILIES else expert_models.make_family
    return make(model, **BLOCKS | changes | more)


def converted(name, folder, kind="Q8_0"):
    """Saves the model in the folder, and returns its GGUF metadata and tensors."""
    return convert_folder(snap(expert_models.save(made(name), folder)), MODELS[name][0], kind)


def assert_same_logits(build, path, folder):
    """The weights are equal. Only the order of sums differs, and so some roundings of the KV cache."""
    expected = our_logits(build, folder, "reference", PROMPTS[:9])
    assert relative_errors(our_logits(build, path, "reference", PROMPTS[:9]), expected).max() < 2e-3


@pytest.mark.parametrize("name", few_sanitized(list(MODELS)))
def test_logits(build, tmp_path, device, name):
    path = write(tmp_path / "m.gguf", *converted(name, tmp_path / "folder"))
    assert_same_logits(build, path, tmp_path / "folder")
    # Rounded activations flip a few choices of experts. Short prompts have no choice of keys.
    short = [prompt[:8] for prompt in MANY[:15]]
    errors = relative_errors(*(our_logits(build, path, own, short) for own in (device, "reference")))
    assert errors.median() < 0.2  # a misplaced matrix gives about 1


@pytest.mark.parametrize(
    ("name", "keys"),
    few_sanitized(
        [
            ("v3-early", ["expert_group_count", "expert_group_used_count", "expert_gating_func"]),
            ("glm-5.2", ["attention.indexer.types"]),
        ]
    ),
)
def test_keys_that_early_files_lack(build, tmp_path, name, keys):
    metadata, tensors = converted(name, tmp_path / "folder")
    metadata |= {f"{metadata['general.architecture']}.{key}": None for key in keys}
    tensors |= {own.replace("blk.2.", "blk.3."): tensors[own] for own in tensors if "blk.2.indexer" in own}
    assert_same_logits(build, write(tmp_path / "m.gguf", metadata, tensors), tmp_path / "folder")


@pytest.mark.parametrize(
    ("name", "changes", "keys"),
    few_sanitized(
        [
            (
                "nemotron-moe",
                {"layer_norm_epsilon": 0.1},
                {"attention.layer_norm_rms_epsilon": None, "attention.layer_norm_epsilon": 0.1},
            ),
            (
                "smollm3",
                {"no_rope_layer_interval": 2},
                {"attention.rope_pattern": [True, False] * 2 + [True]},
            ),
            (
                "mixtral",
                {"rope_parameters": expert_models.YARN | {"truncate": False}},
                {"rope.scaling.yarn_truncate": False},
            ),
        ]
    ),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_keys_that_only_some_files_have(build, tmp_path, name, changes, keys):
    folder = snap(expert_models.save(made(name, **changes), tmp_path / "folder"))
    metadata, tensors = convert_folder(folder, MODELS[name][0])
    metadata |= {f"{metadata['general.architecture']}.{key}": value for key, value in keys.items()}
    assert_same_logits(build, write(tmp_path / "m.gguf", metadata, tensors), folder)


MERGES = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
}


def test_merged_matrices_read_as_their_parts(build, forerun, tmp_path):
    metadata, tensors = converted("qwen4", tmp_path / "folder")
    expected = our_logits(build, write(tmp_path / "parts.gguf", metadata, tensors), "cpu", PROMPTS[4:6])
    for whole, (first, second) in MERGES.items():
        for name in [name for name in tensors if f".{first}." in name]:
            (upper, kind), (lower, _) = tensors.pop(name), tensors.pop(name.replace(first, second))
            tensors[name.replace(first, whole)] = np.vstack([upper, lower]), kind
    assert all(f"blk.0.{whole}.weight" in tensors for whole in MERGES)
    assert torch.equal(
        our_logits(build, write(tmp_path / "m.gguf", metadata, tensors), "cpu", PROMPTS[4:6]), expected
    )

    rows, kind = tensors[name := "blk.0.ssm_beta_alpha.weight"]
    path = write(tmp_path / "short.gguf", metadata, tensors | {name: (rows[1:], kind)})
    assert f"{name} has the shape [7, 64]" in forerun.refusal("run", path, "--input", "-")


DEEPSEEK_MTP = {
    "layers": {"model.layers.1.": "model.layers.2."},
    "first": "model.layers.2.",
    "final_norm": "model.layers.2.shared_head.norm",
}
MTP_LAYERS = {
    "glm4moe": DEEPSEEK_MTP,
    "v3.2": DEEPSEEK_MTP,
    "nemotron-moe": {
        "layers": {"backbone.layers.2.": "mtp.layers.0.", "backbone.layers.3.": "mtp.layers.1."},
        "first": "mtp.layers.0.",
        "final_norm": "mtp.layers.1.final_layernorm",
    },
}


def add_mtp_layer(folder, layers, first, final_norm):
    """It has copies of the model's `layers` under new prefixes, with the rows of each tensor reversed."""
    hidden = BLOCKS["hidden_size"]
    own = {
        f"{norm}.weight": 1 + 0.3 * torch.randn(hidden)
        for norm in (first + "enorm", first + "hnorm", final_norm)
    }
    own[first + "eh_proj.weight"] = torch.randn(hidden, 2 * hidden) / hidden**0.5

    def change(tensors):
        for old, new in layers.items():
            own.update({name.replace(old, new): tensors[name].flip(0) for name in tensors if old in name})
        if "shared_head" in final_norm:
            own[first + "shared_head.head.weight"] = tensors["lm_head.weight"].flip(1)
        return tensors | {name: values.bfloat16() for name, values in own.items()}

    expert_models.edit_tensors(folder, change)
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    return folder


@pytest.mark.parametrize("name", few_sanitized(list(MTP_LAYERS)))
def test_the_mtp_layer_drafts_as_in_a_folder(build, tmp_path, name):
    folder = snap(add_mtp_layer(expert_models.save(made(name), tmp_path / "folder"), **MTP_LAYERS[name]))
    path = write(tmp_path / "m.gguf", *convert_folder(folder, MODELS[name][0]))
    ours = draft_scores(build, path, "mtp")
    assert len(ours) > 100 and (ours - draft_scores(build, folder, "mtp")).abs().max() < 0.01


def test_an_mtp_layer_that_cannot_draft_is_set_aside(forerun, tmp_path):
    metadata, tensors = converted("deepseek4", tmp_path / "folder")
    request = b'{"prompt": [1], "max_tokens": 1}'
    metadata["deepseek4.nextn_predict_layers"] = 1
    result = forerun("run", write(tmp_path / "m.gguf", metadata, tensors), "--input", "-", stdin=request)
    assert result.returncode == 0 and "MTP" not in result.stderr, result.stderr
    metadata["deepseek4.block_count"] += 1
    tensors["blk.4.nextn.eh_proj.weight"] = np.ones((64, 128), np.float32), "F32"
    result = forerun("run", write(tmp_path / "m.gguf", metadata, tensors), "--input", "-", stdin=request)
    assert result.returncode == 0 and "drafts only from safetensors" in result.stderr, result.stderr


@pytest.mark.parametrize(
    ("name", "keys", "others", "message"),
    few_sanitized(
        [
            (
                "phi3-longrope",
                {},
                {"rope_factors_short.weight": None},
                "short.weight must be 6 values in F32",
            ),
            ("minimax-m2", {"block_count": 5000}, {}, "block_count is 5000, but must be at most 1024"),
            ("v2", {"expert_weights_norm": True}, {}, "false with softmax gating"),
            ("v3", {"expert_gating_func": 1}, {}, "expert_gating_func is 1, but must be 2"),
            ("v3", {"attention.temperature_scale": 0.5}, {}, "temperature_scale is 0.5, but must be 0"),
            ("v3", {"attention.key_length_mla": 12}, {}, "more than rope.dimension_count"),
            ("v3", {}, {"blk.1.attn_v_b.weight": None}, "lacks the tensor blk.1.attn_v_b.weight"),
            ("v3", {}, {"blk.0.attn_k_b.weight": np.ones((4, 32, 64))}, "the metadata implies [4, 64, 32]"),
            ("glm-dsa", {"attention.indexer.types": [True]}, {}, "a flag for each layer"),
            ("qwen3next", {"ssm.group_count": 3}, {}, "a divisor of ssm.time_step_rank"),
            ("nemotron-h", {"feed_forward_length": [0, 96]}, {}, "a whole number for each layer"),
            ("nemotron-h", {}, {"blk.0.ssm_a": np.ones((4, 1))}, "ssm_a has a value out of its range"),
            ("granitehybrid", {"ssm.inner_size": 100}, {}, "a multiple of embedding_length"),
            ("deepseek4", {"swiglu_clamp_shexp": 3.0}, {}, "the same number for all layers and experts"),
            ("deepseek4", {}, {"blk.0.ffn_gate_tid2eid.weight": np.full((263, 3), 8)}, "numbers from 0 to 7"),
            ("deepseek4", {}, {"blk.0.ffn_gate_tid2eid.weight": np.ones((263, 3))}, "but must be I32"),
            ("qwen4", {"ple.layers": [0, 2]}, {}, "the number of one layer"),
            ("qwen4", {"ple.layer_multipliers": None}, {}, "ple.layer_multipliers is missing"),
        ]
    ),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_forms_are_refused(forerun, tmp_path, name, keys, others, message):
    metadata, tensors = converted(name, tmp_path / "folder")
    metadata |= {f"{metadata['general.architecture']}.{key}": value for key, value in keys.items()}
    for own, values in others.items():
        if values is None:
            del tensors[own]
        else:
            tensors[own] = stored_as(
                "F32", own, values.astype(np.int32 if values.dtype == int else np.float32)
            )
    refusal = forerun.refusal("run", write(tmp_path / "m.gguf", metadata, tensors), "--input", "-")
    assert message in refusal and "m.gguf" in refusal


def test_an_unsupported_architecture_is_named_first(forerun, tmp_path):
    path = write(tmp_path / "m.gguf", {"general.architecture": "rwkv7"}, {})
    refusal = forerun.refusal("run", path, "a")
    assert f'the architecture "rwkv7" is not supported in GGUF ({path}); docs/models.md lists' in refusal
