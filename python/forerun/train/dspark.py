"""DSpark in the shifted layout: the network and its loss.

A block that is anchored at column c starts with that column's token and sees the target's features up to that
column. Its row j is scored as column c + j is.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig

from .corpus import Batch
from .drafter import Drafter, Example
from .layers import GAIN, Linear, Mlp, Norm, Rotation, Shape
from .target import Teacher

ANCHOR_SHARE = 0.4  # anchors per answer token, so that a step has about as many rows as in EAGLE-3
DECAY = 4.0  # row j weighs exp(-j / DECAY), since it counts only when those before it are accepted
TOKEN_WEIGHT = 0.1  # the weight of the cross-entropy with the actual token
DISTANCE_WEIGHT = 0.9  # the weight of the L1 distance from the target's distribution

# DSpark has no norm per aux hidden state, and a deep one can be 100 times a shallow one. So each gets a fixed
# scale, folded into `fc` on saving. Scales differ by at most this ratio, so that a row of `fc` fits int8.
MAX_SCALE_RATIO = 8


@dataclass(frozen=True)
class DSparkShape(Shape):
    mask_token: int
    layers: int
    block_size: int = 7
    markov_rank: int = 64


class Blocks:
    """The blocks of a batch. `offsets`, [conversations, blocks], count anchors from the first scored column.

    Blocks may reach past the end of an answer, or lie there. Those rows are not `valid`.
    """

    def __init__(self, batch: Batch, offsets: Tensor, size: int) -> None:
        columns = batch.positions.shape[1]
        steps = torch.arange(size, device=offsets.device)
        ahead = offsets[:, :, None] + steps  # [conversations, blocks, size], like the next four
        self.valid = ahead < batch.lengths[:, None, None]
        self.scored = ((batch.lengths.cumsum(0) - batch.lengths)[:, None, None] + ahead) * self.valid
        own = (batch.starts[:, None, None] + ahead).clamp(max=columns - 1)
        self.before = batch.tokens[:, 1:].gather(1, own.flatten(1)).view_as(own)  # the token before a draft

        # The keys are the columns, then the rows of all blocks.
        anchors = own[:, :, 0]
        positions = batch.positions.gather(1, anchors)[:, :, None] + 1 + steps
        self.positions = torch.cat([batch.positions, positions.flatten(1)], 1)
        block = torch.arange(offsets.shape[1] * size, device=offsets.device) // size
        context = torch.arange(columns, device=offsets.device) <= anchors[:, block, None]
        self.visible = torch.cat([context, (block[:, None] == block).expand(len(offsets), -1, -1)], 2)


@dataclass(frozen=True)
class Surroundings:
    """The attention inputs that all layers share."""

    context: Tensor  # [conversations, columns, width]
    rotate_queries: Rotation
    rotate_keys: Rotation
    visible: Tensor  # [conversations, 1, rows, columns + rows]


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_width, self.group = shape.head_width, shape.heads // shape.kv_heads
        self.q_proj = Linear(shape.width, shape.heads * shape.head_width)
        self.k_proj = Linear(shape.width, shape.kv_heads * shape.head_width)
        self.v_proj = Linear(shape.width, shape.kv_heads * shape.head_width)
        self.o_proj = Linear(shape.heads * shape.head_width, shape.width)
        self.q_norm = Norm(shape.head_width, shape.norm_eps)
        self.k_norm = Norm(shape.head_width, shape.norm_eps)

    def forward(self, x: Tensor, around: Surroundings) -> Tensor:
        both, heads = torch.cat([around.context, x], 1), (-1, self.head_width)
        query = around.rotate_queries(self.q_norm(self.q_proj(x).unflatten(-1, heads)))
        key = around.rotate_keys(self.k_norm(self.k_proj(both).unflatten(-1, heads)))
        value = self.v_proj(both).unflatten(-1, heads)
        mixed = functional.scaled_dot_product_attention(
            query.transpose(1, 2),
            key.repeat_interleave(self.group, 2).transpose(1, 2),
            value.repeat_interleave(self.group, 2).transpose(1, 2),
            attn_mask=around.visible,
        )
        return self.o_proj.forward(mixed.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.input_layernorm = Norm(shape.width, shape.norm_eps)
        self.self_attn = Attention(shape)
        self.post_attention_layernorm = Norm(shape.width, shape.norm_eps)
        self.mlp = Mlp(shape)

    def forward(self, x: Tensor, around: Surroundings) -> Tensor:
        x = x + self.self_attn.forward(self.input_layernorm(x), around)
        return x + self.mlp.forward(self.post_attention_layernorm(x))


class MarkovHead(nn.Module):
    def __init__(self, rank: int, vocab_size: int, draft_vocab_size: int) -> None:
        super().__init__()
        self.markov_w1 = Linear(rank, vocab_size)
        self.markov_w2 = Linear(rank, draft_vocab_size)


class ConfidenceHead(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.proj = nn.Linear(inputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        return (x @ self.proj.weight[0].to(x.dtype)).float() + self.proj.bias


class DSpark(Drafter):
    method = "dspark"
    shape: DSparkShape
    aux_scales: Tensor

    def __init__(self, shape: DSparkShape, vocabulary: Tensor, vocab_size: int) -> None:
        super().__init__()
        self.shape = shape
        self.vocabulary = vocabulary
        self.register_buffer("aux_scales", torch.ones(len(shape.aux_layers)))
        self.fc = Linear(len(shape.aux_layers) * shape.width, shape.width)
        self.hidden_norm = Norm(shape.width, shape.norm_eps)
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.norm = Norm(shape.width, shape.norm_eps)
        self.markov_head = MarkovHead(shape.markov_rank, vocab_size, len(vocabulary))
        self.confidence_head = ConfidenceHead(shape.width + shape.markov_rank)

    @classmethod
    def fresh(
        cls, target: PreTrainedConfig, teacher: Teacher, vocabulary: Tensor, sample: Batch, layers: int
    ) -> Self:
        """A new drafter with random weights, on the CPU. `sample` calibrates `aux_scales`."""
        # Any token can be the mask, except an unused one with a near-zero embedding, so take the largest.
        mask_token = int(teacher.embedding.norm(dim=1, dtype=torch.float32).argmax())
        shape = DSparkShape.like(target, mask_token=mask_token, layers=layers)
        drafter = cls(shape, vocabulary, len(teacher.embedding))
        drafter.norm.weight.data.copy_(teacher.final_norm)  # the scale that the head expects
        for name, weight in drafter.named_parameters():
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                weight.data.zero_()  # random outputs would drown the anchor's embedding

        # The median, because a few tokens have huge activations.
        aux_states = torch.stack(teacher(sample.tokens)[0]).flatten(1, 2)[:, sample.scored]
        sizes = aux_states.float().square().mean(-1).sqrt().quantile(0.5, 1)
        drafter.aux_scales.copy_(1 / sizes.clamp(min=sizes.max() / MAX_SCALE_RATIO))
        return drafter

    def tables(self) -> list[nn.Parameter]:
        return list(self.markov_head.parameters())

    def fusion(self) -> Tensor:
        """The weight of `fc` with `aux_scales` folded in."""
        return self.fc.weight * self.aux_scales.repeat_interleave(self.shape.width)

    def stored_weights(self) -> dict[str, Tensor]:
        weights = self.state_dict() | {"fc.weight": self.fusion().detach()}
        del weights["aux_scales"]
        return weights

    def load_stored_weights(self, weights: dict[str, Tensor]) -> None:
        """Takes the scales out of `fc` again, so that its size suits the learning rate."""
        self.load_state_dict(weights | {"aux_scales": self.aux_scales})
        parts = self.fc.weight.data.view(self.shape.width, len(self.shape.aux_layers), -1)
        sizes = parts.square().mean((0, 2)).sqrt().clamp(min=1e-12)
        self.aux_scales.copy_(sizes * self.fc.weight.shape[1] ** 0.5 / GAIN)
        parts /= self.aux_scales[:, None]

    def states(self, example: Example, blocks: Blocks) -> tuple[Tensor, Tensor]:
        """The inputs of the target's head and of `markov_w2`, each [conversations, blocks, rows, width]."""
        dtype, columns = example.embedding.dtype, example.batch.positions.shape[1]
        around = Surroundings(
            self.hidden_norm(functional.linear(torch.cat(example.aux_states, -1), self.fusion().to(dtype))),
            Rotation(self.shape, blocks.positions[:, columns:], dtype),
            Rotation(self.shape, blocks.positions, dtype),
            blocks.visible[:, None],
        )
        tokens = functional.pad(
            blocks.before[..., :1], (0, self.shape.block_size - 1), value=self.shape.mask_token
        )
        x = functional.embedding(tokens.flatten(1), example.embedding)
        for layer in self.layers:
            x = layer(x, around)
        before = functional.embedding(blocks.before, self.markov_head.markov_w1.weight).to(dtype)
        return self.norm(x).unflatten(1, tokens.shape[1:]), before

    def logits(self, states: Tensor, before: Tensor, head: Tensor) -> Tensor:
        """`states`, `before` and the result each have one row per draft."""
        return torch.addmm(states @ head.T, before, self.markov_head.markov_w2.weight.to(before.dtype).T)

    def find_gradients(self, example: Example, scale: float) -> Tensor:
        """The loss is that of `draft_gradients`, plus the confidence head's BCE against the overlap."""
        batch, size = example.batch, self.shape.block_size
        blocks = Blocks(batch, random_offsets(batch), size)
        states, before = (each.flatten(0, 2) for each in self.states(example, blocks))
        logits = self.logits(states, before, example.head)
        confidence = self.confidence_head(torch.cat([states, before], -1))

        with torch.no_grad():
            decay = (torch.arange(size, device=logits.device) / -DECAY).exp()
            weights, scored = (blocks.valid * decay * scale).flatten(), blocks.scored.flatten()
            wanted = example.wanted(temperature=1)[scored]
            vocabulary, tokens = self.vocabulary.to(logits.device), batch.labels[scored]
            labels = torch.searchsorted(vocabulary, tokens).clamp(max=len(vocabulary) - 1)
            gradients, overlap = draft_gradients(logits, wanted, labels, vocabulary[labels] == tokens)
            gradients = gradients.to(logits.dtype).mul_(weights[:, None])
            doubts = (confidence.sigmoid() - overlap) * weights
            anchors = blocks.valid[..., 0].flatten()
            right = (logits[::size].argmax(-1) == wanted[::size].argmax(-1)) & anchors
        torch.autograd.backward((logits, confidence), (gradients, doubts))
        return right.sum() / anchors.sum()

    def choices(self, example: Example) -> Tensor:
        batch, size = example.batch, self.shape.block_size
        offsets = torch.arange(int(batch.lengths.max()), device=batch.lengths.device)
        blocks = Blocks(batch, offsets.expand(len(batch.lengths), -1), size)
        states, before = self.states(example, blocks)
        choices = batch.labels.new_zeros(size, len(batch.labels))  # early tokens stay 0 at unreachable depths
        for row in range(size):
            valid = blocks.valid[:, :, row]
            logits = self.logits(states[:, :, row][valid], before[:, :, row][valid], example.head)
            choices[row, blocks.scored[:, :, row][valid]] = logits.argmax(-1)
        return choices


