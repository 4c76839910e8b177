"""EAGLE drafters in the engine. The verifier hides a drafter's bugs, so these tests check the drafts."""

import json
import math
import os
import random
import subprocess
from collections import Counter

import pytest
import torch
from command import accepted, few_sanitized, outputs
from plain_eagle import Eagle
from safetensors.torch import load_file, save_file
from tiny_models import VOCABULARY, copy_model, make_model, save_tokenizer

PROMPTS = [random.Random(n).choices(range(VOCABULARY), k=n) for n in (1, 30, 11, 2, 45)]
REQUESTS = [{"prompt": prompt, "temperature": 0, "max_tokens": 24, "ignore_eos": True} for prompt in PROMPTS]
# Greedy, sampled, and one whose last drafts reach past the context.
MIXED_REQUESTS = [
    *REQUESTS,
    *(request | {"temperature": 0.6, "seed": 3} for request in REQUESTS),
    REQUESTS[1] | {"max_tokens": None},
]

CHOICES = [[0, 0], [0], [1], [2], [0, 1], [2, 0], [0, 0, 0], [2, 0, 0]]

EAGLE_1 = {"version": 1, "aux_layers": (), "own_head": False, "reduced": False, "own_embedding": True}
DRAFTERS = {
    "original": ("original", Eagle(aux_layers=(2, 3, 4))),
    "angelslim": ("angelslim", Eagle(aux_layers=(2, 3, 4), biases=True, stretch=3.0)),
    "original-v1": ("original", Eagle(**EAGLE_1, layers=2)),
    "specforge-narrow": ("specforge", Eagle(hidden=36, own_embedding=True, aux_layers=(1, 3, 6))),
    "specforge-last-state": ("specforge", Eagle(aux_layers=())),
    "deepspec": ("deepspec", Eagle(aux_layers=(0, 2, 3, 5, 6), head_norms=True, reduced=False)),
    "speculators-3.1": ("speculators", Eagle(flags={"fc_norm": True, "norm_output": True}, own_head=False)),
    "p-eagle": ("speculators", Eagle(parallel=True, layers=2, own_embedding=True, flags={"fc_norm": True})),
    "speculators-window": (
        "speculators",
        Eagle(
            aux_layers=(0, 3, 7),
            layers=2,
            window=6,
            flags={"norm_before_fc": True, "norm_before_residual": True},
        ),
    ),
}


@pytest.fixture(scope="module")
def target(forerun, tmp_path_factory):
    """The target's folder, its model, and its most frequent tokens, for a drafter's reduced vocabulary."""
    folder = tmp_path_factory.mktemp("target")
    model = make_model("llama", num_hidden_layers=7).bfloat16()
    model.lm_head.weight.data[12:] *= 0.125
    for layer in model.model.layers:  # seven layers of sharp attention would amplify rounding
        layer.self_attn.q_proj.weight.data *= 0.25
    model.save_pretrained(folder)
    said = Counter(token for answer in forerun.answers(folder, REQUESTS) for token in answer["token_ids"])
    return folder, model.float().requires_grad_(False), [token for token, _ in said.most_common(8)]


