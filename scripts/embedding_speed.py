"""Times Forerun and sentence-transformers in turns, on 2,000 texts of 4 to 180 words from this manual."""

import argparse
import importlib
import random
import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from forerun import LLM


def make_texts(count: int) -> list[str]:
    """The lengths are spread evenly on a log scale, so that there are queries as well as passages."""
    pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    words = [word for page in pages for word in re.findall(r"(?<!\S)[A-Za-z]+[.,]?(?!\S)", page.read_text())]
    chance = random.Random(0)
    starts = [chance.randrange(len(words) - 180) for _ in range(count)]
    return [" ".join(words[start : start + round(4 * 45 ** chance.random())]) for start in starts]


def seconds_of(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    texts = make_texts(2000)
    llm = LLM(options.model, device=options.device, threads=options.threads)
    peer = importlib.import_module("sentence_transformers").SentenceTransformer(
        options.model, device=options.device
    )
    sides: dict[str, Callable[[], object]] = {
        "Forerun": partial(llm.embed, texts, truncate_prompt_tokens=-1, use_tqdm=False),
        **{f"batches of {size}": partial(peer.encode, texts, batch_size=size) for size in (16, 32, 128)},
    }
    turns = [{name: seconds_of(run) for name, run in sides.items()} for _ in range(options.turns)]
    print(llm.hardware)
    for name in sides:
        rates = [len(texts) / turn[name] for turn in turns]
        ratios = " ".join(f"{turn[name] / turn['Forerun']:.2f}" for turn in turns)
        print(f"{name}: {statistics.median(rates):.0f} texts/s; Forerun's speed over this, by turn: {ratios}")


if __name__ == "__main__":
    main()
