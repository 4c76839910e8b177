"""Each vision family against `transformers`, and its bits under drafters, batches, chunks and caches."""

import functools
import json

import pytest
import torch
from command import accepted, few_sanitized, outputs
from expert_models import edit_tensors
from plain_block import Block
from plain_eagle import Eagle
from test_family_drafters import Assistant, QwenHead
from test_ranks import Ranks
from tiny_models import copy_model, edit_json
from vision_models import VISION_FAMILIES, VisionOracle, picture, request, save_vision_model, turn

SHAPES = [(60, 90), (300, 41), (130, 130), (1, 17), (5, 590), (104, 136)]
CASES = [(picture(seed, *shape), "What is it?") for seed, shape in enumerate(SHAPES)]
CASES += [("Compare\n", picture(10), "\nwith ", picture(11, 90, 40), picture(10)), ("No picture.",)]
PLAIN = ["--draft", "none", "--max-batch", 1, "--no-prefix-cache"]


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return functools.cache(lambda name: save_vision_model(tmp_path_factory.mktemp(name), name))


def requests_of(folder, **changes):
    return [request(folder, turn(*parts), **changes) for parts in CASES]


@pytest.mark.parametrize("name", few_sanitized(list(VISION_FAMILIES)))
def test_answers_match_transformers_and_no_schedule_changes_a_bit(forerun, model_of, device, name):
    folder = model_of(name)
    requests = requests_of(folder)
    plain = forerun.answers(folder, requests, "--device", device, *PLAIN)
    VisionOracle(folder, name).check(CASES, plain)
    drafting = ["--draft", "self", "--no-lookup", "--draft-tokens", 4]
    for flags in (
        ["--prefill-chunk", 5],
        ["--max-batch", 3],
        [*drafting, "--kv-cache-tokens", 400, "--prefill-chunk", 23],
    ):
        changed = forerun.answers(folder, requests * 2, "--device", device, *flags)
        assert outputs(changed) == outputs(plain * 2), flags
    assert accepted(changed) > 100


@pytest.mark.full_size
@pytest.mark.parametrize("name", ["qwen3-vl", "mistral3"])
def test_a_tile_of_several_chunks_and_rounds_matches_transformers(forerun, model_of, device, tmp_path, name):
    """A tower's chunk has 512 patches on a CPU, and 8,192 on a GPU. Each such chunk adds a round."""
    height, width = (250, 330) if device == "cpu" else (720, 880)
    folder = copy_model(model_of(name), tmp_path)
    size = (
        {"longest_edge": 2 * height * width, "shortest_edge": 1} if "qwen" in name else {"longest_edge": 900}
    )
    edit_json(folder / "preprocessor_config.json", size=size)
    config = json.loads((folder / "config.json").read_text())
    edit_json(folder / "config.json", text_config=config["text_config"] | {"max_position_embeddings": 4096})
    cases = [(picture(1, height, width), "?"), *CASES[:2]]
    requests = [request(folder, turn(*parts)) for parts in cases]
    answers = forerun.answers(folder, requests, "--device", device)
    VisionOracle(folder, name).check(cases, answers)
    alone = forerun.answers(folder, requests, "--device", device, *PLAIN)
    assert outputs(alone) == outputs(answers)
    if device == "cpu":
        ranks = Ranks(forerun, "--dp 2" if "qwen" in name else "--tp 2").answers(folder, requests)
        VisionOracle(folder, name).check(cases, ranks)


def test_self_drafts_at_the_positions_of_m_rope(forerun, model_of, device):
    """A copy in bf16 is never wrong, unless it puts the tokens after an image elsewhere than the model."""
    folder = model_of("qwen3-vl")
    flags = ["--draft", "self", "--draft-quant", "none", "--no-lookup", "--tree", "[[0], [0, 0], [0, 0, 0]]"]
    requests = requests_of(folder, temperature=0, max_tokens=25, logit_bias={})
    assert accepted(forerun.answers(folder, requests, "--device", device, *flags)) == 18 * len(CASES)


def text_model_of(folder, name):
    """The language model, with the attributes that the drafters' plain twins read."""
    model = VisionOracle(folder, name).exact
    model.model, model.config = model.model.language_model, model.config.text_config
    return model.requires_grad_(False)


def save_drafter(kind, folder, name, other):
    target = text_model_of(folder, name)
    if kind == "eagle":
        return (
            Eagle(aux_layers=(0, 1, 2), reduced=False)
            .draw(target, [])
            .save(folder / "drafter", "speculators")
        )
    if kind == "dspark":
        block = Block(markov="vanilla", aux_layers=(1, 2))
        return block.draw(target, []).save(folder / "drafter")
    if kind == "mtp":
        head = {"mtp." + key: values.bfloat16() for key, values in QwenHead(target).state_dict().items()}
        edit_tensors(folder, lambda own: own | head)
        return "mtp"
    if kind == "assistant":
        Assistant(target).model.bfloat16().save_pretrained(folder / "drafter")
        return folder / "drafter"
    return other


