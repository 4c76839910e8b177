"""Mixtures of experts, latent and sparse attention, and quantised checkpoints."""

import json
import random
import shutil

import pytest
import torch
from command import accepted, few_sanitized, outputs
from expert_models import (
    EVERYTHING,
    FAMILIES,
    edit_tensors,
    load,
    make_family,
    quantise,
    round_the_cache,
    save,
    to_fp8,
    to_int8,
    with_rounded_inputs,
)
from family_models import make_recent
from hub_models import GRANITE, download
from oracle import LogitsOracle, assert_close, in_bf16, relative_errors
from safetensors.torch import load_file
from test_models import EDIT, our_logits, their_logits
from tiny_models import VOCABULARY, copy_model, make_model

PROMPTS = [
    random.Random(n).choices(range(VOCABULARY), k=n) for n in (1, 2, 9, 10, 17, 33, 60, 100, 150, 201, 255)
]
FORMS = ["w8a8", "w8a16", "block-fp8", "channel-fp8", "modelslim"]


@pytest.mark.parametrize("name", few_sanitized(list(FAMILIES)))
def test_logits(build, tmp_path, monkeypatch, device, name):
    model = load(save(make_family(name), tmp_path))
    rounded = in_bf16(model)
    round_the_cache(monkeypatch, model)
    oracle = LogitsOracle(model, PROMPTS, rounded)
    oracle.check(our_logits(build, tmp_path, device, PROMPTS))
    limit = 0.01 if name == "granite" else 1e-3  # Forerun scales Granite's keys before it rounds them
    oracle.check(our_logits(build, tmp_path, "reference", PROMPTS), limit=limit)


def test_mixtral_is_saved_under_the_published_names(tmp_path):
    names = load_file(save(make_family("mixtral"), tmp_path) / "model.safetensors")
    prefix = "model.layers.1.block_sparse_moe."
    experts = {f"{prefix}experts.{expert}.w{i}.weight" for expert in range(8) for i in (1, 2, 3)}
    assert {name for name in names if name.startswith(prefix)} == experts | {prefix + "gate.weight"}


def test_sparse_attention_changes_only_prompts_longer_than_index_topk(build, tmp_path):
    """Shows that test_logits would notice if the indexer were ignored."""
    sparse = save(make_family("v3.2"), tmp_path / "sparse")
    dense = our_logits(build, copy_model(sparse, tmp_path, index_topk=256), "cpu", PROMPTS)
    ours = our_logits(build, sparse, "cpu", PROMPTS)
    assert torch.equal(ours[:3], dense[:3]) and relative_errors(ours, dense)[4:].min() > 0.3


def check_exactness(forerun, folder, device):
    """Drafting, batching, chunking, threads and preemption must change no bit of an answer."""
    bias = {str(token): 9 for token in range(4)}  # repetitive text, from which lookup drafts trees
    requests = [
        {
            "prompt": prompt,
            "max_tokens": 50,
            "ignore_eos": True,
            "seed": 1,
            "temperature": i % 2,
            "logit_bias": bias,
        }
        for i, prompt in enumerate(PROMPTS[1:8])
    ]
    plain = forerun.answers(folder, requests, "--device", device, "--draft", "none", "--max-batch", 1)
    for flags in (
        ["--draft", "lookup", "--draft-tokens", 40, "--prefill-chunk", 7, "--threads", 3],
        ["--draft", "self", "--draft-tokens", 9, "--kv-cache-tokens", 256],
    ):
        answers = forerun.answers(folder, requests, "--device", device, *flags)
        assert outputs(answers) == outputs(plain)
        assert accepted(answers) > 50


@pytest.mark.parametrize("name", few_sanitized(["granite", "qwen3", "v2-lite", "v3.2"]))
def test_nothing_but_the_request_decides_the_answer(forerun, tmp_path, device, name):
    check_exactness(forerun, save(make_family(name), tmp_path), device)


