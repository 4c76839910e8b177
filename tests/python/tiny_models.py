"""Small random models, built and saved by transformers."""

import copy
import json
import shutil

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM

BOS, EOS, END_OF_TURN = 256, 257, 258
VOCABULARY = 263  # the last rows have no token, as in real models
CONTEXT = 256

SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": CONTEXT,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    "{% if tools %}{{ tools | tojson }}{% endif %}{{ mood }}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def make_model(family, **settings):
    """An fp32 model. Every parameter is random, since norms of 1 and biases of 0 would hide faults."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    config = AutoConfig.for_model(family, **copy.deepcopy(SHAPE | settings))  # it edits nested settings
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2:
            parameter.data.normal_(0, 1.5 / parameter.shape[1] ** 0.5)
        else:
            parameter.data.normal_(0 if name.endswith("bias") else 1, 0.3)
    return model


def save_tokenizer(folder):
    """A token for each byte, so that tokens end inside characters."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<end>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def save_byte_fallback_tokenizer(folder):
    """Decodes as Llama 2 does. All but two letters are spelled in byte tokens."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    vocabulary |= {token: 256 + i for i, token in enumerate(["<s>", "</s>", "<end>", "a", "▁"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<s>", "</s>", "<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))


def load_tokenizer(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def edit_json(path, *without, **changes):
    content = {key: value for key, value in json.loads(path.read_text()).items() if key not in without}
    path.write_text(json.dumps(content | changes))


def copy_model(source, parent, *without, **changes):
    """A copy of a model's folder, with changes to its config.json."""
    folder = shutil.copytree(source, parent / f"copy{len(list(parent.iterdir()))}")
    edit_json(folder / "config.json", *without, **changes)
    return folder
