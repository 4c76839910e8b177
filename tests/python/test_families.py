"""The families of family_models as targets."""

import math
import random
import re

import pytest
import torch
from command import few_sanitized, outputs
from expert_models import edit_tensors, load, make_family, save
from family_models import FAMILIES, LONGROPE, make_multimodal, make_recent, round_to_mxfp4
from oracle import LogitsOracle, relative_errors
from test_experts import PROMPTS, check_exactness
from test_models import our_logits
from tiny_models import EOS, copy_model, edit_json


def check_logits(build, path, device, model, prompts=PROMPTS, **options):
    oracle = LogitsOracle(model, prompts)
    oracle.check(our_logits(build, path, device, prompts), **options)
    oracle.check(our_logits(build, path, "reference", prompts), limit=0.01)  # only its KV cache is bf16


@pytest.mark.parametrize("name", few_sanitized(list(FAMILIES)))
def test_logits(build, tmp_path, device, name):
    prompts = PROMPTS
    if (name, device) == ("deepseek-v4", "cuda"):
        # In bf16, V4's indexers flip dozens of near-ties in a long prompt, in `transformers` too, and the
        # oracle cannot find so many. So the long prompts run without a choice, and shorter ones with one.
        dense = save(make_recent(name, index_topk=64), tmp_path / "dense")
        check_logits(build, dense, device, load(dense))
        prompts = PROMPTS[:6] + [PROMPTS[-1][:length] for length in (41, 44, 47, 50)]
    check_logits(build, tmp_path, device, load(save(make_recent(name), tmp_path)), prompts)


def test_mxfp4_experts(build, tmp_path, device):
    model = make_recent("gpt-oss")
    round_to_mxfp4(model, save(model, tmp_path))
    check_logits(build, tmp_path, device, model)


@pytest.mark.parametrize(
    ("name", "architecture", "kind"),
    few_sanitized(
        [
            ("gemma-shared", "Gemma4ForConditionalGeneration", "gemma4"),
            ("gemma-unified", "Gemma4UnifiedForConditionalGeneration", "gemma4_unified"),
            ("qwen3.5-experts", "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe"),
            ("qwen4-experts", "Qwen4ExpForConditionalGeneration", "qwen4_exp"),
            ("gemma3", "Gemma3ForConditionalGeneration", "gemma3"),
            ("ministral3", "Mistral3ForConditionalGeneration", "mistral3"),
        ]
    ),
)
def test_the_text_part_of_a_multimodal_model(build, tmp_path, name, architecture, kind):
    folder = save(make_recent(name), tmp_path)
    expected = our_logits(build, folder, "cpu", PROMPTS[4:6])
    make_multimodal(folder, architecture, kind)
    assert torch.equal(our_logits(build, folder, "cpu", PROMPTS[4:6]), expected)


@pytest.mark.parametrize(
    ("name", "dropped", "published"),
    few_sanitized(
        [
            (
                "gemma3",
                ["rope_parameters", "layer_types"],
                {
                    "rope_scaling": {"rope_type": "linear", "factor": 8},
                    "rope_local_base_freq": 100,
                    "sliding_window_pattern": 2,
                },
            ),
            (
                "nemotron-h",
                ["layers_block_type"],
                {"hybrid_override_pattern": "M-*EM", "time_step_limit": [0, math.inf]},
            ),
            ("granite4", [], {"layer_types": ["mamba", "attention", "mamba"]}),
            ("lfm2", ["layer_types", "intermediate_size"], {"full_attn_idxs": [1], "block_ff_dim": 70}),
            (
                "glm-moe-dsa",
                ["indexer_types", "index_topk_pattern"],
                {"index_topk_freq": 2, "index_skip_topk_offset": 1},
            ),
            ("minimax-m2", ["rope_parameters", "partial_rotary_factor"], {"rotary_dim": 6}),
            ("smollm3", ["no_rope_layers", "layer_types"], {}),
            ("qwen4", [], {"layer_types": ["linear_attention", "qwen_sparse_attention"] * 2}),
            ("ministral", [], {"architectures": ["MistralForCausalLM"]}),
            ("ministral", [], {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}),
        ]
    ),
)
def test_published_configs_say_the_same_in_other_keys(build, tmp_path, name, dropped, published):
    saved = save(make_recent(name), tmp_path / "saved")
    other = copy_model(saved, tmp_path, *dropped, **published)
    assert torch.equal(*(our_logits(build, folder, "cpu", PROMPTS[7:8]) for folder in (saved, other)))


