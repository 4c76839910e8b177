"""The command line. Imports no PyTorch, so that a mistake is reported at once."""

import argparse
import math
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from .errors import TrainError

METHODS = ("eagle3", "dspark")
DSPARK_LAYERS = 2


@dataclass(frozen=True)
class Options:
    model: str
    out: Path
    minutes: float
    method: str | None
    layers: int | None
    prompts: Path | None
    start: str | None
    draft_vocab: int | None
    compact: bool
    engine: str

    def command(self) -> str:
        """The command that trains the same drafter, without --engine, which is specific to a machine."""
        words = ["forerun", "train", self.model, "--out", str(self.out), "--minutes", f"{self.minutes:g}"]
        optional = {
            "--method": self.method,
            "--layers": self.layers,
            "--prompts": self.prompts,
            "--from": self.start,
            "--draft-vocab": self.draft_vocab,
        }
        for flag, value in optional.items():
            if value is not None:
                words += [flag, str(value)]
        return shlex.join(words + ["--compact"] * self.compact)


def parse_options() -> Options:
    parser = argparse.ArgumentParser(
        prog="forerun train",
        description="Trains a drafter for MODEL. The same command resumes an interrupted run.",
        add_help=False,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--help", action="help", help="show this help and exit")
    add("model", metavar="MODEL", help="the target: a folder or a hub id")
    add("--out", metavar="DIR", type=Path, required=True, help="the drafter's folder")
    add("--minutes", metavar="N", type=float, default=10, help="for making data and training (default: 10)")
    add("--method", choices=METHODS, help="the kind of drafter (default: that of --from, or eagle3)")
    add("--layers", metavar="N", type=int, help=f"of a new DSpark drafter (default: {DSPARK_LAYERS})")
    add("--prompts", metavar="FILE", type=Path, help="a request body or a prompt on each line")
    add("--from", metavar="DRAFTER", dest="start", help="a drafter to start from: a folder or a hub id")
    add("--draft-vocab", metavar="N", type=int, help="how many of the commonest tokens can be drafted")
    add("--compact", action="store_true", help="write 8-bit matrices, without the embedding and the head")
    add("--engine", metavar="PATH", default="forerun", help="the forerun command (default: the one on PATH)")
    # As a flag, -h would also match -hf and other typos, and exit with 0.
    words = sys.argv[1:]
    options = Options(**vars(parser.parse_args(["--help"] if words[-1:] == ["-h"] else words)))

    if not 0 < options.minutes < math.inf:
        parser.error(f"--minutes is {options.minutes:g}; it must be above 0")
    if options.draft_vocab is not None and options.draft_vocab < 2:
        parser.error(f"--draft-vocab is {options.draft_vocab}; it must be at least 2")
    if options.draft_vocab is not None and options.start is not None:
        parser.error("--from keeps that drafter's vocabulary; leave out --draft-vocab")
    if options.layers is not None and options.layers < 1:
        parser.error(f"--layers is {options.layers}; it must be at least 1")
    if options.layers is not None and (options.method != "dspark" or options.start is not None):
        parser.error("--layers needs --method dspark, without --from")
    if shutil.which(options.engine) is None:
        raise TrainError(f"cannot run the engine '{options.engine}'; give the forerun command with --engine")
    return options
