"""NVFP4 as ModelOpt and compressed-tensors store it, and ModelOpt's FP8."""

import json
import shutil
import subprocess

import pytest
import torch
from command import few_sanitized
from expert_models import edit_tensors, load, make_family, save
from family_models import make_recent
from oracle import assert_close, in_bf16, relative_errors
from test_deepseek_v4 import EVERYTHING, PUBLISHED, publish, quantise_like_deepseek
from test_gguf import bytes_on_a_cpu
from test_models import MANY, PROMPTS, many_logits, our_logits, round_activations
from test_ranks import REQUESTS, Ranks
from tiny_models import copy_model, edit_json, make_model

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
UP = "model.layers.0.mlp.up_proj."
SHORT = PROMPTS[:4]


def to_nvfp4(values, form):
    """Gives a matrix's tensors by their endings, and its dequantised values."""
    groups = values.unflatten(1, (-1, 16))
    whole = values.abs().max() / (6 * 448) * (1 + 3 * torch.rand(()))  # fused parts must not share it
    scales = (groups.abs().amax(2) / 6 / whole).to(torch.float8_e4m3fn)
    steps = scales.float()[..., None] * whole
    codes = ((groups / steps)[..., None] - E2M1).abs().argmin(-1)
    pairs = (codes[..., ::2] | codes[..., 1::2] << 4).flatten(1).to(torch.uint8)
    if form == "compressed":
        parts = {"weight_packed": pairs, "weight_global_scale": 1 / whole[None]}
        parts["input_global_scale"] = torch.ones(1)
    else:
        parts = {"weight": pairs, "weight_scale_2": whole, "input_scale": torch.tensor(1.0)}
    return parts | {"weight_scale": scales}, (E2M1[codes] * steps).flatten(1)


