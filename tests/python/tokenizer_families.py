"""Small tokenizers, trained on the spot, with the pipelines of model families that need a login or a large
download. Each is the content of a tokenizer.json."""

import json
import random

from tokenizers import Tokenizer, trainers
from tokenizers.pre_tokenizers import ByteLevel

# fmt: off
FRAGMENTS = [
    "the", "The", "THE", " the", " quick", "Hello", "world", "camelCaseWord", "HTTPServer", "a", "b", "x",
    "_", "'s", "'S", "'ſ", "'ll", "'LL", "'Re", "don't", "’s", "1", "12", "1234567", "3.14", "²", "½", "Ⅷ",
    "٣٤", "１２", " ", " ", " ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", "\r", "\x0b", "\x0c", "\x1c",
    "\x00", "\x7f", "\x85", "\xa0", "\xad", "\u1680", "\u180e", "\u2003", "\u200b", "\u200d", "\u2028",
    "\u3000", "\ufeff", "\ufffd", ".", ",", "!?", "...", "-", "--", "/", "$", "+=", "(", ")", "<", ">",
    "«", "—", "。", "、", "€", "▁", "▁▁", "Ġ", "é", "e\u0301", "a\u0323\u0307", "a\u0307\u0323", "\u0301",
    "\u0344", "Å", "\u212b", "ß", "ẞ", "İ", "ı", "ǅ", "ΟΔΟΣ", "ﬁ", "ﷺ", "㌔", "Ⓐ", "привет", "مرحبا",
    "שָׁלוֹם", "क़्षि", "\u0958", "น้ำ", "你好", "世界", "ひらがな", "カ\u3099ー", "ｶﾞ", "한국어",
    "\u1112\u1161\u11ab", "가\u11a7", "𠀀", "𝐀", "😀", "👩‍👩‍👧", "🇩🇪", "❤️", "\ue000", "\uffff",
    "\U0010ffff", "<0x41>", "<s>", "</s>", "<unk>", "<|im_", "[INST]",
]
# fmt: on


def random_texts(seed, count, fragments=FRAGMENTS):
    rng = random.Random(seed)
    return ["".join(rng.choices(fragments, k=rng.randint(1, 14))) for _ in range(count)]


def split(pattern, behavior="Isolated", invert=False, kind="Regex"):
    return {"type": "Split", "pattern": {kind: pattern}, "behavior": behavior, "invert": invert}


def replace(pattern, content, kind="String"):
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


def byte_level(use_regex=False, add_prefix_space=False):
    return dict(type="ByteLevel", add_prefix_space=add_prefix_space, trim_offsets=True, use_regex=use_regex)


def metaspace(scheme, split):
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}


def strip(content, start, stop):
    return {"type": "Strip", "content": content, "start": start, "stop": stop}


def sequence(members, *steps):
    return {"type": "Sequence", members: list(steps)}


def added(content, **flags):
    off = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    return {"id": 0, "content": content} | off | flags


def template(*names):
    """Special tokens by name around "A", the text."""
    ids = {"<s>": [1], "</s>": [2], "both": [1, 2]}
    items = [{"Sequence" if name == "A" else "SpecialToken": {"id": name, "type_id": 0}} for name in names]
    special = {name: {"id": name, "ids": i, "tokens": [name] * len(i)} for name, i in ids.items()}
    return {"type": "TemplateProcessing", "single": items, "pair": items, "special_tokens": special}


def train(pipeline, alphabet=(), byte_tokens=(), texts=None, **options):
    empty = pipeline | {"model": {"type": "BPE", "vocab": {}, "merges": []}}
    tokenizer = Tokenizer.from_str(json.dumps(empty))
    trainer = trainers.BpeTrainer(
        vocab_size=900,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=list(alphabet),
        show_progress=False,
    )
    # The rest of the fragments stay unseen, for byte fallback.
    tokenizer.train_from_iterator(texts or random_texts(0, 300, FRAGMENTS[:-35]), trainer)
    file = json.loads(tokenizer.to_str())
    vocab = file["model"]["vocab"]
    for byte in byte_tokens:
        vocab[f"<0x{byte:02X}>"] = len(vocab)
    file["model"] |= options
    return file


