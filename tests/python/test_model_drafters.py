"""Whole models as drafters: a smaller one, and a 4-bit copy of the target."""

import copy
import math
import os
import re
from collections import Counter

import pytest
import torch
from command import accepted, few_sanitized, outputs
from test_block import BF16_ERRORS, INT8_ERRORS
from test_eagle import MIXED_REQUESTS, REQUESTS, grown_trees, target  # noqa: F401
from tiny_models import VOCABULARY, copy_model, make_model, save_tokenizer
from torch.nn import functional

CHOICES = [[0], [1], [0, 0], [0, 1], [1, 0], [0, 0, 0], [1, 0, 0]]


def in_four_bits(weight):
    """Forerun's int4: groups of 64 get min-max codes, whose scale and offset are refitted twice."""
    x = functional.pad(weight, (0, -weight.shape[1] % 64)).reshape(-1, 64)
    low = x.amin(1, keepdim=True)
    step = (x.amax(1, keepdim=True) - low) / 15

    def codes():
        return ((x - low) * (1 / step)).clamp(0, 15).round()

    for _ in range(2):
        q = codes()
        centred = q - q.mean(1, keepdim=True)
        step = (centred * x).sum(1, keepdim=True) / centred.square().sum(1, keepdim=True)
        low = (x - step * q).mean(1, keepdim=True)
    low, step = low.bfloat16().float(), step.bfloat16().float()
    return (low + step * codes()).reshape(len(weight), -1)[:, : weight.shape[1]]


def assert_scores(trees, logits_after, mean, largest):
    """`logits_after(context, path)` returns the drafter's logits. A path starts with the root."""
    errors, depths = [], Counter()
    for tree in trees:
        paths, chances = [tree["text"][-1:]], {}
        for token, parent, score in list(zip(tree["tokens"], tree["parents"], tree["scores"], strict=True))[
            1:
        ]:
            if parent not in chances:
                chances[parent] = logits_after(tree["text"][:-1], paths[parent]).softmax(-1)
            errors.append(abs(math.log(score / tree["scores"][parent] / chances[parent][token])))
            depths[len(paths[parent])] += 1
            paths.append([*paths[parent], token])
    assert sum(errors) / len(errors) < mean and max(errors) < largest
    assert min(depths[1], depths[2], depths[3]) > 10


def test_self_runs_four_bit_weights_on_the_targets_cache(build, target, device):  # noqa: F811
    folder, model, _ = target
    rounded = copy.deepcopy(model)
    for module in rounded.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = in_four_bits(module.weight)

    def logits_after(context, path):
        cache = model(torch.tensor([context]), use_cache=True).past_key_values
        return rounded(torch.tensor([path]), past_key_values=cache).logits[0, -1]

    for backend in (device, "reference"):
        errors = INT8_ERRORS if backend == "cpu" else BF16_ERRORS  # the CPU rounds the activations too
        assert_scores(grown_trees(build, folder, "self", backend, CHOICES)[::3], logits_after, *errors)


@pytest.mark.parametrize("padding", few_sanitized([0, 9, -4]))
def test_a_smaller_model_drafts_as_transformers_runs_it(build, target, tmp_path, device, padding):  # noqa: F811
    """Models with one tokenizer may pad their tables to different sizes."""
    folder = copy_model(target[0], tmp_path)
    small = make_model("qwen2", vocab_size=VOCABULARY + padding).bfloat16()
    small.save_pretrained(tmp_path / "small")
    for path in (folder, tmp_path / "small"):
        save_tokenizer(path)
    small = small.float().requires_grad_(False)
    table = functional.pad(small.model.embed_tokens.weight, (0, 0, 0, -padding))

    def logits_after(context, path):
        logits = small(inputs_embeds=table[None, context + path]).logits[0, -1]
        return functional.pad(logits, (0, -padding), value=-math.inf)

    for backend in (device, "reference"):
        trees = grown_trees(build, folder, tmp_path / "small", backend, CHOICES, "bf16")
        assert_scores(trees[::6], logits_after, *BF16_ERRORS)


def test_output_is_that_of_plain_decoding(forerun, target, device):  # noqa: F811
    folder = target[0]
    limit = ["--device", device, "--max-model-len", 96]
    plain = forerun.answers(folder, MIXED_REQUESTS, *limit, "--draft", "none")
    for drafter in ("self", folder):
        flags = ["--draft-tokens", 7, "--kv-cache-tokens", 160, "--prefill-chunk", 5, "--no-lookup"]
        answers = forerun.answers(folder, MIXED_REQUESTS, *limit, "--draft", drafter, *flags)
        assert outputs(answers) == outputs(plain)
        assert accepted(answers) > 120
        assert outputs(forerun.answers(folder, MIXED_REQUESTS, *limit, "--draft", drafter)) == outputs(plain)


def test_a_request_caps_its_drafts_or_refuses_them(forerun, target):  # noqa: F811
    fields = [{}, {"draft_tokens": 1}, {"speculative": False}, {"draft_tokens": 64}, {"speculative": "no"}]
    flags = ["--draft", "self", "--draft-tokens", 7]
    free, one, off, many, text = forerun.answers(target[0], [REQUESTS[1] | f for f in fields], *flags)
    assert outputs([one, off]) == outputs([free, free])
    assert len(free["stats"]["accepted_by_depth"]) > 1 and off["stats"]["drafted"] == 0
    assert sum(free["stats"]["accepted_by_depth"]) == free["stats"]["accepted"]
    assert 0 < one["stats"]["drafted"] < one["stats"]["rounds"]
    assert one["stats"]["drafted_by_depth"] == one["stats"]["proposed_by_depth"] == [one["stats"]["proposed"]]
    assert "from 0 to 63" in many["error"] and "speculative" in text["error"]


def test_a_drafter_window_hides_older_tokens(forerun, target):  # noqa: F811
    flags = ["--draft", target[0], "--draft-tokens", 3, "--no-lookup", "--draft-window"]
    wide, narrow = (forerun.answers(target[0], REQUESTS, *flags, window) for window in (200, 2))
    assert outputs(wide) == outputs(narrow) and accepted(wide) > 1.2 * accepted(narrow)


def test_a_model_with_other_tokens_is_refused(forerun, target, tmp_path):  # noqa: F811
    make_model("llama", vocab_size=VOCABULARY + 1).save_pretrained(tmp_path)
    assert "no tokenizer.json shows" in forerun.refusal("run", target[0], "--input", "-", "--draft", tmp_path)
    save_tokenizer(tmp_path)  # the target has none to compare it with
    assert "no tokenizer.json shows" in forerun.refusal("run", target[0], "--input", "-", "--draft", tmp_path)


@pytest.mark.full_size
def test_auto_takes_a_copy_of_a_model_without_a_trained_drafter(forerun, build, real_model, tmp_path):
    """A command outside the build folder finds no shipped drafter."""
    alone = type(forerun)(tmp_path / "forerun")
    alone.path.write_bytes((build / "forerun").read_bytes())
    alone.path.chmod(0o755)
    flags = ["Why is the sky blue?", "--max-tokens", 32, "--device", "cpu", "--draft-tokens", 3]
    result = alone(
        "run", real_model("360M"), *flags, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path / "none")}
    )
    assert "drafting with a 4-bit copy" in result.stderr and "drafter: self+lookup" in result.stderr
    assert float(re.search(r"([0-9.]+) tokens per round", result.stderr)[1]) > 2
