"""Runs clang-format and clang-tidy on all C++ and CUDA files. It needs build-lint/ of `make lint`."""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SUFFIXES = {".cc", ".h", ".cu", ".cuh"}
UNITY_CHECKS = "--checks=-bugprone-suspicious-include"
COMMON_FLAGS = ["-std=c++20", "-Iinclude", "-Isrc"]


def sources() -> list[Path]:
    folders = (ROOT / name for name in ("examples", "include", "src", "tests"))
    return sorted(path for folder in folders for path in folder.rglob("*") if path.suffix in SUFFIXES)


def tidy_arguments(path: Path, commands: dict[Path, str]) -> list[str] | None:
    """How clang-tidy is to compile a file, or None if this machine cannot."""
    if path.suffix == ".cu":
        if path not in commands:
            return None
        nvcc = next(word for word in commands[path].split() if word.endswith("nvcc"))
        cuda = Path(nvcc).resolve().parents[1]
        flags = ["-xcuda", "--cuda-host-only", f"--cuda-path={cuda}", "-Wno-unknown-cuda-version"]
        flags.append("-D_CG_CLUSTER_INTRINSICS_AVAILABLE")  # otherwise only nvcc gets the cluster API
        return [UNITY_CHECKS, "--", *COMMON_FLAGS, *flags, f"-isystem{cuda}/include/cccl"]
    if path in commands:
        return [
            "-p",
            "build-lint",
            "--extra-arg=-Wno-unknown-warning-option",
            UNITY_CHECKS,
        ]
    if path.parent.name == "isa":
        return ["--", *COMMON_FLAGS, "--target=aarch64-linux-gnu"] if path.stem == "neon" else None
    return ["--", *COMMON_FLAGS]


def tidy(path: Path, commands: dict[Path, str]) -> bool:
    arguments = tidy_arguments(path, commands)
    if arguments is None:
        print(f"skipped {path.relative_to(ROOT)}, which this machine does not build")
        return True
    command = ["clang-tidy-22", "--quiet", "--config-file=.clang-tidy", str(path), *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout, result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", action="store_true", help="rewrite the files, and do nothing else")
    files = sources()
    if parser.parse_args().format:
        return subprocess.call(["clang-format-22", "-i", *files])
    formatted = subprocess.call(["clang-format-22", "--dry-run", "-Werror", *files]) == 0

    database = json.loads((ROOT / "build-lint/compile_commands.json").read_text())
    commands = {Path(entry["file"]).resolve(): entry["command"] for entry in database}
    # Most of the time goes to headers, so a folder that compiles as one file is checked as one.
    units = [
        path for path in commands if path.parent.name == "Unity" and path.parents[1].name != "xgrammar.dir"
    ]
    covered = "".join(path.read_text() for path in units)
    units += [path for path in files if path.suffix in {".cc", ".cu"} and f'"{path}"' not in covered]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        clean = list(pool.map(lambda path: tidy(path, commands), units))
    print(f"clang-tidy found faults in {clean.count(False)} of {len(units)} files")
    return 0 if formatted and all(clean) else 1


if __name__ == "__main__":
    sys.exit(main())
