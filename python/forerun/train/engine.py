"""Streams requests through `forerun run`."""

import json
import os
import subprocess
import threading
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .errors import TrainError
from .prompts import Json

MAX_REFUSALS = 1000  # consecutive refusals after which the fault cannot lie with single prompts
# After this many unanswered requests, close the engine's input, so that it reports its refusals.
MAX_UNANSWERED = 100_000
PIPE_BYTES = 2**20  # answers come in bursts, and the engine stands still while its pipe is full


@dataclass(frozen=True)
class Engine:
    command: str
    model: Path
    context: int
    gpu: int | None  # an index into the visible GPUs

    def answer(self, requests: Iterator[Json]) -> Generator[tuple[Json, Json], None, None]:
        """Yields (request, answer) for an endless stream of requests. Refused ones are left out."""
        command = [self.command, "run", str(self.model), "--input", "-", "--draft", "none"]
        command += ["--max-model-len", str(self.context), "--max-batch", "16" if self.gpu is None else "1024"]
        environment = dict(os.environ)
        if self.gpu is not None:
            visible = environment.get("CUDA_VISIBLE_DEVICES")
            environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[self.gpu] if visible else str(self.gpu)
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, pipesize=PIPE_BYTES
        )
        source, sink = process.stdout, process.stdin
        assert source is not None and sink is not None
        unanswered: deque[Json] = deque()

        def feed() -> None:
            with suppress(BrokenPipeError), sink:
                for request in requests:
                    if len(unanswered) == MAX_UNANSWERED:
                        break
                    unanswered.append(request)
                    sink.write(json.dumps(request).encode() + b"\n")

        feeder = threading.Thread(target=feed, daemon=True)
        feeder.start()
        try:
            refusals = 0
            for line in source:
                if not line.endswith(b"\n"):
                    break
                request, answer = unanswered.popleft(), json.loads(line)
                refusals = refusals + 1 if "error" in answer else 0
                if refusals == 0:
                    yield request, answer
                elif refusals == MAX_REFUSALS:
                    raise TrainError(f"the engine refuses every prompt, the last with: {answer['error']}")
            raise TrainError(f"the engine stopped with status {process.wait()}; see its message above")
        finally:
            process.kill()
            process.wait()
            feeder.join()
            source.close()
