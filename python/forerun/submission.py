"""Turns the engine's updates for some requests into their outputs."""

from __future__ import annotations

import json
import logging
import sys
import weakref
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from .outputs import CompletionOutput, Logprob, RequestOutput
from .params import RequestOutputKind, SamplingParams

if TYPE_CHECKING:
    from . import _core

logger = logging.getLogger("forerun")


def keeping_torch_device() -> AbstractContextManager[object]:
    """Restores PyTorch's current GPU, which the engine changes for the calling thread."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return nullcontext()
    guard: AbstractContextManager[object] = torch.cuda.device(0)
    return guard


class Request:
    """One prompt with its answers so far."""

    def __init__(
        self,
        engine: _core.Engine,
        prepared: _core.Request,
        params: SamplingParams,
        name: str,
        text: str | None,
    ) -> None:
        self.engine = engine
        self.prepared = prepared
        self.params = replace(params)
        answers = [CompletionOutput(index) for index in range(params.n)]
        for answer in answers if params.logprobs is not None else []:
            answer.logprobs, answer.cumulative_logprob = [], 0.0
        self.output = RequestOutput(name, text, prepared.prompt_token_ids(), None, answers)
        self.shown = [(0, 0)] * params.n  # characters and tokens of each answer already streamed
        self.has_shown_prompt = False
        self.changed: set[int] = set()

    def add(self, index: int, update: _core.Update) -> None:
        _, text, tokens, prompt_tokens, ending = update
        answer, params = self.output.outputs[index], self.params
        self.changed.add(index)
        answer.text += text
        answer.token_ids += [token for token, _, _ in tokens]
        if answer.logprobs is not None:
            answer.logprobs += [self.logprobs_of(scored, params.logprobs or 0) for scored in tokens]
            for _, logprob, _ in tokens:
                answer.cumulative_logprob = (answer.cumulative_logprob or 0.0) + logprob
        if params.prompt_logprobs is not None and self.output.prompt_logprobs is None:
            scores = [self.logprobs_of(scored, params.prompt_logprobs) for scored in prompt_tokens]
            self.output.prompt_logprobs = [None, *scores]
        if ending:
            self.finish(answer, ending)

    def logprobs_of(self, scored: _core.Scored, count: int) -> dict[int, Logprob]:
        token, logprob, likeliest = scored
        entries: dict[int, tuple[float, int | None]] = {token: (logprob, None)}
        entries |= {other: (value, rank) for rank, (other, value) in enumerate(likeliest[:count], 1)}
        return {
            other: Logprob(value, rank, self.engine.token_bytes(other).decode(errors="replace"))
            for other, (value, rank) in entries.items()
        }

    def finish(self, answer: CompletionOutput, ending: dict[str, Any]) -> None:
        output = self.output
        answer.finish_reason, answer.stop_reason = ending["finish_reason"], ending["stop_reason"]
        answer.message, answer.error = json.loads(ending["message_json"]), ending["error"] or None
        if answer.error:
            logger.warning("request %s failed: %s", output.request_id, answer.error)
        sums = {name: getattr(output.metrics, name) + value for name, value in ending["metrics"].items()}
        output.metrics = replace(output.metrics, **sums)
        if answer.index == 0:
            output.num_cached_tokens = ending["cached_tokens"]
        output.finished = all(answer.finished() for answer in output.outputs)

    def abort(self) -> None:
        for answer in self.output.outputs:
            if not answer.finished():
                answer.finish_reason = "abort"
                self.changed.add(answer.index)
        self.output.finished = True

    def next_in_stream(self) -> RequestOutput | None:
        """The next output to stream, as a snapshot that later updates do not change."""
        kind = self.params.output_kind
        changed, self.changed = self.changed, set()
        if kind is RequestOutputKind.FINAL_ONLY:
            return self.output if self.output.finished else None
        answers = []
        for answer in self.output.outputs:
            if kind is RequestOutputKind.DELTA and answer.index not in changed:
                continue
            characters, tokens = self.shown[answer.index] if kind is RequestOutputKind.DELTA else (0, 0)
            self.shown[answer.index] = len(answer.text), len(answer.token_ids)
            logprobs = None if answer.logprobs is None else answer.logprobs[tokens:]
            answers.append(
                replace(
                    answer,
                    text=answer.text[characters:],
                    token_ids=answer.token_ids[tokens:],
                    logprobs=logprobs,
                )
            )
        is_repeat = kind is RequestOutputKind.DELTA and self.has_shown_prompt
        self.has_shown_prompt = self.output.prompt_logprobs is not None
        return replace(
            self.output, outputs=answers, prompt_logprobs=None if is_repeat else self.output.prompt_logprobs
        )


class Submission:
    """Requests submitted together. Closing or dropping the submission cancels them."""

    def __init__(self, engine: _core.Engine, requests: Sequence[Request]) -> None:
        self.answers = [(request, index) for request in requests for index in range(request.params.n)]
        self.unfinished = len(self.answers)
        self.tokens = 0
        self.native = engine.submit([(request.prepared, index) for request, index in self.answers])
        self.close = weakref.finalize(self, self.native.close)

    def is_running(self) -> bool:
        return self.unfinished > 0 and self.close.alive

    def advance(self) -> list[Request]:
        """Waits for about a round, without the GIL. Returns the requests that changed."""
        with keeping_torch_device():
            updates = self.native.wait()
        changed = {}
        for update in updates:
            request, index = self.answers[update[0]]
            request.add(index, update)
            changed[id(request)] = request
            self.tokens += len(update[2])
            self.unfinished -= request.output.outputs[index].finished()
        return list(changed.values())

    def next_in_stream(self) -> list[RequestOutput]:
        return [output for request in self.advance() if (output := request.next_in_stream())]

    def stream(self) -> Generator[RequestOutput, None, None]:
        try:
            while self.is_running():
                yield from self.next_in_stream()
        finally:
            self.close()
