"""Block drafters in the engine. The verifier hides a drafter's bugs, so these tests check the drafts."""

import json
import math
from collections import Counter
from dataclasses import replace
from itertools import combinations, pairwise

import pytest
import torch
from command import accepted, few_sanitized, outputs
from plain_block import CANDIDATES, Block
from plain_eagle import HEAD, MASK
from safetensors.torch import load_file, save_file
from test_eagle import MIXED_REQUESTS, PROMPTS, REQUESTS, grown_trees, target  # noqa: F401
from tiny_models import copy_model, make_model

DFLASH = {"method": "dflash", "shifted": False}
DSPARK = {"markov": "vanilla", "confidence": "with markov"}
WINDOW = {"window": 6, "sliding": (0,)}
DRAFTERS = {
    "z-lab": Block("z-lab", **DFLASH),
    "z-lab-default-layers": Block(
        "z-lab", **DFLASH, aux_layers=(2, 5), names_aux_layers=False, nested_size=True
    ),
    "z-lab-window": Block("z-lab", **DFLASH, **WINDOW, prefix="model."),
    "z-lab-far-window": Block("z-lab", **DFLASH, window=21, sliding=(0, 1), is_causal=False),
    "z-lab-causal": Block("z-lab", **DFLASH, causal=True),
    "z-lab-dflash2": Block("z-lab", "dflash2", shifted=False, nested_size=True, is_causal=False, **WINDOW),
    "deepspec-dflash": Block("deepspec", "dflash", aux_layers=(0, 2, 3, 5, 6)),
    "deepspec-dspark": Block("deepspec", **DSPARK, size=7),
    "mixed-adjacent-pairs": Block("mixed", **DSPARK, adjacent_pairs=True),
    "speculators-dflash": Block(**DFLASH, aux_layers=(0, 2, 7), reduced=True, **WINDOW),
    "speculators-dflash2": Block(method="dflash2", shifted=False, **WINDOW),
    "speculators-vanilla": Block(**DSPARK, reduced=True),
    "speculators-gated-in-place": Block(markov="gated", confidence="with markov", shifted=False),
    "speculators-rnn": Block(markov="rnn", confidence="alone", sliding_window_non_causal=True, **WINDOW),
}

# The mean and the largest error of a log-probability. Rounding to bf16 moves it by hundredths, and a fault by
# tenths at least. The CPU also rounds the drafter's weights and activations to 8 bits. Doing that
# in plain_block gives these drafters mean errors of up to 0.035, and largest ones of up to 0.2.
BF16_ERRORS = 0.03, 0.3
INT8_ERRORS = 0.065, 0.5


@pytest.fixture
def make(target, tmp_path):  # noqa: F811
    """A function that gives a drafter random weights, saves it, and returns it with its folder."""

    def drafter(block):
        block = replace(block).draw(*target[1:])
        return block, block.save(tmp_path / f"drafter{len(list(tmp_path.iterdir()))}")

    return drafter


def two_chains(depth):
    """A tree of two chains. Nodes of equal depth share a row of the block, but have different parents."""
    return [[first] + [0] * n for first in (0, 1) for n in range(depth)] + [[0, 1]]


def possible_chances(block, states, path, margin):
    """The draft probabilities for each set of DFlash 2 candidates that rounding could pick in a near-tie."""
    if block.method != "dflash2":
        return [block.chances(states, path)]
    base = block.logits(states[len(path) - 1])
    lengths = block.target.lm_head.weight.norm(dim=1)  # a logit's rounding error grows with this norm
    low, high = (base + sign * margin * lengths / lengths.max() for sign in (-1, 1))
    is_sure, is_possible = low > high.topk(CANDIDATES + 1).values[-1], high >= low.topk(CANDIDATES).values[-1]
    sure, doubtful = (x.nonzero()[:, 0].tolist() for x in (is_sure, is_possible & ~is_sure))
    logits = base + block.bias(states, path)
    outcomes = (torch.tensor([*sure, *rest]) for rest in combinations(doubtful, CANDIDATES - len(sure)))
    return [torch.zeros_like(base).index_put((kept,), logits[kept].softmax(-1)) for kept in outcomes]