def assert_runs_as_dequantised(build, folder, quantise):
    """`quantise(name)` gives the tensors that go beside a matrix in FP8, whose scale is 1/64, or None."""
    exact = copy_model(folder, folder.parent)

    def change(tensors, is_exact):
        for name, values in list(tensors.items()):
            if beside := quantise(name):
                codes = (values * 64).to(torch.float8_e4m3fn)
                tensors |= {name: codes.bfloat16() / 64} if is_exact else {name: codes} | beside
        return tensors

    edit_tensors(exact, lambda tensors: change(tensors, True))
    edit_tensors(folder, lambda tensors: change(tensors, False))
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": None})
    ours, expected = (our_logits(build, own, "cpu", PROMPTS[4:6]) for own in (folder, exact))
    assert relative_errors(ours, expected).max() < 0.02


def test_ministral_3_is_published_in_fp8_with_static_activation_scales(build, tmp_path):
    def scales(name):
        module, scale = name.removesuffix("weight"), torch.tensor(1 / 64).bfloat16()
        return (
            {module + "weight_scale_inv": scale, module + "activation_scale": scale}
            if "_proj" in name
            else None
        )

    assert_runs_as_dequantised(build, save(make_recent("ministral3"), tmp_path / "m"), scales)


def test_the_fp8_shards_of_an_ngram_table_share_one_scale(build, tmp_path):
    def scales(name):
        table, is_shard, _ = name.partition(".shard_")
        return {table + ".weight_scale": torch.tensor([1 / 64]).bfloat16()} if is_shard else None

    folder = save(make_recent("qwen4-experts"), tmp_path / "m")
    assert b".shard_3." in (folder / "model.safetensors").read_bytes()
    assert_runs_as_dequantised(build, folder, scales)


def test_deepseek_v4_with_vision_runs_without_the_router_biases_for_images(build, tmp_path):
    folder = save(make_recent("deepseek-v4"), tmp_path)
    expected = our_logits(build, folder, "cpu", PROMPTS[4:5])
    names = ["0.ffn.gate.bias", *(f"{i}.ffn.gate.bias_vl" for i in range(4))]
    edit_tensors(folder, lambda own: own | {f"model.layers.{name}": torch.randn(8) for name in names})
    assert torch.equal(our_logits(build, folder, "cpu", PROMPTS[4:5]), expected)


def test_kimi_is_deepseek_v3(build, tmp_path):
    folder = save(make_family("v3", n_group=1, topk_group=1), tmp_path)
    expected = our_logits(build, folder, "cpu", PROMPTS[4:6])
    edit_json(folder / "config.json", model_type="kimi_k2")
    assert torch.equal(our_logits(build, folder, "cpu", PROMPTS[4:6]), expected)
    make_multimodal(folder, "KimiK25ForConditionalGeneration", "kimi_k25")
    assert torch.equal(our_logits(build, folder, "cpu", PROMPTS[4:6]), expected)


def test_longrope_takes_its_factors_from_the_served_context(forerun, build, tmp_path, device):
    """`transformers` chooses by each sequence's length, so only lengths on the same side of 64 compare."""
    settings = {"head_dim": 16, "hidden_size": 64, "original_max_position_embeddings": 64}
    model = load(save(make_recent("phi3", rope_parameters=LONGROPE, **settings), tmp_path))
    LogitsOracle(model, PROMPTS[7:]).check(our_logits(build, tmp_path, device, PROMPTS[7:]))

    request = {"prompt": PROMPTS[6], "max_tokens": 1, "temperature": 0, "top_logprobs": 20}
    expected = model(torch.tensor([PROMPTS[6]])).logits[0, -1].log_softmax(-1).detach()

    def error(*flags):
        [top] = forerun.answers(tmp_path, [request], "--device", device, *flags)[0]["top_logprobs"]
        return max(abs(entry["logprob"] - expected[entry["token_id"]]) for entry in top)

    assert error("--max-model-len", 64) < 0.1 and error() > 0.3


def test_both_ways_to_write_gemmas_heads(build, tmp_path):
    new = save(make_recent("gemma"), tmp_path / "new")
    old = copy_model(new, tmp_path, "per_layer_config", global_head_dim=32, num_global_key_value_heads=1)
    assert torch.equal(
        our_logits(build, old, "cpu", PROMPTS[5:6]), our_logits(build, new, "cpu", PROMPTS[5:6])
    )


