"""A request's outputs, with vLLM's classes and fields."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass
class Logprob:
    """The model's raw log-probability, before bias, penalties, temperature and filters."""

    logprob: float
    rank: int | None = None
    """1 for the likeliest token. None for a token outside the requested top tokens."""
    decoded_token: str | None = None


@dataclass
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: Literal["stop", "length", "abort", "error"] | None = None
    stop_reason: int | str | None = None
    """The stop string or stop token, if one of the request's own ended it."""
    message: dict[str, Any] | None = None
    """Once finished: the answer as an OpenAI message, with reasoning and tool calls parsed."""
    error: str | None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestMetrics:
    """Summed over a request's finished answers. Their tokens number `rounds + accepted`."""

    rounds: int = 0
    drafted: int = 0
    accepted: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool = False
    metrics: RequestMetrics = field(default_factory=RequestMetrics)
    num_cached_tokens: int | None = None
