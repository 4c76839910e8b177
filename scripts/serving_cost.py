"""Measures what the server costs against `forerun run --input`, and what a JSON schema costs in the server.

The two sides of a ratio take turns, each in a fresh process, greedy and without the prefix cache. The schema
is timed on the prompts that get the same tokens without it, so that both sides do the same work.
"""

import argparse
import json
import re
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

Body = dict[str, Any]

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
    "summary": "She wrote the first published program, and saw that machines could work on more than numbers.",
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


class Rig:
    def __init__(self, forerun: str, flags: list[str], batch: int, file: Path) -> None:
        self.forerun, self.batch, self.file = forerun, str(batch), file
        self.flags = [*flags, "--max-batch", self.batch, "--no-prefix-cache"]

    def write(self, bodies: list[Body]) -> str:
        lines = (json.dumps({"temperature": 0, "max_tokens": 128} | body) + "\n" for body in bodies)
        self.file.write_text("".join(lines))
        return str(self.file)

    def run(self, bodies: list[Body]) -> subprocess.CompletedProcess[str]:
        command = [self.forerun, "run", *self.flags, "--input", self.write(bodies)]
        return subprocess.run(command, capture_output=True, text=True, check=True)

    def tokens(self, bodies: list[Body]) -> list[list[int]]:
        return [json.loads(line)["token_ids"] for line in self.run(bodies).stdout.splitlines()]

    def run_speed(self, bodies: list[Body]) -> float:
        return float(re.findall(r"(\S+) tokens/s", self.run(bodies).stderr)[-1])

    def server_speed(self, bodies: list[Body]) -> float:
        with subprocess.Popen(
            [self.forerun, "serve", *self.flags, "--port", "0"], stderr=subprocess.PIPE, text=True
        ) as server:
            try:
                url = next(
                    found[1] for line in server.stderr or [] if (found := re.search(r"at (http\S+)", line))
                )
                load = [
                    "--concurrency",
                    self.batch,
                    "--requests",
                    str(len(bodies)),
                    "--prompts",
                    self.write(bodies),
                ]
                report = subprocess.check_output([self.forerun, "bench", "--url", url, *load, "--json"])
            finally:
                server.terminate()
                server.communicate()
        return float(json.loads(report)["results"][0]["tokens_per_second"])


def compare(name: str, base: Callable[[], float], other: Callable[[], float], repeats: int) -> None:
    pairs = []
    for repeat in range(repeats):
        speeds = {side: side() for side in ([base, other] if repeat % 2 == 0 else [other, base])}
        pairs.append((speeds[base], speeds[other] / speeds[base]))
    speed, ratios = statistics.median(pair[0] for pair in pairs), [pair[1] for pair in pairs]
    spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
    print(f"{name}: {statistics.median(ratios):.3f} ({spread}) of {speed:.1f} tokens/s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=1, help="requests that run together, and clients")
    parser.add_argument("--requests", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--only", choices=["server", "schema"])
    parser.add_argument("forerun", help="the command")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="the model, and more flags of the engine")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rig = Rig(options.forerun, options.flags, options.batch, Path(folder) / "requests.jsonl")

        def enough(bodies: list[Body]) -> list[Body]:
            return [bodies[i % len(bodies)] for i in range(options.requests)]

        if options.only != "schema":
            chats = enough(
                [{"messages": [{"role": "user", "content": f"Who was {each}?"}]} for each in PEOPLE]
            )
            compare(
                "server against run",
                lambda: rig.run_speed(chats),
                lambda: rig.server_speed(chats),
                options.repeats,
            )
        if options.only != "server":
            asked = [describe(person) for person in PEOPLE]
            answers = zip(
                asked, rig.tokens(asked), rig.tokens([body | WITH_SCHEMA for body in asked]), strict=True
            )
            alike = [body for body, unbound, bound in answers if unbound == bound]
            if not alike:
                raise SystemExit("the model never writes this JSON by itself; use an instruction-tuned one")
            free = enough(alike)
            held = [body | WITH_SCHEMA for body in free]
            name = f"schema against none, on {len(alike)} of {len(asked)} prompts"
            compare(name, lambda: rig.server_speed(free), lambda: rig.server_speed(held), options.repeats)


if __name__ == "__main__":
    main()
