"""The engine, for asyncio."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from concurrent.futures import ThreadPoolExecutor

from .calls import Call
from .errors import Error
from .llm import LLM
from .outputs import RequestOutput
from .params import SamplingParams
from .prompts import Prompt, prompt_body


class AsyncLLM:
    """Streams as vLLM's class of this name does. Its requests share rounds with all others of `llm`."""

    def __init__(self, llm: LLM) -> None:
        self.llm = llm
        self._calls: dict[str, Call | None] = {}  # None until the prompt is tokenized
        # Whoever waits runs a round for all, so the waits that queue up behind it are over at once.
        self._worker = ThreadPoolExecutor(1, "forerun")

    async def generate(
        self, prompt: Prompt, sampling_params: SamplingParams, request_id: str
    ) -> AsyncGenerator[RequestOutput, None]:
        """Cancelling its task, closing it or abort() cancels the request."""
        if request_id in self._calls:
            raise Error(f"the request {request_id!r} is still running; give each its own request_id")
        self._calls[request_id] = call = None
        try:
            [request] = await asyncio.to_thread(self.llm._prepare, [prompt_body(prompt)], sampling_params)
            request.output.request_id = request_id
            if request_id in self._calls:
                self._calls[request_id] = call = Call(self.llm._engine, [request])
            while call and call.is_running():
                for output in await asyncio.wrap_future(self._worker.submit(call.next_in_stream)):
                    yield output
            if not request.output.finished:
                request.abort()
                if last := request.next_in_stream():
                    yield last
        finally:
            if self._calls.get(request_id) is call:
                await self.abort(request_id)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Ends these requests' streams, with the reason "abort". Those that have ended are ignored."""
        for name in [request_id] if isinstance(request_id, str) else request_id:
            if call := self._calls.pop(name, None):
                call.close()
