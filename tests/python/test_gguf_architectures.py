"""Each GGUF architecture against the safetensors that its file was converted from."""

import expert_models
import pytest
from command import few_sanitized
from family_models import FAMILIES, LONGROPE, make_recent
from gguf_converter import convert_folder, save_snapped
from gguf_files import write
from oracle import relative_errors
from test_experts import PROMPTS
from test_models import our_logits

# Rows of whole blocks, so that the matrices are quantised.
BLOCKS = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
GEMMA3 = {"num_hidden_layers": 7, "layer_types": None, "query_pre_attn_scalar": 16}
GEMMA3_27B = GEMMA3 | {"num_hidden_layers": 62, "head_dim": 8, "intermediate_size": 32}
# The architecture, the model in expert_models or family_models, and changes to it.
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
}


def converted(name, folder, kind="Q8_0"):
    """Saves the model in the folder, and returns its GGUF metadata and tensors."""
    architecture, model, changes = MODELS[name]
    make = make_recent if model in FAMILIES else expert_models.make_family
    return convert_folder(save_snapped(make(model, **BLOCKS | changes), folder), architecture, kind)


def assert_same_logits(build, path, folder):
    """The weights are equal. Only the order of sums differs, and so some roundings of the KV cache."""
    expected = our_logits(build, folder, "reference", PROMPTS[:9])
    assert relative_errors(our_logits(build, path, "reference", PROMPTS[:9]), expected).max() < 2e-3
    return expected


@pytest.mark.parametrize("name", few_sanitized(list(MODELS)))
def test_logits(build, tmp_path, device, name):
    path = write(tmp_path / "m.gguf", *converted(name, tmp_path / "folder"))
    expected = assert_same_logits(build, path, tmp_path / "folder")
    # The device rounds activations, which flips a few choices of experts.
    assert relative_errors(our_logits(build, path, device, PROMPTS[:9]), expected).median() < 0.1


def test_an_unsupported_architecture_is_named_first(forerun, tmp_path):
    path = write(tmp_path / "m.gguf", {"general.architecture": "rwkv7"}, {})
    refusal = forerun.refusal("run", path, "a")
    assert f'the architecture "rwkv7" is not supported in GGUF ({path}); docs/models.md lists' in refusal
