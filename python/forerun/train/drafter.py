"""What the trainer needs of a method."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

from torch import Tensor, nn

from .corpus import Batch
from .layers import Shape
from .target import Teacher


@dataclass(frozen=True)
class Lesson:
    """A batch, and what the target makes of it."""

    batch: Batch
    taps: list[Tensor]  # each [conversations, columns, width]
    final: Tensor  # [conversations, columns, width], the input of the target's head
    embedding: Tensor
    head: Tensor  # the rows of the tokens that can be drafted

    @classmethod
    def of(cls, batch: Batch, teacher: Teacher, head: Tensor) -> Self:
        return cls(batch, *teacher(batch.tokens), teacher.embedding, head)

    def wanted(self, temperature: float) -> Tensor:
        """The target's distribution over the tokens that can be drafted, at each scored row."""
        return (self.final.flatten(0, 1)[self.batch.scored] / temperature @ self.head.T).softmax(-1)


class Drafter(nn.Module, ABC):
    """Parameters are named as in `speculators`. The embedding and the head are the target's."""

    method: ClassVar[str]
    shape: Shape
    vocabulary: Tensor  # the target's ids of the tokens that can be drafted, ascending

    @abstractmethod
    def find_gradients(self, lesson: Lesson, scale: float) -> Tensor:
        """Of the summed loss times `scale`. Returns how often the first draft is the target's choice."""

    @abstractmethod
    def choices(self, lesson: Lesson) -> Tensor:
        """[depths, scored rows]: the row of the head that is drafted, if all earlier drafts were right."""

    def tables(self) -> list[nn.Parameter]:
        """The matrices that have a row for each token."""
        return []

    def stored_weights(self) -> dict[str, Tensor]:
        return self.state_dict()

    def load_stored_weights(self, weights: dict[str, Tensor]) -> None:
        self.load_state_dict(weights)

    def head(self, teacher: Teacher) -> Tensor:
        """Without its mean row: no softmax changes, but logits are smaller and so finer in bf16."""
        head = teacher.head[self.vocabulary].float()
        return (head - head.mean(0)).to(teacher.head.dtype)
