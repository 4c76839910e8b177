"""Converts prompts and conversations to request bodies."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NotRequired, TypedDict

from .errors import Error


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: Sequence[int]
    cache_salt: NotRequired[str]


class ChatOptions(TypedDict, total=False):
    add_generation_prompt: bool
    continue_final_message: bool
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    chat_template_kwargs: Mapping[str, Any] | None
    cache_salt: str | None


Prompt = str | Sequence[int] | TextPrompt | TokensPrompt | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
Body = dict[str, Any]


def is_token(value: object) -> bool:
    return isinstance(value, int) or getattr(value, "ndim", None) == 0


def listed(given: Any) -> list[Any]:
    """One prompt or many, as a list of prompts."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        return [given]
    items = list(given)
    return [items] if items and is_token(items[0]) else items


def prompt_body(prompt: Prompt) -> Body:
    if not isinstance(prompt, Mapping):
        return {"prompt": prompt}
    given: Mapping[str, Any] = prompt
    forms = given.keys() - {"cache_salt"}
    if not forms or not forms <= {"prompt", "prompt_token_ids"}:
        raise Error(f"a prompt has the keys {list(given)}, but must have prompt or prompt_token_ids")
    return {
        "prompt": given.get("prompt_token_ids", given.get("prompt")),
        "cache_salt": given.get("cache_salt"),
    }


def chat_bodies(messages: Conversation | Sequence[Conversation], options: ChatOptions) -> list[Body]:
    for name in options.keys() - ChatOptions.__annotations__:
        raise TypeError(f"a chat has no argument {name!r}; it takes {', '.join(ChatOptions.__annotations__)}")
    is_many = isinstance(messages, Sequence) and all(isinstance(entry, list | tuple) for entry in messages)
    return [{"messages": one, **options} for one in (messages if is_many else [messages])]


def to_json(fields: Mapping[str, Any]) -> str:
    """Serializes fields, with NumPy and PyTorch values as lists or numbers, and paths as strings."""

    def plain(value: Any) -> Any:
        if hasattr(value, "tolist"):
            return value.tolist()
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, Iterable) and not isinstance(value, bytes):
            return list(value)
        raise TypeError(f"it holds a {type(value).__name__}")

    parts = []
    for name, value in fields.items():
        try:
            parts.append(f'"{name}": {json.dumps(value, default=plain, allow_nan=False)}')
        except (TypeError, ValueError) as error:
            raise Error(f"{name} must consist of text, finite numbers, lists and dicts: {error}") from None
    return "{" + ", ".join(parts) + "}"
