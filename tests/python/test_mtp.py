"""MTP layers as drafters. The verifier hides a drafter's bugs, so these tests check the drafts themselves."""

import copy
import json
import random

import pytest
import torch
from command import accepted, few_sanitized, outputs
from expert_models import (
    EVERYTHING,
    draw,
    edit_tensors,
    make_family,
    quantise,
    round_the_cache,
    save,
    unstack,
)
from oracle import REFERENCE_DRAFT_LIMITS, check_drafts, in_bf16
from safetensors.torch import load_file, save_file
from test_eagle import CHOICES, MIXED_REQUESTS, grown_trees
from tiny_models import copy_model, edit_json, make_model
from transformers.modeling_layers import MtpLayer

MIMO_NAMES = {
    "enorm": "token_layernorm",
    "hnorm": "hidden_layernorm",
    "eh_proj": "input_proj",
    "post_norm": "final_layernorm",
}


class WithMtp(torch.nn.Module):
    """A model and `transformers`' MTP layer for it."""

    def __init__(self, layout, **changes):
        super().__init__()
        self.layout = layout
        self.zeroes_first = False
        dense = {"mimo": "qwen2", "speculators": "qwen3"}
        self.target = draw(make_model(dense[layout])) if layout in dense else make_family(layout, **changes)
        self.target.lm_head.weight.data[12:] *= 0.125  # so that random drafts are often right
        config = copy.deepcopy(self.target.config)
        config.mtp_hidden_states_first = layout == "mimo"
        body = self.target.model
        self.layer = MtpLayer(config, type(body.layers[0]), type(body.norm), 1)
        for values in self.layer.parameters():
            values.data.normal_(*((0, 1 / values.shape[-1] ** 0.5) if values.ndim > 1 else (1, 0.3)))
        draw(self.layer).eval()

    def states(self, tokens):
        return self.target.model(tokens).last_hidden_state

    def start(self, text):
        return text, self.states(text)[:, :-1]

    def step(self, text, states):
        last = self.forward(text, states)[:, -1:]
        return self.target.lm_head(last)[0, 0], lambda token: (
            torch.cat([text, token], 1),
            torch.cat([states, last], 1),
        )

    def forward(self, tokens, states):
        """Runs the MTP layer. Its row i takes token i + 1 and the hidden state of token i."""
        body, rows = self.target.model, tokens.shape[1] - 1
        positions = torch.arange(1, rows + 1)[None]
        mask = torch.full((rows, rows), -1e9).triu(1)[None, None]
        if hasattr(self.target.config, "index_topk"):  # sparse attention takes a running count of the tokens
            mask = torch.arange(rows + 1)[None]
        return self.layer(
            body.embed_tokens(tokens[:, 1:]) * (positions[..., None] > self.zeroes_first),
            states[:, :rows],
            body.rotary_emb(states, positions),
            mask,
            positions,
            None,
        )

    def save(self, folder):
        """Returns the value for --draft."""
        save(self.target, folder)
        names = {"post_norm": "shared_head.norm"} if self.layout.startswith("v") else MIMO_NAMES
        tensors = {}
        for name, values in unstack(self.layer.state_dict()):
            module, _, rest = name.removeprefix("mtp_block.").partition(".")
            tensors[f"{names.get(module, module)}.{rest}"] = values.bfloat16()
        if self.layout == "speculators":
            (folder / "drafter").mkdir()
            save_file(
                {"mtp_layers.0." + name: values for name, values in tensors.items()},
                folder / "drafter/model.safetensors",
            )
            config = {
                "speculators_model_type": "mtp",
                "transformer_layer_config": self.target.config.to_diff_dict(),
            }
            (folder / "drafter/config.json").write_text(json.dumps(config))
            return folder / "drafter"
        prefix = "model.layers.2."
        if self.layout == "mimo":
            prefix = "model.mtp_layers.0."
            edit_json(folder / "config.json", architectures=["MiMoForCausalLM"], model_type="mimo")
        else:
            tensors["embed_tokens.weight"] = self.target.model.embed_tokens.weight.data.bfloat16()
            tensors["shared_head.head.weight"] = self.target.lm_head.weight.data.bfloat16()
        edit_json(folder / "config.json", num_nextn_predict_layers=1)
        edit_tensors(folder, lambda own: own | {prefix + name: values for name, values in tensors.items()})
        return "auto"


@pytest.mark.parametrize("layout", few_sanitized(["v3", "mimo", "speculators", "v3.2"]))
def test_draft_probabilities_at_every_depth(build, forerun, tmp_path, monkeypatch, device, layout):
    """The probe's requests come and go in short chunks, so rows change places between rounds."""
    model = WithMtp(layout)
    drafter = model.save(tmp_path)
    rounded = in_bf16(model)
    round_the_cache(monkeypatch, model.target, model.layer)
    for backend in (device, "reference"):
        trees = grown_trees(build, tmp_path, drafter, backend, CHOICES, "bf16")
        if layout == "v3.2" and backend != "reference":
            # In longer texts bf16 flips so many keys at once that the oracle cannot search for them all.
            trees = [tree for tree in trees if 9 < len(tree["text"]) < 19][::2]
        else:
            trees = trees[::5]
        limits = REFERENCE_DRAFT_LIMITS if backend == "reference" else {"limit": 0.05}
        depths = check_drafts(model, rounded, trees, **limits)
        assert min(depths[1], depths[2], depths[3]) > 12

    plain = forerun.answers(tmp_path, MIXED_REQUESTS, "--device", device, "--draft", "none")
    for flags in (
        ["--draft-tokens", 20],
        ["--tree", "[[0], [0, 0], [0, 0, 0]]", "--max-batch", 3, "--prefill-chunk", 5],
    ):
        answers = forerun.answers(
            tmp_path, MIXED_REQUESTS, "--device", device, "--draft", drafter, "--no-lookup", *flags
        )
        assert outputs(answers) == outputs(plain) and accepted(answers) > 5


