"""Progress bars, on standard error."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TypeVar

from tqdm import auto

from .submission import Submission

Item = TypeVar("Item")

DELAY_SECONDS = 1.0  # shorter work shows no bar


class StandardError:
    """A wrapper of sys.stderr that ignores failed writes."""

    def write(self, text: str) -> None:
        with suppress(OSError, ValueError):
            sys.stderr.write(text)

    def flush(self) -> None:
        with suppress(OSError, ValueError):
            sys.stderr.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)


def tqdm(*items: Any, **options: Any) -> Any:
    options |= {"file": StandardError(), "delay": DELAY_SECONDS, "dynamic_ncols": True}
    return auto.tqdm(*items, **options)


def while_preparing(items: list[Item], is_shown: bool) -> Iterable[Item]:
    bar: Iterable[Item] = tqdm(items, desc="Adding requests", disable=not is_shown)
    return bar


def run_to_end(submission: Submission, is_shown: bool) -> None:
    total = submission.unfinished
    bar = tqdm(total=total, desc="Processed prompts", miniters=0, disable=not is_shown)
    try:
        while submission.is_running():
            submission.advance()
            if seconds := bar.format_dict["elapsed"]:
                bar.set_postfix_str(f"{submission.tokens / seconds:.1f} tokens/s", refresh=False)
            bar.update(total - submission.unfinished - bar.n)
    finally:
        submission.close()
        bar.close()


class Downloads:
    def __init__(self) -> None:
        self.bars: dict[str, Any] = {}

    def __call__(self, file: str, done: int, total: int) -> None:
        if file not in self.bars:
            self.bars[file] = tqdm(desc=file, total=total, initial=done, unit="B", unit_scale=True)
        self.bars[file].update(done - self.bars[file].n)
        if done >= total:
            self.bars[file].close()
