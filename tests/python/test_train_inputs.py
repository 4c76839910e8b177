"""The trainer's command line, prompt files and downloads."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from forerun.train.errors import TrainError
from forerun.train.prompts import read_prompts, user_turn
from forerun.train.target import check_digests
from mock_hub import etag_of


def train(line, **options):
    command = [sys.executable, "-m", "forerun.train", *line.split()]
    return subprocess.run(command, cwd=Path(__file__).parents[2] / "python", **options).returncode


def test_prompt_files_in_every_form(tmp_path):
    texts = ["[INST] é", "two"]
    bodies = [user_turn(text) for text in texts]
    path = tmp_path / "prompts"
    for content in (
        "\r\n".join(texts),
        json.dumps(texts),
        json.dumps(bodies, indent=2),
        "\n".join(json.dumps(body, indent=2) for body in bodies),
        "\n".join(json.dumps({"url": "/v1/chat/completions", "body": body}) for body in bodies),
    ):
        path.write_text(content, "utf-8-sig")
        assert read_prompts(path) == bodies
    for encoding in ("utf-16", "utf-16-le"):
        path.write_text("one\ntwo", encoding)
        with pytest.raises(TrainError, match="UTF-8"):
            read_prompts(path)


@pytest.mark.parametrize(
    ("line", "status"), [("-h", 0), ("-hf a/b", 2), ("-help", 2), ("m --out o --hel", 2)]
)
def test_only_a_request_for_help_succeeds(line, status):
    assert train(line) == status


def test_a_full_log_leaves_the_status_alone():
    with open("/dev/full", "w") as full:
        assert train("m --out o --engine /no/such", stderr=full) == 1


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_damaged_download_leaves_the_cache(tmp_path, name):
    (snapshot := tmp_path / "snapshot").mkdir()
    (blob := tmp_path / etag_of(name, b"whole")).write_bytes(b"whole")
    (snapshot / name).symlink_to(blob)
    check_digests(snapshot)
    blob.write_bytes(b"wh0le")
    with pytest.raises(TrainError, match=f"{name} arrived damaged"):
        check_digests(snapshot)
    assert list(tmp_path.rglob("*")) == [snapshot]
