"""GGUF files: their blocks against the `gguf` package, and the models and tokenizers in them against their
originals."""

import json
import re
import struct
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from command import accepted, few_sanitized, outputs
from expert_models import EXPERTS, GAINS, draw
from family_models import make_recent
from gguf_families import convert_assistant, convert_recent
from gguf_files import convert, dequantise, quantise, tokenizer_metadata, write
from huggingface_hub import hf_hub_download
from oracle import assert_close
from test_eagle import CHOICES, grown_trees
from test_families import check_logits
from test_family_drafters import DRAFTERS, QwenHead
from test_models import (
    EDIT,
    LLAMA3,
    MANY,
    PROMPTS,
    THETA,
    YARN,
    many_logits,
    our_logits,
    round_activations,
)
from test_tokenizer import probe  # noqa: F401
from tiny_models import BOS, END_OF_TURN, EOS, TEMPLATE, VOCABULARY, make_model, save_tokenizer
from tokenizer_families import FAMILIES, FRAGMENTS, byte_level_family, random_texts, split, template, words
from tokenizers import AddedToken, Tokenizer
from transformers import AutoModelForCausalLM

# The bits per code, the group size, and the zero point (-1 if each group has its own offset).
FORMATS = {
    "F32": None,
    "F16": None,
    "BF16": None,
    "Q4_0": [4, 32, 8],
    "Q4_1": [4, 32, -1],
    "Q5_0": [5, 32, 16],
    "Q5_1": [5, 32, -1],
    "Q8_0": [8, 32, 128],
    "Q2_K": [2, 16, -1],
    "Q3_K": [3, 16, 4],
    "Q4_K": [4, 32, -1],
    "Q5_K": [5, 32, -1],
    "Q6_K": [6, 16, 32],
    "IQ4_NL": [4, 32, 128],
    "IQ4_XS": [4, 32, 128],
    "MXFP4": [4, 32, 128],
    "IQ1_S": [2, 32, -1],
    "IQ1_M": [4, 16, 128],
    "IQ2_XXS": [4, 32, 128],
    "IQ2_XS": [4, 16, 128],
    "IQ2_S": [4, 16, 128],
    "IQ3_XXS": [4, 32, 128],
    "IQ3_S": [4, 32, 128],
}
GRID_KINDS = [kind for kind in FORMATS if re.match("IQ[123]", kind)]
SMALL = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
CHAT = {"messages": [{"role": "user", "content": "Héllo"}], "max_tokens": 24, "ignore_eos": True}


def random_tensor(kind, *shape, seed=0):
    return quantise(np.random.default_rng(seed).standard_normal(shape, np.float32), kind), kind


