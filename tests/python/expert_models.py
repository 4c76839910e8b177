"""Small random models with experts and latent attention, their MTP layers, and their quantised copies."""

import copy
import json
import re
import sys

import torch
from safetensors.torch import load_file, save_file
from tiny_models import edit_json, make_model
from transformers import AutoModelForCausalLM

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 300.0}
EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 24, "experts_implementation": "eager"}
LATENT = EXPERTS | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 40,
    "q_lora_rank": 28,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 12,
    "v_head_dim": 18,
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "first_k_dense_replace": 1,
    "rope_parameters": YARN | {"mscale": 1.3, "mscale_all_dim": 0.7},
}
GAINS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.7,
}
MIXTRAL = {"num_local_experts": 8, "num_experts_per_tok": 2, "experts_implementation": "eager"}
SPARSE = {"index_topk": 9, "index_n_heads": 16, "index_head_dim": 20}
# Every token uses all experts and keys, so rounding cannot flip a top-k choice.
EVERYTHING = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "index_topk": 256,
}

FAMILIES = {
    "granite": ("granitemoe", EXPERTS | GAINS | {"num_local_experts": 7, "tie_word_embeddings": True}),
    "qwen3": ("qwen3_moe", EXPERTS | {"num_experts": 9, "norm_topk_prob": True}),
    "qwen3-mixed": (
        "qwen3_moe",
        EXPERTS
        | {"num_experts": 5, "mlp_only_layers": [1], "decoder_sparse_step": 2, "num_hidden_layers": 4},
    ),
    "mixtral": ("mixtral", MIXTRAL | {"sliding_window": None}),
    "mixtral-window": ("mixtral", MIXTRAL | {"sliding_window": 9}),
    "v2": ("deepseek_v2", LATENT | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 3.0}),
    "v2-lite": ("deepseek_v2", LATENT | {"q_lora_rank": None, "n_shared_experts": 2, "kv_lora_rank": 64}),
    "v3": ("deepseek_v3", LATENT | {"rms_norm_eps": 0.01}),
    "v3-halves": (
        "deepseek_v3",
        LATENT | {"rope_interleave": False, "norm_topk_prob": False, "rope_parameters": YARN},
    ),
    "v3.2": ("deepseek_v32", LATENT | SPARSE),
}


def draw(module):
    """Randomises the stacked experts and the routers' biases, and rounds all weights to bf16 values."""
    for name, values in module.state_dict().items():
        if values.ndim == 3:
            values.normal_(0, 1 / values.shape[2] ** 0.5)
        elif name.endswith("correction_bias"):
            values.normal_(0, 0.2)
        if values.is_floating_point():
            values.copy_(values.bfloat16())
    return module


def make_family(name, **changes):
    family, settings = FAMILIES[name]
    return draw(make_model(family, **settings | changes))


def round_the_cache(monkeypatch, *models):
    """Makes `transformers` round to bf16 the values that Forerun stores in its KV cache."""

    def rounded(values):
        return values.bfloat16().to(values.dtype)

    def with_rounded_keys(rotate):
        def rotate_and_round(*arguments, **options):
            queries, keys = rotate(*arguments, **options)
            return queries, rounded(keys)

        return rotate_and_round

    def attend(queries, keys, values, *arguments, **options):
        return sdpa(queries, rounded(keys), rounded(values), *arguments, **options)

    code, sdpa = sys.modules[type(models[0]).__module__], torch.nn.functional.scaled_dot_product_attention
    if "deepseek" not in code.__name__:
        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
        return
    for model in models:
        for name, module in model.named_modules():
            if name.endswith("kv_a_layernorm"):
                module.register_forward_hook(lambda _, __, values: rounded(values))
            if name.endswith("indexer.k_norm"):
                turned = LATENT["qk_rope_head_dim"]
                module.register_forward_hook(
                    lambda _, __, x, n=turned: torch.cat([x[..., :n], rounded(x[..., n:])], -1)
                )
    for name in vars(code):
        if name.startswith("apply_rotary"):
            monkeypatch.setattr(code, name, with_rounded_keys(getattr(code, name)))


def save(model, folder):
    copy.deepcopy(model).bfloat16().save_pretrained(folder)  # the cast also rounds RoPE's frequencies
    return folder


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")


def edit_tensors(folder, change, name="model.safetensors"):
    tensors = change(load_file(folder / "model.safetensors"))
    (folder / "model.safetensors").unlink()
    save_file({key: value.contiguous().clone() for key, value in tensors.items()}, folder / name)


