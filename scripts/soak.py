"""Starts a server and loads it with clients that hang up, then checks that it is as it was before.

Give the server a small --kv-cache-tokens, so that it preempts. The number of drafts is fixed, since the
controller would make acceptance depend on the clock.
"""

import argparse
import http.client
import json
import random
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

Body = dict[str, Any]

WORDS = ["river", "stone", "list", "sort", "why", "the", "moon", "count", "write", "poem", "of", "code"]
PROBE = {"prompt": "def fibonacci(n):", "max_tokens": 96, "temperature": 0, "ignore_eos": True}
SCHEMA = {"type": "object", "properties": {"title": {"type": "string"}}, "required": ["title"]}
MOST_GROWTH = 1.02  # the factor by which memory may grow in the second half of the run


def send(port: int, path: str, body: Body | None = None) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
    connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
    return connection


def metric(port: int, name: str) -> float:
    lines = send(port, "/metrics").getresponse().read().decode().splitlines()
    return next(float(line.split()[-1]) for line in lines if re.match(f"vllm:{name}", line))


def probe(port: int) -> Body:
    answer = json.load(send(port, "/v1/completions", PROBE).getresponse())
    return {"text": answer["choices"][0]["text"], **answer["speculation"]}


def random_call(chance: random.Random) -> tuple[str, Body]:
    text = " ".join(chance.choices(WORDS, k=chance.randint(1, 25)))
    messages = [{"role": "user", "content": text}]
    calls: list[tuple[str, Body]] = [
        ("/v1/completions", {"prompt": text, "n": 2, "echo": True, "logprobs": 2}),
        ("/v1/chat/completions", {"messages": messages, "prediction": {"content": text}}),
        ("/v1/chat/completions", {"messages": messages, "guided_json": SCHEMA}),
        ("/v1/responses", {"input": text}),
        ("/v1/messages", {"messages": messages}),
    ]
    path, body = chance.choice(calls)
    return path, body | {"max_tokens": chance.randint(1, 150), "stream": chance.random() < 0.7}


def run_client(port: int, seed: int, deadline: float) -> int:
    chance = random.Random(seed)
    calls = 0
    while time.monotonic() < deadline:
        path, body = random_call(chance)
        connection = send(port, path, body)
        calls += 1
        if chance.random() < 0.2:
            time.sleep(chance.random() * 0.05)
        else:
            response = connection.getresponse()
            text = response.read(chance.randint(1, 3000) if chance.random() < 0.3 else None)
            if response.status != 200 or b'"server_error"' in text or b'"api_error"' in text:
                raise RuntimeError(f"{path} {body} failed: {text!r}")
            response.close()
        connection.close()
    return calls


def resident_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0]) / 1024


def soak(port: int, pid: int, options: argparse.Namespace) -> dict[str, bool]:
    before = probe(port)
    deadline = time.monotonic() + options.seconds
    with ThreadPoolExecutor(options.clients) as pool:
        clients = [pool.submit(run_client, port, seed, deadline) for seed in range(options.clients)]
        memory = []
        for _ in range(10):
            time.sleep(options.seconds / 10)
            memory.append(resident_megabytes(pid))
        calls = sum(client.result() for client in clients)
    after = probe(port)
    hang_ups, preemptions = metric(port, 'request_success_total.*"abort"'), metric(port, "num_preemptions")
    print(f"{calls} requests, {hang_ups:.0f} sequences cut by a hang-up, {preemptions:.0f} preemptions")
    print("MB resident at each tenth:", *(f"{each:.1f}" for each in memory))
    for when, counts in (("before", before), ("after", after)):
        print(f"{when}: {counts['accepted']} of {counts['drafted']} drafts accepted")
    return {
        "there were hang-ups and preemptions": hang_ups > 0 and preemptions > 0,
        "every block is back": metric(port, "kv_cache_usage_perc") == 0,
        "text and acceptance are unchanged": after == before and before["accepted"] > 0,
        "memory is flat": options.no_memory_check or memory[-1] <= MOST_GROWTH * memory[4],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--no-memory-check", action="store_true", help="for runs too short to level out")
    parser.add_argument("forerun", help="the command")
    parser.add_argument(
        "flags", nargs=argparse.REMAINDER, help="the model, and more flags of `forerun serve`"
    )
    options = parser.parse_args()
    command = [options.forerun, "serve", *options.flags, "--port", "0", "--draft-tokens", "4"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr is not None
        try:
            for line in server.stderr:
                print(line, end="", file=sys.stderr)
                if ready := re.search(r"serving .* at http://\S+:(\d+)", line):
                    checks = soak(int(ready[1]), server.pid, options)
                    break
            else:
                return 1
        finally:
            server.terminate()
            print(server.stderr.read(), end="", file=sys.stderr)
    checks["it ended cleanly"] = server.returncode == 0
    for name, holds in checks.items():
        print("ok    " if holds else "FAILED", name)
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
