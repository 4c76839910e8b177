"""--lora."""

import json
import os
import re
import shutil
import subprocess

import pytest
import torch
from command import accepted, few_sanitized, outputs
from expert_models import edit_tensors, load, make_family, quantise, save
from mock_hub import REPO, MockHub
from oracle import LogitsOracle, relative_errors, rms
from packed_models import pack
from safetensors.torch import load_file, save_file
from test_formats import REQUESTS
from test_models import MANY, PROMPTS, error, our_logits, their_logits
from test_ranks import MPIRUN, Ranks
from tiny_models import edit_json, make_model, save_tokenizer

SHORT = PROMPTS[:4]
EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
QUERY, DOWN = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.down_proj"


class Adapter:
    """A random adapter, and the weights with it merged in fp32."""

    def __init__(self, weights, **config):
        torch.manual_seed(1)
        self.config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8} | config
        self.merged = {name: values.float() for name, values in weights.items()}
        self.tensors = {}

    def add(self, module, rank=4, scale=2, size=1 / 64):
        rows, cols = self.merged[module + ".weight"].shape
        left, right = (torch.randint(-8, 9, shape) for shape in [(rows, rank), (rank, cols)])
        left, right = left * size, right / 64
        merged = self.merged[module + ".weight"] + scale * left @ right
        if module == EMBEDDING:
            self.tensors |= {module + ".lora_embedding_A": left.T, module + ".lora_embedding_B": right.T}
        else:
            self.tensors |= {module + ".lora_A.weight": right, module + ".lora_B.weight": left.bfloat16()}
        if self.config.get("use_dora"):
            lengths = self.tensors[module + ".lora_magnitude_vector"] = torch.rand(rows) + 0.5
            merged *= (lengths / merged.norm(dim=1))[:, None]
        self.merged[module + ".weight"] = merged
        return self

    def add_to_layers(self, **how):
        for name in self.merged:
            if "_proj" in name and name.endswith(".weight"):
                self.add(name.removesuffix(".weight"), **how)
        return self

    def replace(self, name, stored_name=None):
        self.tensors[stored_name or name] = self.merged[name] = self.merged[name].flip(0)

    def save(self, folder, rename=str):
        folder.mkdir()
        (folder / "adapter_config.json").write_text(json.dumps(self.config))
        tensors = {"base_model.model." + rename(name): v.contiguous() for name, v in self.tensors.items()}
        save_file(tensors, folder / "adapter_model.safetensors")
        return folder

    def save_merged(self, base, folder):
        edit_tensors(shutil.copytree(base, folder), lambda _: self.merged)
        edit_json(folder / "config.json", "quantization_config", tie_word_embeddings=False)
        return folder


def weights_of(folder):
    return load_file(folder / "model.safetensors")


def adapted_logits(build, base, device, adapter):
    return our_logits(build, base, device, SHORT, "none", "auto", adapter)


def check_merge(build, base, device, adapter, tmp_path, rename=str):
    """The logits must match `transformers` with the adapter merged, and the base model's must not."""
    merged = adapter.save_merged(base, tmp_path / "merged")
    oracle = LogitsOracle(load(merged), SHORT)
    oracle.check(adapted_logits(build, base, device, adapter.save(tmp_path / "adapter", rename)))
    exact = torch.cat([case.exact.result for case in oracle.cases])
    assert error(our_logits(build, base, device, SHORT), exact) > 3 * rms(oracle.rounding)


def test_ranks_scales_and_saved_tensors(build, tmp_path, device):
    make_model("qwen2").bfloat16().save_pretrained(base := tmp_path / "base")
    ranks = {"layers.1.mlp.down_proj": 16, "proj": 3, r"^model\.layers\.\d\.self_attn\.[kv]_proj": 1}
    adapter = Adapter(weights_of(base), use_rslora=True, rank_pattern=ranks, alpha_pattern={"down_proj": 2})
    adapter.replace(HEAD + ".weight")
    adapter.replace("model.norm.weight")
    adapter.replace(QUERY + ".bias", QUERY + ".base_layer.bias")
    adapter.add(QUERY, 4, 4).add(DOWN, 16, 0.5).add("model.layers.1.self_attn.v_proj", 1, 8)
    check_merge(build, base, device, adapter.add(EMBEDDING, 4, 4), tmp_path)


@pytest.mark.full_size
def test_dora(build, tiny, tmp_path, device):
    check_merge(build, tiny, device, Adapter(weights_of(tiny), use_dora=True).add_to_layers(), tmp_path)


@pytest.mark.full_size
@pytest.mark.parametrize("use_dora", [False, True])
def test_latent_attention_and_experts(build, tmp_path, device, use_dora):
    base = save(make_family("v3"), tmp_path / "base")
    adapter = Adapter(weights_of(base), use_dora=use_dora).add_to_layers()
    assert any("kv_b_proj" in name for name in adapter.tensors) and any(
        "experts.1." in n for n in adapter.tensors
    )
    check_merge(build, base, device, adapter, tmp_path)


