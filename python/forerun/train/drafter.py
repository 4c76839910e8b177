"""The EAGLE-3 network. Parameters are float32, named as in `speculators`, and cast to the inputs' type."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig


@dataclass(frozen=True)
class Shape:
    width: int
    inner_width: int
    heads: int
    kv_heads: int
    head_width: int
    norm_eps: float
    rope_theta: float
    taps: tuple[int, ...]
    fc_norm: bool = True
    norm_before_residual: bool = False
    norm_output: bool = True

    @staticmethod
    def like(target: PreTrainedConfig) -> "Shape":
        """One of the target's layers, with the MLP capped: every weight is read again at each depth."""
        width, heads = target.hidden_size, target.num_attention_heads
        return Shape(
            width=width,
            inner_width=min(target.intermediate_size, 3 * width),
            heads=heads,
            kv_heads=target.num_key_value_heads,
            head_width=getattr(target, "head_dim", None) or width // heads,
            norm_eps=target.rms_norm_eps,
            rope_theta=100_000.0,
            taps=default_taps(target.num_hidden_layers),
        )


def default_taps(layers: int) -> tuple[int, ...]:
    """EAGLE-3's choice is ascending only from 7 layers on."""
    return (2, layers // 2, layers - 3) if layers >= 7 else (0, layers // 2, layers)


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs) * 0.7 / inputs**0.5)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight.to(x.dtype))


class Norm(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(shape.width))
        self.eps = shape.norm_eps

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, [x.shape[-1]], self.weight.to(x.dtype), self.eps)


class Unrolling:
    """What the depths of one pass share: the rotation of each column, and the keys and values so far."""

    def __init__(self, shape: Shape, positions: Tensor, dtype: torch.dtype) -> None:
        exponents = torch.arange(0, shape.head_width, 2, device=positions.device) / shape.head_width
        angles = positions[:, :, None, None] * shape.rope_theta**-exponents
        self.cos = torch.cat([angles.cos(), angles.cos()], -1).to(dtype)
        self.sin = torch.cat([-angles.sin(), angles.sin()], -1).to(dtype)
        columns = torch.arange(positions.shape[1], device=positions.device)
        self.distance = columns[:, None] - columns
        self.keys: list[Tensor] = []
        self.values: list[Tensor] = []

    def rotate(self, x: Tensor) -> Tensor:
        return torch.addcmul(x * self.cos, x.roll(x.shape[-1] // 2, -1), self.sin)

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Each is [conversations, columns, heads, head width].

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


class Mlp(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = Linear(shape.width, shape.inner_width)
        self.up_proj = Linear(shape.width, shape.inner_width)
        self.down_proj = Linear(shape.inner_width, shape.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj.forward(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.norm_before_residual = shape.norm_before_residual
        self.input_layernorm = Norm(shape)
        self.hidden_norm = Norm(shape)
        self.self_attn = Attention(shape)
        self.post_attention_layernorm = Norm(shape)
        self.mlp = Mlp(shape)

    def forward(self, embedded: Tensor, state: Tensor, unrolling: Unrolling) -> Tensor:
        normed = self.hidden_norm(state)
        attended = self.self_attn(torch.cat([self.input_layernorm(embedded), normed], -1), unrolling)
        x: Tensor = (normed if self.norm_before_residual else state) + attended
        return x + self.mlp.forward(self.post_attention_layernorm(x))


class Drafter(nn.Module):
    """Without the embedding and the head, which are the target's."""

    def __init__(self, shape: Shape, vocabulary: Tensor) -> None:
        super().__init__()
        self.shape = shape
        self.vocabulary = vocabulary  # the target's ids of the tokens that can be drafted, ascending
        self.fc_norm = nn.ModuleList(Norm(shape) for _ in shape.taps if shape.fc_norm)
        self.fc = Linear(len(shape.taps) * shape.width, shape.width)
        self.layers = nn.ModuleList([Layer(shape)])
        self.norm = Norm(shape)

    def unroll(self, taps: list[Tensor], embedded: Tensor, positions: Tensor, depth: int) -> Iterator[Tensor]:
        """The head's input at each depth, [conversations, columns, width], given the true tokens.

        A column predicts the same token at every depth. Only its state changes: the target's features at
        first, then the drafter's own output one column to the left.
        """
        if self.shape.fc_norm:
            taps = [norm(tap) for norm, tap in zip(self.fc_norm, taps, strict=True)]
        state = self.fc(torch.cat(taps, -1))
        unrolling = Unrolling(self.shape, positions, embedded.dtype)
        for _ in range(depth):
            output = self.layers[0](embedded, state, unrolling)
            normed = self.norm(output)
            yield normed
            state = functional.pad((normed if self.shape.norm_output else output)[:, :-1], (0, 0, 1, 0))
