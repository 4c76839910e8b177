"""Checks plain_eagle, and P-EAGLE built from it, against the speculators library."""

import json
import random

import pytest
import torch
from plain_eagle import EPSILON, HEAD, HEADS, INNER, KV_HEADS, THETA, Eagle
from safetensors.torch import load_file
from test_eagle import grown_trees
from tiny_models import VOCABULARY, make_model
from transformers import LlamaConfig

pytestmark = pytest.mark.full_size

TEXT = random.Random(0).choices(range(VOCABULARY), k=14)
FAVOURITES = random.Random(1).sample(range(VOCABULARY), 20)
DEPTHS, MASK_TOKEN = 3, 200
ROWS = range(len(TEXT) - DEPTHS)  # row i joins the aux states of token i with token i + 1
KEYS = ("fc_norm", "norm_output", "norm_before_fc", "norm_before_residual")
FLAGS = {"plain": (), "3.1": KEYS[:2], "normed-inputs": KEYS[2:]}


@pytest.fixture(autouse=True)
def eagerly():
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    model = make_model("llama", num_hidden_layers=7)
    model.save_pretrained(folder)
    return folder, model


@pytest.fixture(params=FLAGS)
def flags(request):
    return dict.fromkeys(FLAGS[request.param], True)


def build_twin(kind, eagle, target_folder, **settings):
    """The library's drafter with the settings and weights of `eagle`."""
    layer = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=eagle.hidden,
        intermediate_size=INNER,
        num_hidden_layers=eagle.layers,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        head_dim=HEAD,
        rms_norm_eps=EPSILON,
        rope_theta=THETA,
        max_position_embeddings=16,
    )
    twin = kind.from_training_args(
        layer,
        t2d=torch.isin(torch.arange(VOCABULARY), eagle.tokens),
        d2t=eagle.tokens - torch.arange(len(eagle.tokens)),
        verifier_name_or_path=str(target_folder),
        draft_vocab_size=len(eagle.tokens),
        target_layer_ids=list(eagle.aux_layers),
        draft_attn_impl="eager",
        **dict.fromkeys(KEYS, False) | eagle.flags | settings,
    )
    assert not twin.load_state_dict(eagle.w, strict=False).unexpected_keys
    return twin.eval()


def run_twin(twin, eagle, **settings):
    """Log-probabilities [rows, draft vocabulary], for each call of the head."""
    streams = eagle.target(torch.tensor([TEXT[:-1]]), output_hidden_states=True).hidden_states
    tokens, calls = torch.tensor([TEXT[1:]]), []
    twin.lm_head.register_forward_hook(lambda _, __, logits: calls.append(logits[0].log_softmax(-1)))
    twin(torch.cat([streams[k] for k in eagle.aux_layers], -1), tokens, torch.zeros_like(tokens), **settings)
    return calls


def assert_same_drafts(eagle, chances, expected):
    torch.testing.assert_close(chances[eagle.tokens].log(), expected, atol=1e-4, rtol=0)


def saved(folder):
    return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


def parallel_drafts(eagle, text, mask_hidden):
    """P-EAGLE: the chances of drafts 1 to DEPTHS. Rows are causal, so adding them singly equals one pass."""
    aux_states = mask_hidden.view(len(eagle.aux_layers), -1)
    if eagle.flags.get("fc_norm"):
        aux_states = torch.stack([eagle.norm(aux, f"fc_norm.{i}") for i, aux in enumerate(aux_states)])
    joined = (
        eagle.norm(aux_states.flatten(), "input_norm")
        if eagle.flags.get("norm_before_fc")
        else aux_states.flatten()
    )
    real, mask = eagle.states(text), eagle.linear(joined, "fc")
    return [
        eagle.step(text + [MASK_TOKEN] * j, torch.cat([real, mask.expand(j, -1)]))[0] for j in range(DEPTHS)
    ]


@pytest.mark.parametrize("layers", [1, 2])
def test_drafts_at_every_depth(target, flags, layers):
    from speculators import Eagle3DraftModel

    eagle = Eagle(flags=flags, layers=layers).draw(target[1], FAVOURITES)
    twin = build_twin(Eagle3DraftModel, eagle, target[0], ttt_steps=DEPTHS)
    expected = run_twin(twin, eagle, ttt_steps=DEPTHS)
    for row in ROWS:
        states = eagle.states(TEXT[: row + 2])
        for depth in range(DEPTHS):
            chances, states = eagle.step(TEXT[: row + 2 + depth], states)
            assert_same_drafts(eagle, chances, expected[depth][row])


def test_saved_names_and_keys(build, target, flags, tmp_path):
    from speculators import Eagle3DraftModel

    eagle = Eagle(flags=flags, own_embedding=True).draw(target[1], FAVOURITES)
    build_twin(Eagle3DraftModel, eagle, target[0], ttt_steps=DEPTHS).bfloat16().save_pretrained(
        tmp_path / "twin"
    )
    their_config, their_tensors = saved(tmp_path / "twin")
    config, tensors = saved(eagle.save(tmp_path / "plain", "speculators"))
    torch.testing.assert_close(tensors, their_tensors, atol=0, rtol=0)

    layer, their_layer = config.pop("transformer_layer_config"), their_config["transformer_layer_config"]
    # The engine reads the base of RoPE in either place.
    assert their_layer["rope_parameters"] == {"rope_type": "default", "rope_theta": layer.pop("rope_theta")}
    assert {key: their_layer[key] for key in layer} == layer
    config = dict.fromkeys(KEYS, False) | config
    assert {key: their_config[key] for key in config} == config
    trees, their_trees = (grown_trees(build, target[0], tmp_path / name, "cpu") for name in ("plain", "twin"))
    assert trees and trees == their_trees


def test_parallel_drafts(target, flags, tmp_path, monkeypatch):
    from speculators.losses import resolve_loss_config
    from speculators.models.peagle import core

    eagle = Eagle(flags=flags, layers=4, own_embedding=True).draw(target[1], FAVOURITES)
    twin = build_twin(core.PEagleDraftModel, eagle, target[0], mask_token_id=MASK_TOKEN, num_depths=DEPTHS)
    twin.save_pretrained(tmp_path)
    config, tensors = saved(tmp_path)
    assert (config["speculators_model_type"], config["mask_token_id"]) == ("peagle", MASK_TOKEN)
    assert tensors.keys() == eagle.w.keys() | {"mask_hidden", "d2t", "t2d"}
    assert tensors["mask_hidden"].shape == (1, 1, len(eagle.aux_layers) * eagle.hidden)

    # The library draws its mask rows at random, as (real row, depth).
    places = [(row, 0) for row in range(len(TEXT) - 1)] + [(row, j) for j in range(1, DEPTHS) for row in ROWS]
    monkeypatch.setattr(core, "generate_cod_sample_indices", lambda **_: torch.tensor(places).unbind(1))
    (expected,) = run_twin(
        twin,
        eagle,
        verifier_last_hidden_states=torch.ones(1, len(TEXT) - 1, eagle.hidden),
        loss_config=resolve_loss_config("kl_div", "eager"),
        num_depths=DEPTHS,
    )
    for row in ROWS:
        for j, chances in enumerate(parallel_drafts(eagle, TEXT[: row + 2], tensors["mask_hidden"])):
            assert_same_drafts(eagle, chances, expected[places.index((row, j))])
