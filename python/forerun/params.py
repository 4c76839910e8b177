"""Sampling parameters. The names, defaults and meanings are vLLM's."""

import copy
import enum
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from numbers import Integral
from typing import Any, Self

from .errors import Error


class RequestOutputKind(enum.Enum):
    """What each output of a stream holds."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass
class StructuredOutputsParams:
    """What the answer must match. Set exactly one field."""

    json: str | Mapping[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None


@dataclass(kw_only=True)
class SamplingParams:
    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    """Answer i has this seed plus i."""
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16
    min_tokens: int = 0
    logprobs: int | None = None
    """Reports each token's log-probability, and those of this many top tokens, up to 20."""
    prompt_logprobs: int | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    structured_outputs: StructuredOutputsParams | None = None
    logit_bias: Mapping[int, float] | None = None

    draft_tokens: int | None = None
    """The most drafts in a round; 0 turns speculation off."""
    prediction: str | None = None
    """Text that the answer is expected to follow in large parts."""

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def body(self) -> dict[str, Any]:
        """The parameters as fields of an OpenAI request body, which the engine validates."""
        body = {field.name: getattr(self, field.name) for field in fields(self)}
        if not isinstance(body.pop("n"), Integral) or self.n < 1:
            raise Error(f"n is {self.n!r}, but must be a whole number of at least 1")
        if not isinstance(body.pop("output_kind"), RequestOutputKind):
            raise Error(f"output_kind is {self.output_kind!r}, but must be a RequestOutputKind")
        counts = {name: body.pop(name) for name in ("logprobs", "prompt_logprobs")}
        for name, count in counts.items():
            if count is not None and not (isinstance(count, Integral) and count in range(21)):
                raise Error(f"{name} is {count!r}, but must be None or from 0 to 20")
        body["top_logprobs"] = max(count or 0 for count in counts.values())
        if isinstance(self.structured_outputs, StructuredOutputsParams):
            body["structured_outputs"] = asdict(self.structured_outputs)
        if isinstance(self.logit_bias, Mapping):
            body["logit_bias"] = {str(token): bias for token, bias in self.logit_bias.items()}
        if self.prediction is not None:
            body["prediction"] = {"content": self.prediction}
        return body
