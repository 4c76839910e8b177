"""Configuring the build."""

import subprocess

from conftest import ROOT

NVCC = """#!/bin/sh
[ "$1" = --version ] && echo "Cuda compilation tools, release 12.8, V12.8.93" && exit 0
echo "unsupported GNU version" >&2
exit 1
"""


def test_an_nvcc_that_cannot_compile_leaves_cuda_out(tmp_path):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text(NVCC)
    nvcc.chmod(0o755)
    command = ["cmake", "-S", ROOT, "-B", tmp_path, "-G", "Ninja", "-DFORERUN_BACKEND_ONLY=ON"]
    command.append("-DCMAKE_UNITY_BUILD=OFF")  # so that each file is listed
    result = subprocess.run([*command, f"-Dnvcc={nvcc}"], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert "Building without CUDA" in result.stderr and "unsupported GNU version" in result.stderr
    assert "cuda/absent.cc" in (tmp_path / "compile_commands.json").read_text()
