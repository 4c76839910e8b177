"""DeepSeek-V4's DSpark without a cache: `transformers` layers that also attend to the target's states."""

import math
import re
from dataclasses import dataclass
from functools import partial

import torch
from expert_models import edit_tensors, save
from family_models import make_recent
from plain_block import RANK, Block
from plain_eagle import MASK
from plain_mtp import published_v4_name, run_layers, stored_tensors
from tiny_models import edit_json

ROTATED = 8


def turn(vectors, positions, theta):
    """Rotates neighbouring pairs of the last channels."""
    angles = positions[:, None] * theta ** -(torch.arange(0, ROTATED, 2) / ROTATED)
    pairs = torch.view_as_complex(vectors[..., -ROTATED:].unflatten(-1, (-1, 2)).contiguous())
    turned = torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)
    return torch.cat([vectors[..., :-ROTATED], turned], -1)


def round_to_fp8(vectors):
    groups = list(vectors[:, :-ROTATED].split(64, -1))
    for i, group in enumerate(groups):
        scale = (group.abs().amax(-1, keepdim=True) / 448).log2().ceil().exp2()
        groups[i] = (group / scale).to(torch.float8_e4m3fn).float() * scale
    return torch.cat([*groups, vectors[:, -ROTATED:]], -1)


def attend(module, context, hidden_states, **_):
    """Every row of the block sees the context's last window, and the whole block."""
    block, config, anchor = hidden_states[0], module.config, len(context)
    positions, rotate = torch.arange(anchor + len(block)), partial(turn, theta=config.rope_theta)
    cells = rotate(round_to_fp8(module.kv_norm(module.kv_proj(torch.cat([context, block])))), positions)
    cells = cells[max(anchor - config.sliding_window, 0) :]
    queries = module.q_b_proj(module.q_a_norm(module.q_a_proj(block))).view(len(block), -1, config.head_dim)
    queries = rotate(module.q_b_norm(queries).transpose(0, 1), positions[anchor:])
    sinks = module.sinks[:, None, None].expand(-1, len(block), 1)
    weights = torch.cat([queries @ cells.T / math.sqrt(config.head_dim), sinks], -1).softmax(-1)[..., :-1]
    mixed = (
        rotate(weights @ cells, -positions[anchor:]).transpose(0, 1).reshape(len(block), config.o_groups, -1)
    )
    return module.o_b_proj(module.o_a_proj(mixed).flatten(1))[None], None


@dataclass
class V4Dspark(Block):
    """Every row uses all experts and entries, so that rounding flips no choice."""

    markov: str = "vanilla"
    confidence: str = "with markov"
    aux_layers: tuple = (2, 3, 4)

    def draw(self):
        everything = {"num_experts_per_tok": 8, "index_topk": 64}
        own = {"num_hidden_layers": self.layers, "layer_types": ["sliding_attention"] * self.layers}
        self.own = make_recent(
            "deepseek-v4", **everything | own, mlp_layer_types=["moe"] * self.layers
        ).requires_grad_(False)
        self.target = make_recent("deepseek-v4", **everything).requires_grad_(False)
        self.target.lm_head.weight[12:] *= 0.125  # so that random drafts are often right
        d, vocabulary = self.target.config.hidden_size, self.target.config.vocab_size
        self.tokens = torch.arange(vocabulary)
        weights = {
            "main_proj": torch.randn(d, 3 * d) / d,
            "main_norm": 1 + 0.3 * torch.randn(d),
            "markov_head.markov_w1": torch.randn(vocabulary, RANK),
            "markov_head.markov_w2": torch.randn(vocabulary, RANK) / RANK,
            "confidence_head.proj": torch.randn(1, d + RANK) / d,
        }
        self.w = {name + ".weight": values.bfloat16().float() for name, values in weights.items()}
        return self

    def save(self, folder):
        """Puts the drafter into the target's files."""
        tensors = {
            published_v4_name(name): values
            for name, values in stored_tensors(self.own, folder / "own").items()
        }

        def stored_name(name):
            if name.startswith("layers."):
                return name.replace("layers.", "mtp.", 1)
            return f"mtp.{0 if name.startswith('main_') else self.layers - 1}.{name}"

        own = {
            stored_name(name): values
            for name, values in (tensors | self.w).items()
            if not re.match("embed|head", name)
        }
        edit_tensors(save(self.target, folder), lambda target: target | own)
        edit_json(
            folder / "config.json",
            num_nextn_predict_layers=1,
            dspark_block_size=self.size,
            dspark_noise_token_id=MASK,
            dspark_markov_rank=RANK,
            dspark_target_layer_ids=[k - 1 for k in self.aux_layers],
        )
        return folder

    def states(self, text):
        """Before the final norm, as the confidence head reads them."""
        residuals, _ = run_layers(self.target.model, torch.tensor([text[:-1]]))
        taps = torch.cat([residuals[k - 1][0].mean(-2) for k in self.aux_layers], -1)
        context = self.linear(taps, "main_proj")
        context = torch.rms_norm(
            context, context.shape[-1:], self.w["main_norm.weight"], self.target.config.rms_norm_eps
        )
        streams = self.target.model.embed_tokens(torch.tensor([[text[-1]] + [MASK] * (self.size - 1)]))
        streams = streams[:, :, None].repeat(1, 1, self.target.config.hc_mult, 1)
        for layer in self.own.model.layers:
            layer.self_attn.forward = partial(attend, layer.self_attn, context)
            streams = layer(streams)
        return self.own.model.hc_head(streams)[0]

    def logits(self, states):
        return self.target.lm_head(self.own.model.norm(states))
