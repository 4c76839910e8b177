"""Progress bars, on standard error."""

from collections.abc import Iterable
from typing import Any, TypeVar

from tqdm.auto import tqdm

from .calls import Call

Item = TypeVar("Item")

DELAY_SECONDS = 1.0  # what is over sooner shows no bar


def while_preparing(items: list[Item], is_shown: bool) -> Iterable[Item]:
    return tqdm(items, desc="Adding requests", delay=DELAY_SECONDS, disable=not is_shown)


def run_to_end(call: Call, is_shown: bool) -> None:
    total = call.unfinished
    bar = tqdm(total=total, desc="Processed prompts", delay=DELAY_SECONDS, miniters=0, disable=not is_shown)
    try:
        while call.is_running():
            call.advance()
            if seconds := bar.format_dict["elapsed"]:
                bar.set_postfix_str(f"{call.tokens / seconds:.1f} tokens/s", refresh=False)
            bar.update(total - call.unfinished - bar.n)
    finally:
        call.close()
        bar.close()


class Downloads:
    def __init__(self) -> None:
        self.bars: dict[str, Any] = {}

    def __call__(self, file: str, done: int, total: int) -> None:
        if file not in self.bars:
            self.bars[file] = tqdm(
                desc=file, total=total, initial=done, unit="B", unit_scale=True, delay=DELAY_SECONDS
            )
        self.bars[file].update(done - self.bars[file].n)
        if done >= total:
            self.bars[file].close()
