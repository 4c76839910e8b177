"""The asyncio interface."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from concurrent.futures import ThreadPoolExecutor

from .errors import Error
from .llm import LLM
from .outputs import RequestOutput
from .params import SamplingParams
from .prompts import Prompt, prompt_body
from .submission import Submission


class AsyncLLM:
    """Streams like vLLM's AsyncLLM. Its requests are batched with all other requests of `llm`."""

    def __init__(self, llm: LLM) -> None:
        self.llm = llm
        self._submissions: dict[str, Submission | None] = {}  # None until the prompt is tokenized
        # One thread is enough: each wait runs a round for all requests, so the next waits return at once.
        self._worker = ThreadPoolExecutor(1, "forerun")

    async def generate(
        self, prompt: Prompt, sampling_params: SamplingParams, request_id: str
    ) -> AsyncGenerator[RequestOutput, None]:
        """Streams one request. Cancelling the task, closing the stream or abort() cancels it."""
        if request_id in self._submissions:
            raise Error(f"the request {request_id!r} is still running; give each its own request_id")
        self._submissions[request_id] = submission = None
        try:
            [request] = await asyncio.to_thread(self.llm._prepare, [prompt_body(prompt)], sampling_params)
            request.output.request_id = request_id
            if request_id in self._submissions:
                self._submissions[request_id] = submission = Submission(self.llm._engine, [request])
            while submission and submission.is_running():
                for output in await asyncio.wrap_future(self._worker.submit(submission.next_in_stream)):
                    yield output
            if not request.output.finished:
                request.abort()
                if last := request.next_in_stream():
                    yield last
        finally:
            if self._submissions.get(request_id) is submission:
                await self.abort(request_id)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Ends these requests' streams, with the reason "abort". Those that have ended are ignored."""
        for name in [request_id] if isinstance(request_id, str) else request_id:
            if submission := self._submissions.pop(name, None):
                submission.close()
