"""--quant, --draft-quant and --kv-cache-dtype."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from command import accepted, few_sanitized, outputs
from expert_models import make_family, quantise, save
from family_models import make_recent
from oracle import assert_close, relative_errors, rms
from safetensors import safe_open
from test_models import EDIT, PROMPTS, error, our_logits, their_logits
from tiny_models import make_model

REQUESTS = [
    {"prompt": PROMPTS[2] * 2, "max_tokens": 30, "ignore_eos": True} | sampling
    for sampling in ({"temperature": 0}, {"temperature": 0.3, "seed": 1})
]


def on_grid(values, size, rounded):
    return torch.cat([rounded(part) for part in values.split(size, -1)], -1)


def to_codes(bits):
    def rounded(group):
        low = group.amin(-1, keepdim=True)
        step = (group.amax(-1, keepdim=True) - low) / (2**bits - 1)
        return ((group - low) / step).round() * step + low

    return lambda values: on_grid(values, 64, rounded)


def to_fp8(values):
    def rounded(block):
        scale = block.abs().amax(-1, keepdim=True) / 448
        return (block / scale).to(torch.float8_e4m3fn).float() * scale

    return on_grid(values, 128, rounded)


# The factor leaves room for rounded activations, which double an 8-bit format's error.
@pytest.mark.parametrize(
    ("quant", "rounded", "factor"),
    few_sanitized([("int8", to_codes(8), 2.5), ("fp8", to_fp8, 1.7), ("int4", to_codes(4), 1.15)]),
)
def test_weights_cost_what_plain_rounding_does(build, tmp_path, device, quant, rounded, factor):
    model = make_model("llama", hidden_size=192, intermediate_size=320, head_dim=32).bfloat16()
    model.save_pretrained(tmp_path / "whole")
    for name, values in model.float().named_parameters():
        if values.ndim == 2:
            values.data = (rounded if "_proj" in name else to_codes(8))(values.data)
    model.save_pretrained(tmp_path / "rounded")
    exact = their_logits(tmp_path / "whole", torch.float32, PROMPTS, -1)
    theirs = their_logits(tmp_path / "rounded", torch.float32, PROMPTS, -1)
    ours = our_logits(build, tmp_path / "whole", device, PROMPTS, quant, "auto")
    assert_close(ours, exact, theirs, factor, max_rounding=0.5)
    assert error(ours, exact) > 0.5 * error(theirs, exact)  # so the weights were quantised


@pytest.fixture(scope="module")
def with_large_inputs(tmp_path_factory):
    """Saves a model in bf16 and rounded to 4 bits. One MLP input in 64 is 20 times the others."""
    folder = tmp_path_factory.mktemp("large-inputs")
    model = make_model("llama", hidden_size=128, intermediate_size=128, head_dim=32)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data.zero_()
        layer.post_attention_layernorm.weight.data[::64] = 20
        layer.post_attention_layernorm.weight.data /= 4
    model.bfloat16().save_pretrained(folder / "whole")
    for name, values in model.float().named_parameters():
        if "_proj" in name and values.any():
            values.data = to_codes(4)(values.data)
    model.save_pretrained(folder / "rounded")
    return folder


def test_4_bit_weights_are_fitted_to_the_large_inputs(build, with_large_inputs, device):
    exact, plain = (
        their_logits(with_large_inputs / name, torch.float32, PROMPTS, -1) for name in ("whole", "rounded")
    )
    ours = our_logits(build, with_large_inputs / "whole", device, PROMPTS, "int4", "auto")
    assert rms(relative_errors(ours, exact)) < 0.8 * rms(relative_errors(plain, exact))


def test_the_fit_does_not_depend_on_the_settings(forerun, with_large_inputs, device):
    flags = [with_large_inputs / "whole", REQUESTS, "--device", device, "--quant", "int4"]
    plain = forerun.answers(*flags, "--draft", "none", "--threads", 1, "--max-batch", 1)
    drafted = forerun.answers(
        *flags, "--draft", "self", "--draft-tokens", 3, "--threads", 3, "--prefill-chunk", 5
    )
    assert outputs(drafted) == outputs(plain) and accepted(drafted) > 10


@pytest.mark.parametrize("family", few_sanitized(["qwen3.5-experts", "gemma-shared", "gpt-oss"]))
def test_the_fit_takes_any_kind_of_layer_and_a_short_context(forerun, tmp_path, device, family):
    folder = save(make_recent(family, hidden_size=64, max_position_embeddings=40), tmp_path)
    requests = [{"prompt": PROMPTS[2][:9], "max_tokens": 20, "ignore_eos": True, "temperature": 0}]
    flags = ["--device", device, "--quant", "int4", "--draft"]
    drafted = forerun.answers(folder, requests, *flags, "self", "--draft-tokens", 3)
    assert (
        outputs(drafted) == outputs(forerun.answers(folder, requests, *flags, "none"))
        and accepted(drafted) > 5
    )


@pytest.mark.parametrize(
    ("family", "flags"),
    few_sanitized(
        [
            ("v3.2", "--quant int8"),
            ("v3", "--quant fp8"),
            ("qwen3", "--quant fp8 --kv-cache-dtype int8"),
            ("qwen3", "--quant int4 --kv-cache-dtype int8"),
        ]
    ),
)
def test_drafts_change_no_bit_of_a_model_with_experts(forerun, tmp_path, device, family, flags):
    folder = save(make_family(family), tmp_path)
    flags = [*flags.split(), "--device", device]
    plain = forerun.answers(folder, REQUESTS, *flags, "--draft", "none", "--max-batch", 1)
    drafted = forerun.answers(folder, REQUESTS, *flags, "--draft", "self", "--draft-tokens", 5)
    assert outputs(drafted) == outputs(plain) and accepted(drafted) > 10
    assert outputs(plain) != outputs(forerun.answers(folder, REQUESTS, "--device", device, "--draft", "none"))


@pytest.mark.parametrize("drafter", ["self", None])
def test_a_drafters_format_changes_only_its_guesses(forerun, tiny, device, drafter):
    flags = ["--device", device, "--draft", drafter or tiny, "--no-lookup", "--tree", "[[0],[0,0],[0,0,0]]"]
    runs = {
        name: forerun.answers(tiny, REQUESTS, *flags, "--draft-quant", name)
        for name in ("none", "int8", "fp8", "int4")
    }
    assert all(outputs(answers) == outputs(runs["none"]) for answers in runs.values())
    assert all(answer["stats"]["accepted"] == answer["stats"]["drafted"] for answer in runs["none"])
    assert accepted(runs["none"]) > accepted(runs["int4"]) > accepted(runs["none"]) / 4
    assert min(accepted(runs["int8"]), accepted(runs["fp8"])) > 30


def test_an_8_bit_checkpoint_is_rounded_further(build, tmp_path, device):
    folder = save(make_model("llama", hidden_size=128), tmp_path)
    quantise(folder, "w8a8")
    stored = our_logits(build, folder, device, PROMPTS)
    errors = relative_errors(our_logits(build, folder, device, PROMPTS, "int4", "auto"), stored)
    assert errors.min() > 0.05 and rms(errors) < 0.4 and errors.max() < 0.8


def test_a_cache_of_bytes_takes_less_memory(forerun, tiny, device):
    def gigabytes(*flags):
        message = forerun.refusal("run", tiny, "a", "--device", device, "--kv-cache-tokens", 2**30, *flags)
        return float(message.split(" GB")[0].split()[-1])

    assert 0.5 < gigabytes("--kv-cache-dtype", "int8") / gigabytes() < 0.6


def test_what_is_no_format_is_named(forerun, tiny, tmp_path):
    for flag, value, words in [
        ("--quant", "awq", "none, int8, int4 or fp8"),
        ("--draft-quant", "4", "none, int8, int4 or fp8"),
        ("--kv-cache-dtype", "int4", "for 8 bits, int8"),
    ]:
        message = forerun.refusal("run", tiny, "a", flag, value)
        assert flag in message and words in message
    latent = save(make_family("v3"), tmp_path)
    assert "latent" in forerun.refusal("run", latent, "--input", "-", "--kv-cache-dtype", "int8")


@pytest.mark.full_size
def test_twelve_bits_hold_every_weight_of_a_real_model(build, smol, device):
    with safe_open(Path(smol) / "model.safetensors", "pt") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    lines = [f"{name} {shape[0]} {shape[1]}\n" for name, shape in shapes.items() if len(shape) == 2]
    if "avx512_bf16" not in Path("/proc/cpuinfo").read_text() and device == "cpu":
        pytest.skip("this CPU stores 16 bits")
    command = [build / "twelve_bits_probe", smol, device]
    environment = os.environ | {"FORERUN_CPU": "avx512-bf16"} if device == "cpu" else None
    result = subprocess.run(
        command, input="".join(lines), capture_output=True, text=True, env=environment, timeout=300
    )
    assert result.returncode == 0, result.stderr
    shares, wrong = zip(*(line.split() for line in result.stdout.splitlines()), strict=True)
    assert wrong == ("0",) * len(lines)
    assert max(map(float, shares)) < 0.8


@pytest.mark.full_size
def test_a_real_model_stays_near_bf16(build, forerun, smol, device):
    request = {"messages": [{"role": "user", "content": EDIT}], "max_tokens": 32, "temperature": 0}
    [answer] = forerun.answers(smol, [request], "--device", device, "--draft", "none")
    prefixes = [answer["prompt_token_ids"] + answer["token_ids"][:count] for count in range(0, 32, 2)]
    exact = our_logits(build, smol, device, prefixes).log_softmax(-1)
    for formats, most in [("none int8", 0.005), ("int8 auto", 0.01), ("fp8 auto", 0.05), ("int4 auto", 0.2)]:
        ours = our_logits(build, smol, device, prefixes, *formats.split()).log_softmax(-1)
        divergences = (exact.exp() * (exact - ours)).sum(-1)
        assert 0 < divergences.mean() < most and divergences.max() < 6 * most, formats


@pytest.mark.full_size
def test_the_shipped_drafter_serves_a_quantised_model(forerun, real_model, device):
    result = forerun(
        *("bench", real_model("360M"), "--device", device, "--quant", "int4", "--kv-cache-dtype", "int8"),
        *("--no-lookup", "--draft-tokens", 3, "--max-prompts", 1, "--max-tokens", 40),
        *("--rows", 1, "--context", 32, "--repeats", 1, "--json"),
    )
    drafted = json.loads(result.stdout)["drafting"][-1]
    assert drafted["drafter"] == "eagle3" and drafted["changed"] == 0 and drafted["tokens_per_round"] > 1.5
