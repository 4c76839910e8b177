"""Converts prompts and conversations to request bodies."""

import base64
import io
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NotRequired, TypedDict

from .errors import Error


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[Mapping[str, Any]]


class TokensPrompt(TypedDict):
    prompt_token_ids: Sequence[int]
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[Mapping[str, Any]]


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


def data_url(image: Any) -> str:
    """Encodes a Pillow image, or the bytes of an image file. The engine tells the format from the bytes."""
    if hasattr(image, "save"):
        file = io.BytesIO()
        # The PNG has no EXIF tag, so the pixels are read as Pillow holds them.
        image.convert("RGBA").save(file, "PNG", compress_level=1)
        image = file.getvalue()
    if not isinstance(image, bytes):
        raise Error(f"an image is a {type(image).__name__}, but must be a Pillow image or a file's bytes")
    return "data:image;base64," + base64.b64encode(image).decode()


def image_urls(media: Mapping[str, Any]) -> list[str]:
    for kind in media.keys() - {"image"}:
        raise Error(f"multi_modal_data has {kind!r}, but Forerun reads only images")
    images = media.get("image", [])
    return [data_url(image) for image in (images if isinstance(images, list | tuple) else [images])]


def with_data_urls(message: Any) -> Any:
    """Rewrites vLLM's image_pil parts as image_url parts."""
    if not isinstance(message, Mapping) or not isinstance(message.get("content"), list | tuple):
        return message
    parts = [
        {"type": "image_url", "image_url": {"url": data_url(part["image_pil"])}}
        if isinstance(part, Mapping) and "image_pil" in part
        else part
        for part in message["content"]
    ]
    return {**message, "content": parts}


def prompt_body(prompt: Prompt) -> Body:
    if not isinstance(prompt, Mapping):
        return {"prompt": prompt}
    given: Mapping[str, Any] = prompt
    forms = given.keys() - {"cache_salt", "multi_modal_data"}
    if not forms or not forms <= {"prompt", "prompt_token_ids"}:
        raise Error(f"a prompt has the keys {list(given)}, but must have prompt or prompt_token_ids")
    return {
        "prompt": given.get("prompt_token_ids", given.get("prompt")),
        "cache_salt": given.get("cache_salt"),
        "images": image_urls(given.get("multi_modal_data") or {}),
    }


def chat_bodies(messages: Conversation | Sequence[Conversation], options: ChatOptions) -> list[Body]:
    for name in options.keys() - ChatOptions.__annotations__:
        raise TypeError(f"a chat has no argument {name!r}; it takes {', '.join(ChatOptions.__annotations__)}")
    is_many = isinstance(messages, Sequence) and all(isinstance(entry, list | tuple) for entry in messages)
    return [
        {
            "messages": [with_data_urls(turn) for turn in one] if isinstance(one, list | tuple) else one,
            **options,
        }
        for one in (messages if is_many else [messages])
    ]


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
