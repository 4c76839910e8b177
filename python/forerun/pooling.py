"""Embeddings and reranking, with vLLM's classes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from .errors import Error
from .progress import tqdm, while_preparing
from .prompts import Body, to_json
from .submission import keeping_torch_device

if TYPE_CHECKING:
    from . import _core


@dataclass
class PoolingParams:
    dimensions: int | None = None
    """Keeps the first values of an embedding, before it is normalised."""
    truncate_prompt_tokens: int | None = None
    """Cuts a longer input to this many tokens, or with -1 to the model's limit."""


@dataclass
class EmbeddingOutput:
    embedding: list[float]


@dataclass
class EmbeddingRequestOutput:
    request_id: str
    outputs: EmbeddingOutput
    prompt_token_ids: list[int]


def prepare_all(engine: _core.Engine, bodies: list[Body], is_shown: bool) -> list[_core.Request]:
    """Each body is one of /v1/embeddings or /v1/rerank, with one text."""
    requests: list[_core.Request] = []
    try:
        for body in while_preparing(bodies, is_shown):
            requests.append(engine.prepare_pooling(to_json(body)))
    except Error as error:
        raise type(error)(f"input {len(requests)}: {error}") from None
    return requests


def pool(engine: _core.Engine, requests: list[_core.Request], is_shown: bool) -> list[list[float]]:
    results: dict[int, list[float]] = {}
    submission = engine.submit([(request, 0) for request in requests])
    bar = tqdm(total=len(requests), desc="Processed prompts", disable=not is_shown)
    try:
        while len(results) < len(requests):
            with keeping_torch_device():
                updates = submission.wait()
            for index, *_, ending in updates:
                if ending["error"]:
                    raise Error(f"input {index}: {ending['error']}")
                results[index] = ending["pooled"]
            bar.update(len(updates))
    finally:
        submission.close()
        bar.close()
    return [results[index] for index in range(len(requests))]
