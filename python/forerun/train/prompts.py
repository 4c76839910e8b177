"""Where prompts come from: the user's file, or openers that the target completes."""

import json
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .errors import TrainError

Json = dict[str, Any]

VISIBLE = re.compile(r"\S")

# Unprompted, a model asks the same few things. Each topic has its percentage of prompts and its first words.
OPENERS = {
    "free": (8, ""),
    "writing": (
        20,
        "Write a|Write an|Write a short story|Write a poem|Write an email|Write a letter|Write a blog post|"
        "Write a speech|Write a review of|Write an essay|Write a dialogue between|Compose a|Draft a|Create a|"
        "Create an outline for|Describe a|Describe the|Come up with|Rewrite this|Improve this paragraph:|"
        "Please write|Can you write|Help me write",
    ),
    "chat": (
        16,
        "I|I'm|I have|I need|I want to|My|We|Hi!|Can you|Could you|Please|Give me|Suggest|Recommend|Plan a|"
        "You are a|You're a|Act as a|Imagine you are|Pretend to be|Play the role of|Suppose|Should I",
    ),
    "questions": (
        24,
        "What|What is|What are|What are some|What is the difference between|What would happen if|Why|Why do|"
        "How|How do|How does|How did|How can|How has|Who|When|Where|Which|Is it|Explain|Explain how|"
        "Explain why|Compare|Discuss|Analyze|List|Tell me about|Design a|In physics,|In biology,|"
        "In chemistry,|In economics,|In history,|In philosophy,|In machine learning,",
    ),
    "maths": (
        13,
        "Solve|Find the|Calculate|Compute|Prove that|Simplify|If|Let|Given|Consider|There are|How many|"
        "What is the probability|A|A store|A company|A triangle|A train|In a|Two|Three|Here is a riddle:|"
        "Here is a logic puzzle:",
    ),
    "code": (
        12,
        "Write a function|Write a program|Write a Python function|Write a Python program|"
        "Write a Python class|Write a C++|Write a JavaScript|Write a Java|Write a SQL query|Write an HTML|"
        "Write a shell script|Implement a|Implement an algorithm|Given an array|Given a string|In Python,|"
        "Fix the bug in this code:\n```|What does this code do?\n```",
    ),
    "summaries": (
        7,
        "Summarize this article:|Summarize the following text:|Give the main points of this report:|"
        "Extract the|Classify the following|Read this passage and answer the question.|"
        "Turn this into JSON:|Make a table from this text:|Translate to English:|Given the following",
    ),
}


def random_opener() -> str:
    shares, lists = zip(*OPENERS.values(), strict=True)
    openers: str = random.choices(lists, shares)[0]
    return random.choice(openers.split("|"))


def user_turn(text: str) -> Json:
    return {"messages": [{"role": "user", "content": text}]}


def read_prompts(path: Path) -> list[Json]:
    """Reads request bodies, without sampling settings. The file's start shows if it is JSON or text."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise TrainError(f"cannot read --prompts {path}: {error}") from error
    except UnicodeDecodeError as error:
        raise TrainError(f"--prompts {path} is not UTF-8 ({error}); convert it with iconv") from error
    if "\0" in text:
        raise TrainError(f"--prompts {path} seems to be UTF-16; save it as UTF-8")
    if re.match(r'\s*(\{|\[\s*[{"])', text):
        prompts = [request_body(value, place) for value, place in json_values(text, path)]
    else:
        prompts = [user_turn(line.strip()) for line in text.split("\n") if line.strip()]
    if all(prompt == prompts[0] for prompt in prompts):
        raise TrainError(f"{path} needs at least 2 different prompts, one on each line, as some are held out")
    return prompts


def json_values(text: str, path: Path) -> Iterator[tuple[Any, str]]:
    """The values of JSON Lines, of indented objects or of an array, each with its place in the file."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while visible := VISIBLE.search(text, end):
        line += text.count("\n", start, visible.start())
        start, place = visible.start(), f"{path}, line {line}"
        try:
            value, end = decoder.raw_decode(text, start)
        except ValueError as error:
            raise TrainError(f"{place} is not JSON ({error}); put one request body on each line") from error
        if isinstance(value, list):
            yield from ((entry, f"{place}, entry {number}") for number, entry in enumerate(value, 1))
        else:
            yield value, place


def request_body(value: Any, place: str) -> Json:
    if isinstance(value, str):
        return user_turn(value)
    body = value.get("body", value) if isinstance(value, dict) else None  # an OpenAI Batch line wraps it
    if not isinstance(body, dict) or not (body.get("messages") or body.get("prompt")):
        raise TrainError(f'{place} must be an object with "messages" or "prompt"')
    return {key: body[key] for key in ("messages", "tools", "chat_template_kwargs", "prompt") if key in body}
