"""The training loop and its checkpoint."""

import itertools
import random
from pathlib import Path
from typing import Any

import torch

from .corpus import Conversation, make_batch, training_groups
from .drafter import Drafter, Example
from .files import replacing
from .progress import Progress
from .target import Teacher
from .world import World

LEARNING_RATE = 0.062  # divided by sqrt(width), like the initial weights: 2e-3 at a width of 960
TABLE_RATE = 3  # the learning rate's multiplier for per-token tables, whose rows few steps reach
WARM_UP = 0.02  # this and COOL_DOWN are shares of the training time
COOL_DOWN = 0.7


class Trainer:
    def __init__(self, drafter: Drafter, teacher: Teacher, world: World, checkpoint: Path) -> None:
        self.drafter, self.teacher, self.world = drafter.to(world.device), teacher, world
        self.checkpoint = checkpoint
        tables = drafter.tables()
        matrices = [
            weight for weight in drafter.parameters() if weight.ndim == 2 and weight not in set(tables)
        ]
        vectors = [weight for weight in drafter.parameters() if weight.ndim == 1]
        groups: list[dict[str, Any]] = [{"params": vectors}]
        if tables:
            groups.append({"params": tables, "rate": TABLE_RATE})
        self.optimizers = [
            torch.optim.Muon(matrices, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0),
        ]
        self.steps, self.tokens, self.seconds = 0, 0, 0.0
        if checkpoint.exists():
            self.restore()
        self.head = drafter.head(teacher)

    def save(self) -> None:
        state = {
            "weights": self.drafter.state_dict(),
            "vocabulary": self.drafter.vocabulary,
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "counts": (self.steps, self.tokens, self.seconds),
        }
        with replacing(self.checkpoint) as partial:
            torch.save(state, partial)

    def restore(self) -> None:
        state = torch.load(self.checkpoint, "cpu", weights_only=True)
        self.drafter.load_state_dict(state["weights"])
        self.drafter.vocabulary = state["vocabulary"]
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        self.steps, self.tokens, self.seconds = state["counts"]

    def train(self, conversations: list[Conversation], budget: float) -> None:
        """Trains for `budget` seconds. The learning rate follows the clock, so any run ends fully decayed."""
        world = self.world
        groups = training_groups(conversations, world.batch_tokens)
        progress = Progress("training", budget, self.seconds, world.leads)
        if self.steps:
            progress.report(f"resuming at step {self.steps:,}")
        peak = LEARNING_RATE / self.drafter.shape.width**0.5
        agreements = []
        for group in itertools.islice(groups, self.steps * world.size + world.rank, None, world.size):
            if self.seconds >= budget:
                break
            batch = make_batch(group, world.device, random.Random(self.steps * world.size + world.rank))
            self.drafter.zero_grad()
            example = Example.of(batch, self.teacher, self.head)
            agreements.append(self.drafter.find_gradients(example, 1 / world.batch_tokens))
            done = self.seconds / budget
            self.update(peak * min(0.01 + done / WARM_UP, 1, (1 - done) / COOL_DOWN))
            self.steps += 1
            self.tokens += len(batch.scored) * world.size
            self.seconds = world.agree(progress.seconds())
            if progress.due() or self.seconds >= budget:
                if world.leads:
                    self.save()
                progress.report(
                    f"step {self.steps:,}, {self.tokens / self.seconds:,.0f} tokens/s, "
                    f"first draft right {torch.stack(agreements).mean():.3f}"
                )
                agreements.clear()

    def update(self, learning_rate: float) -> None:
        self.world.average([weight.grad for weight in self.drafter.parameters() if weight.grad is not None])
        torch.nn.utils.clip_grad_norm_(self.drafter.parameters(), 1.0)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate * group.get("rate", 1)
            optimizer.step()