@pytest.mark.parametrize(
    "name",
    few_sanitized(
        [
            *[
                "glm-moe-dsa",
                "minimax-m2",
                "ministral3",
                "qwen3-next",
                "granite4",
                "lfm2-experts",
                "nemotron-h",
            ],
            *["smollm3", "gemma3", "phi3", "glm4-moe", "glm4-moe-lite", "nemotron-latent"],
            *["qwen4-experts", "deepseek-v4"],
            *["qwen3.5-experts", "qwen3.5-alike-experts", "gpt-oss", "gemma-experts", "gemma-shared"],
        ]
    ),
)
def test_nothing_but_the_request_decides_the_answer(forerun, tmp_path, device, name):
    check_exactness(forerun, save(make_recent(name), tmp_path), device)


@pytest.mark.full_size
@pytest.mark.parametrize("name", ["qwen3.5-yarn", "gemma", "nemotron-h", "lfm2", "qwen4-experts"])
def test_the_cache_serves_most_of_a_conversation_whose_last_turn_was_edited(forerun, tmp_path, device, name):
    folder = save(make_recent(name, max_position_embeddings=4096), tmp_path)
    history, turn, edited = (random.Random(n).choices(range(256), k=n) for n in (3000, 150, 120))
    requests = [
        {"prompt": history + last, "max_tokens": 9, "temperature": 0} for last in (turn, edited, turn[:50])
    ]
    flags = ["--device", device, "--draft", "lookup", "--max-batch", 1]
    answers = forerun.answers(folder, requests, *flags)
    cached = [answer["stats"]["cached_tokens"] for answer in answers]
    assert cached[0] == 0 and 2850 < cached[1] <= 3000 and cached[2] >= 2992
    assert outputs(answers) == outputs(forerun.answers(folder, requests, *flags, "--no-prefix-cache"))


@pytest.mark.full_size
@pytest.mark.parametrize(("end_of_turn", "least"), [([EOS], 2380), ([], 1700)])
def test_a_long_last_turn_is_edited(forerun, tmp_path, end_of_turn, least):
    folder = save(make_recent("qwen3.5-yarn", max_position_embeddings=4096), tmp_path)
    history, *turns = (random.Random(n).choices(range(256), k=n) for n in (2400, 1100, 1101))
    requests = [{"prompt": history + end_of_turn + turn + end_of_turn, "max_tokens": 1} for turn in turns]
    assert forerun.answers(folder, requests, "--max-batch", 1)[1]["stats"]["cached_tokens"] > least


def test_the_outer_config_may_tie_the_tables(build, tmp_path):
    folder = save(make_recent("qwen3.5"), tmp_path)
    expected = our_logits(build, folder, "cpu", PROMPTS[4:5])
    edit_json(folder / "config.json", tie_word_embeddings=False)
    make_multimodal(folder, "Qwen3_5ForConditionalGeneration", "qwen3_5")
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert torch.equal(our_logits(build, folder, "cpu", PROMPTS[4:5]), expected)


def test_only_full_layers_take_memory_for_a_long_context(forerun, tmp_path):
    def megabytes(name, **changes):
        folder = save(make_recent("gpt-oss", max_position_embeddings=200_000, **changes), tmp_path / name)
        report = forerun("inspect", folder, "--draft", "none", "--max-batch", 1, "--device", "cpu")
        return float(re.search(r"KV ([\d.]+) MB", report.stdout)[1])

    assert 0.5 < megabytes("half") / megabytes("all", layer_types=["full_attention"] * 2) < 0.55


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("qwen3.5", {"layer_types": ["linear_attention"] * 3}, "layer_types"),
        ("qwen3.5", {"linear_num_value_heads": 3}, "a multiple of linear_num_key_heads"),
        ("gemma", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("gemma", {"num_kv_shared_layers": 4}, "name it in --draft"),
        ("nemotron-h", {"layers_block_type": ["mamba", "rwkv"]}, "layers_block_type"),
        ("nemotron-h", {"n_groups": 3}, "a divisor of mamba_num_heads"),
        ("glm-moe-dsa", {"indexer_types": ["shared", "full", "full"]}, "gives the first layer an indexer"),
        ("deepseek-v4", {"layer_types": None, "compress_ratios": [0, 4, 8, 4]}, "0, 4 or 128 for each layer"),
        ("deepseek-v4", {"hc_mult": 5}, "hc_mult"),
        ("qwen4", {"indexer_compress_ratio": 3}, "a power of two"),
        ("gemma", {"per_layer_config": {"9": {"head_dim": 32}}}, "per_layer_config"),
    ],
)
def test_configs_that_do_not_add_up(forerun, tmp_path, name, changes, words):
    folder = copy_model(save(make_recent(name), tmp_path / "good"), tmp_path, **changes)
    assert words in forerun.refusal("run", folder, "--input", "-")