@pytest.mark.parametrize("drafter", ["eagle3", "dspark"])
def test_bench_gives_random_weights_a_dense_drafter(forerun, tmp_path, drafter):
    flags = [
        "--random-weights",
        "--draft",
        drafter,
        "--draft-tokens",
        3,
        "--context",
        40,
        "--rows",
        4,
        "--max-tokens",
        8,
    ]
    result = forerun("bench", save(make_family("v3.2"), tmp_path) / "config.json", *flags, "--repeats", 1)
    assert result.returncode == 0 and drafter + "+lookup" in result.stdout, result.stderr


@pytest.mark.parametrize("form", ["w8a8", "fp8", "mxfp4"])
def test_bench_makes_random_weights_in_smaller_formats(forerun, tmp_path, device, form):
    flags = ["--random-format", form, "--device", device, "--context", 40, "--rows", 4, "--max-tokens", 8]
    config = (
        save(make_recent("gpt-oss") if form == "mxfp4" else make_family("qwen3"), tmp_path) / "config.json"
    )
    result = forerun("bench", config, "--random-weights", *flags, "--repeats", 1, "--json")
    assert [run["changed"] for run in json.loads(result.stdout)["drafting"]] == [0, 0], result.stderr
    assert "widened" not in result.stderr


@pytest.mark.parametrize("form", few_sanitized(FORMS))
def test_a_quantised_model_has_the_error_of_its_format(build, forerun, tmp_path, device, form):
    sizes = {"hidden_size": 136, "kv_lora_rank": 140}  # whole and partial blocks of 128 for FP8
    folder = save(make_family("v3.2", **sizes, **EVERYTHING), tmp_path / "quantised")
    widened = shutil.copytree(folder, tmp_path / "widened")
    plain = quantise(folder, form)
    edit_tensors(widened, lambda _: plain)
    ours = our_logits(build, folder, device, PROMPTS)
    rounds_inputs = form in ("w8a8", "modelslim") or ("fp8" in form and device == "cuda")
    is_widened = form == "w8a16"
    assert torch.equal(ours, our_logits(build, widened, device, PROMPTS)) == is_widened
    assert ("widened" in forerun("run", folder, "--input", "-", "--device", device).stderr) == is_widened

    model = load(widened)
    rounded = in_bf16(model)
    if rounds_inputs:
        rounded = with_rounded_inputs(rounded, to_fp8 if "fp8" in form else to_int8)
    LogitsOracle(model, PROMPTS, rounded, max_rounding=0.3).check(ours, factor=1.25 if rounds_inputs else 1)


@pytest.mark.parametrize("form", few_sanitized(FORMS))
def test_a_quantised_model_gives_a_request_one_answer(forerun, tmp_path, device, form):
    folder = save(make_family("v3.2", hidden_size=136, index_topk=40), tmp_path)
    quantise(folder, form)
    check_exactness(forerun, folder, device)


@pytest.mark.parametrize(
    ("form", "round_inputs"), [("w8a8", to_int8), ("block-fp8", to_fp8), ("channel-fp8", to_fp8)]
)
def test_each_token_is_rounded_as_the_formula_says(build, tmp_path, form, round_inputs):
    """With one token, attention only returns its cached value, so the oracle can round exactly as we do."""
    model = (
        make_model("llama", num_hidden_layers=1, attention_bias=True, intermediate_size=300)
        .bfloat16()
        .float()
    )
    save(model, tmp_path)
    model.load_state_dict(quantise(tmp_path, form))
    prompts = [[token] for token in range(20)]
    with torch.no_grad():
        unrounded = model(torch.tensor(prompts)).logits[:, 0]
        model.model.layers[0].self_attn.v_proj.register_forward_hook(
            lambda _, __, values: values.bfloat16().float()
        )

        def logits(nudge):
            def rounded(values):
                is_largest = values.abs() == values.abs().amax(-1, keepdim=True)  # it sets the scale
                return round_inputs(torch.where(is_largest, values, values * (1 + nudge)))

            return with_rounded_inputs(model, rounded)(torch.tensor(prompts)).logits[:, 0]

        # An input within fp32's error of the midpoint between two codes may be rounded either way.
        outcomes = torch.stack([logits(nudge) for nudge in (0, -1e-6, 1e-6)])
    assert relative_errors(unrounded, outcomes).min() > 0.005
    ours = our_logits(build, tmp_path, "reference", prompts)
    assert relative_errors(ours, outcomes).amin(0).max() < 1e-4


