"""AWQ, GPTQ and compressed-tensors checkpoints."""

import json
import re
import shutil

import pytest
import torch
from command import accepted, few_sanitized, outputs
from expert_models import edit_tensors, make_family, save
from oracle import assert_close
from packed_models import config_of, pack
from test_formats import REQUESTS
from test_models import MANY, PROMPTS, many_logits, our_logits, round_activations, their_logits
from tiny_models import copy_model, edit_json, make_model
from transformers import AutoModelForCausalLM

SHORT = PROMPTS[:4]
UP = "model.layers.0.mlp.up_proj."


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """Awkward sizes: the MLP is no multiple of a group of 128, nor k_proj of a panel of packed rows."""
    model = make_model("qwen2", hidden_size=256, intermediate_size=192, head_dim=20)
    return save(model, tmp_path_factory.mktemp("whole"))


def check_logits(build, source, tmp_path, device, *layout, **options):
    plain = pack(source, tmp_path / "packed", *layout, **options)
    edit_tensors(widened := shutil.copytree(source, tmp_path / "widened"), lambda _: plain)
    exact = their_logits(widened, torch.float32, SHORT, -1)
    rounded = their_logits(widened, torch.bfloat16, SHORT, -1)
    # Forerun rounds each group's offset to bf16, which shifts all weights of the group the same way.
    assert_close(our_logits(build, tmp_path / "packed", "reference", SHORT), exact, rounded, 2.5)
    model = AutoModelForCausalLM.from_pretrained(widened, dtype=torch.float32)
    many = many_logits(model)
    rounded = many_logits(
        round_activations(AutoModelForCausalLM.from_pretrained(widened, dtype=torch.bfloat16), 64)
    )
    assert_close(our_logits(build, tmp_path / "packed", device, MANY), many, rounded, 1.5, 0.1 / 1.5)


@pytest.mark.parametrize(
    ("form", "bits", "size", "symmetric", "shuffled"),
    few_sanitized(
        [
            ("gptq", 4, 128, True, False),
            ("gptq", 4, -1, False, False),
            ("gptq_v2", 8, 64, False, False),
            ("compressed", 4, -1, True, False),
            ("compressed", 8, 16, False, False),
            ("compressed", 4, 64, True, True),
            ("gptq", 4, 32, False, True),
        ]
    ),
)
def test_logits_are_those_of_the_codes(build, whole, tmp_path, device, form, bits, size, symmetric, shuffled):
    check_logits(build, whole, tmp_path, device, form, bits, size, symmetric, shuffled)


def test_every_layout_of_the_same_codes_gives_the_same_bits(build, whole, tmp_path, device):
    check_logits(build, whole, tmp_path, device, "awq")
    expected = our_logits(build, tmp_path / "packed", device, SHORT)
    for form in ("gptq", "gptq_v2", "compressed"):
        pack(whole, tmp_path / form, form)
    # Early GPTQ models have their settings in a file of their own, and zeros for the biases that they lack.
    edit_json(tmp_path / "gptq_v2/config.json", "quantization_config")
    settings = {"bits": 4, "group_size": 32, "checkpoint_format": "gptq_v2"}
    (tmp_path / "gptq_v2/quantize_config.json").write_text(json.dumps(settings))
    edit_tensors(tmp_path / "gptq", lambda tensors: tensors | {UP + "bias": torch.zeros(192)})
    for form in ("gptq", "gptq_v2", "compressed"):
        assert torch.equal(our_logits(build, tmp_path / form, device, SHORT), expected), form


@pytest.mark.full_size
def test_sizes_that_fill_no_word(build, tiny, tmp_path, device):
    check_logits(build, tiny, tmp_path, device, "compressed", size=-1)