def assert_reads(build, path, request, expected, format):
    result = subprocess.run([build / "tensors_probe", path], input=request, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    read, expected = json.loads(result.stdout), expected.flatten()
    assert read["values"] == torch.tensor(expected).bfloat16().tolist()
    assert read.get("format") == format
    if format:
        bits, span, zero = format
        codes, steps, lows = (np.array(read[key], np.float32) for key in ("codes", "steps", "lows"))
        assert np.array_equal(lows.repeat(16) + steps.repeat(16) * codes, expected)
        assert set(codes) <= set(read.get("table", range(2**bits)))
        assert all(
            (scales[:: span // 16] == scales.reshape(-1, span // 16).T).all() for scales in (steps, lows)
        )
        assert zero < 0 or np.array_equal(lows, -zero * steps)


@pytest.mark.parametrize("kind", FORMATS)
def test_blocks(build, tmp_path, kind):
    rows = 400 if kind in GRID_KINDS else 8  # enough to use every row of a grid
    tensor = random_tensor(kind, rows, 512)
    path = write(tmp_path / "m.gguf", {"general.architecture": "qwen2"}, {"output.weight": tensor})
    assert_reads(build, path, f"lm_head.weight 0 {rows} 512", dequantise(*tensor), FORMATS[kind])


@pytest.mark.parametrize(
    ("gate", "up", "format"),
    [
        ("Q4_K", "Q6_K", [6, 16, -1]),
        ("IQ4_XS", "Q8_0", [8, 32, 128]),
        ("Q4_0", "F16", None),
        ("IQ1_M", "IQ2_XXS", [4, 16, 128]),
        ("IQ1_S", "IQ3_S", [8, 32, -1]),
    ],
)
def test_a_stack_may_mix_types(build, tmp_path, gate, up, format):
    parts = {"gate": random_tensor(gate, 3, 4, 256), "up": random_tensor(up, 3, 4, 256, seed=1)}
    tensors = {f"blk.12.ffn_{part}_exps.weight": parts[part] for part in parts}
    path = write(tmp_path / "m.gguf", {"general.architecture": "qwen3moe"}, tensors)
    expected = np.concatenate([dequantise(*part) for part in parts.values()], axis=1)
    request = "model.layers.12.mlp.experts.gate_up_proj 3 8 256"
    assert_reads(build, path, request, expected, format)
    write(path, {"general.architecture": "qwen3moe"}, {"blk.12.ffn_gate_up_exps.weight": (expected, "F32")})
    assert_reads(build, path, request, expected, None)


WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
K_QUANTS = {"attn_q": "Q2_K", "attn_k": "Q3_K", "attn_v": "Q6_K", "ffn_up": "IQ4_XS", "ffn_down": "Q5_K"}
IQ = {"attn_q": "IQ1_S", "attn_k": "IQ2_XS", "attn_v": "Q4_K", "attn_output": "IQ1_M", "ffn_down": "IQ3_XXS"}
IQ |= {
    "token_embd": "IQ2_S",
    "output": "IQ3_S",
    "ffn_gate_exps": "IQ2_S",
    "ffn_down_exps": "IQ3_S",
    "ffn_gate": "IQ3_S",
}
# Every token uses all experts, so rounding cannot flip a choice.
ALL_EXPERTS = EXPERTS | {"moe_intermediate_size": 32, "num_local_experts": 3}
# The family, its settings, the type of its matrices, and exceptions to that.
MODELS = {
    "llama-k": ("llama", WIDE, "Q4_K", K_QUANTS),
    "llama-iq": ("llama", WIDE, "IQ2_XXS", IQ),
    "qwen3moe-iq": (
        "qwen3_moe",
        WIDE | ALL_EXPERTS | {"moe_intermediate_size": 256, "norm_topk_prob": True},
        "IQ2_XXS",
        IQ,
    ),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True}, "F16", {"attn_k": "BF16"}),
    "llama-3": ("llama", {"rope_parameters": LLAMA3 | THETA, "tie_word_embeddings": True}, "Q8_0", {}),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}, "Q4_1", {}),
    "mistral": ("mistral", {"sliding_window": 9, "head_dim": 24}, "Q5_0", {"output": "F32"}),
    "qwen2": ("qwen2", {"rms_norm_eps": 0.1}, "Q4_0", {"attn_v": "Q5_1"}),
    "qwen3": ("qwen3", {"rope_parameters": YARN | THETA}, "IQ4_NL", {}),
    "qwen3moe": ("qwen3_moe", ALL_EXPERTS | {"norm_topk_prob": True}, "MXFP4", {"ffn_up_exps": "Q8_0"}),
    "granitemoe": ("granitemoe", ALL_EXPERTS | GAINS | {"tie_word_embeddings": True}, "Q8_0", {}),
}


@torch.no_grad()
def last_logits(model):
    return torch.stack([model(torch.tensor([prompt])).logits[0, -1].float() for prompt in PROMPTS[:5]])


@pytest.mark.parametrize("name", few_sanitized(list(MODELS)))
def test_logits(build, tmp_path, device, name):
    family, settings, kind, others = MODELS[name]
    model = make_model(family, **SMALL | settings)
    if "moe" in family:
        draw(model)
    if name in ("llama-k", "llama-iq"):  # its sharp attention would let a few prompts decide the RMS error
        model.model.layers[0].self_attn.q_proj.weight.data *= 0.25
    path = write(tmp_path / "m.gguf", *convert(model, lambda name: others.get(name.split(".")[-2], kind)))
    exact, many = last_logits(model), many_logits(model)
    frequencies = model.model.rotary_emb.inv_freq
    model.bfloat16().model.rotary_emb.inv_freq = frequencies
    assert_close(our_logits(build, path, "reference", PROMPTS[:5]), exact, last_logits(model))
    # Without VNNI, the CPU rounds activations more coarsely, so that a pair of products fits in 16 bits.
    rounded = many_logits(round_activations(model, 32))
    assert_close(our_logits(build, path, device, MANY), many, rounded, 1.5, 0.1 / 1.5)


def bytes_of_matrices(path):
    return sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors if len(tensor.shape) > 1)


def bytes_on_a_cpu(forerun, path):
    report = forerun("inspect", path, "--device", "cpu", "--draft", "none").stdout
    return float(re.search(r"weights ([\d.]+) kB", report)[1]) * 1e3


def test_a_cpu_holds_mixed_k_quants_in_the_bytes_of_their_file(forerun, tmp_path):
    model = make_model("llama", **SMALL | WIDE)
    path = write(tmp_path / "m.gguf", *convert(model, lambda name: "Q6_K" if "attn_v" in name else "Q4_K"))
    assert bytes_on_a_cpu(forerun, path) == pytest.approx(bytes_of_matrices(path), rel=0.01)


@pytest.mark.parametrize("name", ["llama-iq", "qwen3moe-iq"])
def test_a_cpu_widens_no_type_of_a_mix(forerun, tmp_path, name):
    family, settings, kind, others = MODELS[name]
    model = make_model(family, **SMALL | settings)
    path = write(tmp_path / "m.gguf", *convert(model, lambda name: others.get(name.split(".")[-2], kind)))
    assert 1 < bytes_on_a_cpu(forerun, path) / bytes_of_matrices(path) < 1.1


