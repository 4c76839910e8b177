"""The training loop and its checkpoint."""

import itertools
import random
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from .corpus import Batch, Conversation, make_batch, training_groups
from .drafter import Drafter
from .files import replacing
from .progress import Progress
from .target import Teacher
from .team import Team

DEPTH_WEIGHTS = (1.0, 0.8, 0.64, 0.512)  # a deeper draft counts only when those before it are accepted
TEACHER_TEMPERATURE = 0.6  # between greedy serving and the richer signal of the whole distribution
LEARNING_RATE = 0.062  # over the root of the width, as the weights are: 2e-3 at 960
WARM_UP = 0.02  # shares of the time
COOL_DOWN = 0.7


def draft_head(drafter: Drafter, teacher: Teacher) -> Tensor:
    """Without its mean row: no softmax changes, but logits are smaller and so finer in bf16."""
    head = teacher.head[drafter.vocabulary].float()
    return (head - head.mean(0)).to(teacher.head.dtype)


class Trainer:
    def __init__(self, drafter: Drafter, teacher: Teacher, team: Team, checkpoint: Path) -> None:
        self.drafter, self.teacher, self.team = drafter.to(team.device), teacher, team
        self.checkpoint = checkpoint
        matrices = [weight for weight in drafter.parameters() if weight.ndim == 2]
        norms = [weight for weight in drafter.parameters() if weight.ndim == 1]
        self.optimizers = [
            torch.optim.Muon(matrices, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(norms, betas=(0.9, 0.95), weight_decay=0),
        ]
        self.steps, self.tokens, self.seconds = 0, 0, 0.0
        if checkpoint.exists():
            self.restore()
        self.head = draft_head(drafter, teacher)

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
        """The learning rate follows the clock, so that a run of any length ends cooled down."""
        team = self.team
        groups = training_groups(conversations, team.batch_tokens)
        progress = Progress("training", budget, self.seconds, team.leads)
        if self.steps:
            progress.report(f"resuming at step {self.steps:,}")
        peak = LEARNING_RATE / self.drafter.shape.width**0.5
        agreements = []
        for group in itertools.islice(groups, self.steps * team.size + team.rank, None, team.size):
            if self.seconds >= budget:
                break
            batch = make_batch(group, team.device, random.Random(self.steps * team.size + team.rank))
            agreements.append(self.find_gradients(batch))
            done = self.seconds / budget
            self.update(peak * min(0.01 + done / WARM_UP, 1, (1 - done) / COOL_DOWN))
            self.steps += 1
            self.tokens += len(batch.scored) * team.size
            self.seconds = team.agree(progress.seconds())
            if progress.due() or self.seconds >= budget:
                if team.leads:
                    self.save()
                progress.report(
                    f"step {self.steps:,}, {self.tokens / self.seconds:,.0f} tokens/s, "
                    f"first draft right {torch.stack(agreements).mean():.3f}"
                )
                agreements.clear()

    def find_gradients(self, batch: Batch) -> Tensor:
        """Of the cross-entropy with the target. Returns how often the first draft is the target's choice."""
        taps, final = self.teacher(batch.tokens)
        wanted = (final.flatten(0, 1)[batch.scored] / TEACHER_TEMPERATURE @ self.head.T).softmax(-1)
        embedded = functional.embedding(batch.tokens[:, 1:], self.teacher.embedding)
        outputs = list(self.drafter.unroll(taps, embedded, batch.positions, len(DEPTH_WEIGHTS)))

        # The head is frozen, so the gradient at its input is (q - p) @ head, and no logits need be kept.
        gradients: list[Tensor] = []
        with torch.no_grad():
            for output, weight in zip(outputs, DEPTH_WEIGHTS, strict=True):
                columns = output.flatten(0, 1)
                drafted = (columns[batch.scored] @ self.head.T).softmax(-1)
                if not gradients:
                    agreement = (drafted.argmax(-1) == wanted.argmax(-1)).float().mean()
                rows = drafted.sub_(wanted) @ self.head * (weight / self.team.batch_tokens)
                gradients.append(torch.zeros_like(columns).index_copy_(0, batch.scored, rows).view_as(output))
        self.drafter.zero_grad()
        torch.autograd.backward(outputs, gradients)
        return agreement

    def update(self, learning_rate: float) -> None:
        self.team.average([weight.grad for weight in self.drafter.parameters() if weight.grad is not None])
        torch.nn.utils.clip_grad_norm_(self.drafter.parameters(), 1.0)
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = learning_rate
            optimizer.step()