def score_errors(block, tree, margin):
    """Yields each node's depth, and the error of its log-score given its parent, against plain_block."""
    states, paths = block.states(tree["text"]), [tree["text"][-1:]]
    for node, (token, parent) in list(enumerate(zip(tree["tokens"], tree["parents"], strict=True)))[1:]:
        path = paths[parent]
        paths.append([*path, token])
        chances = torch.stack(possible_chances(block, states, path, margin / 2))
        if parent not in tree["parents"][1:node]:  # sorted by score, so this is the best child
            assert (chances[:, token] / chances.amax(1)).max() > math.exp(-margin)
        score = tree["scores"][node] / tree["scores"][parent]
        yield len(path), float((chances[:, token] * block.trust(states, path) / score).log().abs().min())


def error_of_bf16(block, trees):
    """The mean error of the trees' log-scores when plain_block's own layers run in bf16."""
    errors = []
    for tree in trees:
        exact, paths = block.states(tree["text"]), [tree["text"][-1:]]
        with torch.autocast("cpu", torch.bfloat16):
            rounded = block.states(tree["text"]).float()
        for token, parent in zip(tree["tokens"][1:], tree["parents"][1:], strict=True):
            path = paths[parent]
            paths.append([*path, token])
            first, second = (
                block.chances(own, path)[token] * block.trust(own, path) for own in (exact, rounded)
            )
            errors.append(abs(math.log(first / second)))
    return sum(errors) / len(errors)


def assert_scores(block, trees, backend, bounds=None):
    """Returns how many nodes of each depth were checked."""
    mean, largest = bounds or (INT8_ERRORS if backend == "cpu" else BF16_ERRORS)
    depths, errors = zip(*(e for tree in trees for e in score_errors(block, tree, largest)), strict=True)
    assert sum(errors) / len(errors) < mean and max(errors) < largest
    return Counter(depths)


@pytest.mark.parametrize("name", few_sanitized(DRAFTERS))
def test_draft_probabilities_at_every_depth(build, target, make, device, name):  # noqa: F811
    block, drafter = make(DRAFTERS[name])
    drafts = block.size if block.shifted else block.size - 1
    for backend in (device, "reference"):
        trees = grown_trees(build, target[0], drafter, backend, two_chains(drafts))
        depths = assert_scores(block, trees[::4], backend)
        assert sorted(depths) == list(range(1, drafts + 1)) and min(depths.values()) > 10


@pytest.mark.parametrize("name", ["speculators-dflash", "speculators-vanilla"])
def test_only_accepted_rows_become_context(build, target, make, device, name):  # noqa: F811
    """The probe prefills in chunks, and a request starts in the slot of one that has ended."""
    block, drafter = make(DRAFTERS[name])
    for backend in (device, "reference"):
        trees = grown_trees(build, target[0], drafter, backend)
        depths = assert_scores(block, trees, backend)
        assert depths[1] > 100 and depths[2] > 100
        advances = Counter()
        for prompt in PROMPTS:
            lengths = [len(tree["text"]) for tree in trees if tree["text"][: len(prompt)] == prompt]
            assert len(lengths) > 2
            advances.update(after - before for before, after in pairwise(lengths))
        assert advances[1] and advances[2] and advances[3]


def test_the_compact_form_drafts_as_its_rounded_weights(build, target, make, device):  # noqa: F811
    block, drafter = make(DRAFTERS["speculators-vanilla"])
    tensors = load_file(drafter / "model.safetensors")
    del tensors["lm_head.weight"], tensors["t2d"]
    for name in [name for name, tensor in tensors.items() if tensor.ndim == 2]:
        scale = block.w[name].abs().amax(1, keepdim=True) / 127
        tensors[name], tensors[name + "_scale"] = (block.w[name] / scale).round().to(torch.int8), scale
        block.w[name] = tensors[name] * scale
    block.w["lm_head.weight"] = block.target.lm_head.weight[block.tokens]
    save_file(tensors, drafter / "model.safetensors")
    for backend in (device, "reference"):
        trees = grown_trees(build, target[0], drafter, backend, two_chains(block.size))
        assert assert_scores(block, trees[::4], backend)[block.size] > 10


