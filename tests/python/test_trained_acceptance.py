"""The engine accepts a trained drafter's tokens as often as the trainer reports."""

import itertools
import json

import pytest
from forerun.train.corpus import load_corpus
from forerun.train.run import DATA_SHARE
from forerun.train.world import World
from test_train import results, train  # noqa: F401
from tiny_models import copy_model, make_model, save_tokenizer

pytestmark = pytest.mark.full_size

DEPTHS = 7
MINUTES, STEPS = 0.15, 150


@pytest.fixture(scope="module")
def predictable(tmp_path_factory):
    """A tiny model with weak layers and a sharp head, which a drafter half learns in seconds."""
    folder = tmp_path_factory.mktemp("predictable")
    model = make_model("llama", max_position_embeddings=96)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data *= 0.03
        layer.mlp.down_proj.weight.data *= 0.03
    model.lm_head.weight.data *= 3
    model.bfloat16().save_pretrained(folder)
    save_tokenizer(folder)
    return folder


@pytest.mark.parametrize("method", ["eagle3", "dspark"])
def test_acceptance_at_every_depth(train, forerun, predictable, tmp_path, monkeypatch, method):  # noqa: F811
    # The trainer's clock counts steps, so that a busy machine learns as much.
    clock = itertools.count(step=MINUTES * 60 * (1 - DATA_SHARE) / STEPS)
    monkeypatch.setattr(World, "agree", lambda *_: next(clock) + 1e-3)
    out = tmp_path / "drafter"
    train(
        predictable, "--out", out, "--method", method, "--minutes", MINUTES, "--draft-vocab", 200, "--compact"
    )
    reported = results(out)["depths"]
    rounds = reported[0]["tried"]
    expected = [row["tried"] * row["acceptance"] / rounds for row in reported]
    assert expected[0] > 0.3 and expected[2] > 0.1

    # One token more than each answer, since the engine does not draft the last.
    requests = [
        {
            "prompt": each.tokens[: each.prompt_length].tolist(),
            "max_tokens": len(each.tokens) - each.prompt_length + 1,
            "temperature": 0,
            "ignore_eos": True,
        }
        for each in load_corpus(sorted(out.glob("work/answers-*.jsonl")))[1]
    ]
    chain = json.dumps([[0] * depth for depth in range(1, DEPTHS + 1)])
    longer = copy_model(predictable, tmp_path, max_position_embeddings=128)
    answers = forerun.answers(longer, requests, "--draft", out, "--tree", chain, "--draft-tokens", DEPTHS)
    counts = [0] * DEPTHS
    for answer in answers:
        for depth, count in enumerate(answer["stats"]["accepted_by_depth"][:DEPTHS]):
            counts[depth] += count
    assert [count / rounds for count in counts] == pytest.approx(expected, abs=0.03)
