"""The drafter trainer, on a tiny model."""

import json
import os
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
from forerun.train.corpus import Conversation
from forerun.train.drafter import Drafter, Shape
from forerun.train.formats import read_drafter
from forerun.train.generate import before_loop, fill_journal, read_journal
from forerun.train.target import Target, Teacher
from forerun.train.team import Team
from safetensors.torch import load_file
from tiny_models import VOCABULARY, copy_model, edit_json, load_tokenizer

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
    team, target = Team(), Target(str(folder))
    drafter = read_drafter(shipped, target).to(team.device)
    table = measure(
        drafter, Teacher(target, drafter.shape.taps, team.device, team.dtype), team, conversations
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
    shape = Shape(16, 24, heads=4, kv_heads=2, head_width=8, norm_eps=1e-5, rope_theta=100, taps=(0, 1, 2))
    drafter = Drafter(shape, torch.arange(4))
    taps, embedded = list(torch.randn(3, 1, 9, 16)), torch.randn(1, 9, 16)
    unrolled = list(drafter.unroll(taps, embedded, torch.arange(9)[None], 4))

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

    features = drafter.fc(torch.cat([norm(tap) for norm, tap in zip(drafter.fc_norm, taps, strict=True)], -1))
    for root in range(6):
        states = features[:, : root + 1]
        for depth in range(4):
            output = drafter.norm(drafter.layers[0](embedded[:, : root + depth + 1], states, Causal()))[
                :, -1:
            ]
            torch.testing.assert_close(unrolled[depth][:, root + depth], output[:, 0])
            states = torch.cat([states, output], 1)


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
    assert "cannot run the engine" in train(tiny, *out, "--engine", tmp_path / "missing", status=1)
    assert "is not a drafter" in train(tiny, *out, "--from", tiny, status=1)
    assert "already holds a model" in train(tiny, "--out", tiny, status=1)
