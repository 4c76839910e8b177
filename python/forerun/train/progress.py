"""Times one stage of a run, and prints its progress on standard error."""

import sys
import time

REPORTS = 12  # progress lines per stage, but at least one a minute


class Progress:
    def __init__(self, stage: str, budget: float, spent: float, speaks: bool) -> None:
        self.stage, self.budget, self.speaks = stage, budget, speaks
        self.started = time.monotonic() - spent
        self.reported = spent

    def seconds(self) -> float:
        """Includes what earlier runs spent on the stage."""
        return time.monotonic() - self.started

    def due(self) -> bool:
        return self.seconds() - self.reported >= min(self.budget / REPORTS, 60)

    def report(self, text: str) -> None:
        self.reported = self.seconds()
        if self.speaks:
            print(f"{self.stage} {self.reported:.0f}/{self.budget:.0f} s: {text}", file=sys.stderr)
