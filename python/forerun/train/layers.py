"""Layers that the drafters share. Parameters are float32, and are cast to the input's dtype."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig

GAIN = 0.7  # a new matrix has a standard deviation of GAIN / sqrt(inputs)


@dataclass(frozen=True)
class Shape:
    width: int
    inner_width: int
    heads: int
    kv_heads: int
    head_width: int
    norm_eps: float
    rope_theta: float
    aux_layers: tuple[int, ...]

    @classmethod
    def like(cls, target: PreTrainedConfig, **rest: Any) -> Self:
        """Copies the target's layer sizes, but caps the MLP, as every round reads all drafter weights."""
        width, heads = target.hidden_size, target.num_attention_heads
        return cls(
            width=width,
            inner_width=min(target.intermediate_size, 3 * width),
            heads=heads,
            kv_heads=target.num_key_value_heads,
            head_width=getattr(target, "head_dim", None) or width // heads,
            norm_eps=target.rms_norm_eps,
            rope_theta=100_000.0,
            aux_layers=default_aux_layers(target.num_hidden_layers),
            **rest,
        )


def default_aux_layers(layers: int) -> tuple[int, ...]:
    """EAGLE-3's usual choice of hidden states, which is ascending only for 7 layers or more."""
    return (2, layers // 2, layers - 3) if layers >= 7 else (0, layers // 2, layers)


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs) * GAIN / inputs**0.5)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight.to(x.dtype))


class Norm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, [x.shape[-1]], self.weight.to(x.dtype), self.eps)


class Mlp(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = Linear(shape.width, shape.inner_width)
        self.up_proj = Linear(shape.width, shape.inner_width)
        self.down_proj = Linear(shape.inner_width, shape.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj.forward(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Rotation:
    """RoPE at `positions`, [conversations, rows], for inputs [conversations, rows, heads, head width]."""

    def __init__(self, shape: Shape, positions: Tensor, dtype: torch.dtype) -> None:
        exponents = torch.arange(0, shape.head_width, 2, device=positions.device) / shape.head_width
        angles = positions[:, :, None, None] * shape.rope_theta**-exponents
        self.cos = torch.cat([angles.cos(), angles.cos()], -1).to(dtype)
        self.sin = torch.cat([-angles.sin(), angles.sin()], -1).to(dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return torch.addcmul(x * self.cos, x.roll(x.shape[-1] // 2, -1), self.sin)