@pytest.mark.parametrize("kind", few_sanitized(GRID_KINDS))
def test_a_cpu_holds_an_iq_type_in_little_more_than_its_file(forerun, tmp_path, kind):
    path = write(tmp_path / "m.gguf", *convert(make_model("llama", **SMALL | WIDE), lambda _: kind))
    assert 1 < bytes_on_a_cpu(forerun, path) / bytes_of_matrices(path) < 1.1


def test_codes_beside_an_unquantised_matrix_get_a_note(forerun, tmp_path):
    for kind, is_told in ("Q8_0", False), ("BF16", True):
        model = make_model("llama", **SMALL)
        path = write(
            tmp_path / f"{kind}.gguf",
            *convert(model, lambda name, kind=kind: kind if "attn_k" in name else "Q4_0"),
        )
        assert ("are widened to bf16" in forerun("run", path, "--input", "-").stderr) == is_told


DELTA = {
    "hidden_size": 64,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_value_heads": 6,
}
DELTA |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
GEMMA_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.375, "rope_theta": 300.0},
}
# Changes to the model, and the matrices that are not in BF16.
RECENT = {
    "qwen3.5": (DELTA, {}),
    "qwen3.5-experts": (DELTA, {"ssm_alpha": "F32"}),
    "qwen3.5-alike-experts": (DELTA, {}),
    "gemma": ({"rope_parameters": GEMMA_ROPES}, {}),
    "gemma-shared": ({"hidden_size_per_layer_input": 8}, {"per_layer_token_embd": "Q8_0"}),
    "gemma-experts": ({}, {}),
    "gpt-oss": ({}, {f"ffn_{part}_exps": "MXFP4" for part in ("gate", "up", "down")}),
}


def recent(name, **others):
    changes, kinds = RECENT[name][0], RECENT[name][1] | others
    model = make_recent(name, **changes)
    return model, *convert_recent(model, lambda name: kinds.get(name.split(".")[-2], "BF16"))


@pytest.mark.parametrize("name", few_sanitized(list(RECENT)))
def test_logits_of_recent_families(build, tmp_path, device, name):
    model, metadata, tensors = recent(name)
    path = write(tmp_path / "m.gguf", metadata, tensors)
    check_logits(build, path, device, model, limit=0.03)


def test_a_shared_expert_in_another_type_widens_no_routed_expert(build, forerun, tmp_path, device):
    widths = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    model = make_recent("qwen3.5-alike-experts", **DELTA | widths)
    converted = convert_recent(model, lambda name: "Q8_0" if "_exps" in name else "BF16")
    path = write(tmp_path / "m.gguf", *converted)
    check_logits(build, path, device, model, limit=0.03)
    request = json.dumps({"prompt": [1], "max_tokens": 1}).encode()
    result = forerun("run", path, "--input", "-", "--device", device, "--draft", "none", stdin=request)
    assert result.returncode == 0 and "widened" not in result.stderr


def draft_scores(build, model, drafter):
    trees = grown_trees(build, model, drafter, "reference", CHOICES, "bf16")
    return torch.tensor([score for tree in trees for score in tree["scores"]]).log()


@pytest.mark.parametrize("name", few_sanitized(["qwen3.5-experts", "qwen3.5"]))
def test_the_mtp_layer_drafts_as_in_a_folder(build, tmp_path, name):
    model = make_recent(name, linear_value_head_dim=32, head_dim=16)
    head = QwenHead(model)
    head.save(tmp_path)
    metadata, tensors = convert_recent(model, lambda _: "BF16", head)
    ours = draft_scores(build, write(tmp_path / "m.gguf", metadata, tensors), "mtp")
    assert len(ours) > 100 and (ours - draft_scores(build, tmp_path, "mtp")).abs().max() < 0.01

    without = write(tmp_path / "without.gguf", *convert_recent(model, lambda _: "BF16"))
    own = {name: each for name, each in tensors.items() if not re.match(r"blk\.[0-3]\.", name)}
    assert torch.equal(draft_scores(build, without, write(tmp_path / "mtp-m.gguf", metadata, own)), ours)


def test_an_assistant_drafts_as_from_a_folder(build, forerun, tmp_path):
    drafter = DRAFTERS["assistant"]()
    expected = draft_scores(build, tmp_path, drafter.save(tmp_path))
    metadata, tensors = convert_assistant(drafter.model)
    path = write(
        tmp_path / "mtp-m.gguf", metadata, tensors | {"masked_embd_centroids.weight": (ZEROS, "F32")}
    )
    ours = draft_scores(build, tmp_path, path)
    assert len(ours) > 100 and (ours - expected).abs().max() < 0.001
    assert "name it in --draft" in forerun.refusal("run", path, "--input", "-")


