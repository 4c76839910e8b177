"""Measures what the server costs against `forerun run --input`, and what a JSON schema costs in the server.

The two sides of a ratio take turns, with the same requests all at once, greedy and without the prefix cache.
The server streams to `forerun bench --url`. The schema is timed on the prompts that get the same tokens
without it, so that both sides do the same work.
"""

import argparse
import json
import re
import statistics
import subprocess
import time
from collections.abc import Callable
from functools import partial
from typing import Any

Body = dict[str, Any]
Side = Callable[[list[Body]], float]  # one side of a comparison; returns tokens/s

PEOPLE = [
    "Marie Curie",
    "Alan Turing",
    "Frida Kahlo",
    "Charles Darwin",
    "Jane Austen",
    "Nikola Tesla",
    "Isaac Newton",
    "Pablo Picasso",
    "Albert Einstein",
    "Mark Twain",
    "Claude Monet",
    "Galileo Galilei",
    "Leo Tolstoy",
    "Niels Bohr",
    "Rosa Parks",
    "Franz Kafka",
]
EXAMPLE = {
    "name": "Ada Lovelace",
    "born": 1815,
    "fields": ["mathematics", "computing"],
    "summary": "She wrote the first published program, and saw that machines could do more than count.",
}
STRING = {"type": "string"}
SCHEMA = {
    "type": "object",
    "properties": {
        "name": STRING,
        "born": {"type": "integer"},
        "fields": {"type": "array", "items": STRING},
        "summary": STRING,
    },
    "required": list(EXAMPLE),
    "additionalProperties": False,
}
WITH_SCHEMA = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA}}
}


def describe(person: str) -> Body:
    turns = ["Describe Ada Lovelace as JSON.", json.dumps(EXAMPLE), f"Describe {person} as JSON."]
    roles = ["user", "assistant", "user"]
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, turns, strict=True)]}


def as_lines(bodies: list[Body]) -> str:
    return "".join(json.dumps({"temperature": 0, "max_tokens": 96} | body) + "\n" for body in bodies)


def tokens_from_run(run: subprocess.Popen[str], bodies: list[Body]) -> list[list[int]]:
    assert run.stdin is not None and run.stdout is not None
    print(as_lines(bodies), end="", file=run.stdin, flush=True)
    return [json.loads(run.stdout.readline())["token_ids"] for _ in bodies]


def speed_of_run(run: subprocess.Popen[str], bodies: list[Body]) -> float:
    start = time.perf_counter()
    return sum(map(len, tokens_from_run(run, bodies))) / (time.perf_counter() - start)


def speed_of_server(forerun: str, url: str, bodies: list[Body]) -> float:
    load = ["--concurrency", str(len(bodies)), "--requests", str(len(bodies)), "--prompts", "-"]
    command = [forerun, "bench", "--url", url, *load, "--json"]
    report = subprocess.run(
        command, input=as_lines(bodies), capture_output=True, text=True, check=True
    ).stdout
    return float(json.loads(report)["results"][0]["tokens_per_second"])


def compare(name: str, sides: tuple[Side, Side], bodies: list[Body], options: argparse.Namespace) -> None:
    speeds, ratios = [], []
    for turn in range(options.turns + 1):
        count = options.requests or options.batch
        batch = [bodies[(turn * count + i) % len(bodies)] for i in range(count)]
        pair = {side: sides[side](batch) for side in (turn % 2, 1 - turn % 2)}
        if turn > 0:  # the first turn is a warm-up
            speeds.append(pair[0])
            ratios.append(pair[1] / pair[0])
    low, median, high = statistics.quantiles(ratios)
    print(
        f"{name}: {median:.3f} (quartiles {low:.3f}, {high:.3f}) of {statistics.median(speeds):.1f} tokens/s",
        flush=True,
    )


def measure(run: subprocess.Popen[str], url: str, options: argparse.Namespace) -> None:
    served = partial(speed_of_server, options.forerun, url)
    if options.only != "schema":
        chats = [{"messages": [{"role": "user", "content": f"Who was {person}?"}]} for person in PEOPLE]
        compare("server against run", (partial(speed_of_run, run), served), chats, options)
    if options.only == "server":
        return

    def bound(bodies: list[Body]) -> list[Body]:
        return [body | WITH_SCHEMA for body in bodies]

    asked = [describe(person) for person in PEOPLE]
    answers = zip(asked, tokens_from_run(run, asked), tokens_from_run(run, bound(asked)), strict=True)
    alike = [body for body, free, held in answers if free == held]
    if not alike:
        raise SystemExit("the model never writes this JSON by itself; use an instruction-tuned one")
    name = f"schema against none, on {len(alike)} of {len(asked)} prompts"
    compare(name, (served, lambda bodies: served(bound(bodies))), alike, options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=1, help="requests that run together")
    parser.add_argument("--requests", type=int, help="in a turn; by default one batch")
    parser.add_argument("--turns", type=int, default=24, help="for each side of a ratio")
    parser.add_argument("--only", choices=["server", "schema"])
    parser.add_argument("forerun", help="the command")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="the model, and more flags of the engine")
    options = parser.parse_args()
    flags = [*options.flags, "--max-batch", str(options.batch), "--no-prefix-cache"]
    start = partial(subprocess.Popen, text=True)
    with (
        start(
            [options.forerun, "run", *flags, "--input", "-"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as run,
        start([options.forerun, "serve", *flags, "--port", "0"], stderr=subprocess.PIPE) as server,
    ):
        try:
            url = next(
                found[1] for line in server.stderr or [] if (found := re.search(r"at (http\S+)", line))
            )
            measure(run, url, options)
        finally:
            server.terminate()
            server.communicate()


if __name__ == "__main__":
    main()