def test_an_adapter_of_the_shared_expert_takes_no_room_for_the_others(build, forerun, tmp_path, device):
    base = save(make_family("v3"), tmp_path / "base")
    save_tokenizer(base)
    adapter = Adapter(weights_of(base), r=64, lora_alpha=128)
    for name in weights_of(base):
        if "shared_experts" in name:
            adapter.add(name.removesuffix(".weight"), rank=64, size=1 / 256)
    check_merge(build, base, device, adapter, tmp_path)

    def kilobytes(*flags):
        flags = ["--device", "cpu", "--port", 0, "--draft", "none", "--gpu-memory-utilization", 1e-9, *flags]
        return float(re.search(r"alone take ([\d.]+) kB", forerun.refusal("serve", base, *flags))[1])

    own = sum(2 * values.numel() for values in adapter.tensors.values()) / 1000
    assert 0 < kilobytes("--lora", tmp_path / "adapter") - kilobytes() < 2 * own


@pytest.mark.full_size
@pytest.mark.parametrize("quant", ["none", "int8"])
def test_a_small_adapter_keeps_its_effect(build, tiny, tmp_path, device, quant):
    """The adapter is far below the weights' bf16 precision, so merging it into them would lose it."""
    adapter = Adapter(weights_of(tiny)).add(HEAD, size=2**-17)
    merged = adapter.save_merged(tiny, tmp_path / "merged")
    wanted = their_logits(merged, torch.float64, MANY, -1) - their_logits(tiny, torch.float64, MANY, -1)
    flags = [build, tiny, device, MANY, quant, "auto"]
    got = our_logits(*flags, adapter.save(tmp_path / "adapter")) - our_logits(*flags)
    assert error(got, wanted) < 0.1 and relative_errors(got, wanted).max() < 0.4


@pytest.mark.parametrize("table", few_sanitized([HEAD, EMBEDDING]))
def test_one_of_two_tied_tables_changes_alone(build, tmp_path, device, table):
    base = save(make_model("llama", tie_word_embeddings=True), tmp_path / "base")
    adapter = Adapter(weights_of(base))
    if table == EMBEDDING:
        adapter.replace(EMBEDDING + ".weight", EMBEDDING + ".base_layer.weight")
    adapter.merged[HEAD + ".weight"] = adapter.merged[EMBEDDING + ".weight"]
    check_merge(build, base, device, adapter.add(table), tmp_path)


@pytest.mark.parametrize("form", few_sanitized(["w8a8", "gptq"]))
def test_a_quantised_base_stays_quantised(build, tiny, tmp_path, device, form):
    base = tmp_path / "base"
    plain = pack(tiny, base, form, size=16) if form == "gptq" else quantise(shutil.copytree(tiny, base), form)
    nothing = Adapter(plain).add_to_layers(size=0.0).save(tmp_path / "nothing")
    assert torch.equal(adapted_logits(build, base, device, nothing), our_logits(build, base, device, SHORT))
    adapter = Adapter(plain).add_to_layers()
    exact = their_logits(adapter.save_merged(base, tmp_path / "merged"), torch.float32, SHORT, -1)
    ours = adapted_logits(build, base, device, adapter.save(tmp_path / "adapter"))
    effect = error(our_logits(build, base, device, SHORT), exact)
    assert error(ours, exact) < effect / 10 and relative_errors(ours, exact).max() < effect / 5


def test_the_models_copy_drafts_with_the_adapter(forerun, tiny, tmp_path, device):
    adapter = Adapter(weights_of(tiny)).add_to_layers().add(HEAD).add(EMBEDDING)
    adapted = ["--device", device, "--lora", adapter.save(tmp_path / "a")]
    plain = forerun.answers(tiny, REQUESTS, *adapted, "--draft", "none", "--max-batch", 1)
    flags = ["--draft", "self", "--draft-quant", "none", "--no-lookup", "--tree", "[[0],[0,0]]"]
    drafted = forerun.answers(tiny, REQUESTS, *adapted, *flags)
    assert outputs(drafted) == outputs(plain)
    assert accepted(drafted) == sum(answer["stats"]["drafted"] for answer in drafted) > 30