def draft_gradients(logits: Tensor, p: Tensor, labels: Tensor, draftable: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of each row's loss at its logits, and the overlap 1 - |q - p| / 2.

    The loss is TOKEN_WEIGHT * -log q[label], where the token is `draftable`, + DISTANCE_WEIGHT * |q - p|.
    Autograd would keep several more matrices of this size, the largest of a step.
    """
    q = logits.softmax(-1, dtype=torch.float32)
    overlap = torch.minimum(q, p).sum(-1)
    token_weights = TOKEN_WEIGHT * draftable[:, None]

    # With r = q where q > p, and 0 elsewhere, the distance has the gradient 2 (r - q sum(r)).
    r = q * (q > p)
    gradients = q.mul_(token_weights - 2 * DISTANCE_WEIGHT * r.sum(-1, keepdim=True))
    gradients.add_(r, alpha=2 * DISTANCE_WEIGHT).scatter_add_(1, labels[:, None], -token_weights)
    return gradients, overlap


def random_offsets(batch: Batch) -> Tensor:
    """Draws equally many distinct anchors for each answer. A short answer uses all of its columns."""
    count = math.ceil(ANCHOR_SHARE * len(batch.scored) / len(batch.lengths))
    lots = torch.rand(batch.positions.shape, device=batch.lengths.device)
    outside = torch.arange(lots.shape[1], device=lots.device) >= batch.lengths[:, None]
    return (lots + 2 * outside).topk(count, largest=False).indices