def test_keys_of_layers_that_share_anothers_are_set_aside(build, tmp_path):
    _, metadata, tensors = recent("gemma-shared")
    expected = our_logits(build, write(tmp_path / "m.gguf", metadata, tensors), "cpu", PROMPTS[:1])
    tensors |= {
        f"blk.{module}.weight": (ZEROS, "F32") for module in ("3.attn_k", "3.attn_k_norm", "2.attn_v")
    }
    assert torch.equal(
        our_logits(build, write(tmp_path / "m.gguf", metadata, tensors), "cpu", PROMPTS[:1]), expected
    )


def test_value_heads_keep_their_codes(build, tmp_path):
    model, metadata, tensors = recent("qwen3.5", ssm_out="Q4_1", attn_qkv="Q5_0")
    path = write(tmp_path / "m.gguf", metadata, tensors)
    for module, kind in [("out_proj", "Q4_1"), ("in_proj_qkv", "Q5_0")]:
        name = f"model.layers.0.linear_attn.{module}.weight"
        values = model.state_dict()[name].numpy()
        assert_reads(build, path, f"{name} 0 {len(values)} {values.shape[1]}", values, FORMATS[kind])


@pytest.mark.parametrize(
    ("name", "changes", "others", "message"),
    few_sanitized(
        [
            ("qwen3.5", {"qwen35.ssm.inner_size": 96}, {}, "a multiple of 32 for each of 6 heads"),
            ("qwen3.5", {"qwen35.nextn_predict_layers": 2}, {}, "one less than block_count"),
            ("qwen3.5", {}, {"blk.0.ssm_a": np.ones(6)}, "blk.0.ssm_a has a value out of its range"),
            ("gemma", {"gemma4.attention.head_count_kv": [2, 1]}, {}, "above 0 for each layer"),
            ("gemma", {"gemma4.attention.sliding_window_pattern": [True] * 4}, {}, "false for the last"),
            ("gemma", {}, {"rope_freqs.weight": np.full(16, 2)}, "ones and then only huge values"),
            ("gemma", {}, {"blk.1.attn_k_b.weight": np.ones(1)}, "its metadata has no place"),
        ]
    ),
)
def test_other_forms_of_recent_families_are_refused(forerun, tmp_path, name, changes, others, message):
    _, metadata, tensors = recent(name)
    tensors |= {key: (values.astype(np.float32), "F32") for key, values in others.items()}
    assert message in forerun.refusal("inspect", write(tmp_path / "m.gguf", metadata | changes, tensors))


def gpt_4o():
    clitic = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    steps = FAMILIES["tekken"]()["pre_tokenizer"]["pretokenizers"]
    lower, upper, _, *rest = steps[0]["pattern"]["Regex"].split("|")
    pattern = "|".join([lower + clitic, upper + clitic, r"\p{N}{1,3}", *rest])
    return byte_level_family(split(pattern), ignore_merges=True)


def qwen35():
    pattern = words(r"\p{N}")["pattern"]["Regex"].replace(r"\p{L}+", r"[\p{L}\p{M}]+")
    return byte_level_family(split(pattern.replace(r"[^\s", r"[^\s\p{M}")), normalizer={"type": "NFC"})


def unnamed():
    gpt2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
    return byte_level_family(*map(split, [r"[\p{P}\$\+<=>\^~\|]+", gpt2, r"\p{N}+", "[0-9][0-9][0-9]"]))