def test_experts_stored_one_by_one(build, forerun, tmp_path, device):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "head_dim": 16, "num_experts": 3}
    check_logits(build, save(make_family("qwen3", **sizes), tmp_path / "whole"), tmp_path, device, "awq")
    flags = [tmp_path / "packed", REQUESTS, "--device", device]
    plain = forerun.answers(*flags, "--draft", "none", "--max-batch", 1, "--threads", 1)
    drafted = forerun.answers(*flags, "--draft", "self", "--draft-tokens", 5, "--threads", 3)
    assert outputs(drafted) == outputs(plain) and accepted(drafted) > 10


@pytest.mark.parametrize("symmetric", [True, False])
def test_stacked_experts_give_the_same_bits(build, tmp_path, symmetric):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "head_dim": 16, "num_experts": 3}
    whole = save(make_family("qwen3", **sizes), tmp_path / "whole")
    pack(whole, folder := tmp_path / "packed", "compressed", symmetric=symmetric)
    expected = our_logits(build, folder, "cpu", PROMPTS)

    def stack(tensors):
        stacked = {name: each for name, each in tensors.items() if ".experts." not in name}
        for name in tensors:
            if not (
                found := re.fullmatch(
                    r"(.*\.experts\.)0\.(up|down)_proj\.weight(_packed|_scale|_zero_point)", name
                )
            ):
                continue
            start, kind, part = found.groups()
            halves = ["gate", "up"] if kind == "up" else ["down"]
            stacked[f"{start}{'_'.join(halves)}_proj{part}"] = torch.stack(
                [
                    torch.cat([tensors[f"{start}{i}.{half}_proj.weight{part}"] for half in halves])
                    for i in range(3)
                ]
            )
        assert any("gate_up_proj_packed" in name for name in stacked)
        return stacked

    edit_tensors(folder, stack)
    assert torch.equal(our_logits(build, folder, "cpu", PROMPTS), expected)


def test_other_variants_are_named(forerun, tiny, tmp_path):
    w4a8 = config_of("compressed")
    w4a8["config_groups"]["group_0"]["input_activations"] = {"num_bits": 8}
    for config, words in [
        (config_of("awq") | {"version": "GEMV"}, "awq, gemv"),
        (config_of("gptq", bits=3), "gptq, 3 bits"),
        (config_of("gptq") | {"dynamic": {"+:.*down_proj": {"bits": 2}}}, "gptq, 2 bits"),
        (config_of("gptq") | {"checkpoint_format": "marlin"}, "gptq, marlin"),
        (config_of("compressed") | {"format": "mxfp4-pack-quantized"}, "mxfp4"),
        (w4a8, "W4A8"),
    ]:
        message = forerun.refusal("run", copy_model(tiny, tmp_path, quantization_config=config), "a")
        assert words in message and "GPTQ (4 or 8 bits)" in message


def test_faulty_tensors_are_named(forerun, whole, tmp_path):
    pack(whole, folder := tmp_path / "packed", "gptq")
    for change, words in [
        ({UP + "g_idx": torch.full([256], 8).int()}, "g_idx names group 8"),
        ({UP + "scales": torch.ones(7, 192)}, "scales has the shape [7, 192]"),
        ({UP + "qweight": torch.ones(24, 192).int()}, "qweight has the shape [24, 192]"),
        ({UP + "bias": torch.ones(192)}, "bias, for which config.json has no place"),
    ]:
        edit_tensors(faulty := copy_model(folder, tmp_path), lambda tensors, change=change: tensors | change)
        assert words in forerun.refusal("run", faulty, "--input", "-")
    unexplained = copy_model(folder, tmp_path, "quantization_config")
    assert "no quantization_config" in forerun.refusal("run", unexplained, "--input", "-")


def test_a_faulty_record_of_a_shape_is_named(forerun, whole, tmp_path):
    pack(whole, folder := tmp_path / "packed", "compressed")
    edit_tensors(folder, lambda tensors: tensors | {UP + "weight_shape": torch.tensor([1, 192, 256])})
    assert "weight_shape has the shape [3]" in forerun.refusal("run", folder, "--input", "-")
