"""Logits against transformers in fp32. The bound is transformers' own error in bf16."""

import functools
import random
import subprocess

import pytest
import torch
from command import accepted, outputs
from oracle import Bounds, absolute_errors, assert_close, relative_errors
from tiny_models import VOCABULARY, copy_model, load_tokenizer, make_model
from transformers import AutoModelForCausalLM

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
YARN_IN_FULL = YARN | {"beta_fast": 6, "beta_slow": 2, "mscale": 2, "mscale_all_dim": 0.5, "truncate": False}
WINDOWED = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
THETA = {"rope_theta": 300.0}

# The family, its settings and the type that the weights are stored in.
MODELS = {
    "llama": ("llama", {}, torch.bfloat16),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True}, torch.float16),
    "llama-tied-ungrouped": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}, torch.float32),
    "llama-3": ("llama", {"rope_parameters": LLAMA3 | THETA}, torch.bfloat16),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}, torch.bfloat16),
    "llama-dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 3.0}}, torch.bfloat16),
    "llama-yarn": ("llama", {"rope_parameters": YARN_IN_FULL | THETA}, torch.bfloat16),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 80}, torch.bfloat16),
    "mistral-window": ("mistral", {"sliding_window": 9}, torch.float16),
    "qwen2": ("qwen2", {"sliding_window": 9}, torch.bfloat16),
    "qwen2-window": ("qwen2", WINDOWED, torch.float32),
    "qwen3": ("qwen3", {"head_dim": 128, "num_key_value_heads": 1, "rms_norm_eps": 0.1}, torch.bfloat16),
    "qwen3-yarn": ("qwen3", {"rope_parameters": YARN | THETA, "attention_bias": True}, torch.bfloat16),
}

PROMPTS = [random.Random(length).choices(range(VOCABULARY), k=length) for length in (1, 2, 17, 60, 150, 255)]


def our_logits(build, folder, device, prompts, *formats):
    text = "".join(" ".join(map(str, prompt)) + "\n" for prompt in prompts)
    command = [build / "logits_probe", folder, device, *formats]
    result = subprocess.run(command, input=text, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return torch.tensor([[float(word) for word in line.split()] for line in result.stdout.splitlines()])


@torch.no_grad()
def their_logits(folder, dtype, tokens, rows):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")
    return torch.stack([model(torch.tensor([text])).logits[0, rows] for text in tokens]).to(
        torch.promote_types(dtype, torch.float32)
    )


# With 8-bit activations, errors vary so much between prompts that their RMS needs many.
MANY = [random.Random(n).choices(range(VOCABULARY), k=12) for n in range(48)]


@torch.no_grad()
def many_logits(model):
    return model(torch.tensor(MANY)).logits[:, -1].float()


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def round_activations(model, group):
    """Makes linear layers and experts round their inputs to int8, as the CPU does for quantised weights."""

    def rounded(inputs):
        parts = inputs.float().split(group, -1)
        scales = [part.abs().amax(-1, keepdim=True) / 127 for part in parts]
        values = [(part / scale).round() * scale for part, scale in zip(parts, scales, strict=True)]
        return torch.cat(values, -1).to(inputs.dtype)

    class Rounding(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _, args=(), options=None):
            if function is torch.nn.functional.linear:
                args = (rounded(args[0]), *args[1:])
            return function(*args, **options or {})

    def within(forward, *args, **options):
        with Rounding():
            return forward(*args, **options)

    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) or name.endswith(".experts"):
            module.forward = functools.partial(within, module.forward)
    return model


@pytest.mark.parametrize("name", MODELS)
def test_small_random_models(build, tmp_path, device, name):
    family, settings, dtype = MODELS[name]
    make_model(family, **settings).to(dtype).save_pretrained(tmp_path, max_shard_size="30KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    exact = their_logits(tmp_path, torch.float32, PROMPTS, -1)
    rounded = their_logits(tmp_path, torch.bfloat16, PROMPTS, -1)
    for backend in (device, "reference"):
        assert_close(our_logits(build, tmp_path, backend, PROMPTS), exact, rounded)


def test_every_way_to_write_rope_gives_the_same_logits(build, tmp_path):
    modern = tmp_path / "modern"
    make_model("qwen2", rope_parameters=YARN | THETA, **WINDOWED).bfloat16().save_pretrained(modern)
    old_yarn = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
    by_type = {"full_attention": YARN | THETA, "sliding_attention": YARN | THETA}

    def logits(*without, **changes):
        return our_logits(build, copy_model(modern, tmp_path, *without, **changes), "cpu", PROMPTS[3:4])

    expected = logits()
    assert torch.equal(logits("rope_parameters", "layer_types", rope_scaling=old_yarn, **THETA), expected)
    assert torch.equal(logits(rope_parameters=by_type), expected)
    assert torch.equal(logits("rope_parameters", text_config={"rope_parameters": YARN | THETA}), expected)
    assert error(logits(rope_parameters=by_type | {"sliding_attention": THETA}), expected) > 0.03
    assert error(logits("rope_parameters", rope_scaling=None, **THETA), expected) > 0.03


EDIT = (
    "Fix the spelling and repeat the text: The comittee met on Tuesday to discuss the budget for the new "
    "library, and agreed that the building would open in the spring of next year."
)


@pytest.mark.full_size
@pytest.mark.parametrize("size", ["135M", "360M"])
def test_real_models(build, forerun, real_model, device, size):
    folder = real_model(size)
    chat = {"messages": [{"role": "user", "content": EDIT}], "max_tokens": 30}
    requests = [chat | {"temperature": 0}, chat | {"temperature": 0.7, "top_p": 0.9, "seed": 1}]
    plain = forerun.answers(folder, requests, "--device", device, "--draft", "none", "--max-batch", 1)
    drafted = forerun.answers(folder, requests, "--device", device, "--prefill-chunk", 24, "--max-batch", 2)
    assert outputs(drafted) == outputs(plain)
    assert accepted(plain) == 0 and accepted(drafted) >= 10

    prompt, tokens = plain[0]["prompt_token_ids"], plain[0]["token_ids"]
    assert plain[0]["text"] == load_tokenizer(folder).decode(tokens)
    text, rows = [prompt + tokens[:-1]], slice(len(prompt) - 1, None)
    exact = their_logits(folder, torch.float32, text, rows)[0]
    rounded = their_logits(folder, torch.bfloat16, text, rows)[0]
    ours = our_logits(build, folder, device, [prompt, text[0]])
    Bounds(relative_errors(rounded, exact)).check(relative_errors(ours, exact[[0, -1]]))

    def logprobs(logits):
        return logits.log_softmax(-1)[range(len(tokens)), tokens]

    rounding = absolute_errors(logprobs(rounded), logprobs(exact))
    Bounds(rounding).check(absolute_errors(torch.tensor(plain[0]["logprobs"]), logprobs(exact)))