@pytest.mark.parametrize(
    ("kind", "name"),
    few_sanitized(
        [
            ("eagle", "qwen3-vl"),
            ("dspark", "mistral3"),
            ("mtp", "qwen3.5"),
            ("assistant", "gemma4"),
            ("smaller", "gemma3"),
        ]
    ),
)
def test_every_drafter_works_with_images(forerun, model_of, device, tmp_path, kind, name):
    folder = copy_model(model_of(name), tmp_path)
    drafter = save_drafter(kind, folder, name, model_of("mistral3"))
    requests = requests_of(
        folder, temperature=2
    )  # a drafter shares the noise, so random drafts are often right
    flags = ["--draft", drafter, "--no-lookup", "--draft-tokens", 30, "--prefill-chunk", 37, "--max-batch", 3]
    answers = forerun.answers(folder, requests * 2, "--device", device, *flags)
    assert outputs(answers) == outputs(forerun.answers(folder, requests, "--device", device, *PLAIN) * 2)
    assert accepted(answers) > 20


@pytest.mark.full_size
@pytest.mark.parametrize(
    ("name", "layout"),
    [("smolvlm", "--dp 2"), ("qwen3.5", "--tp 2"), ("qwen3-vl", "--cp 2"), ("gemma3", "--cp 2")],
)
def test_ranks_read_images(forerun, model_of, name, layout):
    folder = model_of(name)
    answers = Ranks(forerun, layout).answers(folder, requests_of(folder), "--prefill-chunk", 100)
    VisionOracle(folder, name).check(CASES, answers)


def test_experts_are_read_in_either_orientation(forerun, model_of, tmp_path):
    """Qwen3-VL was published with each expert's matrices transposed."""
    folder = model_of("qwen3-vl-experts")
    flipped = copy_model(folder, tmp_path)
    edit_tensors(
        flipped,
        lambda own: {key: each.mT.contiguous() if "experts" in key else each for key, each in own.items()},
    )
    requests = requests_of(folder)[:1]
    assert outputs(forerun.answers(flipped, requests)) == outputs(forerun.answers(folder, requests))


def test_stacked_experts_in_fp8_give_the_bits_of_separate_ones(forerun, device, tmp_path, monkeypatch):
    wide = VISION_FAMILIES["qwen3-vl-experts"].changed(
        text={"hidden_size": 160, "moe_intermediate_size": 256}
    )
    monkeypatch.setitem(VISION_FAMILIES, "wide", wide.changed(vision={"out_hidden_size": 160}))
    (folder := tmp_path / "bf16").mkdir()
    save_vision_model(folder, "wide")

    def quantise(tensors, layout):
        torch.manual_seed(0)
        for name in sorted(key for key in tensors if ".experts." in key):
            codes = (100 * tensors.pop(name)).to(torch.float8_e4m3fn)
            scales = (1 + torch.rand(len(codes), *(-(-size // 128) for size in codes.shape[1:]))) / 150
            for suffix, values in [("", codes), ("_scale_inv", scales)]:
                if layout == "separate":
                    tensors |= {key + suffix: each for key, each in split_experts(name, values)}
                else:
                    tensors[name + suffix] = values.mT if layout == "transposed" else values
        return tensors

    def split_experts(name, values):
        module, kind = name.rsplit(".", 1)
        parts = ["gate", "up"] if kind == "gate_up_proj" else ["down"]
        for expert, matrix in enumerate(values):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                yield f"{module}.{expert}.{part}_proj.weight", rows

    results = []
    for layout in ("separate", "stacked", "transposed"):
        own = copy_model(folder, tmp_path, quantization_config={"quant_method": "fp8"})
        edit_tensors(own, functools.partial(quantise, layout=layout))
        results.append(outputs(forerun.answers(own, requests_of(own)[:1], "--device", device)))
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize(
    ("name", "tokens", "settings"),
    [
        ("smolvlm", 45, {"size": {"longest_edge": 96}}),
        ("qwen3-vl", 12, {"size": {"shortest_edge": 1024, "longest_edge": 12 * 16 * 16}}),
        ("gemma4-unified", 79, {"max_soft_tokens": 70}),
        ("mistral3", 17, {"size": {"longest_edge": 64}}),
    ],
)
def test_a_flag_limits_a_pictures_tokens(forerun, model_of, tmp_path, name, tokens, settings):
    folder = copy_model(model_of(name), tmp_path)
    requests = [request(folder, turn(picture(1, 200, 200)))]
    edit_json(folder / "preprocessor_config.json", max_soft_tokens=280)
    limited = forerun.answers(folder, requests, "--image-max-tokens", tokens)
    edit_json(folder / "preprocessor_config.json", **settings)
    assert outputs(limited) == outputs(forerun.answers(folder, requests))


def test_what_a_family_cannot_read_is_named(forerun, model_of):
    folder = model_of("qwen3-vl")
    [thin] = forerun.answers(folder, [request(folder, turn(picture(1, 2, 700)))])
    assert "over 200 times as long as wide" in str(thin["error"])


def test_a_typed_marker_gets_no_margin(forerun, model_of):
    folder = model_of("gemma3")
    [answer] = forerun.answers(
        folder, [request(folder, turn("<start_of_image>", picture(1), "<start_of_image>"))]
    )
    tokenizer = VisionOracle(folder, "gemma3").processor.tokenizer
    image = f"\n\n<start_of_image>{'<image_soft_token>' * 36}<end_of_image>\n\n"
    assert f": <start_of_image>{image}<start_of_image><end>" in tokenizer.decode(answer["prompt_token_ids"])
    assert answer["prompt_token_ids"].count(tokenizer.boi_token_id) == 1