def sentencepiece():
    """With the merges that transformers derives from SentencePiece's scores."""
    from transformers.tokenization_utils_base import generate_merges

    file = FAMILIES["llama2"]()
    metadata = tokenizer_metadata(file, None)
    scores = dict(zip(metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.scores"], strict=True))
    file["model"]["merges"] = [" ".join(pair) for pair in generate_merges(file["model"]["vocab"], scores)]
    return file


def revealing(*steps, **options):
    """Trained on whole texts, so that merges cross any cut that is left out. Some merges are then dropped,
    which leaves words that only ignore_merges reaches."""
    file = byte_level_family(texts=random_texts(1, 200), **options)
    file["pre_tokenizer"]["pretokenizers"][:0] = steps
    del file["model"]["merges"][::5]
    return file


def steps_of(family):
    return FAMILIES[family]()["pre_tokenizer"]["pretokenizers"][:-1]


def deepseek_llm():
    """The published class of letters is shortened to the ranges that the texts use."""
    letters = split("\\s?[A-Za-zµÀ-ÖØ-öø-ƺǄ-ʓΑ-ΡΣ-ϵϷ-ҁḀ-ἕ\u212a-ℭﬀ-ﬆ]+")
    newlines, _, *rest = steps_of("deepseek_coder")
    return revealing(newlines, letters, *rest)


def published(model):
    return lambda: json.loads(Path(hf_hub_download(model, "tokenizer.json")).read_bytes())


TOKENIZERS = {
    "llama-bpe": FAMILIES["llama3"],
    "tekken": FAMILIES["tekken"],
    "qwen2": FAMILIES["qwen"],
    "qwen35": qwen35,
    "gpt-4o": gpt_4o,
    "dbrx": lambda: byte_level_family(words(r"\p{N}{1,3}")),
    "default": unnamed,
    None: sentencepiece,
    "gemma4": FAMILIES["gemma"],
    "deepseek-llm": deepseek_llm,
    "deepseek-v3": lambda: revealing(*steps_of("deepseek_v3")),
    "joyai-llm": lambda: revealing(*steps_of("deepseek_v3")),
    "glm4": lambda: revealing(words(r"\p{N}{1,3}"), ignore_merges=True),
    "smaug-bpe": lambda: revealing(words(r"\p{N}{1,3}"), ignore_merges=True),
    "lfm2": lambda: revealing(words(r"\p{N}{1,3}"), post_processor=template("<s>", "A")),
    "minimax-m2": lambda: revealing(*steps_of("o200k"), normalizer={"type": "NFC"}),
    "pixtral": lambda: revealing(
        *steps_of("tekken"), post_processor=template("<s>", "A"), ignore_merges=True
    ),
    "smollm": published("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "refact": published("ibm-granite/granite-3.1-1b-a400m-instruct"),
    "gpt-2": published("openai-community/gpt2"),
}


@pytest.mark.parametrize(
    "pre",
    [pytest.param(pre, marks=[pytest.mark.full_size] * (i > 8)) for i, pre in enumerate(TOKENIZERS)],
)
def test_tokenizer(probe, tmp_path, pre):  # noqa: F811
    oracle = Tokenizer.from_str(json.dumps(TOKENIZERS[pre]()))
    file, size = json.loads(oracle.to_str()), oracle.get_vocab_size()
    metadata = {"general.architecture": "llama"} | tokenizer_metadata(file, pre, size + 3, bos_token_id=1)
    contents = [token["content"] for token in file["added_tokens"]]
    texts = ["", *FRAGMENTS, *random_texts(1, 200), *random_texts(2, 50, [*contents, " ", "a", '"\\'])]
    expected = [oracle.encode(text).ids for text in texts]
    requests = [{"encode": text, "special": True} for text in texts]
    requests += [{"decode": [*ids, size + 1], "continues": False} for ids in expected]
    own_size, *replies = probe([{"load": str(write(tmp_path / "m.gguf", metadata, {}))}, *requests])
    assert own_size == size and replies[: len(texts)] == expected
    assert ["".join(strings) for strings in replies[len(texts) :]] == oracle.decode_batch(expected)


def test_the_file_says_what_goes_around_a_text(probe, tmp_path):  # noqa: F811
    file = FAMILIES["llama2"]()
    flags = {"add_bos_token": False, "add_eos_token": True, "eos_token_id": 2, "add_space_prefix": False}
    metadata = {"general.architecture": "llama"} | tokenizer_metadata(file, None, **flags)
    path, vocabulary = write(tmp_path / "m.gguf", metadata, {}), file["model"]["vocab"]
    requests = [{"encode": "a", "special": True}, {"decode": [vocabulary["▁"]], "continues": False}]
    _, ids, strings = probe([{"load": str(path)}, *requests])
    assert ids == [vocabulary["a"], 2] and "".join(strings) == " "

    gemma = {"model": "gemma4", "merges": ["▁ a"], "bos_token_id": 1}
    write(path, metadata | {f"tokenizer.ggml.{key}": value for key, value in gemma.items()}, {})
    assert probe([{"load": str(path)}, requests[0]])[1] == [1, vocabulary["a"], 2]


def test_phi_3_drops_the_white_space_after_its_role_tokens(probe, tmp_path):  # noqa: F811
    oracle = Tokenizer.from_str(json.dumps(sentencepiece()))
    oracle.add_special_tokens(
        [AddedToken(token, rstrip=True, normalized=False) for token in ("<|user|>", "<|end|>")]
    )
    metadata = tokenizer_metadata(json.loads(oracle.to_str()), None, bos_token_id=1)
    path = write(tmp_path / "m.gguf", metadata | {"general.architecture": "phi3"}, {})
    text = "<s> <|user|>\nHello<|end|>\n<|user|>\n"
    assert probe([{"load": str(path)}, {"encode": text, "special": True}])[1] == oracle.encode(text).ids


class Twins:
    """A small model in a folder, and the metadata and tensors of a GGUF file with the same values."""

    def __init__(self, folder):
        model = make_model("llama", **SMALL).bfloat16().float()
        model.save_pretrained(folder)
        save_tokenizer(folder)
        self.folder = folder
        self.metadata, self.tensors = convert(model, lambda _: "BF16")
        self.in_q8 = convert(model, lambda _: "Q8_0")[1]
        ids = {"bos_token_id": BOS, "eos_token_id": EOS, "add_bos_token": True}
        file = json.loads((folder / "tokenizer.json").read_bytes())
        self.metadata |= tokenizer_metadata(file, "gpt-2", VOCABULARY, **ids)
        self.metadata["tokenizer.chat_template"] = TEMPLATE

    def write(self, path, metadata=(), tensors=(), **options):
        tensors = {name: tensor for name, tensor in (self.tensors | dict(tensors)).items() if tensor}
        return write(path, self.metadata | dict(metadata), tensors, **options)


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    return Twins(tmp_path_factory.mktemp("twins"))


def test_a_file_answers_as_its_folder_does(forerun, twins, tmp_path):
    requests = [CHAT | {"temperature": 0}, {"prompt": "Once", "max_tokens": 9, "temperature": 0.8, "seed": 1}]
    expected = outputs(forerun.answers(twins.folder, requests))
    for name in ("one", "split"):
        (tmp_path / name).mkdir()
    path = twins.write(tmp_path / "one/m.gguf", {"general.alignment": 256})
    (tmp_path / "one/mmproj-F16.gguf").touch()
    twins.write(tmp_path / "split/m.gguf", split_max_tensors=8, small_first_shard=True)
    (tmp_path / "blob").write_bytes(path.read_bytes().replace(b"GGUF\3", b"GGUF\2", 1))
    files = sorted(tmp_path.rglob("*"))
    for name in ("one/m.gguf", "one", "split", "split/m-00001-of-00004.gguf", "blob"):
        assert outputs(forerun.answers(tmp_path / name, requests)) == expected
    assert sorted(tmp_path.rglob("*")) == files


def test_end_tokens_templates_and_sampling_come_from_the_metadata(forerun, twins, tmp_path):
    tokens = [token.replace("[PAD260]", "<|eot_id|>") for token in twins.metadata["tokenizer.ggml.tokens"]]
    types = [3 if id == 260 else kind for id, kind in enumerate(twins.metadata["tokenizer.ggml.token_type"])]
    metadata = {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.eot_token_id": END_OF_TURN,
        "tokenizer.chat_template.tool_use": "{{ eos_token }}<|eot_id|>",
        "general.sampling.temp": 1.5,
        "general.sampling.top_k": 20,
        "general.sampling.top_p": 0.75,
        "general.sampling.min_p": 0.125,
        "general.sampling.penalty_repeat": 1.25,
    }
    path = twins.write(tmp_path / "m.gguf", metadata)
    assert f"end tokens [{EOS}, {END_OF_TURN}, 260]" in forerun("inspect", path, "--draft", "none").stdout
    seeded = CHAT | {"seed": 3}
    sampling = {"temperature": 1.5, "top_k": 20, "top_p": 0.75, "min_p": 0.125, "repetition_penalty": 1.25}
    tools = CHAT | {"tools": [{"type": "function", "function": {"name": "f"}}]}
    sampled, with_tools = outputs(forerun.answers(path, [seeded, tools]))
    spelled_out, greedy = outputs(
        forerun.answers(twins.folder, [seeded | sampling, CHAT | {"temperature": 0}])
    )
    assert sampled["token_ids"] == spelled_out["token_ids"] != greedy["token_ids"]
    assert with_tools["prompt_token_ids"] == [EOS, 260]


def test_harmony_and_gemma_end_their_turns(forerun, twins, tmp_path):
    names = ["<|call|>", "<|end|>", "<turn|>", "<|tool_response>"]
    metadata = {
        "tokenizer.ggml.tokens": twins.metadata["tokenizer.ggml.tokens"][:259] + names,
        "tokenizer.ggml.token_type": twins.metadata["tokenizer.ggml.token_type"][:259] + [3, 3, 1, 4],
    }
    report = forerun("inspect", twins.write(tmp_path / "m.gguf", metadata), "--draft", "none").stdout
    assert f"end tokens [{EOS}, 259, 261, 262]" in report


@pytest.mark.parametrize(
    "ends, others",
    [
        (["<|user|>", "<|observation|>"], ["<|assistant|>"]),  # GLM
        (["<|end|>"], ["<|user|>"]),  # Phi
        (["<|return|>", "<|call|>"], ["<|end|>"]),  # gpt-oss
        (["<end_of_turn>"], ["<start_of_turn>"]),  # Gemma 3
        (["[EOS]", "[EOT]"], ["[BOS]"]),  # Kimi
        (["[e~[", "<｜end▁of▁sentence｜>"], ["]~b]"]),  # MiniMax and DeepSeek
    ],
)
def test_other_families_end_their_turns(forerun, twins, tmp_path, ends, others):
    metadata = {
        "tokenizer.ggml.tokens": twins.metadata["tokenizer.ggml.tokens"][:259] + ends + others,
        "tokenizer.ggml.token_type": twins.metadata["tokenizer.ggml.token_type"][:259]
        + [3] * len(ends + others),
    }
    report = forerun("inspect", twins.write(tmp_path / "m.gguf", metadata), "--draft", "none").stdout
    assert f"end tokens {[EOS, *range(259, 259 + len(ends))]}" in report


@pytest.mark.parametrize("kind, ends", [(3, [EOS, END_OF_TURN]), (4, [END_OF_TURN])])
def test_only_a_control_token_spelled_as_llama_2s_eos_ends_a_turn(forerun, twins, tmp_path, kind, ends):
    types = list(twins.metadata["tokenizer.ggml.token_type"])
    types[EOS] = kind
    metadata = {"tokenizer.ggml.token_type": types, "tokenizer.ggml.eos_token_id": END_OF_TURN}
    report = forerun("inspect", twins.write(tmp_path / "m.gguf", metadata), "--draft", "none").stdout
    assert f"end tokens {ends}" in report


def test_a_file_drafts_and_is_drafted_for(forerun, twins, tmp_path, device):
    exact, rounded = twins.write(tmp_path / "a.gguf"), twins.write(tmp_path / "b.gguf", tensors=twins.in_q8)
    requests, flags = [CHAT | {"temperature": 0}], ["--device", device, "--no-lookup", "--draft-tokens", 3]
    for target, drafters in [(twins.folder, [rounded]), (rounded, [exact, twins.folder, "self"])]:
        plain = forerun.answers(target, requests, "--device", device, "--draft", "none")
        for drafter in drafters:
            drafted = forerun.answers(target, requests, "--draft", drafter, *flags)
            assert outputs(drafted) == outputs(plain) and accepted(drafted) >= 8
    first, second, *rest = twins.metadata["tokenizer.ggml.tokens"]
    other = twins.write(tmp_path / "c.gguf", {"tokenizer.ggml.tokens": [second, first, *rest]})
    assert "tokenizer differs" in forerun.refusal("run", twins.folder, "a", "--draft", other)


def test_bench_takes_a_file(forerun, twins, tmp_path):
    flags = ["--max-tokens", 2, "--max-prompts", 1, "--context", 16, "--draft", "none", "--random-weights"]
    result = forerun("bench", twins.write(tmp_path / "m.gguf"), *flags)
    assert result.returncode == 0 and "m.gguf with RANDOM WEIGHTS" in result.stdout, result.stderr


ZEROS = np.zeros(8, np.float32)
UP = "blk.1.ffn_up.weight"


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, 'architecture "mamba" is not supported in GGUF'),
        ({"llama.expert_count": 8}, {"blk.0.ffn_down.0.weight": (ZEROS, "F32")}, "a tensor for each expert"),
        ({"llama.block_count": None}, {}, "llama.block_count is missing"),
        ({"llama.block_count": 1}, {}, "blk.1.attn_k.weight, for which its metadata has no place"),
        ({"llama.attention.head_count": [4, 2]}, {}, 'head_count is ["..."], but must be a whole number'),
        ({"llama.rope.freq_base": float("nan")}, {}, 'freq_base is "nan"'),
        ({"llama.attention.causal": False}, {}, "causal is false, but must be true"),
        ({"llama.rope.dimension_count": 8}, {}, "16, the width of a key"),
        ({"llama.rope.scaling.attn_factor": 2.0}, {}, "attn_factor is 2.0, but must be 1"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "none, linear or yarn"),
        ({"tokenizer.ggml.pre": "new"}, {}, 'pre is "new", but must be one of default, gpt-2, refact'),
        ({"tokenizer.ggml.pre": None}, {}, "tokenizer.ggml.pre is missing"),
        ({"tokenizer.ggml.model": "bert"}, {}, "must be gpt2 or llama"),
        ({"tokenizer.ggml.eos_token_id": 263}, {}, "one of the 263 tokens"),
        ({"tokenizer.ggml.token_type": [1]}, {}, "as long as tokenizer.ggml.tokens"),
        ({"tokenizer.ggml.merges": [1]}, {}, "must be a list of strings"),
        ({}, {UP: None}, f"lacks the tensor {UP}"),
        ({}, {UP: (ZEROS, "F32")}, "has the shape [8], but the metadata implies [96, 64]"),
        ({}, {UP: (np.zeros(66, np.uint8), "TQ2_0")}, "only these types: F32, F16, BF16, Q4_0"),
        ({}, {UP: (np.zeros((96, 64), np.int32), "I32")}, f"{UP} is stored as I32"),
        ({}, {"rope_freqs.weight": (ZEROS, "F32")}, "a number above 0 for each frequency"),
        ({}, {"rope_freqs.weight": (ZEROS[:7], "F32")}, "must be 8 values in F32"),
        ({}, {"token_embd.weight": None}, "not an adapter"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_models_are_refused(forerun, twins, tmp_path, metadata, tensors, message):
    refusal = forerun.refusal("run", twins.write(tmp_path / "m.gguf", metadata, tensors), "a")
    assert message in refusal and "m.gguf" in refusal


def test_damaged_files_are_refused(forerun, twins, tmp_path):
    path = twins.write(tmp_path / "m.gguf")
    good = path.read_bytes()
    entry = good.index(UP.encode()) + len(UP)  # the rank, two extents, the type and the offset

    def patched(at, form, value):
        return good[:at] + struct.pack(form, value) + good[at + struct.calcsize(form) :]

    for content, message in [
        (b"", "truncated to 0 bytes, in its header; delete it and download it again"),
        (good[:3000], "truncated to 3000 bytes, in its header"),
        (good[:-100], f"truncated to {len(good) - 100} of {len(good)} bytes"),
        (b"<!DOCTYPE html>", "does not start with a GGUF header"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (patched(4, "<I", 1), "version 1, but must have 2 or 3"),
        (patched(4, ">I", 3), "big-endian"),
        (patched(8, "<Q", 2**40), f"claims {2**40} tensors"),
        (patched(16, "<Q", 2**40), f"claims {2**40} keys"),
        (patched(24, "<Q", 2**63), "bytes for a name"),
        (patched(52, "<I", 13), "general.architecture has a value of the unknown kind 13"),
        (patched(56, "<Q", 2**64 - 1), "its header claims more than"),
        (good.replace(b"ggml.eos_token_id", b"ggml.bos_token_id"), "bos_token_id twice"),
        (good.replace(UP.encode(), b"blk.0.ffn_up.weight"), "blk.0.ffn_up.weight twice"),
        (patched(entry, "<I", 5), "claims 5 dimensions"),
        (patched(entry + 4, "<Q", 2**62), "is empty or overflows"),
        (patched(entry + 20, "<I", 12), "not whole blocks of Q4_K"),
        (patched(entry + 20, "<I", 99), "unknown type 99"),
        (patched(entry + 24, "<Q", 4), "with an alignment of 32"),
        (patched(entry + 24, "<Q", 32), "overlaps another"),
    ]:
        path.write_bytes(content)
        assert message in forerun.refusal("run", path, "a")


def test_parts_must_belong_together(forerun, twins, tmp_path):
    twins.write(tmp_path / "m.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    assert f"not the first part; name {first}" in forerun.refusal("run", second, "a")
    third.write_bytes(second.read_bytes())
    assert "does not continue" in forerun.refusal("run", first, "a")
    third.unlink()
    assert f"{third} is missing" in forerun.refusal("run", first, "a")
    assert "give them their names back" in forerun.refusal("run", first.rename(tmp_path / "m.gguf"), "a")
    assert f"name one of these files: {first.name}, m.gguf" in forerun.refusal("run", tmp_path, "a")


@pytest.mark.full_size
def test_a_real_model(build, forerun, smol, tmp_path, device):
    model = AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32)
    metadata, tensors = convert(model, lambda _: "Q8_0")
    file = json.loads((smol / "tokenizer.json").read_bytes())
    metadata |= tokenizer_metadata(file, "smollm", bos_token_id=1, eos_token_id=2)
    config = json.loads((smol / "tokenizer_config.json").read_bytes())
    metadata["tokenizer.chat_template"] = config["chat_template"]
    path = write(tmp_path / "m.gguf", metadata, tensors)
    requests = [{"messages": [{"role": "user", "content": EDIT}], "max_tokens": 30, "temperature": 0}]
    [answer] = forerun.answers(path, requests, "--device", device, "--draft", "none")
    drafted = forerun.answers(smol, requests, "--draft", path, "--no-lookup", "--draft-tokens", 3)
    assert accepted(drafted) >= 18 and answer["prompt_token_ids"] == drafted[0]["prompt_token_ids"]
    assert "met on Tuesday to discuss the budget" in answer["text"]
    if device == "cpu":
        peak = forerun.peak_memory(
            "run", path, "Hi", "--max-tokens", 4, "--draft", "none", "--device", "cpu", "--threads", 2
        )
        assert 0.9 < peak / path.stat().st_size < 1.3

    prompt, tokens = answer["prompt_token_ids"], answer["token_ids"]
    ours = our_logits(build, path, device, [prompt + tokens[:count] for count in range(len(tokens))])
    chosen = ours.double().log_softmax(-1)[range(len(tokens)), tokens]
    assert answer["logprobs"] == pytest.approx(chosen.tolist(), abs=1e-4)

    @torch.no_grad()
    def logits():
        return model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]

    exact = logits()
    round_activations(model, 32)
    assert_close(ours, exact, logits(), 1.5, 0.1 / 1.5)
