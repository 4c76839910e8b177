"""Where prompts come from: the user's file, or openers that the target completes."""

import json
import random
from pathlib import Path
from typing import Any

from .errors import TrainError

Json = dict[str, Any]

# Left alone, a model asks for the same few things. Each entry is a share of the prompts and its openers.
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
    """Request bodies without their sampling settings. The first line decides between JSONL and plain text."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise TrainError(f"cannot read --prompts {path} as UTF-8 text: {error}") from error
    lines = {number: line.strip() for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if len(set(lines.values())) < 2:
        raise TrainError(f"{path} needs at least 2 different prompts, one on each line, as some are held out")
    if not text.lstrip().startswith("{"):
        return [user_turn(line) for line in lines.values()]
    return [request_body(line, f"{path}, line {number}") for number, line in lines.items()]


def request_body(line: str, place: str) -> Json:
    try:
        body = json.loads(line)
    except ValueError as error:
        raise TrainError(f"{place} is not JSON ({error}); put one request body on each line") from error
    if not isinstance(body, dict) or not (body.get("messages") or body.get("prompt")):
        raise TrainError(f'{place} must be an object with "messages" or "prompt"')
    return {key: body[key] for key in ("messages", "tools", "chat_template_kwargs", "prompt") if key in body}
