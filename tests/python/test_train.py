"""The drafter trainer, on a tiny model."""

import json
import math
import os
import random
import shutil
import struct
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from forerun.train.__main__ import main
from forerun.train.acceptance import measure, play
from forerun.train.corpus import Conversation, make_batch
from forerun.train.dialects import describe
from forerun.train.drafter import Example
from forerun.train.dspark import Blocks, random_offsets
from forerun.train.eagle import Eagle, EagleShape
from forerun.train.formats import read_drafter, stored_tensors
from forerun.train.generate import before_loop, fill_journal, read_journal
from forerun.train.target import Target, Teacher
from forerun.train.world import World
from plain_block import Block
from safetensors.torch import load_file
from tiny_models import VOCABULARY, copy_model, edit_json, load_tokenizer, make_model

pytestmark = pytest.mark.full_size

PACKAGE = Path(__file__).resolve().parents[2] / "python"
DRAFT_VOCABULARY = 200


@pytest.fixture
def train(monkeypatch, capsys, tmp_path, forerun):
    """Runs the trainer in this process, which has already paid for importing PyTorch."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    torch.set_num_threads(1)

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["train", "--engine", str(forerun.path), *map(str, arguments)])
        result, messages = main(), capsys.readouterr().err
        assert result == status, messages
        return messages

    return run


def results(folder):
    return json.loads((folder / "acceptance.json").read_text())


def first_acceptance(folder):
    return results(folder)["depths"][0]["acceptance"]


def test_a_killed_run_resumes_learns_and_writes_both_forms(train, forerun, tiny, tmp_path):
    tiny = copy_model(tiny, tmp_path, max_position_embeddings=128)  # short answers make quick steps
    out = tmp_path / "drafter"
    arguments = [str(tiny), "--out", str(out), "--minutes", "0.3", "--draft-vocab", str(DRAFT_VOCABULARY)]
    command = [sys.executable, "-m", "forerun.train", *arguments, "--engine", forerun.path]
    environment = os.environ | {"PYTHONPATH": str(PACKAGE), "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any(line.startswith("training") for line in process.stderr)
            assert "another run is training" in train(*arguments, status=1)
        finally:
            process.kill()
    assert not (out / "model.safetensors").exists()

    messages = train(*arguments)
    assert "resuming at step" in messages and "answers" not in messages
    trained = results(out)
    assert [row["depth"] for row in trained["depths"]] == list(range(1, 8))
    assert len(ElementTree.parse(out / "acceptance.svg").findall("{*}rect[@x]")) == 7

    target = load_file(tiny / "model.safetensors")
    digest = 0xCBF29CE484222325
    for byte in struct.pack("<48f", *target["model.norm.weight"].tolist()):
        digest = (digest ^ byte) * 0x100000001B3 % 2**64
    assert json.loads((out / "config.json").read_text())["forerun"] == {
        "format": 1,
        "target": f"{digest:016x}",
        "command": " ".join(["forerun", "train", *arguments]),
    }
    assert (tmp_path / "cache/forerun/drafters" / f"{digest:016x}").readlink() == out.resolve()

    full, exact = load_file(out / "model.safetensors"), read_drafter(out, Target(str(tiny)))
    kept = full["d2t"] + torch.arange(DRAFT_VOCABULARY)
    assert full["t2d"].shape == (VOCABULARY,) and torch.equal(full["t2d"].nonzero()[:, 0], kept)
    assert torch.equal(full["lm_head.weight"], target["lm_head.weight"][kept])
    assert torch.equal(full["embed_tokens.weight"], target["model.embed_tokens.weight"])

    # The time is spent, so this only writes the other form.
    train(*arguments, "--compact")
    assert results(out)["steps"] == trained["steps"]
    assert first_acceptance(out) == pytest.approx(trained["depths"][0]["acceptance"], abs=0.02)
    compact, rounded = load_file(out / "model.safetensors"), read_drafter(out, Target(str(tiny)))
    matrices = {name for name, weight in exact.named_parameters() if weight.ndim == 2}
    assert set(compact) == {"d2t", *exact.state_dict(), *(name + "_scale" for name in matrices)}
    for name in matrices:
        weight, scale = exact.get_parameter(name), compact[name + "_scale"]
        assert (compact[name].dtype, scale.dtype, scale.shape) == (
            torch.int8,
            torch.float32,
            (len(weight), 1),
        )
        assert ((rounded.get_parameter(name) - weight).abs() <= scale).all()

    def start_of_training(name, *flags):
        """The acceptance on the same held-out answers, with no time to learn."""
        shutil.copytree(
            out / "work", tmp_path / name / "work", ignore=lambda *_: ["run.json", "checkpoint.pt"]
        )
        train(tiny, "--out", tmp_path / name, "--minutes", 1e-6, *flags)
        return first_acceptance(tmp_path / name)

    assert first_acceptance(out) > start_of_training("fresh", "--draft-vocab", DRAFT_VOCABULARY) + 0.02
    assert start_of_training("continued", "--from", out) == pytest.approx(first_acceptance(out), abs=0.02)

    assert "another --draft-vocab" in train(tiny, "--out", out, status=1)
    shallow = copy_model(tiny, tmp_path, num_hidden_layers=1)
    assert "start from a drafter of this model" in train(shallow, "--out", out, "--from", out, status=1)


def test_the_engine_accepts_what_the_trainer_predicts(forerun, build, real_model):
    folder, shipped, depths = real_model("360M"), build / "drafters/SmolLM2-360M-Instruct", (1, 2, 4)
    questions = ["How do tides work?", "Write a Python function that counts vowels."]
    requests = [
        {
            "messages": [{"role": "user", "content": question}],
            "eagle_choices": [[0] * (n + 1) for n in range(depth)],
        }
        for depth in depths
        for question in questions
    ]
    answers = forerun.answers(folder, requests, "--draft", shipped, "--temperature", 0, "--max-tokens", 60)
    texts = [(a["prompt_token_ids"], a["token_ids"]) for a in answers[:2]]
    conversations = [
        Conversation(np.array(prompt + output, np.int32), len(prompt)) for prompt, output in texts
    ]
    world, target = World(), Target(str(folder))
    drafter = read_drafter(shipped, target).to(world.device)
    table = measure(
        drafter, Teacher(target, drafter.shape.aux_layers, world.device, world.dtype), world, conversations
    )
    for index, depth in enumerate(depths):
        pair = answers[2 * index : 2 * index + 2]
        tokens, rounds = (
            sum(len(a["token_ids"]) - 1 for a in pair),
            sum(a["stats"]["rounds"] - 1 for a in pair),
        )
        assert tokens / rounds == pytest.approx(table[depth - 1].tokens_per_round, rel=0.03)


def test_the_command_starts_the_trainer_or_says_how_to_install_it(forerun, tmp_path):
    environment = os.environ | {"PATH": str(Path(sys.executable).parent), "PYTHONPATH": str(PACKAGE)}
    result = forerun("train", "--help", env=environment)
    assert result.returncode == 0 and "--minutes" in result.stdout
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    bare = os.environ | {"PATH": str(tmp_path / "bin"), "PYTHONPATH": ""}
    assert 'pip install ".[train]"' in forerun.refusal("train", "--help", env=bare)


def test_given_prompts_are_answered_in_place_of_invented_ones(train, tiny, tmp_path):
    # Without end tokens, no sampled answer is too short to count.
    tiny = copy_model(tiny, tmp_path, eos_token_id=None)
    (tiny / "generation_config.json").unlink()
    edit_json(tiny / "tokenizer_config.json", "eos_token")
    prompts = [f"Question {n}?" for n in range(8)]
    (tmp_path / "prompts").write_text("\n".join(prompts))
    train(tiny, "--out", tmp_path / "out", "--minutes", 1e-6, "--prompts", tmp_path / "prompts")
    answers = read_journal(tmp_path / "out/work/answers-0.jsonl")
    asked = {load_tokenizer(tiny).decode(answer["prompt"]) for answer in answers}
    assert asked == {f"user: {prompt}assistant: " for prompt in prompts}
    assert results(tmp_path / "out")["training_answers"] == 14  # both answers to one prompt are kept out


def test_unrolled_depths_equal_drafting_one_token_at_a_time():
    torch.manual_seed(0)
    shape = EagleShape(
        16, 24, heads=4, kv_heads=2, head_width=8, norm_eps=1e-5, rope_theta=100, aux_layers=(0, 1, 2)
    )
    drafter = Eagle(shape, torch.arange(4))
    aux_states, embedded = list(torch.randn(3, 1, 9, 16)), torch.randn(1, 9, 16)
    unrolled = list(drafter.unroll(aux_states, embedded, torch.arange(9)[None], 4))

    class Causal:
        def attend(self, query, key, value):
            turns = torch.polar(
                torch.tensor(1.0), torch.arange(key.shape[1])[:, None, None] * 100 ** -(torch.arange(4) / 4)
            )
            query, key = (torch.complex(*x.chunk(2, -1)) * turns for x in (query, key))
            inputs = [torch.cat([x.real, x.imag], -1) for x in (query, key)] + [value]
            return torch.nn.functional.scaled_dot_product_attention(
                *(x.transpose(1, 2) for x in inputs), is_causal=True, enable_gqa=True
            ).transpose(1, 2)

    features = drafter.fc(
        torch.cat([norm(aux) for norm, aux in zip(drafter.fc_norm, aux_states, strict=True)], -1)
    )
    for root in range(6):
        states = features[:, : root + 1]
        for depth in range(4):
            output = drafter.norm(drafter.layers[0](embedded[:, : root + depth + 1], states, Causal()))[
                :, -1:
            ]
            torch.testing.assert_close(unrolled[depth][:, root + depth], output[:, 0])
            states = torch.cat([states, output], 1)


def test_dspark_learns_and_writes_both_forms(train, tiny, tmp_path):
    tiny = copy_model(tiny, tmp_path, max_position_embeddings=64)
    out, method = tmp_path / "drafter", ["--method", "dspark", "--draft-vocab", DRAFT_VOCABULARY]
    arguments = [tiny, "--out", out, "--minutes", 0.2, *method]
    train(*arguments)
    config, full = json.loads((out / "config.json").read_text()), load_file(out / "model.safetensors")
    assert (config["block_size"], config["markov_rank"], config["sample_from_anchor"]) == (7, 64, True)
    assert config["transformer_layer_config"]["num_hidden_layers"] == 2
    assert "--method dspark" in config["forerun"]["command"]
    assert [row["depth"] for row in results(out)["depths"]] == list(range(1, 8))
    trained = first_acceptance(out)

    train(*arguments, "--compact")
    assert first_acceptance(out) == pytest.approx(trained, abs=0.02)
    compact, kept = load_file(out / "model.safetensors"), full.keys() - {"lm_head.weight", "t2d"}
    matrices = {name for name in kept if full[name].ndim == 2}
    assert compact.keys() == kept | {name + "_scale" for name in matrices}
    for name in matrices:
        scale = compact[name + "_scale"]
        assert compact[name].dtype == torch.int8
        assert ((compact[name] * scale - full[name]).abs() <= scale).all()

    def start_of_training(name, *flags):
        shutil.copytree(
            out / "work", tmp_path / name / "work", ignore=lambda *_: ["run.json", "checkpoint.pt"]
        )
        train(tiny, "--out", tmp_path / name, "--minutes", 1e-6, *flags)
        return first_acceptance(tmp_path / name)

    assert trained > start_of_training("fresh", *method, "--layers", 3) + 0.02
    assert "layers.2.mlp.up_proj.weight" in load_file(tmp_path / "fresh/model.safetensors")
    assert start_of_training("continued", "--from", out) == pytest.approx(trained, abs=0.02)

    assert "another --method" in train(tiny, "--out", out, "--draft-vocab", DRAFT_VOCABULARY, status=1)
    assert "another --layers" in train(*arguments, "--layers", 1, status=1)
    start = [tiny, "--out", tmp_path / "refused", "--from"]
    assert "leave out --method" in train(*start, out, "--method", "eagle3", status=1)
    assert "only vanilla" in train(*start, copy_model(out, tmp_path, markov_head_type="rnn"), status=1)


@pytest.mark.parametrize("flags", [["--layers", 2], ["--method", "dspark", "--layers", 0]])
def test_bad_layers_are_refused(train, tiny, tmp_path, capsys, flags):
    with pytest.raises(SystemExit):
        train(tiny, "--out", tmp_path, *flags)
    assert "error: --layers" in capsys.readouterr().err


@pytest.mark.parametrize("draft_vocabulary", [DRAFT_VOCABULARY, VOCABULARY])
def test_speculators_loads_a_trained_dspark(train, tiny, tmp_path, draft_vocabulary):
    from speculators import SpeculatorModel

    tiny, out = copy_model(tiny, tmp_path, max_position_embeddings=64), tmp_path / "drafter"
    train(tiny, "--out", out, "--minutes", 1e-6, "--method", "dspark", "--draft-vocab", draft_vocabulary)
    loaded, stored = SpeculatorModel.from_pretrained(out), load_file(out / "model.safetensors")
    assert type(loaded).__name__ == "DSparkDraftModel" and loaded.config.sample_from_anchor
    weights = loaded.state_dict()
    for name, tensor in stored.items():
        assert torch.equal(weights[name].to(tensor.dtype), tensor), name
    borrowed = {"embed_tokens.weight", "lm_head.weight", "verifier_lm_head.weight", "verifier_norm.weight"}
    assert weights.keys() - stored.keys() <= borrowed


def test_speculators_loads_an_eagle_that_two_processes_trained(forerun, tiny, tmp_path):
    from speculators import SpeculatorModel

    tiny, out = copy_model(tiny, tmp_path, max_position_embeddings=64), tmp_path / "drafter"
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    command += ["-m", "forerun.train", tiny, "--out", out, "--minutes", "0.02", "--engine", forerun.path]
    command += ["--draft-vocab", str(DRAFT_VOCABULARY)]
    settings = {"PYTHONPATH": str(PACKAGE), "XDG_CACHE_HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(command, env=os.environ | settings | {"GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=300)
    assert results(out)["hardware"] == "2 x CPU" and results(out)["steps"] > 0
    assert sorted(path.name for path in out.glob("work/answers-*")) == ["answers-0.jsonl", "answers-1.jsonl"]

    loaded = SpeculatorModel.from_pretrained(out)
    assert type(loaded).__name__ == "Eagle3DraftModel"
    for name, tensor in load_file(out / "model.safetensors").items():
        assert torch.equal(loaded.state_dict()[name].to(tensor.dtype), tensor), name


class Twins:
    """One random DSpark as plain_block and as the trainer have it, and a batch of unequal conversations."""

    def __init__(self, folder, reduced):
        model = make_model("llama", num_hidden_layers=7).requires_grad_(False)
        model.lm_head.weight.copy_(model.lm_head.weight.bfloat16())  # as a drafter stores it
        model.save_pretrained(folder / "target")
        self.plain = Block(markov="vanilla", confidence="with markov", reduced=reduced)
        self.plain.draw(model, range(0, DRAFT_VOCABULARY, 2))
        self.plain.w["fc.weight"][:, :48] *= 4  # so that the aux states get different scales
        if reduced:
            self.plain.w["lm_head.weight"] = model.lm_head.weight[self.plain.tokens]
        self.folder, self.target = self.plain.save(folder / "drafter"), Target(str(folder / "target"))
        self.drafter = read_drafter(self.folder, self.target)
        self.teacher = Teacher(self.target, self.plain.aux_layers, torch.device("cpu"), torch.float32)
        self.conversations = [
            Conversation(np.array(random.Random(n).choices(range(VOCABULARY), k=n), np.int32), prompt_length)
            for n, prompt_length in ((18, 9), (5, 1), (12, 4))
        ]
        batch = make_batch(self.conversations, torch.device("cpu"))
        self.example = Example.of(batch, self.teacher, self.drafter.head(self.teacher))

    def drafts(self, offsets):
        """For each draft inside an answer: its index in Blocks, the text through it, q and the confidence."""
        for row, conversation in enumerate(self.conversations):
            text = conversation.tokens.tolist()
            for block, offset in enumerate(offsets[row].tolist()):
                anchor = conversation.prompt_length + offset
                depths = range(min(self.plain.size, len(text) - anchor - 1))
                states = self.plain.states(text[: anchor + 1]) if depths else None
                for k in depths:
                    path = text[anchor : anchor + k + 1]
                    q, confidence = self.plain.chances(states, path), self.plain.trust(states, path)
                    yield (row, block, k), text[: anchor + k + 2], q, confidence


@pytest.fixture(params=[False, True], ids=["whole", "reduced"])
def twins(request, tmp_path):
    return Twins(tmp_path, request.param)


@torch.no_grad()
def test_dspark_drafts_as_its_formulas_state(twins):
    drafter, example, offsets = twins.drafter, twins.example, torch.arange(8).expand(3, -1)
    blocks = Blocks(example.batch, offsets, twins.plain.size)
    states, before = drafter.states(example, blocks)
    confidences, choices = drafter.confidence_head(torch.cat([states, before], -1)), drafter.choices(example)
    drafts = list(twins.drafts(offsets))
    assert [list(index) for index, *_ in drafts] == blocks.valid.nonzero().tolist()
    for index, text, q, confidence in drafts:
        logits = drafter.logits(states[index][None], before[index][None], example.head)[0]
        torch.testing.assert_close(logits.log_softmax(-1), q[drafter.vocabulary].log(), atol=1e-4, rtol=0)
        torch.testing.assert_close(confidences[index].sigmoid(), confidence)
        assert example.batch.labels[blocks.scored[index]] == text[-1]
        assert drafter.vocabulary[choices[index[2], blocks.scored[index]]] == q.argmax()


def test_dspark_follows_the_gradient_of_its_loss(twins):
    drafter, plain = twins.drafter, twins.plain
    torch.manual_seed(0)
    drafter.find_gradients(twins.example, 0.5)
    torch.manual_seed(0)
    offsets = random_offsets(twins.example.batch)
    for weight in plain.w.values():
        weight.requires_grad_()
    loss = 0
    for (*_, k), text, q, confidence in twins.drafts(offsets):
        p = plain.target(torch.tensor([text[:-1]])).logits[0, -1, plain.tokens].softmax(-1)
        distance = (q[plain.tokens] - p).abs().sum()
        surprise = -q[text[-1]].log() if text[-1] in plain.tokens else 0
        doubt = torch.nn.functional.binary_cross_entropy(confidence, 1 - distance.detach() / 2)
        loss = loss + 0.5 * math.exp(-k / 4) * (0.1 * surprise + 0.9 * distance + doubt)
    loss.backward()
    plain.w["fc.weight"].grad *= drafter.aux_scales.repeat_interleave(48)
    torch.testing.assert_close(
        {name: weight.grad for name, weight in drafter.named_parameters()},
        {name: weight.grad for name, weight in plain.w.items() if name != "lm_head.weight"},
        atol=1e-4,
        rtol=1e-4,
    )


def test_dspark_is_written_as_it_was_read(twins):
    tensors = stored_tensors(twins.drafter, twins.teacher, compact=False)
    torch.testing.assert_close(tensors, load_file(twins.folder / "model.safetensors"), atol=0, rtol=0)
    config, plain = describe(twins.drafter, twins.target, ""), twins.plain.config()
    layer, plain_layer = config["transformer_layer_config"], plain.pop("transformer_layer_config")
    assert {key: config[key] for key in plain} == plain
    differing = {key for key, value in plain_layer.items() if layer.get(key) != value}
    assert differing == {"max_position_embeddings", "layer_types", "use_sliding_window"}


def test_a_round_starts_where_the_last_one_ended():
    hits = np.array([[1, 1, 1, 0, 1, 1, 1], [0, 1, 0, 0, 0, 0, 0]], bool)
    assert play([hits], 2) == ([4, 2], [3, 1])
    assert play([hits], 1) == ([4], [4])


def test_answers_are_cut_where_they_loop():
    assert before_loop(list(range(100)) + [7, 8] * 50) == list(range(100)) + [7, 8, 7, 8]
    assert before_loop(list(range(50)) * 2) == list(range(50)) * 2


def test_a_journal_goes_on_after_a_torn_line(tmp_path):
    path = tmp_path / "answers-0.jsonl"
    path.write_text('{"n": 0, "generated": 1, "seconds": 5}\n{"n": 1, "gene')
    fill_journal(path, 5, False, lambda done: ({"n": n, "generated": 1} for n in range(done, 100)))
    assert [entry["n"] for entry in read_journal(path)] == list(range(16))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "at least 2 different prompts"),
        ('{"prompt": "a"}\n{"prompt"\n', "line 2 is not JSON"),
        ('{"prompt": "a"}\n\n{"turns": ["b"]}\n', 'line 3 must be an object with "messages" or "prompt"'),
        ('{"prompt": [999]}\n{"prompt": [998]}\n', "the engine refuses every prompt"),
    ],
)
def test_bad_prompts_are_refused(train, tiny, tmp_path, content, message):
    (tmp_path / "prompts").write_text(content)
    assert message in train(tiny, "--out", tmp_path / "out", "--prompts", tmp_path / "prompts", status=1)


def test_bad_paths_are_refused(train, tiny, tmp_path):
    out = ["--out", tmp_path / "out"]
    assert "neither a folder nor a model" in train(tmp_path / "missing", *out, status=1)
    assert "has no config.json" in train(tmp_path, *out, status=1)
    (tmp_path / "m.gguf").touch()
    for model in (tmp_path, tmp_path / "m.gguf", "owner/name:Q4_K_M"):
        assert "is in GGUF" in train(model, *out, status=1)
    quantised = copy_model(tiny, tmp_path, quantization_config={"quant_method": "fp8"})
    assert "is quantised" in train(quantised, *out, status=1)
    assert "cannot run the engine" in train(tiny, *out, "--engine", tmp_path / "missing", status=1)
    assert "is not a drafter" in train(tiny, *out, "--from", tiny, status=1)
    assert "already holds a model" in train(tiny, "--out", tiny, status=1)