@pytest.mark.parametrize(
    "name", few_sanitized(["speculators-dflash", "speculators-dflash2", "speculators-vanilla"])
)
def test_output_is_that_of_plain_decoding(forerun, target, make, device, name):  # noqa: F811
    folder, drafter = target[0], make(DRAFTERS[name])[1]
    limit = ["--device", device, "--max-model-len", 96]
    plain = forerun.answers(folder, MIXED_REQUESTS, *limit, "--draft", "none")
    for flags in (
        ["--draft-tokens", 15, "--max-batch", 1],
        ["--tree", json.dumps(two_chains(4))],
        ["--draft-tokens", 1, "--no-lookup"],
        ["--draft-tokens", 63, "--prefill-chunk", 5, "--threads", 3],
        ["--draft-tokens", 12, "--kv-cache-tokens", 128, "--no-lookup"],
    ):
        answers = forerun.answers(folder, MIXED_REQUESTS, *limit, "--draft", drafter, *flags)
        assert outputs(answers) == outputs(plain)
        assert accepted(answers) > 5
    assert outputs(forerun.answers(folder, MIXED_REQUESTS, *limit, "--draft", drafter)) == outputs(plain)


def test_a_drafter_that_cannot_run_is_refused(forerun, target, make, tmp_path):  # noqa: F811
    good, deepspec = (make(DRAFTERS[name])[1] for name in ("speculators-vanilla", "deepspec-dspark"))

    def refusal(drafter, *without, **config):
        drafter = copy_model(drafter, tmp_path, *without, **config)
        return forerun.refusal("run", target[0], "--input", "-", "--draft", drafter)

    assert "Gemma 4" in refusal(deepspec, architectures=["Gemma4DSparkModel"], model_type="gemma4_text")
    assert "mask_token_id" in refusal(good, "mask_token_id")
    assert "mask_token_id" in refusal(good, mask_token_id=MASK + 1)
    assert "block_size" in refusal(good, block_size=0)
    assert "block_size" in refusal(good, block_size=1, sample_from_anchor=False)
    assert "block_size" in refusal(good, block_size=10**6)
    assert "markov_head_type" in refusal(good, markov_head_type="lstm")
    assert "markov_head.gate_proj" in refusal(good, markov_head_type="gated")
    assert "fc.weight" in refusal(good, aux_hidden_state_layer_ids=[1, 2])
    too_deep = json.dumps(two_chains(9))
    assert "is 9 deep" in forerun.refusal(
        "run", target[0], "--input", "-", "--draft", good, "--tree", too_deep
    )


@pytest.mark.parametrize(
    ("name", "layout"),
    few_sanitized(
        [
            ("z-lab", "block of 5, in place"),
            ("speculators-dflash2", "block of 5, in place"),
            ("deepspec-dspark", "block of 7, shifted"),
        ]
    ),
)
def test_inspect_names_the_method_and_the_layout(forerun, target, make, name, layout):  # noqa: F811
    block, drafter = make(DRAFTERS[name])
    report = forerun("inspect", target[0], "--draft", drafter).stdout
    assert f"drafter: {block.method}," in report and layout in report


def counting_pair(shifted):
    """A target that counts, and a drafter whose first draft is always right, but only in its own layout.

    The target's layers add nothing, and its head knows the embedding of the token before. Row 0 of a block
    holds that embedding. For the other layout, attention hands its opposite to the masks, and the last norm
    turns all rows round.
    """
    model = make_model("llama", num_hidden_layers=7).requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    directions = torch.nn.functional.normalize(torch.randn(256, HEAD))
    model.model.embed_tokens.weight.zero_()[:256, :HEAD] = 100 * directions
    model.lm_head.weight.zero_()[:256, :HEAD] = 20 * directions.roll(1, 0)
    model.model.norm.weight.fill_(1)

    block = Block(method="dflash", shifted=shifted, layers=1).draw(model, ())
    for weight in block.w.values():
        weight.zero_()
    block.w["norm.weight"].fill_(1 if shifted else -1)
    if not shifted:
        block.w["layers.0.input_layernorm.weight"].fill_(1)
        block.w["layers.0.self_attn.v_proj.weight"][:HEAD, :HEAD] = torch.eye(HEAD)
        block.w["layers.0.self_attn.o_proj.weight"][:HEAD, :HEAD] = -20 * torch.eye(HEAD)
    return model, block


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.full_size
def test_inspect_finds_the_wrong_layout(forerun, tmp_path, shifted):
    model, block = counting_pair(shifted)
    model.bfloat16().save_pretrained(tmp_path / "target")
    right = block.save(tmp_path / "drafter")
    wrong = copy_model(right, tmp_path, sample_from_anchor=not shifted)
    assert forerun("inspect", tmp_path / "target", "--draft", right).stdout.endswith("looks right.\n")
    report = forerun("inspect", tmp_path / "target", "--draft", wrong).stdout
    assert report.endswith(f"It does better with sample_from_anchor {json.dumps(shifted)}.\n")
