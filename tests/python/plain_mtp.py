"""MTP layers that `transformers` lacks. Each is a short model of its family, fed at its first layer."""

import re

import torch
from expert_models import edit_tensors, save
from family_models import make_recent
from oracle import in_bf16
from safetensors.torch import load_file
from tiny_models import edit_json


def run_layers(body, tokens, first_input=None):
    """Returns the residual after each layer, and the model's normed output."""

    def replace(_, arguments, options):
        return (
            ((first_input, *arguments[1:]), options)
            if arguments
            else ((), options | {"hidden_states": first_input})
        )

    residuals = []
    hooks = [layer.register_forward_hook(lambda _, __, out: residuals.append(out)) for layer in body.layers]
    if first_input is not None:
        hooks.append(body.layers[0].register_forward_pre_hook(replace, with_kwargs=True))
    output = body(tokens, use_cache=False).last_hidden_state
    for hook in hooks:
        hook.remove()
    return residuals, output


def stored_tensors(model, folder):
    """The model's tensors under the names of its files, without "model." before them."""
    tensors = load_file(save(model, folder) / "model.safetensors")
    return {re.sub(r"^(model|backbone)\.", "", name): values for name, values in tensors.items()}


class PlainMtp(torch.nn.Module):
    """A subclass gives the changes to the family's config, and the extra weights with their use and names."""

    has_streams = False
    norm_offset = 0

    def __init__(self, family, **changes):
        super().__init__()
        self.target = make_recent(family, **changes)
        self.own = make_recent(family, **changes | self.own_config)
        generator = torch.Generator().manual_seed(2)
        self.extra = torch.nn.ParameterDict()
        for name, shape in self.shapes(self.target.config.hidden_size).items():
            values = torch.randn(shape, generator=generator)
            values = values / shape[1] ** 0.5 if len(shape) > 1 else 1 - self.norm_offset + 0.3 * values
            self.extra[name] = values.bfloat16().float()

    def in_bf16(self):
        return in_bf16(self)

    def norm(self, values, name):
        config = self.target.config
        epsilon = getattr(config, "rms_norm_eps", None) or config.layer_norm_epsilon
        return torch.rms_norm(values, values.shape[-1:], self.extra[name] + self.norm_offset, epsilon)

    def linear(self, values, name):
        return values @ self.extra[name].T

    def state_of(self, residuals, output):
        return residuals[-1] if self.has_streams else output

    def start(self, text):
        return text, self.state_of(*run_layers(self.target.model, text[:, :-1]))

    def step(self, text, states):
        joined = self.join(self.target.get_input_embeddings()(text[:, 1:]), states)
        residuals, output = run_layers(self.own.model, text[:, 1:], joined)
        last = self.state_of(residuals, output)[:, -1:]
        return self.target.lm_head(output[0, -1]), lambda token: (
            torch.cat([text, token], 1),
            torch.cat([states, last], 1),
        )

    def save(self, folder):
        tensors = stored_tensors(self.own, folder / "own")
        tensors = {name: values for name, values in tensors.items() if not re.match("embed|(lm_)?head", name)}
        tensors |= {name + ".weight": values.data for name, values in self.extra.items()}
        renamed = {self.stored_name(name): values for name, values in tensors.items()}
        edit_tensors(save(self.target, folder), lambda own: own | renamed)
        edit_json(folder / "config.json", num_nextn_predict_layers=1)
        return "auto"


class GlmMtp(PlainMtp):
    """DeepSeek-V3's layout."""

    own_config = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "index_topk_pattern": "F"}

    def shapes(self, d):
        return {"enorm": (d,), "hnorm": (d,), "eh_proj": (d, 2 * d)}

    def join(self, embedded, states):
        return self.linear(
            torch.cat([self.norm(embedded, "enorm"), self.norm(states, "hnorm")], -1), "eh_proj"
        )

    def stored_name(self, name):
        name = re.sub(r"^norm\.", "shared_head.norm.", name).removeprefix("layers.0.")
        return f"model.layers.{self.target.config.num_hidden_layers}.{name}"


class NemotronMtp(GlmMtp):
    own_config = {"num_hidden_layers": 2, "hybrid_override_pattern": "*E"}

    def stored_name(self, name):
        name = name.replace("norm_f.", "layers.1.final_layernorm.")
        return "mtp." + (name if name.startswith("layers.") else "layers.0." + name)


class DeepSeekV4Mtp(PlainMtp):
    has_streams = True
    own_config = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"]}

    def shapes(self, d):
        return {"enorm": (d,), "hnorm": (d,), "e_proj": (d, d), "h_proj": (d, d)}

    def join(self, embedded, states):
        token = self.linear(self.norm(embedded, "enorm"), "e_proj")
        return self.linear(self.norm(states, "hnorm"), "h_proj") + token[:, :, None]

    def stored_name(self, name):
        return "mtp.0." + published_v4_name(name).removeprefix("layers.0.")


class Qwen4Mtp(PlainMtp):
    has_streams = True
    norm_offset = 1
    own_config = {"num_hidden_layers": 1, "layer_types": ["indexed_attention"], "ple_layer_ids": []}

    def shapes(self, d):
        norms = {"pre_fc_norm_embedding": (d,), "pre_fc_norm_hidden": (self.target.config.hc_count * d,)}
        return norms | {"fc_embedding": (d, d), "fc_hidden": (d, d)}

    def join(self, embedded, states):
        token = self.linear(self.norm(embedded, "pre_fc_norm_embedding"), "fc_embedding")
        streams = self.norm(states, "pre_fc_norm_hidden").unflatten(-1, (self.target.config.hc_count, -1))
        return (self.linear(streams, "fc_hidden") + token[:, :, None]).flatten(-2)

    def stored_name(self, name):
        return "mtp." + name.removeprefix("language_model.")


def published_v4_name(name):
    """`transformers` saves some of DeepSeek-V4's tensors under other names than DeepSeek does."""
    name = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
    return name.replace(".attn.norm.", ".attn.kv_norm.")
