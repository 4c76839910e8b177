"""Measures how far each smaller format moves a model's next-token distribution from bf16's.

The text is the bf16 model's own greedy answers to the first turns of prompts in Spec-Bench's format. Every
format reads that same text, and the whole vocabulary is compared at every few tokens of the answers.
"""

import argparse
import json
import subprocess
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

FORMATS = [("int8", "auto"), ("fp8", "auto"), ("int4", "auto"), ("none", "int8")]


def output_of(command: list[str], lines: list[str]) -> list[str]:
    text = "".join(line + "\n" for line in lines)
    return subprocess.run(
        command, input=text, stdout=subprocess.PIPE, text=True, check=True
    ).stdout.splitlines()


def answer_prefixes(options: argparse.Namespace) -> list[str]:
    turns = [json.loads(line)["turns"][0] for line in options.prompts.read_text().splitlines()]
    bodies = [{"messages": [{"role": "user", "content": turn}]} for turn in turns[:: options.every_prompt]]
    command = [f"{options.build}/forerun", "run", options.model, "--input", "-", "--device", options.device]
    lines = output_of([*command, "--temperature", "0", "--max-tokens", "96"], list(map(json.dumps, bodies)))
    return [
        " ".join(map(str, answer["prompt_token_ids"] + answer["token_ids"][:count]))
        for answer in map(json.loads, lines)
        for count in range(0, len(answer["token_ids"]), options.every_token)
    ]


def logprobs(options: argparse.Namespace, prefixes: list[str], quant: str, cache: str) -> NDArray[np.float64]:
    command = [f"{options.build}/logits_probe", options.model, options.device, quant, cache]
    logits = np.loadtxt(output_of(command, prefixes))
    return np.asarray(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--build", default="build", help="the folder that `make test` builds")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--every-prompt", type=int, default=20)
    parser.add_argument("--every-token", type=int, default=4)
    options = parser.parse_args()
    prefixes = answer_prefixes(options)
    exact = logprobs(options, prefixes, "none", "auto")
    print(f"{len(prefixes)} places\n--quant  --kv-cache-dtype  mean KL, nats  same top token")
    for quant, cache in FORMATS:
        own = logprobs(options, prefixes, quant, cache)
        divergence = (np.exp(exact) * (exact - own)).sum(1).mean()
        print(f"{quant:8} {cache:16} {divergence:14.5f} {np.mean(own.argmax(1) == exact.argmax(1)):15.1%}")


if __name__ == "__main__":
    main()
