"""The interface between the trainer and a drafting method, EAGLE-3 or DSpark."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

from torch import Tensor, nn

from .corpus import Batch
from .layers import Shape
from .target import Teacher


@dataclass(frozen=True)
class Example:
    """A batch, with the target's hidden states for it."""

    batch: Batch
    aux_states: list[Tensor]  # the target's hidden states, each [conversations, columns, width]
    final: Tensor  # [conversations, columns, width], the input of the target's head
    embedding: Tensor
    head: Tensor  # the LM head's rows for the draft vocabulary

    @classmethod
    def of(cls, batch: Batch, teacher: Teacher, head: Tensor) -> Self:
        return cls(batch, *teacher(batch.tokens), teacher.embedding, head)

    def wanted(self, temperature: float) -> Tensor:
        """The target's distribution over the draft vocabulary, at each scored row."""
        return (self.final.flatten(0, 1)[self.batch.scored] / temperature @ self.head.T).softmax(-1)


class Drafter(nn.Module, ABC):
    """Parameters are named as in `speculators`. The embedding and the head are the target's."""

    method: ClassVar[str]
    shape: Shape
    vocabulary: Tensor  # the draft vocabulary, as ascending token ids of the target

    @abstractmethod
    def find_gradients(self, example: Example, scale: float) -> Tensor:
        """Backpropagates the summed loss times `scale`. Returns the first draft's top-1 accuracy."""

    @abstractmethod
    def choices(self, example: Example) -> Tensor:
        """[depths, scored rows]: each draft's index in `vocabulary`, given right earlier drafts."""

    def tables(self) -> list[nn.Parameter]:
        """The matrices that have a row for each token."""
        return []

    def stored_weights(self) -> dict[str, Tensor]:
        return self.state_dict()

    def load_stored_weights(self, weights: dict[str, Tensor]) -> None:
        self.load_state_dict(weights)

    def head(self, teacher: Teacher) -> Tensor:
        """The LM head for `vocabulary`, centred: the same softmax, but smaller logits, finer in bf16."""
        head = teacher.head[self.vocabulary].float()
        return (head - head.mean(0)).to(teacher.head.dtype)
