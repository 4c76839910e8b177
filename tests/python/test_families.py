"""The families of family_models as targets."""

import random
import re

import pytest
import torch
from command import few_sanitized, outputs
from expert_models import load, save
from family_models import FAMILIES, make_multimodal, make_recent, round_to_mxfp4
from oracle import LogitsOracle
from test_experts import PROMPTS, check_exactness
from test_models import our_logits
from tiny_models import EOS, copy_model, edit_json


def check_logits(build, path, device, model, **options):
    oracle = LogitsOracle(model, PROMPTS)
    oracle.check(our_logits(build, path, device, PROMPTS), **options)
    oracle.check(our_logits(build, path, "reference", PROMPTS), limit=0.01)  # only its KV cache is bf16


@pytest.mark.parametrize("name", few_sanitized(list(FAMILIES)))
def test_logits(build, tmp_path, device, name):
    check_logits(build, tmp_path, device, load(save(make_recent(name), tmp_path)))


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
        ]
    ),
)
def test_the_text_part_of_a_multimodal_model(build, tmp_path, name, architecture, kind):
    folder = save(make_recent(name), tmp_path)
    expected = our_logits(build, folder, "cpu", PROMPTS[4:6])
    make_multimodal(folder, architecture, kind)
    assert torch.equal(our_logits(build, folder, "cpu", PROMPTS[4:6]), expected)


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
            *["qwen4-experts", "deepseek-v4"],
            *["qwen3.5-experts", "qwen3.5-alike-experts", "gpt-oss", "gemma-experts", "gemma-shared"],
        ]
    ),
)
def test_nothing_but_the_request_decides_the_answer(forerun, tmp_path, device, name):
    check_exactness(forerun, save(make_recent(name), tmp_path), device)


@pytest.mark.full_size
@pytest.mark.parametrize("name", ["qwen3.5-yarn", "gemma"])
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
        ("gemma", {"per_layer_config": {"9": {"head_dim": 32}}}, "per_layer_config"),
    ],
)
def test_configs_that_do_not_add_up(forerun, tmp_path, name, changes, words):
    folder = copy_model(save(make_recent(name), tmp_path / "good"), tmp_path, **changes)
    assert words in forerun.refusal("run", folder, "--input", "-")