def to_fp8(values, form):
    rows, cols = values.shape
    shape = {
        "FP8": [],
        "FP8_PER_CHANNEL_PER_TOKEN": [rows],
        "fp8_pb_wo": [-(-rows // 128), 1, -(-cols // 128), 1],
    }[form]
    scales = values.abs().max() / 448 * (1 + torch.rand(shape))
    spread = scales[..., None]
    if form == "fp8_pb_wo":
        spread = scales[:, 0, :, 0].repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :cols]
    weight = (values / spread).to(torch.float8_e4m3fn)
    parts = {"weight": weight, "weight_scale": scales, "input_scale": torch.tensor(1.0)}
    return parts, weight.float() * spread


def modelopt_config(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **more}


def compressed_config(group_size=16):
    fp4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": group_size}
    group = {"format": "nvfp4-pack-quantized", "weights": fp4, "input_activations": fp4}
    return {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": {"0": group}}


def quantise(source, folder, form, attention=None):
    """Writes a copy in `form`, and gives the dequantised model. `attention` may have another form."""
    torch.manual_seed(0)
    plain, layers = {}, {}

    def change(tensors):
        stored = {}
        for name, values in sorted(tensors.items()):
            if not name.endswith("_proj.weight"):
                stored[name] = plain[name] = values
                continue
            own, module = (
                attention if attention and "self_attn" in name else form,
                name.removesuffix("weight"),
            )
            parts, plain[name] = (to_fp8 if "fp8" in own.lower() else to_nvfp4)(values.float(), own)
            stored |= {module + ending: part for ending, part in parts.items()}
            layers[module[:-1]] = {"quant_algo": own}
        return stored | {"model.layers.0.self_attn.k_proj.k_scale": torch.tensor(1.0)}

    edit_tensors(shutil.copytree(source, folder), change)
    config = compressed_config() if form == "compressed" else modelopt_config(form)
    if attention:
        config = modelopt_config("MIXED_PRECISION", quantized_layers=layers)
    edit_json(folder / "config.json", quantization_config=config)
    edit_tensors(exact := shutil.copytree(source, folder.with_name(folder.name + "-exact")), lambda _: plain)
    return load(exact)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """On two ranks, a half of the MLP's width is no multiple of 32."""
    model = make_model("qwen2", hidden_size=192, intermediate_size=224, head_dim=16)
    return save(model, tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    """Every token uses all experts, so rounding cannot flip a choice."""
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "head_dim": 16, "num_experts": 3}
    return save(make_family("qwen3", **sizes), tmp_path_factory.mktemp("experts"))


@pytest.mark.parametrize("form", ["NVFP4", "compressed"])
def test_a_matrix_keeps_its_codes(build, dense, tmp_path, form):
    expected = quantise(dense, tmp_path / "m", form).state_dict()[UP + "weight"]
    request = f"{UP}weight 0 {expected.shape[0]} {expected.shape[1]}"
    result = subprocess.run(
        [build / "tensors_probe", tmp_path / "m"], input=request, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    read = json.loads(result.stdout)
    codes, steps, values = (torch.tensor(read[key]) for key in ("codes", "steps", "values"))
    assert read["format"] == [4, 16, 128]
    assert torch.allclose(steps.repeat_interleave(16) * (codes - 128), expected.flatten(), 1e-6, 0)
    assert torch.allclose(values, expected.flatten(), 2**-8, 0)


@pytest.mark.parametrize(
    ("model", "form", "attention"),
    few_sanitized(
        [
            ("experts", "NVFP4", None),
            ("dense", "compressed", None),
            ("dense", "W4A16_NVFP4", "FP8"),
            ("dense", "FP8_PER_CHANNEL_PER_TOKEN", "fp8_pb_wo"),
        ]
    ),
)
@torch.no_grad()
def test_logits(build, request, tmp_path, device, model, form, attention):
    exact = quantise(request.getfixturevalue(model), tmp_path / "m", form, attention)
    # A GPU rounds the inputs of FP8 weights to FP8, whose error could hide a wrong scale.
    ours = our_logits(build, tmp_path / "m", "cpu" if attention else device, MANY)
    assert_close(ours, many_logits(exact), many_logits(round_activations(in_bf16(exact), 32)), 1.5, 0.1 / 1.5)


def test_deepseek_v4_with_nvfp4_experts_beside_fp8_layers(build, tmp_path):
    """As NVIDIA publishes it: quant_method stays fp8, and the shared experts stay in FP8."""
    sizes = {"hidden_size": 160, "moe_intermediate_size": 64, "intermediate_size": 64}
    model = make_recent("deepseek-v4", **PUBLISHED | EVERYTHING | sizes)
    folder, exact = (publish(save(model, tmp_path / name)) for name in ("quantised", "exact"))
    plain = quantise_like_deepseek(folder, "fp4")

    def change(tensors):
        for name in [name for name in plain if ".experts." in name]:
            parts, plain[name] = to_nvfp4(plain[name], "NVFP4")
            del tensors[(module := name.removesuffix("weight")) + "scale"]
            tensors |= {module + ending: part for ending, part in parts.items()}
        return tensors

    edit_tensors(folder, change)
    edit_tensors(exact, lambda _: plain)
    layers = {f"layers.{i}.ffn.experts": {"quant_algo": "NVFP4", "group_size": 16} for i in range(4)}
    config = {"quant_method": "fp8", "weight_block_size": [128, 128], "moe_quant_algo": "NVFP4"}
    config |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    edit_json(folder / "config.json", quantization_config=config)
    ours, expected = (our_logits(build, own, "cpu", SHORT) for own in (folder, exact))
    assert relative_errors(ours, expected).max() < 0.1  # a wrong scale gives about 1


def test_nvfp4_takes_5_bits_a_weight(forerun, tmp_path):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "head_dim": 16, "num_attention_heads": 4}
    whole = save(make_family("qwen3", num_experts=6, **sizes), tmp_path / "whole")
    matrices = {
        name: each
        for name, each in quantise(whole, tmp_path / "m", "NVFP4").named_parameters()
        if each.ndim > 1
    }
    coded = sum(each.numel() for name, each in matrices.items() if "_proj" in name)
    others = sum(each.numel() for each in matrices.values()) - coded
    other_bits = (8 * bytes_on_a_cpu(forerun, tmp_path / "m") - 5 * coded) / others
    assert 11.5 < other_bits < 16.5  # some CPUs store bf16 in 12 bits


@pytest.mark.full_size  # the sanitizers would report what MPI never frees
@pytest.mark.parametrize("model", ["dense", "experts"])
def test_ranks_cut_the_codes_with_their_scales(forerun, request, tmp_path, device, model):
    exact = quantise(request.getfixturevalue(model), tmp_path / "m", "NVFP4")
    requests = [REQUESTS[0] | {"prompt": prompt, "max_tokens": 1} for prompt in SHORT]
    answers = Ranks(forerun, "--tp 2", device).answers(tmp_path / "m", requests, "--draft", "none")
    for prompt, answer in zip(SHORT, answers, strict=True):
        expected = exact(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).tolist()
        top = answer["top_logprobs"][0]
        assert [each["logprob"] for each in top] == pytest.approx(
            [expected[each["token_id"]] for each in top], abs=0.15
        )


def test_the_settings_may_be_in_a_file_of_their_own(build, forerun, dense, tmp_path):
    quantise(dense, folder := tmp_path / "m", "NVFP4")
    expected = our_logits(build, folder, "cpu", SHORT)
    edit_json(folder / "config.json", "quantization_config")
    own = folder / "hf_quant_config.json"
    own.write_text(json.dumps({"quantization": {"quant_algo": "NVFP4", "group_size": 16}}))
    assert torch.equal(our_logits(build, folder, "cpu", SHORT), expected)
    notes = forerun("run", folder, "--input", "-").stderr
    assert "not rounded to FP4" in notes and "widened" not in notes
    own.write_text(json.dumps({"quantization": {"quant_algo": "NVFP4_AWQ"}}))
    refusal = forerun.refusal("run", folder, "--input", "-")
    assert "hf_quant_config.json" in refusal and "modelopt, nvfp4_awq" in refusal


def test_other_variants_are_named(forerun, tiny, tmp_path):
    layers = {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "MXFP8"}}
    for config, words in [
        (modelopt_config("W4A8_AWQ"), "modelopt, w4a8_awq"),
        ({"quantization": {"quant_algo": "NVFP4_SVD"}}, "modelopt, nvfp4_svd"),
        (modelopt_config("MIXED_PRECISION", quantized_layers=layers), "modelopt, mxfp8"),
        (modelopt_config("NVFP4", group_size=32), "nvfp4 in groups of 32"),
        (compressed_config(32), "nvfp4 in groups of 32"),
    ]:
        message = forerun.refusal("run", copy_model(tiny, tmp_path, quantization_config=config), "a")
        assert words in message and "a copy in FP8, W8A8, NVFP4" in message


def test_faulty_tensors_are_named(forerun, dense, tmp_path):
    rows, cols = quantise(dense, folder := tmp_path / "m", "compressed").state_dict()[UP + "weight"].shape
    scales = torch.ones(rows, cols // 16)
    for ending, tensor, words in [
        ("weight_global_scale", torch.zeros(1), "weight_global_scale is 0"),
        ("weight_global_scale", torch.ones(2), "weight_global_scale has the shape [2]"),
        ("weight_scale", scales, "use weights that have it as F8_E4M3"),
        (
            "weight_scale",
            (scales * torch.nan).to(torch.float8_e4m3fn),
            "up_proj.weight holds values that are not",
        ),
        ("weight_packed", torch.ones(rows, cols, dtype=torch.uint8), f"implies [{rows}, {cols // 2}]"),
    ]:
        edit_tensors(faulty := copy_model(folder, tmp_path), lambda old, new={UP + ending: tensor}: old | new)
        assert words in forerun.refusal("run", faulty, "--input", "-")


def test_stacked_experts_are_refused(forerun, experts, tmp_path):
    name = "model.layers.0.mlp.experts.gate_up_proj"
    stack = {
        name + "_packed": torch.ones(3, 64, 32, dtype=torch.uint8),
        name + "_global_scale": torch.ones(3),
    }
    edit_tensors(folder := copy_model(experts, tmp_path), lambda tensors: tensors | stack)
    assert "all experts in one NVFP4 tensor" in forerun.refusal("run", folder, "--input", "-")