def test_every_draft_is_right_where_no_choice_can_flip(build, tmp_path, device):
    model = WithMtp("v3.2", **EVERYTHING)
    drafter = model.save(tmp_path)
    for model.zeroes_first in (False, True):
        flags = ["bf16", *["zero-first"] * model.zeroes_first]
        trees = grown_trees(build, tmp_path, drafter, device, CHOICES, *flags)
        assert check_drafts(model, in_bf16(model), trees[::9], limit=0.03, row_limit=0.15).total() > 40


@pytest.mark.full_size
@pytest.mark.parametrize("form", ["w8a8", "block-fp8"])
def test_a_quantised_checkpoint_drafts_with_its_layer(forerun, tmp_path, device, form):
    WithMtp("v3").save(tmp_path)
    flags = ["--device", device, "--no-lookup", "--draft-tokens", 8]
    before = accepted(forerun.answers(tmp_path, MIXED_REQUESTS, *flags))
    quantise(tmp_path, form)
    answers = forerun.answers(tmp_path, MIXED_REQUESTS, *flags)
    assert outputs(answers) == outputs(
        forerun.answers(tmp_path, MIXED_REQUESTS, "--device", device, "--draft", "none")
    )
    assert accepted(answers) > before / 2 > 5


def test_speculators_saves_the_names_that_are_read(tmp_path):
    from speculators.models.mtp import MTPDraftModel, MTPSpeculatorConfig

    model = WithMtp("speculators")
    drafter = model.save(tmp_path)
    theirs = MTPDraftModel(MTPSpeculatorConfig(transformer_layer_config=model.target.config))
    assert {name for name in theirs.state_dict() if name.startswith("mtp")} == set(
        load_file(drafter / "model.safetensors")
    )


def test_a_layer_that_is_missing_or_incomplete(forerun, tmp_path):
    folder = tmp_path / "whole"
    WithMtp("v3").save(folder)
    assert "drafter: mtp+lookup" in forerun("run", folder, "--input", "-").stderr
    assert "takes the token first" in forerun("inspect", folder).stdout
    for lost, words in [
        ("model.layers.2.", "no MTP layer"),
        ("model.layers.2.hnorm", "lack model.layers.2.hnorm.weight"),
    ]:
        broken = copy_model(folder, tmp_path)
        edit_tensors(
            broken, lambda own, lost=lost: {name: values for name, values in own.items() if lost not in name}
        )
        assert words in forerun.refusal("run", broken, "--input", "-", "--draft", "mtp")
        result = forerun("run", broken, "--input", "-", stdin=b'{"prompt": [1], "max_tokens": 1}')
        assert result.returncode == 0 and "lack" in result.stderr and "drafter: lookup" in result.stderr
    edit_tensors(folder, lambda own: own | {"model.layers.2.stray.weight": torch.ones(1)})
    assert "stray" in forerun.refusal("run", folder, "--input", "-", "--draft", "mtp")


@pytest.mark.full_size
def test_a_model_trained_with_its_layer_accepts_its_drafts(forerun, tmp_path, device):
    """In this language a token follows from the two before it, so the layer needs the model's state."""
    chance = random.Random(0)
    rule = {(a, b): (a + 2 * b + a * b) % 7 for a in range(7) for b in range(7)}

    def text(length):
        tokens = chance.choices(range(7), k=2)
        while len(tokens) < length:
            tokens.append(rule[tokens[-2], tokens[-1]] if chance.random() < 0.85 else chance.randrange(7))
        return tokens

    model = WithMtp("v3")
    requests = [{"prompt": text(4), "max_tokens": 20, "seed": seed, "temperature": 0.5} for seed in range(16)]

    def tokens_per_round(name):
        model.save(tmp_path / name)
        answers = forerun.answers(
            tmp_path / name, requests, "--device", device, "--no-lookup", "--tree", "[[0], [0, 0], [0, 0, 0]]"
        )
        return 1 + accepted(answers) / sum(answer["stats"]["rounds"] - 1 for answer in answers)

    before = tokens_per_round("before")
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(200):
        tokens = torch.tensor([text(24) for _ in range(16)])
        states = model.states(tokens)
        guesses = [(states[:, :-1], tokens[:, 1:]), (model(tokens, states)[:, :-1], tokens[:, 2:])]
        sum(
            torch.nn.functional.cross_entropy(model.target.lm_head(own).transpose(1, 2), right)
            for own, right in guesses
        ).backward()
        optimiser.step()
        optimiser.zero_grad()
    assert before < 1.5 and tokens_per_round("after") > 2.5
