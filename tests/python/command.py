"""Runs the forerun command as a user would."""

import json
import re
import subprocess

import pytest


class Forerun:
    def __init__(self, path, launcher=()):
        self.path = path
        self.command = [*launcher, path]

    def __call__(self, *arguments, stdin=b"", **options):
        command = [*self.command, *map(str, arguments)]
        result = subprocess.run(command, input=stdin, capture_output=True, timeout=300, **options)
        result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode(errors="replace")
        return result

    def lines(self, model, text, *flags):
        """The answers to the bytes of an input file."""
        result = self("run", model, "--input", "-", *flags, stdin=text)
        answers = [json.loads(line) for line in result.stdout.split("\n")[:-1]]
        all_failed = bool(answers) and all(answer.get("error") for answer in answers)
        assert result.returncode == all_failed, result.stderr
        return answers

    def answers(self, model, requests, *flags):
        answers = self.lines(model, "".join(json.dumps(body) + "\n" for body in requests).encode(), *flags)
        assert len(answers) == len(requests)
        return answers

    def peak_memory(self, *arguments):
        """In bytes. A child's peak starts at its parent's size, so a small process must stand between."""
        result = Forerun(self.path, ["time", "-f", "%M"])(*arguments)
        assert result.returncode == 0, result.stderr
        return int(result.stderr.split()[-1]) * 1024

    def memory_flags(self, model, megabytes):
        """Flags that give a rank on the CPU that much memory, whatever the machine has."""
        probe = self("run", model, "--input", "-", "--device", "cpu", "--gpu-memory-utilization", 1e-6)
        total = float(re.search(r"allows ([0-9.]+) kB", probe.stderr)[1]) * 1e9
        return ["--gpu-memory-utilization", megabytes * 1e6 / total]

    def refusal(self, *arguments, **options):
        """The message of a command that must fail cleanly."""
        result = self(*arguments, **options)
        assert (result.returncode, result.stdout) == (1, ""), result.stderr
        assert "Sanitizer" not in result.stderr and "runtime error" not in result.stderr
        assert result.stderr.splitlines()[-1].startswith("forerun: ")
        return result.stderr


def few_sanitized(cases):
    """For slow cases that run much the same code: the sanitized build takes every sixth, from the last."""
    return [
        pytest.param(
            *case if isinstance(case, tuple) else [case], marks=[pytest.mark.full_size] if i % 6 else []
        )
        for i, case in enumerate(reversed(cases))
    ]


def outputs(answers):
    """What must not depend on how the answers were computed."""
    return [{key: value for key, value in answer.items() if key != "stats"} for answer in answers]


def accepted(answers):
    return sum(answer["stats"]["accepted"] for answer in answers)