def test_a_norm_may_have_gained_a_bias(build, tmp_path, device):
    model = make_family("v3")
    save(model, tmp_path)
    biases = {}
    for name, module in model.named_modules():
        if name.endswith(("layernorm", "model.norm")):
            bias = biases[name + ".bias"] = 0.5 * torch.randn_like(module.weight)
            module.register_forward_hook(lambda _, __, values, bias=bias: values + bias.to(values.dtype))
    edit_tensors(tmp_path, lambda tensors: tensors | biases)
    LogitsOracle(model, PROMPTS).check(our_logits(build, tmp_path, device, PROMPTS), limit=0.03)


def test_what_cannot_run_is_named(forerun, tmp_path):
    folder = save(make_family("v3"), tmp_path / "v3")
    for change, words in [
        ({"n_group": 5}, "n_group"),
        ({"topk_group": 1, "num_experts_per_tok": 4}, "topk_group"),
        ({"num_experts_per_tok": 13}, "num_experts_per_tok"),
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"n_routed_experts": 16}, "mlp.gate.weight has the shape"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, '"bitsandbytes"'),
        (
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": [64, 64]}},
            "weight_block_size",
        ),
        (
            {"architectures": ["Rwkv7ForCausalLM"]},
            'forerun: the architecture "Rwkv7ForCausalLM" is not supported',
        ),
    ]:
        assert words in forerun.refusal("run", copy_model(folder, tmp_path, **change), "--input", "-")
    quantise(folder, "modelslim")
    name = "model.layers.0.mlp.up_proj.weight"
    (folder / "quant_model_weight_w8a8_dynamic.safetensors").rename(folder / "model.safetensors")
    edit_tensors(folder, lambda tensors: tensors | {name + "_offset": tensors[name + "_scale"]})
    assert name + "_offset is not zero" in forerun.refusal("run", folder, "--input", "-")
    (folder / "quant_model_description.json").write_text(json.dumps({name: "W4A8_DYNAMIC"}))
    assert "W4A8_DYNAMIC" in forerun.refusal("run", folder, "--input", "-")


@pytest.mark.full_size
def test_the_real_granite(build, forerun, device):
    folder = download(GRANITE)
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = [
        {
            "type": "function",
            "function": {"name": "get_weather", "description": "The weather now.", "parameters": city},
        }
    ]
    # Without a system message, the template writes one with today's date.
    system = {"role": "system", "content": "You are a helpful assistant. Use a tool if one fits."}
    requests = [
        {"messages": [system, {"role": "user", "content": EDIT}], "max_tokens": 30, "temperature": 0},
        {
            "messages": [system, {"role": "user", "content": "What is the weather in Oslo?"}],
            "tools": tools,
            "max_tokens": 40,
            "temperature": 0,
        },
    ]
    plain = forerun.answers(folder, requests, "--device", device, "--draft", "none", "--max-batch", 1)
    drafted = forerun.answers(folder, requests, "--device", device, "--draft", "lookup", "--draft-tokens", 5)
    assert outputs(drafted) == outputs(plain) and accepted(drafted) >= 10
    [call] = plain[1]["message"]["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == (
        "get_weather",
        {"city": "Oslo"},
    )

    text = plain[0]["prompt_token_ids"] + plain[0]["token_ids"]
    ends = range(len(text) - 30, len(text), 6)
    expected, rounded = (
        their_logits(folder, dtype, [text], list(ends))[0] for dtype in (torch.float32, torch.bfloat16)
    )
    ours = our_logits(build, folder, device, [text[: end + 1] for end in ends])
    assert_close(ours, expected, rounded, max_rounding=0.1)
