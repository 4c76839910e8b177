import importlib
import json
import os
import subprocess
from pathlib import Path

import pytest
from command import Forerun

# The workers fill the cores, and PyTorch's idle threads spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("FORERUN_BUILD", ROOT / "build")).resolve()

# The package's compiled module is in the build folder, which an installed package has in its own.
importlib.import_module("forerun").__path__.append(str(BUILD))

# A sanitized module would need a Python that was started with the sanitizer's runtime.
collect_ignore = ["library"] if "sanitized" in BUILD.name else []


@pytest.fixture(scope="session")
def build():
    """The folder with the command and the probes: build/, or $FORERUN_BUILD."""
    return BUILD


@pytest.fixture(scope="session")
def forerun(build):
    return Forerun(build / "forerun")


@pytest.fixture(scope="session")
def real_model():
    """Gives the folder of a SmolLM2 model, by its size."""
    from hub_models import download

    return lambda size: download(f"HuggingFaceTB/SmolLM2-{size}-Instruct")


@pytest.fixture(scope="session")
def smol(real_model):
    return real_model("135M")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A small random Llama with a tokenizer and a chat template. Copy it before changing it."""
    from tiny_models import make_model, save_tokenizer

    folder = tmp_path_factory.mktemp("tiny")
    make_model("llama").bfloat16().save_pretrained(folder)
    save_tokenizer(folder)
    return folder


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request, forerun, tiny):
    if request.param == "cuda":
        result = forerun("run", tiny, "a", "--max-tokens", 1, "--device", "cuda")
        if "cannot use the GPU" in result.stderr:
            pytest.skip(result.stderr.strip())
    return request.param


@pytest.fixture(scope="session")
def parrot(tmp_path_factory):
    from parrot import SCRIPTS, save_parrot

    folder = tmp_path_factory.mktemp("parrot")
    save_parrot(folder, SCRIPTS)
    return folder


@pytest.fixture(scope="session")
def grammar_probe(build):
    """Asks tests/tools/grammar_probe.cc."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen([build / "grammar_probe"], **pipes) as process:

        def ask(**request):
            print(json.dumps(request), file=process.stdin, flush=True)
            reply = json.loads(process.stdout.readline())
            assert "fault" not in reply, request
            return reply

        yield ask