def byte_level_family(*steps, normalizer=None, post_processor=None, **options):
    pipeline = {
        "normalizer": normalizer,
        "pre_tokenizer": sequence("pretokenizers", *steps, byte_level()),
        "post_processor": post_processor or byte_level(),
        "decoder": byte_level(),
    }
    return train(pipeline, ByteLevel.alphabet(), **options)


def sentencepiece_family(byte_tokens=range(256), **pipeline):
    steps = [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}, strip(" ", 1, 0)]
    pipeline |= {"post_processor": template("<s>", "A"), "decoder": sequence("decoders", *steps)}
    return train(pipeline, byte_tokens=byte_tokens, byte_fallback=True, unk_token="<unk>", fuse_unk=True)


def words(digits):
    return split(
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
        + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def llama2():
    steps = [{"type": "Prepend", "prepend": "▁"}, replace(" ", "▁")]
    file = sentencepiece_family(normalizer=sequence("normalizers", *steps))
    file["model"]["merges"] = [" ".join(pair) for pair in file["model"]["merges"]]
    return file


def llama3():
    post_processor = sequence("processors", byte_level(), template("<s>", "A"))
    file = byte_level_family(words(r"\p{N}{1,3}"), post_processor=post_processor, ignore_merges=True)
    del file["model"]["merges"][::3]  # leaves whole words that only ignore_merges reaches
    return file


def mistral():
    file = sentencepiece_family(pre_tokenizer=metaspace("first", False))
    file["added_tokens"].append(added("[INST]", special=True))
    return file


def cased_words(digits, ending=""):
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    return split(
        rf"[^\r\n\p{{L}}\p{{N}}]?{upper}*{lower}+{ending}|[^\r\n\p{{L}}\p{{N}}]?{upper}+{lower}*{ending}|"
        + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def tekken():
    return byte_level_family(cased_words(r"\p{N}"), post_processor=template("<s>", "A"), ignore_merges=True)


def o200k():
    return byte_level_family(cased_words(r"\p{N}{1,3}", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"), ignore_merges=True)


def qwen():
    file = byte_level_family(words(r"\p{N}"), normalizer={"type": "NFC"})
    file["added_tokens"] += [added("<|im_start|>", special=True), added("<think>")]
    return file


def qwen3_5():
    pattern = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
        r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    return byte_level_family(split(pattern), normalizer={"type": "NFC"})


def gemma():
    file = sentencepiece_family(
        normalizer=replace(" ", "▁"), pre_tokenizer=split(" ", "MergedWithPrevious", kind="String")
    )
    file["decoder"]["decoders"].pop()  # it strips no space
    return file


def deepseek_coder():
    """The long classes of letters and punctuation are shortened."""
    patterns = ["[\r\n]", r"\s?[A-Za-zµÀ-ÖØ-öø-ƺΆ-ϵЀ-ҁ𐐀-𐑏]+", r"\s?[!-/:-~！-／：-～‘-‟　-。]+", r"\s+$"]
    digits = {"type": "Digits", "individual_digits": True}
    return byte_level_family(*map(split, [*patterns, "[一-龥ࠀ-一가-퟿]+"]), digits)


def deepseek_v3():
    pattern = (
        "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
        "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"
    )
    steps = map(split, [r"\p{N}{1,3}", "[一-龥぀-ゟ゠-ヿ]+", pattern])
    file = byte_level_family(*steps, normalizer=sequence("normalizers"))
    file["added_tokens"] += [
        added("<｜end▁of▁sentence｜>", special=True),
        added("<｜User｜>", normalized=True),
    ]
    return file


FAMILIES = {
    f.__name__: f
    for f in [llama2, llama3, mistral, tekken, o200k, qwen, qwen3_5, gemma, deepseek_coder, deepseek_v3]
}
