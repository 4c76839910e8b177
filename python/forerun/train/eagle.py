"""EAGLE-3: the network and its loss."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig

from .drafter import Drafter, Example
from .layers import Linear, Mlp, Norm, Rotation, Shape
from .target import Teacher

DEPTH_WEIGHTS = (1.0, 0.8, 0.64, 0.512)  # a deeper draft counts only when those before it are accepted
MEASURED_DEPTHS = 7
TEACHER_TEMPERATURE = 0.6  # between greedy serving and the richer signal of the whole distribution


@dataclass(frozen=True)
class EagleShape(Shape):
    fc_norm: bool = True
    norm_before_residual: bool = False
    norm_output: bool = True


class Unrolling:
    """Attention state for EAGLE-3's training-time test: RoPE, and the keys and values of earlier depths."""

    def __init__(self, shape: Shape, positions: Tensor, dtype: torch.dtype) -> None:
        self.rotate = Rotation(shape, positions, dtype)
        columns = torch.arange(positions.shape[1], device=positions.device)
        self.distance = columns[:, None] - columns
        self.keys: list[Tensor] = []
        self.values: list[Tensor] = []

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Queries, keys and values are each [conversations, columns, heads, head width].

        In pass d, counted from 0, column c is a draft whose root is column c - d. It sees pass 0 up to that
        root, and of each later pass k the one column c - d + k: its ancestor, or itself.
        """
        depth, group = len(self.keys), query.shape[2] // key.shape[2]
        self.keys.append(self.rotate(key).repeat_interleave(group, 2))
        self.values.append(value.repeat_interleave(group, 2))
        visible = [self.distance >= depth] + [self.distance == depth - k for k in range(1, depth + 1)]
        return functional.scaled_dot_product_attention(
            self.rotate(query).transpose(1, 2),
            torch.cat(self.keys, 1).transpose(1, 2),
            torch.cat(self.values, 1).transpose(1, 2),
            attn_mask=torch.cat(visible, 1) if depth else None,
            is_causal=depth == 0,
        ).transpose(1, 2)


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_width = shape.head_width
        self.q_proj = Linear(2 * shape.width, shape.heads * shape.head_width)
        self.k_proj = Linear(2 * shape.width, shape.kv_heads * shape.head_width)
        self.v_proj = Linear(2 * shape.width, shape.kv_heads * shape.head_width)
        self.o_proj = Linear(shape.heads * shape.head_width, shape.width)

    def forward(self, x: Tensor, unrolling: Unrolling) -> Tensor:
        projections = self.q_proj, self.k_proj, self.v_proj
        query, key, value = (project(x).unflatten(-1, (-1, self.head_width)) for project in projections)
        return self.o_proj.forward(unrolling.attend(query, key, value).flatten(2))


class Layer(nn.Module):
    def __init__(self, shape: EagleShape) -> None:
        super().__init__()
        self.norm_before_residual = shape.norm_before_residual
        self.input_layernorm = Norm(shape.width, shape.norm_eps)
        self.hidden_norm = Norm(shape.width, shape.norm_eps)
        self.self_attn = Attention(shape)
        self.post_attention_layernorm = Norm(shape.width, shape.norm_eps)
        self.mlp = Mlp(shape)

    def forward(self, embedded: Tensor, state: Tensor, unrolling: Unrolling) -> Tensor:
        normed = self.hidden_norm(state)
        attended = self.self_attn(torch.cat([self.input_layernorm(embedded), normed], -1), unrolling)
        x: Tensor = (normed if self.norm_before_residual else state) + attended
        return x + self.mlp.forward(self.post_attention_layernorm(x))


class Eagle(Drafter):
    method = "eagle3"
    shape: EagleShape

    def __init__(self, shape: EagleShape, vocabulary: Tensor) -> None:
        super().__init__()
        self.shape = shape
        self.vocabulary = vocabulary
        self.fc_norm = nn.ModuleList(
            Norm(shape.width, shape.norm_eps) for _ in shape.aux_layers if shape.fc_norm
        )
        self.fc = Linear(len(shape.aux_layers) * shape.width, shape.width)
        self.layers = nn.ModuleList([Layer(shape)])
        self.norm = Norm(shape.width, shape.norm_eps)

    @classmethod
    def fresh(cls, target: PreTrainedConfig, teacher: Teacher, vocabulary: Tensor) -> Self:
        """A new drafter with random weights, on the CPU."""
        drafter = cls(EagleShape.like(target), vocabulary)
        drafter.norm.weight.data.copy_(teacher.final_norm)  # the scale that the head expects
        return drafter

    def unroll(
        self, aux_states: list[Tensor], embedded: Tensor, positions: Tensor, depth: int
    ) -> Iterator[Tensor]:
        """The head's input at each depth, [conversations, columns, width], given the true tokens.

        A column predicts the same token at every depth. Only its state changes: the target's features at
        first, then the drafter's own output one column to the left.
        """
        if self.shape.fc_norm:
            aux_states = [norm(aux) for norm, aux in zip(self.fc_norm, aux_states, strict=True)]
        state = self.fc(torch.cat(aux_states, -1))
        unrolling = Unrolling(self.shape, positions, embedded.dtype)
        for _ in range(depth):
            output = self.layers[0](embedded, state, unrolling)
            normed = self.norm(output)
            yield normed
            state = functional.pad((normed if self.shape.norm_output else output)[:, :-1], (0, 0, 1, 0))

    def outputs(self, example: Example, depth: int) -> Iterator[Tensor]:
        embedded = functional.embedding(example.batch.tokens[:, 1:], example.embedding)
        return self.unroll(example.aux_states, embedded, example.batch.positions, depth)

    def find_gradients(self, example: Example, scale: float) -> Tensor:
        """The loss is the cross-entropy with the target's distribution."""
        head, scored, wanted = example.head, example.batch.scored, example.wanted(TEACHER_TEMPERATURE)
        outputs = list(self.outputs(example, len(DEPTH_WEIGHTS)))

        # The head is frozen, so the gradient at its input is (q - p) @ head, and no logits need be kept.
        gradients: list[Tensor] = []
        with torch.no_grad():
            for output, weight in zip(outputs, DEPTH_WEIGHTS, strict=True):
                columns = output.flatten(0, 1)
                drafted = (columns[scored] @ head.T).softmax(-1)
                if not gradients:
                    agreement = (drafted.argmax(-1) == wanted.argmax(-1)).float().mean()
                rows = drafted.sub_(wanted) @ head * (weight * scale)
                gradients.append(torch.zeros_like(columns).index_copy_(0, scored, rows).view_as(output))
        torch.autograd.backward(outputs, gradients)
        return agreement

    def choices(self, example: Example) -> Tensor:
        rows = (
            output.flatten(0, 1)[example.batch.scored] for output in self.outputs(example, MEASURED_DEPTHS)
        )
        return torch.stack([(each @ example.head.T).argmax(-1) for each in rows])
