"""Reference implementations of DFlash, DFlash 2 and DSpark without a cache, and random checkpoints."""

import json
from dataclasses import dataclass

import torch
from plain_eagle import EPSILON, HEAD, HEADS, INNER, KV_HEADS, MASK, THETA, Weights
from safetensors.torch import save_file
from torch.nn import functional

RANK, CONV_TAPS, CONV_GROUP, CANDIDATES = 12, 2, 16, 6


@dataclass
class Block(Weights):
    dialect: str = "speculators"  # or "z-lab", "deepspec", "mixed"
    method: str = "dspark"  # or "dflash", "dflash2"
    size: int = 5
    shifted: bool = True
    layers: int = 2
    aux_layers: tuple = (1, 3, 6)  # it reads the target's hidden states after these numbers of layers
    markov: str | None = None
    confidence: str | None = None  # "alone", or "with markov"
    window: int = 0
    sliding: tuple = ()  # the layers that have the window
    is_causal: bool | None = None  # these three are keys of the config, left out if None
    causal: bool | None = None
    sliding_window_non_causal: bool | None = None
    adjacent_pairs: bool = False
    reduced: bool = False
    nested_size: bool = False
    names_aux_layers: bool = True
    prefix: str = ""

    def draw(self, target, favourites):
        """Random weights, exact in bf16. A reduced vocabulary holds only the favourite tokens."""
        torch.manual_seed(1)
        self.target, d, vocabulary = target, target.config.hidden_size, target.config.vocab_size
        self.tokens = torch.tensor(sorted(favourites) if self.reduced else range(vocabulary))
        shapes = {"fc": (d, len(self.aux_layers) * d), "hidden_norm": (d,), "norm": (d,)}
        others = {}
        for p in (f"layers.{i}." for i in range(self.layers)):
            for name, outputs in (("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS)):
                shapes[f"{p}self_attn.{name}_proj"] = (outputs * HEAD, d)
            shapes |= {p + "self_attn.o_proj": (d, HEADS * HEAD), p + "mlp.down_proj": (d, INNER)}
            shapes |= {p + "self_attn.q_norm": (HEAD,), p + "self_attn.k_norm": (HEAD,)}
            shapes |= {p + "input_layernorm": (d,), p + "post_attention_layernorm": (d,)}
            shapes |= {p + "mlp.gate_proj": (INNER, d), p + "mlp.up_proj": (INNER, d)}
            for conv in ("attention_conv", "mlp_conv") if self.method == "dflash2" else ():
                shapes[f"{p}{conv}.kernel_projection"] = (2 * CONV_TAPS * d // CONV_GROUP, d)
                others[f"{p}{conv}.base_kernel"] = 0.5 * torch.randn(2, CONV_TAPS, d)
        if self.method == "dflash2":
            shapes["candidate_selector.hidden_projection"] = (RANK, d)
            for side in ("predecessor", "successor"):
                others[f"candidate_selector.{side}_codebook"] = torch.randn(vocabulary, RANK) / RANK**0.25
        if self.markov:
            shapes["markov_head.markov_w2"] = (len(self.tokens), RANK)
            others["markov_head.markov_w1.weight"] = torch.randn(vocabulary, RANK)
        biased = {"markov_head.gate_proj": (RANK, d + RANK)} if self.markov == "gated" else {}
        biased |= {"markov_head.joint_proj": (3 * RANK, 2 * RANK + d)} if self.markov == "rnn" else {}
        if self.confidence:
            biased["confidence_head.proj"] = (1, d + RANK * (self.confidence == "with markov"))
        self.w = others | {name + ".bias": 1 + 0.3 * torch.randn(shape[0]) for name, shape in biased.items()}
        for name, shape in (shapes | biased).items():
            values = torch.randn(shape) / shape[1] ** 0.5 if len(shape) == 2 else 1 + 0.3 * torch.randn(shape)
            self.w[name + ".weight"] = values * (0.4 if name.endswith("kernel_projection") else 1)

        # Stored copies differ from the target's, so that taking the wrong one shows.
        if self.dialect == "deepspec":
            self.w["embed_tokens.weight"] = torch.randn(vocabulary, d) / d**0.5
        if self.dialect == "deepspec" or self.reduced:
            self.w["lm_head.weight"] = target.lm_head.weight.detach()[self.tokens].roll(1, 1)
        self.w = {name: values.bfloat16().float() for name, values in self.w.items()}
        return self

    def layer_config(self):
        kinds = ["sliding_attention" if i in self.sliding else "full_attention" for i in range(self.layers)]
        return {
            "model_type": "qwen3",
            "vocab_size": self.target.config.vocab_size,
            "hidden_size": self.target.config.hidden_size,
            "intermediate_size": INNER,
            "num_hidden_layers": self.layers,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "head_dim": HEAD,
            "rms_norm_eps": EPSILON,
            "rope_parameters": {"rope_type": "default", "rope_theta": THETA},
            "max_position_embeddings": 16,  # the training length, which must not limit the context
            "layer_types": kinds,
            "use_sliding_window": bool(self.window),
            "sliding_window": self.window or None,
        }

    def method_config(self):
        if self.method == "dflash2":
            convolutions = {"conv_kernel_size": CONV_TAPS, "conv_group_size": CONV_GROUP}
            return convolutions | {"selector_rank": RANK, "selector_top_k": CANDIDATES}
        if self.method == "dflash" and self.dialect != "deepspec":
            return {}
        return {
            "markov_rank": RANK if self.markov else 0,
            "markov_head_type": self.markov or "vanilla",
            "enable_confidence_head": bool(self.confidence),
            "confidence_head_with_markov": self.confidence == "with markov",
        }

    def config(self):
        def given(**keys):
            return {key: value for key, value in keys.items() if value is not None}

        name = {"dflash": "DFlash", "dflash2": "DFlash2", "dspark": "DSpark"}[self.method]
        size, mask = {"block_size": self.size}, {"mask_token_id": MASK}
        config = {"architectures": [name + "DraftModel"]}
        config |= given(is_causal=self.is_causal, sliding_window_non_causal=self.sliding_window_non_causal)
        if self.shifted != (self.method == "dspark" or self.dialect == "deepspec"):
            config["sample_from_anchor"] = self.shifted
        if self.dialect == "speculators":
            config |= {"speculators_model_type": self.method, "transformer_layer_config": self.layer_config()}
            config |= {
                "aux_hidden_state_layer_ids": list(self.aux_layers),
                "draft_vocab_size": len(self.tokens),
            }
            return config | size | mask | self.method_config()

        config |= self.layer_config() | {"num_target_layers": self.target.config.num_hidden_layers}
        aux_layers = {"target_layer_ids": [k - 1 for k in self.aux_layers]} if self.names_aux_layers else {}
        if self.dialect == "deepspec":
            config |= {"architectures": ["Qwen3DSparkModel"], "num_anchors": 512, "tie_word_embeddings": True}
            return config | size | mask | aux_layers | self.method_config()

        config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
        nested = mask | aux_layers | given(causal=self.causal) | self.method_config()
        (nested if self.nested_size else config).update(size)
        if self.dialect == "mixed":
            config |= {key: nested.pop(key) for key in ("markov_rank", "enable_confidence_head")}
        if self.adjacent_pairs:
            config |= {"architectures": ["Lfm2DSparkDraftModel"], "rope_is_neox_style": False}
        return config | {"dflash_config": nested}

    def save(self, folder):
        tensors = {
            ("" if name == "lm_head.weight" else self.prefix) + name: values.bfloat16()
            for name, values in self.w.items()
        }
        if self.reduced:
            tensors["d2t"] = self.tokens - torch.arange(len(self.tokens))
            tensors["t2d"] = torch.isin(torch.arange(self.target.config.vocab_size), self.tokens)
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(self.config()))
        save_file(tensors, folder / "model.safetensors")
        return folder

    def rotate(self, heads, positions):
        angles = positions[:, None] * THETA ** -(torch.arange(0, HEAD, 2) / HEAD)
        a, b = (heads[..., 0::2], heads[..., 1::2]) if self.adjacent_pairs else heads.chunk(2, -1)
        # The order of the channels does not matter, since queries and keys share it.
        return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)

    def is_layer_causal(self, layer):
        for switch in (self.is_causal, self.causal):
            if switch is not None:
                return switch
        non_causal = self.sliding_window_non_causal
        if non_causal is None:
            non_causal = (self.dialect, self.method) == ("speculators", "dflash2")
        return layer in self.sliding and not non_causal

    def attend(self, layer, n, context):
        p, anchor, both = f"layers.{layer}.self_attn.", len(context), torch.cat([context, n])
        keys = torch.arange(len(both))
        rows = keys[anchor:]
        q, k, v = (
            self.linear(x, f"{p}{name}_proj").view(len(x), -1, HEAD).transpose(0, 1)
            for name, x in (("q", n), ("k", both), ("v", both))
        )
        q, k = self.rotate(self.norm(q, p + "q_norm"), rows), self.rotate(self.norm(k, p + "k_norm"), keys)
        visible = torch.ones(len(rows), len(keys), dtype=torch.bool)
        if self.is_layer_causal(layer):
            visible &= keys <= rows[:, None]
        if layer in self.sliding:
            visible &= keys >= (anchor if self.dialect == "speculators" else rows[:, None]) - self.window
        mixed = functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
        return self.linear(mixed.transpose(0, 1).flatten(1), p + "o_proj")

    def mlp(self, layer, n):
        p = f"layers.{layer}.mlp."
        inner = functional.silu(self.linear(n, p + "gate_proj")) * self.linear(n, p + "up_proj")
        return self.linear(inner, p + "down_proj")

    def convolve(self, v, n, name, side):
        """`n` is the sublayer's normed input, which gives the kernels of both sides."""
        if self.method != "dflash2":
            return v
        dynamic = self.linear(n, name + ".kernel_projection").view(len(n), 2, CONV_TAPS, -1)
        kernel = (self.w[name + ".base_kernel"] + dynamic.repeat_interleave(CONV_GROUP, -1))[:, side]
        return sum(kernel[:, t] * functional.pad(v, (0, 0, t, 0))[: len(v)] for t in range(CONV_TAPS))

    def streams(self, tokens):
        """The target's hidden states at the aux layers, concatenated."""
        last = []
        hook = self.target.model.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0]))
        *streams, _ = self.target(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        hook.remove()
        return torch.cat([[*streams, *last][k][0] for k in self.aux_layers], -1)

    def states(self, text):
        """The head's input for each draft after `text`, whose last token is the anchor."""
        context = self.norm(self.linear(self.streams(text[:-1]), "fc"), "hidden_norm")
        embedding = self.w.get("embed_tokens.weight", self.target.model.embed_tokens.weight)
        y = embedding[[text[-1]] + [MASK] * (self.size - 1)]
        for i in range(self.layers):
            n, conv = self.norm(y, f"layers.{i}.input_layernorm"), f"layers.{i}.attention_conv"
            y = y + self.convolve(self.attend(i, self.convolve(n, n, conv, 0), context), n, conv, 1)
            n, conv = self.norm(y, f"layers.{i}.post_attention_layernorm"), f"layers.{i}.mlp_conv"
            y = y + self.convolve(self.mlp(i, self.convolve(n, n, conv, 0)), n, conv, 1)
        return self.norm(y, "norm")[0 if self.shifted else 1 :]

    def logits(self, states):
        return states @ self.w.get("lm_head.weight", self.target.lm_head.weight).T

    def bias(self, states, path):
        """For the draft after `path`, which is the anchor followed by the drafts so far."""
        z = states[len(path) - 1]
        if self.method == "dflash2":
            before = self.w["candidate_selector.predecessor_codebook"][path[-1]]
            joined = before * self.linear(z, "candidate_selector.hidden_projection")
            return self.w["candidate_selector.successor_codebook"] @ joined
        if not self.markov:
            return torch.zeros(len(self.tokens))
        embedded = self.w["markov_head.markov_w1.weight"][path]
        x = embedded[-1]
        if self.markov == "gated":
            x = x * self.linear(torch.cat([z, x]), "markov_head.gate_proj").sigmoid()
        if self.markov == "rnn":
            s = torch.zeros(RANK)
            for e, state in zip(embedded, states, strict=False):
                a, b, o = self.linear(torch.cat([s, e, state]), "markov_head.joint_proj").chunk(3)
                s, x = a.sigmoid() * s + (1 - a.sigmoid()) * b.tanh(), o.tanh()
        return self.linear(x, "markov_head.markov_w2")

    def chances(self, states, path):
        """The probability of each token of the target's vocabulary after `path`."""
        base = self.logits(states[len(path) - 1])
        if self.method == "dflash2":
            base = base.masked_fill(base < base.topk(CANDIDATES).values[-1], -torch.inf)
        chances = (base + self.bias(states, path)).softmax(-1)
        return torch.zeros(self.target.config.vocab_size).index_put((self.tokens,), chances)

    def trust(self, states, path):
        """The confidence in the draft after `path`."""
        if not self.confidence:
            return torch.tensor(1.0)
        x = states[len(path) - 1]
        if self.confidence == "with markov":
            x = torch.cat([x, self.w["markov_head.markov_w1.weight"][path[-1]]])
        return self.linear(x, "confidence_head.proj")[0].sigmoid()
