"""plain_block against the speculators library."""

import random
from dataclasses import replace

import pytest
import torch
from plain_block import CANDIDATES, Block
from plain_eagle import MASK
from test_eagle_oracle import eagerly, saved, target  # noqa: F401
from tiny_models import VOCABULARY
from transformers import Qwen3Config

pytestmark = pytest.mark.full_size

TEXT = random.Random(0).choices(range(VOCABULARY), k=20)
FAVOURITES = random.Random(1).sample(range(VOCABULARY), 20)
WINDOW = {"window": 6, "sliding": (0,)}
DRAFTERS = {
    "dflash": Block(method="dflash", shifted=False, aux_layers=(0, 2, 7)),
    "dflash-shifted-window": Block(method="dflash", reduced=True, **WINDOW),
    "dflash2": Block(method="dflash2", shifted=False, **WINDOW),
    "dflash2-causal": Block(method="dflash2", sliding_window_non_causal=False, **WINDOW),
    "vanilla": Block(markov="vanilla", confidence="with markov", reduced=True),
    "gated-in-place": Block(markov="gated", confidence="with markov", shifted=False),
    "rnn": Block(markov="rnn", confidence="alone", sliding_window_non_causal=True, **WINDOW),
    "no-markov": Block(confidence="alone"),
}


def build_twin(block, target_folder):
    """The library's drafter with the weights of `block`. What its config leaves out takes the default."""
    from speculators.models import DFlash2DraftModel, DFlashDraftModel, DSparkDraftModel

    kind = {"dflash": DFlashDraftModel, "dflash2": DFlash2DraftModel, "dspark": DSparkDraftModel}
    twin = kind[block.method].from_training_args(
        Qwen3Config(**block.layer_config()),
        t2d=torch.isin(torch.arange(VOCABULARY), block.tokens),
        d2t=block.tokens - torch.arange(len(block.tokens)),
        verifier_name_or_path=str(target_folder),
        target_layer_ids=list(block.aux_layers),
        draft_attn_impl="eager",
        **block.config(),
    )
    assert not twin.load_state_dict(block.w, strict=False).unexpected_keys
    return twin.eval()


def run_backbone(twin, block, anchor):
    """The head's input and output for each row of the block."""
    tokens = torch.tensor([TEXT])
    states, logits, *_ = twin._backbone_forward(
        block.streams(TEXT)[None],
        tokens,
        loss_mask=torch.arange(len(TEXT))[None] == anchor,
        verifier_last_hidden_states=torch.ones(1, len(TEXT), block.target.config.hidden_size),
        document_ids=torch.zeros_like(tokens),
        max_anchors=1,
    )
    return states[0], logits[0]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", DRAFTERS)
def test_drafts_at_every_depth(target, name):  # noqa: F811
    block = DRAFTERS[name].draw(target[1], FAVOURITES)
    twin = build_twin(block, target[0])
    assert twin.config.sample_from_anchor == block.shifted
    for anchor in (1, 6, 7, 13):
        z, logits = (rows[0 if block.shifted else 1 :] for rows in run_backbone(twin, block, anchor))
        states, before = block.states(TEXT[: anchor + 1]), torch.tensor(TEXT[anchor : anchor + len(z)])
        paths = [before[: k + 1].tolist() for k in range(len(z))]
        assert_close(block.logits(states), logits)

        if block.markov:
            logits = (
                logits + twin.markov_head.block_bias(prev_token_ids=before[None], hidden_states=z[None])[0]
            )
        tokens = block.tokens.expand(len(z), -1)
        if block.method == "dflash2":
            tokens, logits = twin.candidate_selector.select(logits, z, before)
            assert tokens.shape[1] == CANDIDATES
        chances = torch.stack([block.chances(states, path) for path in paths])
        assert_close(chances.gather(1, tokens).log(), logits.log_softmax(-1))

        if block.confidence == "with markov":
            z = torch.cat([z, twin.markov_head.prev_embeddings(before)], -1)
        if block.confidence:
            trust = torch.stack([block.trust(states, path) for path in paths])
            assert_close(trust, twin.confidence_head(z).sigmoid())


@pytest.mark.parametrize("name", DRAFTERS)
def test_saved_names_and_keys(target, tmp_path, name):  # noqa: F811
    block = DRAFTERS[name].draw(target[1], FAVOURITES)
    build_twin(block, target[0]).bfloat16().save_pretrained(tmp_path / "twin")
    their_config, their_tensors = saved(tmp_path / "twin")
    config, tensors = saved(block.save(tmp_path / "plain"))
    torch.testing.assert_close(tensors, their_tensors, atol=0, rtol=0)

    layer, their_layer = config.pop("transformer_layer_config"), their_config["transformer_layer_config"]
    assert {key: their_layer[key] for key in layer} == layer
    assert {key: their_config[key] for key in config} == config


@pytest.mark.parametrize("nested_size", [False, True])
def test_the_library_converts_the_z_lab_dialect(target, tmp_path, nested_size):  # noqa: F811
    from speculators.convert.dflash.converter import DFlashConverter

    block = Block("z-lab", "dflash", shifted=False, nested_size=nested_size).draw(target[1], FAVOURITES)
    DFlashConverter().convert(block.save(tmp_path / "z-lab"), tmp_path / "converted", str(target[0]), False)
    their_config, their_tensors = saved(tmp_path / "converted")
    config, tensors = saved(
        replace(block, dialect="speculators").draw(target[1], ()).save(tmp_path / "plain")
    )
    torch.testing.assert_close(tensors, their_tensors, atol=0, rtol=0)
    for key in ("aux_hidden_state_layer_ids", "block_size", "draft_vocab_size"):
        assert their_config[key] == config[key]
    assert (their_config["mask_token_id"], their_config["sample_from_anchor"]) == (MASK, False)