def unstack(tensors):
    """Splits the stacked experts of `transformers` into one tensor each, named as in DeepSeek's files."""
    for name, values in tensors.items():
        if not (found := re.fullmatch(r"(.*experts\.)(gate_up_proj|down_proj)", name)):
            yield name, values
            continue
        for i, expert in enumerate(values):
            parts = (
                zip(("gate", "up"), expert.chunk(2), strict=True)
                if "gate" in found[2]
                else [("down", expert)]
            )
            yield from ((f"{found[1]}{i}.{part}_proj.weight", rows) for part, rows in parts)


def to_int8(values):
    step = values.abs().amax(-1, keepdim=True) / 127
    return (values / step).round() * step


def to_fp8(values):
    scale = values.abs().amax(-1, keepdim=True) / 448
    return (values / scale).to(torch.float8_e4m3fn).float() * scale


class RoundedInputs(torch.overrides.TorchFunctionMode):
    """Rounds the inputs of the layers that quantise() rewrites. Module hooks would miss stacked experts."""

    def __init__(self, rounded, model):
        super().__init__()
        self.rounded = rounded
        own = [
            values for name, values in model.named_parameters() if "_proj" in name and "kv_b_proj" not in name
        ]
        self.storages = {values.untyped_storage().data_ptr() for values in own}

    def __torch_function__(self, function, types, arguments=(), options=None):
        if (
            function is torch.nn.functional.linear
            and arguments[1].untyped_storage().data_ptr() in self.storages
        ):
            arguments = (self.rounded(arguments[0].float()).to(arguments[0].dtype), *arguments[1:])
        return function(*arguments, **options or {})


def with_rounded_inputs(model, rounded):
    """Returns a function that runs the model under RoundedInputs."""

    def forward(*arguments, **options):
        with RoundedInputs(rounded, model):
            return model(*arguments, **options)

    return forward


def quantise(folder, form):
    """Quantises the layers' matrices in a checkpoint, and returns all tensors dequantised."""
    is_int8 = "fp8" not in form
    top, dtype = (127, torch.int8) if is_int8 else (448, torch.float8_e4m3fn)
    plain, types = {}, {}

    def change(tensors):
        stored = {}
        for name, values in tensors.items():
            stored[name] = plain[name] = values
            types[name] = "FLOAT"
            if (
                values.ndim != 2
                or not re.search(r"_proj(_with_mqa)?\.weight|wq_b", name)
                or "weights_proj" in name
            ):
                continue
            rows, cols = values.shape
            if form == "block-fp8":
                scales = torch.rand(-(-rows // 128), -(-cols // 128)).add(1) * values.abs().max() / top
                spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :cols]
            else:
                spread = scales = values.float().abs().amax(1, keepdim=True) / top
            steps = values / spread
            stored[name] = (steps.round() if is_int8 else steps).to(dtype)
            stored[name + ("_scale_inv" if form == "block-fp8" else "_scale")] = scales
            plain[name], types[name] = stored[name].float() * spread, "W8A8_DYNAMIC"
            if form == "modelslim" and "self_attn" in name:
                module, types[name] = name.removesuffix("weight"), "W8A8"
                stored[module + "deq_scale"] = stored.pop(name + "_scale")[:, 0] / 32
                stored[module + "input_scale"], stored[module + "input_offset"] = torch.tensor(
                    [[1 / 32], [3]]
                )
                stored[module + "quant_bias"] = -3 * stored[name].sum(1, dtype=torch.int32)
            elif form == "modelslim":
                stored[name + "_offset"] = torch.zeros(rows, 1)
        return stored

    edit_tensors(
        folder,
        change,
        "quant_model_weight_w8a8_dynamic.safetensors" if form == "modelslim" else "model.safetensors",
    )
    inputs = None if form == "w8a16" else {"num_bits": 8, "strategy": "token", "dynamic": True}
    group = {
        "targets": ["Linear"],
        "weights": {"num_bits": 8, "strategy": "channel"},
        "input_activations": inputs,
    }
    config = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized" if is_int8 else "float-quantized",
        "config_groups": {"group_0": group},
    }
    if form == "block-fp8":
        config = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    if form == "modelslim":
        (folder / "quant_model_description.json").write_text(json.dumps(types | {"version": "1.0.0"}))
    else:
        edit_json(folder / "config.json", quantization_config=config)
    return plain