def grown_trees(build, target, drafter, device, choices=(), *flags):
    text = "".join(" ".join(map(str, prompt)) + "\n" for prompt in PROMPTS)
    command = [build / "draft_probe", target, drafter, device, json.dumps(choices), *flags]
    result = subprocess.run(command, input=text, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.parametrize("name", few_sanitized(DRAFTERS))
def test_draft_probabilities_at_every_depth(build, target, tmp_path, device, name):
    folder, model, favourites = target
    dialect, eagle = DRAFTERS[name]
    drafter = eagle.draw(model, favourites).save(tmp_path / "drafter", dialect)
    errors, depths = [], Counter()
    for backend in (device, "reference"):
        for tree in grown_trees(build, folder, drafter, backend)[::4]:
            texts, ran = {0: tree["text"]}, {}
            for node, (token, parent) in list(enumerate(zip(tree["tokens"], tree["parents"], strict=True)))[
                1:
            ]:
                if parent not in ran:
                    states = ran[tree["parents"][parent]][1] if parent else eagle.states(tree["text"])
                    ran[parent] = eagle.step(texts[parent], states, len(texts[parent]) - len(texts[0]))
                texts[node] = [*texts[parent], token]
                errors.append(
                    abs(math.log(tree["scores"][node] / tree["scores"][parent] / ran[parent][0][token]))
                )
                depths[len(texts[node]) - len(texts[0])] += 1
            assert ran[0][0][tree["tokens"][1]] > 0.8 * ran[0][0].max()
    # Rounding to bf16 moves a log-probability by hundredths, and any fault by about 1.
    assert sum(errors) / len(errors) < 0.03 and max(errors) < 0.3
    assert depths[1] > 100 and depths[2] > 30 and (depths[3] > 10 or not eagle.reduced)


def test_a_static_tree_has_the_ranks_of_its_choices(build, target, tmp_path, device):
    folder, model, favourites = target
    drafter = Eagle(own_head=False).draw(model, favourites).save(tmp_path / "drafter", "speculators")
    shapes = Counter()
    for tree in grown_trees(build, folder, drafter, device, CHOICES):
        paths, children = [()], Counter()
        for parent in tree["parents"][1:]:  # nodes are sorted by score, so siblings are in rank order
            paths.append((*paths[parent], children[parent]))
            children[parent] += 1
        shapes[frozenset(paths[1:])] += 1
    whole = frozenset(map(tuple, CHOICES))
    assert all(shape <= whole for shape in shapes) and shapes.most_common(1)[0][0] == whole


def test_a_request_brings_its_own_tree(forerun, target, tmp_path):
    folder, model, favourites = target
    drafter = Eagle().draw(model, favourites).save(tmp_path / "drafter", "speculators")
    trees = [[[0]], CHOICES, [[0, 0]], [[0], [2]], [[0], [0]], [[0] * n for n in range(1, 18)], [0]]
    one, own, *bad = forerun.answers(
        folder, [REQUESTS[1] | {"eagle_choices": t} for t in trees], "--draft", drafter
    )
    assert one["stats"]["rounds"] - 2 <= one["stats"]["drafted"] < one["stats"]["rounds"]
    assert 4 * own["stats"]["rounds"] < own["stats"]["drafted"] < 8 * own["stats"]["rounds"]
    causes = [
        "without its parent",
        "where rank 1 belongs",
        "where rank 1 belongs",
        "too large",
        "list of lists",
    ]
    assert all(cause in answer["error"] for cause, answer in zip(causes, bad, strict=True))
    assert "needs a trained drafter" in forerun.refusal("run", folder, "--input", "-", "--tree", "[[0]]")


def test_output_is_that_of_plain_decoding(forerun, target, tmp_path, device):
    folder, model, favourites = target
    drafter = Eagle().draw(model, favourites).save(tmp_path / "drafter", "speculators")
    limit = ["--device", device, "--max-model-len", 96]
    plain = forerun.answers(folder, MIXED_REQUESTS, *limit, "--draft", "none")
    for flags in (
        ["--draft-tokens", 15, "--max-batch", 1],
        ["--tree", json.dumps(CHOICES)],
        ["--draft-tokens", 1, "--no-lookup"],
        ["--draft-tokens", 63, "--prefill-chunk", 5, "--threads", 3],
        ["--draft-tokens", 12, "--kv-cache-tokens", 128, "--no-lookup"],
    ):
        answers = forerun.answers(folder, MIXED_REQUESTS, *limit, "--draft", drafter, *flags)
        assert outputs(answers) == outputs(plain)
        assert accepted(answers) > 10
    controlled = forerun.answers(folder, MIXED_REQUESTS, *limit, "--draft", drafter, "--max-batch", 1)
    assert outputs(controlled) == outputs(plain)


@pytest.mark.parametrize("name", ["original-v1", "p-eagle"])
def test_other_methods_leave_the_output_too(forerun, target, tmp_path, device, name):
    folder, model, favourites = target
    dialect, eagle = DRAFTERS[name]
    drafter = eagle.draw(model, favourites).save(tmp_path / "drafter", dialect)
    limit = ["--device", device, "--max-model-len", 96]
    answers = forerun.answers(folder, MIXED_REQUESTS, *limit, "--draft", drafter, "--draft-tokens", 15)
    assert outputs(answers) == outputs(forerun.answers(folder, MIXED_REQUESTS, *limit, "--draft", "none"))
    assert accepted(answers) > 10


def test_thousands_of_requests_draft_together(forerun, target, tmp_path, device):
    folder, model, favourites = target
    drafter = Eagle().draw(model, favourites).save(tmp_path / "drafter", "speculators")
    requests = [REQUESTS[0] | {"prompt": [i % 256], "max_tokens": 4} for i in range(2048)]
    flags = ["--device", device, "--max-batch", 2048, "--prefill-chunk", 2048, "--max-model-len", 16]
    answers = forerun.answers(folder, requests, *flags, "--draft", drafter, "--draft-tokens", 1)
    assert outputs(answers) == outputs(forerun.answers(folder, requests[:256], *flags, "--draft", "none")) * 8
    assert accepted(answers) > 100


@pytest.mark.full_size
def test_a_drafter_that_is_never_right_is_reported(forerun, target, tmp_path):
    folder, model, _ = target
    requests = (REQUESTS[0] | {"prompt": [first, 5], "max_tokens": 250} for first in range(16))
    lines = "".join(json.dumps(request) + "\n" for request in requests).encode()
    never_right = Eagle().draw(model, range(200, 204)).save(tmp_path / "drafter", "speculators")
    for drafter, reported in (("self", False), (never_right, True)):
        for flags in (["--draft-tokens", 8, "--no-lookup"], ["--draft-tokens", 8], []):
            result = forerun("run", folder, "--input", "-", "--draft", drafter, *flags, stdin=lines)
            assert ("`forerun inspect` checks the drafter" in result.stderr) == reported, flags


@pytest.mark.full_size
def test_the_shipped_drafter_on_other_layers_is_reported(forerun, build, real_model, tmp_path):
    shipped = build / "drafters/SmolLM2-360M-Instruct"
    miswired = copy_model(shipped, tmp_path, eagle_aux_hidden_state_layer_ids=[0, 1, 2])
    flags = ["--no-lookup", "--draft-tokens", 3, "--max-tokens", 90]
    for drafter in (shipped, miswired):
        result = forerun("run", real_model("360M"), "Explain how tides work.", "--draft", drafter, *flags)
        assert ("`forerun inspect` checks the drafter" in result.stderr) == (drafter == miswired), (
            result.stderr
        )


def test_defaults_and_an_unused_drafter_get_notes(forerun, target, tmp_path):
    folder, model, favourites = target
    drafter = Eagle(flags={"fc_norm": True}).draw(model, favourites).save(tmp_path / "drafter", "speculators")
    command = ["run", folder, "--input", "-", "--draft", drafter]
    defaults = "defaults: norm_before_fc false, norm_before_residual false, norm_output false\n"
    assert defaults in forerun(*command).stderr
    assert f"--draft {drafter} is not used" in forerun(*command, "--draft-tokens", 0).stderr


def test_a_drafter_that_does_not_fit_is_refused(forerun, target, tmp_path):
    folder, model, favourites = target
    good = Eagle().draw(model, favourites).save(tmp_path / "drafter", "speculators")

    def refusal(change=lambda tensors: None, **config):
        drafter = copy_model(good, tmp_path, **config)
        tensors = load_file(drafter / "model.safetensors")
        change(tensors)
        save_file(tensors, drafter / "model.safetensors")
        return forerun.refusal("run", folder, "--input", "-", "--draft", drafter)

    assert "lack norm.weight" in refusal(lambda t: t.pop("norm.weight"))
    assert "have input_norm.weight" in refusal(lambda t: t.update({"input_norm.weight": torch.ones(144)}))
    assert "lack fc_norm.0.weight" in refusal(fc_norm=True)
    assert "fc.weight has the shape [48, 144]" in refusal(eagle_aux_hidden_state_layer_ids=[1, 2])
    assert "from 0 to 7" in refusal(eagle_aux_hidden_state_layer_ids=[1, 2, 8])
    assert "leads outside the model's 263 tokens" in refusal(lambda t: t["d2t"].add_(260))
    assert "target_hidden_size is 64" in refusal(target_hidden_size=64)
    assert 'speculators_model_type is "medusa"' in refusal(speculators_model_type="medusa")
    assert "mask_token_id is missing" in refusal(speculators_model_type="peagle")
    assert "lack embed_tokens.weight" in refusal(speculators_model_type="peagle", mask_token_id=1)
    assert "the weights lack d2t" in refusal(lambda t: t.pop("d2t"), draft_vocab_size=8)
    layer = json.loads((good / "config.json").read_text())["transformer_layer_config"]
    assert "lack layers.0.self_attn.q_norm" in refusal(
        transformer_layer_config=layer | {"model_type": "qwen3"}
    )
    assert "has 32000 tokens and the model 263" in refusal(
        transformer_layer_config=layer | {"vocab_size": 32000}
    )
    assert "update Forerun" in refusal(forerun={"format": 2})
    assert "not those of an EAGLE, DFlash or DSpark" in refusal(
        lambda t: t.clear(), speculators_model_type=None
    )
    good = Eagle(**EAGLE_1).draw(model, favourites).save(tmp_path / "version-1", "original")
    assert "lack fc.bias" in refusal(lambda t: t.pop("fc.bias"), bias=True)
    assert "have fc.bias" in refusal(bias=False)


def test_a_drafter_with_another_tokenizer_is_refused(forerun, target, tmp_path):
    folder, model, favourites = target
    folder = copy_model(folder, tmp_path)
    drafter = Eagle().draw(model, favourites).save(tmp_path / "drafter", "speculators")
    save_tokenizer(folder)
    save_tokenizer(drafter)
    assert forerun.answers(folder, [{"prompt": [1], "max_tokens": 1}], "--draft", drafter)[0]["token_ids"]
    path = drafter / "tokenizer.json"
    path.write_text(path.read_text().replace('"B"', '"other"'))
    assert 'first at token 33, which is "other" and not "B"' in forerun.refusal(
        "run", folder, "a", "--draft", drafter
    )


QUESTIONS = [
    "Explain how vaccines train the immune system.",
    "Write a Python function that merges two sorted lists.",
    "Give me five tips for a job interview.",
    "A shirt costs $25 and is 20% off. What do three shirts cost?",
]


@pytest.mark.full_size
@pytest.mark.parametrize(("temperature", "least"), [(0, 2.6), (0.7, 2.2)])
def test_the_shipped_drafter_is_found_and_keeps_its_acceptance(
    forerun, real_model, tmp_path, device, temperature, least
):
    settings = {"max_tokens": 48, "temperature": temperature, "seed": 0}
    lines = "".join(
        json.dumps({"messages": [{"role": "user", "content": q}]} | settings) + "\n" for q in QUESTIONS
    )
    flags = ["--input", "-", "--device", device, "--draft-tokens", 15, "--no-lookup"]
    flags += ["--max-batch", len(QUESTIONS)]  # the default's KV would fill a GPU that other tests use too
    without_own = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    result = forerun("run", real_model("360M"), *flags, stdin=lines.encode(), env=without_own)
    assert "drafter: eagle3 " in result.stderr
    stats = [json.loads(line)["stats"] for line in result.stdout.splitlines()]
    assert 1 + sum(s["accepted"] for s in stats) / sum(s["rounds"] - 1 for s in stats) > least


@pytest.mark.full_size
def test_inspect_finds_a_miswired_drafter(forerun, build, real_model, tmp_path):
    shipped = build / "drafters/SmolLM2-360M-Instruct"
    flag = not json.loads((shipped / "config.json").read_text())["norm_before_residual"]
    drafter = copy_model(shipped, tmp_path, norm_before_residual=flag)
    report = forerun("inspect", real_model("360M"), "--draft", drafter).stdout
    assert "drafter: weights" in report and "acceptance at depths 1 to 4" in report
    assert report.endswith(
        f"looks mis-wired. It does better with norm_before_residual {str(not flag).lower()}.\n"
    )


@pytest.mark.full_size
def test_inspect_finds_shifted_aux_layers_and_tries_another_rope_base(forerun, build, real_model, tmp_path):
    shipped, key = build / "drafters/SmolLM2-360M-Instruct", "eagle_aux_hidden_state_layer_ids"
    aux_layers = json.loads((shipped / "config.json").read_text())[key]
    drafter = copy_model(shipped, tmp_path, **{key: [k + 1 for k in aux_layers]})
    report = forerun("inspect", real_model("360M"), "--draft", drafter).stdout
    assert "with RoPE base 10000 (set rope_theta): " in report
    assert report.endswith("layers (add -1 to its layer ids).\n")


@pytest.mark.full_size
def test_auto_leaves_out_a_drafter_that_does_not_fit(forerun, build, real_model, tmp_path):
    shipped = build / "drafters/SmolLM2-360M-Instruct"
    own = (
        tmp_path / "forerun/drafters" / json.loads((shipped / "config.json").read_text())["forerun"]["target"]
    )
    own.parent.mkdir(parents=True)
    own.symlink_to(copy_model(shipped, tmp_path, eagle_aux_hidden_state_layer_ids=[1, 2, 99]))
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    result = forerun("run", real_model("360M"), "Hi", "--max-tokens", 2, env=environment)
    assert result.returncode == 0 and "from 0 to 32" in result.stderr and "drafter: lookup " in result.stderr
