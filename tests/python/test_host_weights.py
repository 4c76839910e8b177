"""A GPU with experts or whole layers in host memory. tests/backend has the matmuls' own tests."""

import re

import pytest
import torch
from command import accepted, outputs
from expert_models import load, make_family, save
from family_models import make_recent, round_to_mxfp4
from gguf_files import convert, write
from test_gguf import SMALL, WIDE
from test_lora import Adapter, weights_of
from test_mtp import WithMtp
from test_ranks import REQUESTS, Ranks, check_answers
from tiny_models import make_model

ON_CPU = ["--prefill-chunk", 3, "--max-batch", 1, "--expert-cache-gib", 0]  # too few rows to be streamed


@pytest.fixture
def answer(forerun, device):
    if device == "cpu":
        pytest.skip("only a GPU has two places for weights")
    return lambda model, *flags: forerun.answers(model, REQUESTS, "--device", "cuda", "--threads", 2, *flags)


def integer_experts(name, folder):
    """Returns the model and its flags."""
    if name == "gguf":
        model = make_family("qwen3", hidden_size=256, moe_intermediate_size=256)
        kinds = {"ffn_gate_exps": "Q4_K", "ffn_up_exps": "IQ2_XS", "ffn_down_exps": "Q6_K"}
        return [
            write(folder / "m.gguf", *convert(model, lambda tensor: kinds.get(tensor.split(".")[-2], "F16")))
        ]
    if name == "mxfp4":
        round_to_mxfp4(model := make_recent("gpt-oss", intermediate_size=128), save(model, folder))
        return [folder]
    model = make_recent(
        "qwen3.5-alike-experts", hidden_size=64, moe_intermediate_size=64, shared_expert_intermediate_size=64
    )
    return [save(model, folder), "--quant", name]


@pytest.mark.parametrize("name", ["gguf", "mxfp4", "int8"])
def test_where_an_integer_expert_runs_changes_no_bit(answer, tmp_path, name):
    model = integer_experts(name, tmp_path)
    on_cpu = outputs(answer(*model, "--cpu-experts", 99, "--draft", "none", *ON_CPU))
    for flags in (
        ["--cpu-experts", 99, "--expert-cache-gib", 0],
        ["--cpu-experts", 99, "--expert-cache-gib", 1e-4],
        ["--cpu-moe", "--draft-tokens", 9],
        ["--n-cpu-moe", 1, *ON_CPU],
    ):
        assert outputs(answer(*model, *flags)) == on_cpu, flags


@pytest.mark.parametrize("flags", [["--cpu-experts", 99], ["--cpu-layers", 1], ["--cpu-layers", 99]])
def test_bf16_weights_match_transformers_and_drafts_change_no_bit(answer, tmp_path, flags):
    WithMtp("v3").save(tmp_path)
    drafted = answer(tmp_path, *flags, "--draft", "mtp", "--draft-tokens", 4)
    check_answers(load(tmp_path), REQUESTS, drafted)
    assert accepted(drafted) > 10
    assert outputs(answer(tmp_path, *flags, "--draft", "none", *ON_CPU)) == outputs(drafted)
    assert outputs(answer(tmp_path, *flags, "--draft", "self")) == outputs(drafted)


def test_streaming_changes_no_bit_of_dense_layers(answer, tmp_path):
    model = write(tmp_path / "m.gguf", *convert(make_model("llama", **SMALL | WIDE), lambda _: "Q4_K"))
    streamed = answer(model, "--cpu-layers", 1)
    assert outputs(streamed) == outputs(answer(model, "--cpu-layers", 1, *ON_CPU))
    first = [[entry["logprob"] for entry in own[0]["top_logprobs"][0]] for own in (streamed, answer(model))]
    assert first[0] == pytest.approx(first[1], abs=0.1)


def test_a_lora_runs_on_the_cpu_too(answer, tmp_path):
    folder = save(make_model("llama"), tmp_path / "model")
    adapter = Adapter(weights_of(folder)).add_to_layers()
    answers = answer(folder, "--lora", adapter.save(tmp_path / "lora"), "--cpu-layers", 99)
    check_answers(load(adapter.save_merged(folder, tmp_path / "merged")), REQUESTS, answers)


@pytest.mark.usefixtures("answer")
def test_ranks_keep_their_experts_in_host_memory(forerun, tmp_path):
    folder = save(make_family("granite", num_local_experts=8), tmp_path)
    answers = Ranks(forerun, "--tp 2 --ep 2", "cuda").answers(folder, REQUESTS, "--cpu-experts", 1)
    check_answers(load(folder), REQUESTS, answers)


def test_stages_with_integer_experts_in_host_memory_give_one_ranks_bits(forerun, answer, tmp_path):
    model, *flags = *integer_experts("int8", tmp_path), "--cpu-experts", 1
    staged = Ranks(forerun, "--pp 2", "cuda").answers(model, REQUESTS, *flags)
    assert outputs(staged) == outputs(answer(model, *flags))


@pytest.mark.usefixtures("answer")
def test_a_model_that_does_not_fit_is_placed_and_says_so(forerun, tmp_path):
    def bench(gigabytes, *flags, shape="qwen3-30b-a3b", weights=("--random-format", "mxfp4")):
        share = gigabytes * 1e9 / torch.cuda.get_device_properties(0).total_memory
        model = [shape, "--random-weights", *weights, "--device", "cuda"]
        quick = ["--max-prompts", 0, "--repeats", 1, "--rows", 1, "--context", 8, "--draft", "none"]
        return forerun("bench", *model, *quick, "--gpu-memory-utilization", share, *flags).stderr

    assert re.search(r"--cpu-experts \d+ --cpu-layers 0 would fit", bench(12, "--cpu-experts", 2))
    assert "the GPU lacks" in bench(1)
    assert re.search(r"the experts of \d+ of 48 layers .* are in host memory", bench(12))
    assert "leaves the KV cache" in bench(12, "--expert-cache-gib", 14)
    assert re.search(r"the matmuls of \d+ of 36 layers", bench(10, shape="qwen3-8b", weights=()))


def test_the_flags_change_nothing_on_a_cpu(forerun, tiny):
    flags = ["run", tiny, "Hi", "--max-tokens", 5, "--temperature", 0, "--device", "cpu"]
    expected = forerun(*flags).stdout
    assert expected and forerun(*flags, "--cpu-experts", 3, "--cpu-layers", 1).stdout == expected
    assert forerun(*flags, "--cpu-moe").stdout == forerun(*flags, "--n-cpu-moe", 2).stdout == expected
    assert "must be from 0" in forerun.refusal(*flags, "--expert-cache-gib", -1)