@pytest.mark.full_size
def test_ranks_cut_the_adapter_and_must_agree(forerun, tiny, tmp_path):
    adapter = Adapter(weights_of(tiny), use_dora=True).add_to_layers().add(HEAD)
    flags = ["--lora", adapter.save(tmp_path / "first")]
    ranks = Ranks(forerun, "--tp 2")
    requests = [{"prompt": prompt, "max_tokens": 1, "top_logprobs": 5, "temperature": 0} for prompt in MANY]

    def likeliest(answers):
        return torch.tensor([[entry["logprob"] for entry in answer["top_logprobs"][0]] for answer in answers])

    alone = likeliest(forerun.answers(tiny, requests, "--device", "cpu", *flags))
    effect = error(likeliest(forerun.answers(tiny, requests)), alone)
    sharded = likeliest(ranks.answers(tiny, requests, *flags))
    assert error(sharded, alone) < effect / 20 and relative_errors(sharded, alone).max() < effect / 8
    one = ["-n", "1", forerun.path, "run", tiny, "--input", "-", "--device", "cpu", "--tp", "2"]
    command = [*MPIRUN, *one, *flags, ":", *one, "--lora", adapter.add(DOWN).save(tmp_path / "second")]
    result = subprocess.run(command, input="", capture_output=True, text=True, timeout=60)
    assert result.returncode != 0 and "rank 1 is unlike rank 0" in result.stderr, result.stderr


def test_a_multimodal_adapter_from_the_hub(forerun, tiny, tmp_path):
    adapter = Adapter(weights_of(tiny)).add_to_layers()
    adapter.tensors["model.vision_tower.blocks.0.qkv.lora_A.weight"] = torch.ones(4, 9)
    folder = adapter.save(tmp_path / "a", lambda name: name.replace(".layers.", ".language_model.layers."))
    request = ["a", "--max-tokens", 20, "--temperature", 0]
    expected = forerun(
        "run", tiny, *request, "--lora", Adapter(weights_of(tiny)).add_to_layers().save(tmp_path / "b")
    ).stdout
    hub = MockHub()
    env = {name: value for name, value in os.environ.items() if name.endswith("SAN_OPTIONS")}
    env |= {"HOME": str(tmp_path), "HF_ENDPOINT": hub.url}
    try:
        hub.publish({path.name: path.read_bytes() for path in folder.iterdir()})
        hub.publish({"config.json": b"{}"}, "model")
        result = forerun("run", tiny, *request, "--lora", REPO, env=env)
        assert "no adapter_config.json" in forerun.refusal(
            "run", tiny, "a", "--lora", REPO + "@model", env=env
        )
    finally:
        hub.close()
    assert result.stdout == expected != forerun("run", tiny, *request).stdout
    assert "1 of the adapter's tensors are not for the text model" in result.stderr
    assert forerun("run", tiny, *request, "--lora", REPO, env=env).stdout == expected


def test_what_does_not_fit_is_named(forerun, tiny, tmp_path):
    other = "for another model"
    for i, (config, tensors, words) in enumerate(
        [
            ({}, {QUERY + ".lora_A.weight": torch.ones(4, 64)}, ["lora_A of " + QUERY, "[4, 48]", other]),
            ({}, {HEAD + ".weight": torch.ones(270, 48)}, ["[270, 48]", other]),
            ({}, {"model.layers.2.input_layernorm.weight": torch.ones(48)}, ["model.layers.2.", other]),
            ({}, {DOWN + ".lora_A.weight": torch.ones(4, 70)}, ["lora_B for " + DOWN]),
            (
                {},
                {QUERY + ".lora_A.weight": torch.full([4, 48], torch.nan)},
                ["the adapter of " + QUERY, "not finite"],
            ),
            ({"r": 8}, {}, ["[8, 48]"]),
            ({"use_dora": True}, {}, ["lora_magnitude_vector"]),
            ({"peft_type": "IA3"}, {}, ["peft_type", "IA3"]),
            ({"init_lora_weights": "pissa_niter_4"}, {}, ["pissa", "not supported"]),
            ({"alora_invocation_tokens": [1]}, {}, ["alora_invocation_tokens"]),
            ({"rank_pattern": {"(": 2}}, {}, ["rank_pattern"]),
        ]
    ):
        adapter = Adapter(weights_of(tiny)).add(QUERY)
        adapter.config |= config
        adapter.tensors |= tensors
        message = forerun.refusal("run", tiny, "a", "--lora", adapter.save(tmp_path / str(i)))
        assert all(word in message for word in words), message
    for command in (["inspect"], ["bench", "--max-prompts", 0]):
        assert "no adapter_config.json" in forerun.refusal(*command, tiny, "--lora", tiny)


def test_bench_takes_an_adapter_with_random_weights(forerun, tiny, tmp_path):
    flags = ["--random-weights", "--repeats", 1, "--context", 16, "--max-tokens", 2, "--draft", "none"]
    experts = save(make_family("v3"), tmp_path / "experts")
    for i, base in enumerate([tiny, experts]):
        adapter = Adapter(weights_of(base)).add_to_layers().add(EMBEDDING).save(tmp_path / str(i))
        result = forerun("bench", base / "config.json", *flags, "--lora", adapter)
        assert "RANDOM WEIGHTS" in result.stdout, result.stderr
    deeper = Adapter(weights_of(tiny)).add(QUERY).save(tmp_path / "deeper", lambda n: n.replace(".0.", ".9."))
    assert "for another model" in forerun.refusal("bench", tiny / "config.json", *flags, "--lora", deeper)
