"""A reference implementation of EAGLE without a cache, and random checkpoints in each trainer's format."""

import json
from dataclasses import dataclass, field

import torch
from safetensors.torch import save_file

HEADS, KV_HEADS, HEAD, INNER, EPSILON, THETA = 4, 2, 10, 50, 1e-3, 500.0


MASK = 262


class Weights:
    """Applies the tensors in `w` by their module's name."""

    def norm(self, x, name):
        return x * (x.square().mean(-1, keepdim=True) + EPSILON).rsqrt() * self.w[name + ".weight"]

    def linear(self, x, name):
        return x @ self.w[name + ".weight"].T + self.w.get(name + ".bias", 0)


@dataclass
class Eagle(Weights):
    version: int = 3
    hidden: int = 48
    layers: int = 1
    aux_layers: tuple = (1, 2, 4)  # it reads the target's hidden states after these numbers of layers
    flags: dict = field(default_factory=dict)
    window: int = 0
    head_norms: bool = False
    own_embedding: bool = False
    own_head: bool = True
    reduced: bool = True
    parallel: bool = False
    biases: bool = False  # in attention
    stretch: float = 1.0  # linear RoPE scaling

    def draw(self, target, favourites):
        """Random weights, exact in bf16. A reduced vocabulary holds only the favourite tokens."""
        torch.manual_seed(1)
        self.target, h, wide = target, self.hidden, target.config.hidden_size
        vocabulary = target.config.vocab_size
        self.tokens = torch.tensor(sorted(favourites) if self.reduced else range(vocabulary))
        shapes = {}
        for i in range(self.layers):
            p, joins = f"layers.{i}.", i == 0 and self.version == 3
            for name, outputs in (("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS)):
                shapes[f"{p}self_attn.{name}_proj"] = (outputs * HEAD, 2 * h if joins else h)
            shapes |= {p + "self_attn.o_proj": (h, HEADS * HEAD), p + "post_attention_layernorm": (h,)}
            shapes |= {
                p + "mlp.gate_proj": (INNER, h),
                p + "mlp.up_proj": (INNER, h),
                p + "mlp.down_proj": (h, INNER),
            }
            shapes |= {p + "input_layernorm": (h,)} if joins or i > 0 else {}
            shapes |= {p + "hidden_norm": (h,), "norm": (h,)} if joins else {}
            shapes |= {f"{p}self_attn.{name}_norm": (HEAD,) for name in "qk" if self.head_norms}
        shapes |= {"fc": (h, 2 * h)} if self.version == 1 else {}
        shapes |= {"fc": (h, len(self.aux_layers) * wide)} if self.aux_layers else {}
        shapes |= {f"fc_norm.{i}": (wide,) for i in range(len(self.aux_layers)) if self.flags.get("fc_norm")}
        shapes |= {"input_norm": (len(self.aux_layers) * wide,)} if self.flags.get("norm_before_fc") else {}
        shapes |= {"embed_tokens": (vocabulary, h)} if self.own_embedding else {}
        shapes |= {"lm_head": (len(self.tokens), h)} if self.own_head else {}
        self.w = {}
        for name, shape in shapes.items():
            values = torch.randn(shape) / shape[1] ** 0.5 if len(shape) == 2 else 1 + 0.3 * torch.randn(shape)
            self.w[name + ".weight"] = values * (2 if name == "lm_head" else 1)
        self.w |= {
            f"{n}.bias": torch.randn(s[0]) / 2 for n, s in shapes.items() if self.biases and "attn" in n
        }
        self.w |= {"fc.bias": torch.randn(h)} if self.version == 1 else {}
        self.w |= {"mask_hidden": torch.randn(1, 1, len(self.aux_layers) * wide)} if self.parallel else {}
        self.w = {name: values.bfloat16().float() for name, values in self.w.items()}
        return self

    def save(self, folder, dialect):
        layer = {
            "model_type": "llama",
            "vocab_size": self.target.config.vocab_size,
            "hidden_size": self.hidden,
            "intermediate_size": INNER,
            "num_hidden_layers": self.layers,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "head_dim": HEAD,
            "rms_norm_eps": EPSILON,
            "rope_theta": THETA,
            "max_position_embeddings": 16,  # the training length, which must not limit the context
        }
        if self.biases:
            layer |= {"attention_bias": True}
        if self.stretch != 1:
            layer |= {"rope_scaling": {"rope_type": "linear", "factor": self.stretch}}
        if self.window:
            layer |= {"sliding_window": self.window, "layer_types": ["sliding_attention"] * self.layers}
        key, outputs = "eagle_aux_hidden_state_layer_ids", [k - 1 for k in self.aux_layers]
        config = {
            "speculators": {
                "speculators_model_type": "eagle3",
                "transformer_layer_config": layer,
                key: self.aux_layers,
            },
            "original": layer | {"architectures": ["LlamaForCausalLM"], "tie_word_embeddings": True},
            "angelslim": layer | {"architectures": ["Eagle3LlamaForCausalLM"], "target_model_type": "qwen3"},
            "specforge": layer
            | {"eagle_config": {key: outputs, "use_aux_hidden_state": bool(self.aux_layers)}},
            "deepspec": layer | {"architectures": ["Qwen3Eagle3Model"], "target_layer_ids": outputs},
        }[dialect]
        first = (
            "midlayer." if self.version == 3 and dialect not in ("speculators", "deepspec") else "layers.0."
        )
        tensors = {name.replace("layers.0.", first): values.bfloat16() for name, values in self.w.items()}
        if self.reduced:
            tensors["d2t"] = self.tokens - torch.arange(len(self.tokens))
            tensors["t2d"] = torch.isin(torch.arange(self.target.config.vocab_size), self.tokens)
        if self.parallel:
            config |= {"speculators_model_type": "peagle", "mask_token_id": MASK}
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config | self.flags))
        save_file(tensors, folder / "model.safetensors")
        return folder

    def block(self, prefix, residual, x):
        rows = torch.arange(len(x))
        angles = rows[:, None] / self.stretch * THETA ** -(torch.arange(0, HEAD, 2) / HEAD)
        q, k, v = (
            self.linear(x, f"{prefix}self_attn.{n}_proj").view(len(x), -1, HEAD).transpose(0, 1)
            for n in "qkv"
        )
        if self.head_norms:
            q, k = self.norm(q, prefix + "self_attn.q_norm"), self.norm(k, prefix + "self_attn.k_norm")

        def rotate(heads):
            a, b = heads.chunk(2, -1)
            return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)

        back = rows[:, None] - rows
        visible = (back >= 0) & (back < (self.window or len(x)))
        mixed = torch.nn.functional.scaled_dot_product_attention(
            rotate(q), rotate(k), v, visible, enable_gqa=True
        )
        u = residual + self.linear(mixed.transpose(0, 1).flatten(1), prefix + "self_attn.o_proj")
        m = self.norm(u, prefix + "post_attention_layernorm")
        inner = torch.nn.functional.silu(self.linear(m, prefix + "mlp.gate_proj")) * self.linear(
            m, prefix + "mlp.up_proj"
        )
        return u + self.linear(inner, prefix + "mlp.down_proj")

    def states(self, text):
        """The drafter's inputs for all tokens of `text` but the last."""
        last = []
        hook = self.target.model.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0]))
        *streams, normed = self.target(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
        hook.remove()
        if not self.aux_layers:
            return normed[0]
        return self.fuse([[*streams, *last][k][0] for k in self.aux_layers])

    def fuse(self, aux_states):
        if self.flags.get("fc_norm"):
            aux_states = [self.norm(aux, f"fc_norm.{i}") for i, aux in enumerate(aux_states)]
        joined = torch.cat(aux_states, -1)
        return self.linear(
            self.norm(joined, "input_norm") if self.flags.get("norm_before_fc") else joined, "fc"
        )

    def step(self, text, states, depth=0):
        """The chance of each token after `text`, and the states that its children run on."""
        if self.parallel:
            text = text[: len(text) - depth] + [MASK] * depth
        embedded = self.w.get("embed_tokens.weight", self.target.model.embed_tokens.weight)[text[1:]]
        if self.version == 1:
            z = self.linear(torch.cat([embedded, states], -1), "fc")
            out = self.block("layers.0.", z, z)
        else:
            g = self.norm(states, "layers.0.hidden_norm")
            x = torch.cat([self.norm(embedded, "layers.0.input_layernorm"), g], -1)
            out = self.block("layers.0.", g if self.flags.get("norm_before_residual") else states, x)
        for i in range(1, self.layers):
            out = self.block(f"layers.{i}.", out, self.norm(out, f"layers.{i}.input_layernorm"))
        final = out[-1] if self.version == 1 else self.norm(out[-1], "norm")
        head = self.w["lm_head.weight"] if self.own_head else self.target.lm_head.weight[self.tokens]
        chances = torch.zeros(self.target.config.vocab_size).index_put(
            (self.tokens,), (head @ final).softmax(-1)
        )
        if self.parallel:
            return chances, torch.cat(
                [states, self.fuse(self.w["mask_hidden"][0].chunk(len(self.aux_layers), -1))]
            )
        return chances, torch.cat([states, (final if self.flags.get("norm_output") else out[-1])[None]])
