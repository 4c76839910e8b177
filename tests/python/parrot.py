"""A model that recites scripts, for tests of what real models write and random ones never do.

Its layers add nothing, so the next token depends on the last alone. A script is cut into tokens that occur
nowhere else, and begins after the prompt's last token, its cue.
"""

import json
import random
import re

import torch
from tiny_models import make_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

SPECIAL = ["<s>", "</s>", "<|tool_call|>"]


def template(mentions):
    """It ends with the last message, unless `opens` is set. With `tell`, it refuses and shows its input."""
    return (
        f"{{# {mentions} <think> #}}"
        "{% set seen = [messages, tools or [], enable_thinking is false] %}"
        "{% if tell %}{{ raise_exception('SAW' ~ seen | tojson) }}{% endif %}"
        "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}: "
        "{% for c in m.tool_calls or [] %}{{ c.function.name }} {% endfor %}{{ m.content }}{% endfor %}"
        "{{ '<think>\\n' if opens }}"
    )


def spelling(text):
    return "".join(bytes_to_unicode()[byte] for byte in text.encode())


def cut(text, vocabulary, chance):
    """New tokens, which may end inside a character or a mark."""
    rest = spelling(text)
    pieces = []
    while rest:
        size = chance.randint(2, 6)
        while size < len(rest) and (rest[:size] in vocabulary or rest[:size] in pieces):
            size += 1
        piece, rest = rest[:size], rest[size:]
        while piece in vocabulary or piece in pieces:
            piece = pieces.pop() + piece
        pieces.append(piece)
    return pieces


def save_parrot(folder, scripts, marks=()):
    """`scripts` is from cues to texts, or to their tokens. A cue is a newline, or any longer text.
    `marks` are more special tokens."""
    special = [*SPECIAL, *marks]
    vocabulary = {letter: byte for byte, letter in bytes_to_unicode().items()}
    cues = [cue for cue in scripts if cue != "\n"]
    vocabulary |= {token: 256 + i for i, token in enumerate(special + cues)}
    chance = random.Random(0)
    follows = {}
    for cue, text in scripts.items():
        chain = [vocabulary.get(cue, 10)]
        for part in re.split(r"(<\|tool_call\|>)", text) if isinstance(text, str) else text:
            is_token = part in special or not isinstance(text, str)
            pieces = [spelling(part)] if is_token else cut(part, vocabulary, chance)
            chain += [vocabulary.setdefault(piece, len(vocabulary)) for piece in pieces]
        follows |= dict(zip(chain, [*chain[1:], vocabulary["</s>"]], strict=True))

    shape = {"vocab_size": len(vocabulary), "hidden_size": 256, "num_hidden_layers": 1, "head_dim": 16}
    model = make_model("llama", **shape, max_position_embeddings=4096, tie_word_embeddings=False)
    with torch.no_grad():
        model.model.layers[0].self_attn.o_proj.weight.zero_()
        model.model.layers[0].mlp.down_proj.weight.zero_()
        model.model.norm.weight.fill_(1)
        model.lm_head.weight.zero_()
        for before, after in follows.items():
            model.lm_head.weight[after] += 4 * model.model.embed_tokens.weight[before]
        model.lm_head.weight[vocabulary["</s>"]] *= 0.7  # it is a sum of many, and so noisier
    model.bfloat16().save_pretrained(folder)

    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens(cues)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"eos_token": "</s>", "chat_template": template("<tool_call>")}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


CODE = '    if a < "é":\n\treturn "}"\n\n'
EDIT = {"code": CODE, "line": 12}
CALLS = [("look", {"city": "Zürich"}), ("edit", EDIT)]
THOUGHT = "Two steps ✓"
ARGUMENTS = [json.dumps({"name": name, "arguments": value}, ensure_ascii=False) for name, value in CALLS]
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script> &amp; <b>bold</b>'

SCRIPTS = {
    "[hermes]": f"<think>\n{THOUGHT}\n</think>\n\nOn it.\n"
    + "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in ARGUMENTS),
    "[llama]": '{"name": "look", "parameters": {"city": "Zürich"}}',
    "[granite]": f"<|tool_call|>[{', '.join(ARGUMENTS)}]",
    "[xml]": "<tool_call>\n<function=look>\n<parameter=city>\nZürich\n</parameter>\n</function>\n"
    f"</tool_call>\n<tool_call>\n<function=edit>\n<parameter=code>\n{CODE}\n</parameter>\n"
    "<parameter=line>\n12\n</parameter>\n</function>\n</tool_call>",
    "[patch]": '<tool_call>{"name": "files.patch", "arguments": {"input": "*** a\\n+b"}}</tool_call>',
    "[prose]": "Plain words, with no call in them: naïve 😀 café. The end.",
    "[markup]": f"<think>{MARKUP}!</think>{MARKUP}.",
    "\n": 'Let me see, {"ok": maybe}.\n</think>\n\n{"ok": true}',
    "[unclosed]": "<think>Go.\n" + "".join(f"<tool_call>{call}</tool_call>" for call in ARGUMENTS),
    "[tokens]": [
        "<think>\n",
        "Hm ✓",
        "\n</think>",
        "\n\n",
        "Take",
        " a <",
        " coat",
        ".\n",
        "\n<tool_call>",
        ARGUMENTS[0],
    ],
}


def tool(name, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {
        "name": name,
        "description": f"Does {name}.",
        "parameters": schema | {"additionalProperties": False},
    }


TOOLS = [
    tool("look", city={"type": "string", "enum": ["Zürich", "Oslo"]}),
    tool(
        "edit",
        code={"type": "string", "maxLength": 60},
        line={"type": "integer", "minimum": 0, "maximum": 99},
    ),
]
CHAT_TOOLS = [{"type": "function", "function": each} for each in TOOLS]
SPECULATING = ["--draft", "self", "--draft-tokens", 9, "--temperature", 0]


def cue(name):
    return [{"role": "user", "content": f"[{name}]"}]
