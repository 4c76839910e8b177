"""Generates training data: the target invents prompts and answers them, for a given time.

Results are appended to journals: JSONL files whose entries carry the seconds spent so far, so that a later
run goes on where a kill stopped this one.
"""

import itertools
import json
import random
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from pathlib import Path

from transformers import PreTrainedTokenizerFast

from .engine import Engine
from .errors import TrainError
from .progress import Progress
from .prompts import Json, random_opener, user_turn

PROMPT_TOKENS = 224
ANSWER_TOKENS = 320
ANSWER_TEMPERATURE = 0.8
MIN_ENTRIES = 16  # enough to hold some out, however short the time
LOOP_TOKENS = 24  # an answer is in a loop once a run of this many tokens comes a third time


def read_journal(path: Path) -> list[Json]:
    """Reads a journal's entries, without a last line that a kill cut short."""
    if not path.exists():
        return []
    with path.open("rb") as file:
        return [json.loads(line) for line in file if line.endswith(b"\n")]


def fill_journal(
    path: Path, budget: float, speaks: bool, produce: Callable[[int], Generator[Json, None, None]]
) -> None:
    """Appends entries until `budget` seconds are spent. `produce` is told how many there already are."""
    count, spent, tokens = 0, 0.0, 0
    with path.open("a+b") as file:
        file.seek(0)
        for line in file:
            if not line.endswith(b"\n"):
                file.truncate(file.tell() - len(line))
                break
            entry = json.loads(line)
            count, spent, tokens = count + 1, entry["seconds"], tokens + entry["generated"]
    if spent >= budget and count >= MIN_ENTRIES:
        return
    with path.open("ab") as file, closing(produce(count)) as entries:
        first = next(entries)  # start the clock after the model has loaded, or that could use up the budget
        progress = Progress(path.stem.split("-")[0], budget, spent, speaks)
        for entry in itertools.chain([first], entries):
            count, spent, tokens = count + 1, progress.seconds(), tokens + entry["generated"]
            file.write(json.dumps(entry | {"seconds": spent}, separators=(",", ":")).encode() + b"\n")
            finished = spent >= budget and count >= MIN_ENTRIES
            if finished or progress.due():
                file.flush()
                progress.report(f"{count:,} with {tokens:,} tokens, {tokens / spent:,.0f} tokens/s")
            if finished:
                return


def invent_prompts(engine: Engine) -> Generator[Json, None, None]:
    """Has the target write prompts, by continuing the template's user header and a random opener."""
    tokenizer = PreTrainedTokenizerFast.from_pretrained(engine.model)
    if not tokenizer.chat_template:
        raise TrainError('the model has no chat template; give --prompts, with lines like {"prompt": "..."}')
    mark = "FORERUN_PROMPT"
    header = str(tokenizer.apply_chat_template(user_turn(mark)["messages"], tokenize=False)).split(mark)[0]
    settings = {"max_tokens": min(PROMPT_TOKENS, engine.context // 4), "temperature": 1, "min_p": 0.01}
    openers: dict[tuple[int, ...], str] = {}

    def requests() -> Iterator[Json]:
        while True:
            opener = random_opener()
            tokens = tokenizer.encode(header + opener, add_special_tokens=False)
            openers[tuple(tokens)] = opener
            yield {"prompt": tokens, "top_k": 0, "top_p": 1} | settings

    with closing(engine.answer(requests())) as answers:
        for request, answer in answers:
            text = openers[tuple(request["prompt"])] + answer["text"]
            yield {"text": text.strip(), "generated": len(answer["token_ids"])}


def invented_prompts(journal: Path) -> list[Json]:
    return [user_turn(text) for text in dict.fromkeys(entry["text"] for entry in read_journal(journal))]


def answer_prompts(engine: Engine, prompts: list[Json], done: int) -> Generator[Json, None, None]:
    """Every other answer of the first pass is greedy. Later passes sample, so that they add new text."""
    prompts = random.Random(0).sample(prompts, len(prompts))

    def requests() -> Iterator[Json]:
        for index in itertools.count(done):
            greedy = index < len(prompts) and index % 2 == 0
            settings = {"max_tokens": ANSWER_TOKENS, "temperature": 0 if greedy else ANSWER_TEMPERATURE}
            yield prompts[index % len(prompts)] | settings

    with closing(engine.answer(requests())) as answers:
        for request, answer in answers:
            yield {
                "prompt": answer["prompt_token_ids"],
                "answer": before_loop(answer["token_ids"]),
                "greedy": request["temperature"] == 0,
                "generated": len(answer["token_ids"]),
            }


def before_loop(tokens: list[int]) -> list[int]:
    """Cuts an answer at a loop. Loops are easy to draft: they waste training and inflate acceptance."""
    seen: dict[tuple[int, ...], int] = {}
    for start in range(len(tokens) - LOOP_TOKENS + 1):
        run = tuple(tokens[start : start + LOOP_TOKENS])
        seen[run] = seen.get(run, 0) + 1
        if seen[run] == 3:
            return tokens[:start]
    return tokens
