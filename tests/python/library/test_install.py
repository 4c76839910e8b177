"""What users install, run outside the checkout, and the README's examples with it."""

import json
import os
import re
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from command import Forerun
from conftest import ROOT
from forerun import LLM, SamplingParams
from served import Server
from test_ranks import MPIRUN

GREEDY = SamplingParams(temperature=0, max_tokens=64)
PROMPT = "one two one two one two"


def blocks(language, page="README.md"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run(command, cwd, env=None):
    result = subprocess.run(
        command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=1500
    )
    assert result.returncode == 0, f"{command}\n{result.stdout[-3000:]}\n{result.stderr[-3000:]}"
    return result


def new_environment(folder, build):
    """Borrows this environment's packages. With its pybind11 and compiler, ccache has a wheel's objects."""
    run([sys.executable, "-m", "venv", "--without-pip", folder], ROOT)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (folder / "bin/pip").write_text(f'#!/bin/sh\nexec {folder}/bin/python -m pip "$@" --no-build-isolation\n')
    (folder / "bin/pip").chmod(0o755)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "PYTHON"))}
    compiler = re.search("CMAKE_CXX_COMPILER:.*=(.*)", (build / "CMakeCache.txt").read_text())[1]
    own = {"CXX": compiler, "CMAKE_ARGS": f"-DFORERUN_XGRAMMAR_LIBRARY={build}/libxgrammar.a"}
    return packages, inherited | own | {"PATH": f"{folder}/bin:{os.environ['PATH']}"}


def test_the_readme_and_the_installed_package(build, tmp_path, tiny, real_model):
    real_model("360M")
    packages, env = new_environment(tmp_path / "venv", build)
    (tmp_path / "requests.jsonl").write_text('{"prompt": "1, 2, 3,", "max_tokens": 8, "temperature": 0}\n')
    said = {}
    for line in "".join(blocks("sh")).splitlines():
        words = shlex.split(line, comments=True)
        if words[:2] == ["forerun", "serve"]:
            with Server(Forerun(tmp_path / "venv/bin/forerun"), *words[2:], cwd=tmp_path) as server:
                assert json.loads(server.call("/v1/models").text)["data"][0]["id"] == words[2]
        elif words != ["make", "test"]:  # which CI runs itself
            said[" ".join(words)] = run(words, tmp_path if words[0] == "forerun" else ROOT, env)

    assert "class Stack" in said["make run"].stdout
    [answer, batch] = (result for line, result in said.items() if line.startswith("forerun run"))
    assert "light" in answer.stdout and "drafter: eagle3" in answer.stderr
    assert json.loads(batch.stdout)["text"].startswith(" 4, 5")
    [program] = blocks("python")
    printed = run(["python", "-c", f"{program}\nprint(llm.drafter)"], tmp_path, env).stdout
    assert "Paris" in printed and "eagle3" in printed.splitlines()[-1]

    package = packages / "forerun"
    assert not any(path.is_symlink() for path in package.rglob("*"))
    assert all((package / name).is_file() for name in ("py.typed", "_core.pyi", "ops/bench/__main__.py"))
    assert "--minutes" in run([tmp_path / "venv/bin/forerun", "train", "--help"], tmp_path).stdout

    expected = LLM(tiny).generate(PROMPT, GREEDY)[0].outputs[0].text + "\n"
    example = run(["python", ROOT / "examples/own_drafter.py", tiny, PROMPT], tmp_path, env)
    assert example.stdout == expected and int(example.stderr.split()[0]) > 0
    script = (
        f"import sys; from forerun import *; llm = LLM({str(tiny)!r}, data_parallel_size=2, threads=1)\n"
        "greedy = SamplingParams(temperature=0, max_tokens=64)\n"
        f"print(llm.generate([{PROMPT!r}] * 2, greedy)[1].outputs[0].text)\n"
        "assert 'torch' not in sys.modules"
    )
    assert run([*MPIRUN, "-n", "2", "python", "-c", script], tmp_path, env).stdout == expected


def test_the_examples_of_the_apis(real_model, smol):
    real_model("360M")
    programs = blocks("python", "docs/apis.md")
    assert len(programs) == 3
    for program in programs:
        exec(program, {})


def test_cmake_finds_the_installed_library(build, tmp_path, tiny):
    run(["cmake", "--install", build, "--prefix", tmp_path / "staged"], ROOT)
    prefix = (tmp_path / "staged").rename(tmp_path / "moved")
    run(
        ["cmake", "-S", ROOT / "examples", "-B", "out", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}"],
        tmp_path,
    )
    run(["cmake", "--build", "out"], tmp_path)

    expected = LLM(tiny).generate(PROMPT, GREEDY)[0].outputs[0].text + "\n"
    assert run(["out/stream", tiny, PROMPT], tmp_path).stdout == expected
    example = run(["out/own_drafter", tiny, PROMPT], tmp_path)
    assert example.stdout == expected and int(example.stderr.split()[0]) > 0
    with pytest.raises(AssertionError, match="absent"):
        run(["out/stream", "./absent", PROMPT], tmp_path)

    assert run([prefix / "bin/forerun", "--version"], tmp_path).stdout.startswith("forerun ")
    [library] = prefix.rglob("libforerun.so")
    assert Path(prefix / "bin/forerun").resolve().parent == library.parent
    assert (library.parent / "drafters/SmolLM2-360M-Instruct/model.safetensors").is_file()
    symbols = run(["nm", "--dynamic", "--demangle", "--defined-only", library], ROOT).stdout.splitlines()
    assert all(re.search(r" forerun::(Engine::|PreparedRequest::|Error$|PromptTooLong$)", s) for s in symbols)
    for name in ("own_drafter.cc", "own_drafter.py"):
        assert len((ROOT / "examples" / name).read_text().splitlines()) < 50
