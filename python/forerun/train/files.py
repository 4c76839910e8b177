"""Atomic file writes."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write, and then renames it to `path`."""
    partial = path.with_name(path.name + ".partial")
    yield partial
    with partial.open("rb") as file:
        os.fsync(file.fileno())
    partial.replace(path)


def write_json(path: Path, content: object) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n")


def register(folder: Path, fingerprint: str) -> None:
    """Makes `folder` the drafter that `--draft auto` finds for a target."""
    links = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "forerun" / "drafters"
    links.mkdir(parents=True, exist_ok=True)
    partial = links / f"{fingerprint}.{os.getpid()}"
    partial.unlink(missing_ok=True)
    partial.symlink_to(folder.resolve())
    partial.replace(links / fingerprint)
