"""Kimi's tokenizer, from tiktoken.model and from GGUF, against its oracle, `tiktoken`."""

import functools
import json
import random
import shutil
from base64 import b64encode

import pytest
import tiktoken
from gguf_files import tokenizer_metadata, write
from test_tokenizer import probe  # noqa: F401
from tiny_models import make_model
from tokenizer_families import FRAGMENTS, byte_level_family, random_texts
from transformers.convert_slow_tokenizer import bytes_to_unicode

UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
CLITIC = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = (
    rf"[\p{{Han}}]+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+{CLITIC}|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*{CLITIC}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# Han has letters, a modifier, a number, a symbol, punctuation and a mark. "〆" is only used with Han.
HAN = ["你好", "世界", "中", "𠀀", "々", "〇", "⺀", "\U00016fe2", "\U00016ff0", "〆", "。"]
# By their place among the 256 special ids, with whether they are skipped in text.
NAMED = {0: ("[BOS]", True), 2: ("<|im_end|>", True), 22: ("<think>", False), 255: ("[PAD]", True)}
BYTES = [bytes([byte]) for byte in range(256)]
TEXTS = [
    "",
    *FRAGMENTS,
    *random_texts(1, 400, FRAGMENTS + 4 * HAN),
    *random_texts(2, 200, [*HAN, "a", "B", "ǅ", "ʰ", "か", "\u0301", "'s", "1", " ", "\n", "/"]),
    *random_texts(3, 50, ["a", "b", "aa"]),  # equal ranks compete within a word
]


@functools.cache
def trained():
    """The 256 bytes and the first merges of a BPE training run, 400 tokens in all."""
    bytes_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    spellings = dict.fromkeys(map("".join, byte_level_family(texts=TEXTS)["model"]["merges"]))
    return (BYTES + [bytes(map(bytes_of.get, spelling)) for spelling in spellings])[:400]


@functools.cache
def shuffled():
    """Most short runs of bytes in the texts, in random order. A misplaced cut changes the ids, a token has
    several ways to form or none, and it may rank before its parts."""
    rng, data = random.Random(4), [text.encode() for text in TEXTS]
    runs = {text[i : i + size] for text in data for size in (2, 3, 4) for i in range(len(text) - size + 1)}
    tokens = BYTES + [run for run in sorted(runs) if rng.random() < 0.8]
    return rng.sample(tokens, len(tokens))


def lines_of(tokens):
    return [f"{b64encode(token).decode()} {rank}" for rank, token in enumerate(tokens)]


def save(folder, tokens, text=None, **changes):
    names = {len(tokens) + i: {"content": name, "special": special} for i, (name, special) in NAMED.items()}
    config = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": names} | changes
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    text = "\n".join(lines_of(tokens)) + "\n" if text is None else text
    (folder / "tiktoken.model").write_bytes(text.encode())
    return folder


def special_tokens(first):
    return {first + i: NAMED.get(i, (f"<|reserved_token_{first + i}|>", True)) for i in range(256)}


def oracle_of(tokens):
    special = {name: id for id, (name, _) in special_tokens(len(tokens)).items()}
    ranks = {token: rank for rank, token in enumerate(tokens)}
    return tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)


def assert_matches_oracle(ask, path, tokens, texts=TEXTS):
    oracle, special = oracle_of(tokens), special_tokens(len(tokens))
    names = [name for name, _ in NAMED.values()] + [f"<|reserved_token_{len(tokens) + 1}|>"]
    texts = texts + random_texts(5, 50, [*names, "<|im_", " ", "\n", "a", "中"])
    expected = [oracle.encode(text, allowed_special="all") for text in texts]
    rng = random.Random(6)
    lists = expected + [rng.choices(range(oracle.n_vocab), k=12) for _ in range(100)]
    requests = [{"encode": text, "special": True} for text in texts]
    requests += [{"decode": ids, "continues": False} for ids in lists]
    size, *replies = ask([{"load": str(path)}, *requests])
    assert size == oracle.n_vocab
    for text, ids, wanted in zip(texts, replies, expected, strict=False):
        assert ids == wanted, ascii(text)[:300]
    for ids, strings in zip(lists, replies[len(texts) :], strict=True):
        assert "".join(strings) == oracle.decode(
            [id for id in ids if id not in special or not special[id][1]]
        )


@pytest.mark.parametrize("vocabulary", [trained, shuffled])
def test_folder(probe, tmp_path, vocabulary):  # noqa: F811
    assert_matches_oracle(probe, save(tmp_path, vocabulary()), vocabulary())


def test_gguf(probe, tmp_path):  # noqa: F811
    tokens, letters = shuffled(), bytes_to_unicode()
    vocab = {"".join(letters[byte] for byte in token): rank for rank, token in enumerate(tokens)}
    added = [
        dict(id=id, content=name, special=flag) for id, (name, flag) in special_tokens(len(tokens)).items()
    ]
    file = {"model": {"vocab": vocab, "merges": []}, "added_tokens": added}
    metadata = {"general.architecture": "llama"} | tokenizer_metadata(
        file, "kimi-k2", bos_token_id=len(tokens)
    )
    assert_matches_oracle(probe, write(tmp_path / "m.gguf", metadata, {}), tokens)


def test_long_words(probe, tmp_path):  # noqa: F811
    texts = [unit * 8000 for unit in ("ab", "B", "中", " ")]
    assert_matches_oracle(probe, save(tmp_path, shuffled()), shuffled(), texts)


@pytest.mark.parametrize("separator", ["\r\n", "\n", "\n\n"])
def test_line_ends_and_order_do_not_matter(probe, tmp_path, separator):  # noqa: F811
    text = separator.join(reversed(lines_of(trained())))
    assert_matches_oracle(probe, save(tmp_path, trained(), text), trained(), TEXTS[::10])


def test_damaged_files_are_refused(probe, tmp_path):  # noqa: F811
    def error(text):
        return probe([{"load": str(save(tmp_path, BYTES, text))}])[0]["error"]

    start = "\n".join(lines_of(BYTES)) + "\n"
    for cause, lines in {
        "line 257 does not start with a token in base64": [
            "YWI 256",
            "Y*I= 256",
            "Y=I= 256",
            "Y=== 256",
            "é== 256",
        ],
        "line 257 does not end with a rank": [
            "YWI=",
            "YWI= x",
            "YWI= -1",
            "YWI= 256 1",
            f"YWI= {2**32 + 256}",
        ],
        "it has rank 257, but only 257 tokens": ["YWI= 257"],
        "two tokens have rank 7": ["YWI= 7"],
        "the token of rank 256 is listed twice": ["YQ== 256"],
    }.items():
        for line in lines:
            assert f"tiktoken.model is damaged: {cause}" in error(start + line), line
    assert "no token for the byte 0xFF" in error("\n".join(lines_of(BYTES[:-1])))
    assert "no token for the byte 0x00" in error("")
    assert "Git LFS pointer" in error("version https://git-lfs.github.com/spec/v1\n")

    cut = save(tmp_path, trained(), "\n".join(lines_of(trained())[:-1]))
    assert "from 399 to 654, since tiktoken.model has 399 tokens" in probe([{"load": str(cut)}])[0]["error"]


def test_unusable_configs_are_refused(probe, tmp_path):  # noqa: F811
    def error(**changes):
        return probe([{"load": str(save(tmp_path, BYTES, **changes))}])[0]["error"]

    other = error(tokenizer_class="QWenTokenizer")
    assert 'tokenizer_config.json: tokenizer_class is "QWenTokenizer"' in other and "split pattern" in other
    assert "tokenizer_class is missing" in error(tokenizer_class=None)
    for names, cause in [
        (None, "added_tokens_decoder is missing"),
        ({"255": {"content": "<a>"}}, "an id from 256 to 511"),
        ({"512": {"content": "<a>"}}, "an id from 256 to 511"),
        ({"x": {"content": "<a>"}}, "an id from 256 to 511"),
        ({"256": {}}, "added_tokens_decoder.256.content is missing"),
        ({"256": {"content": ""}}, 'empty or repeated token ""'),
        ({"256": {"content": "a"}}, 'empty or repeated token "a"'),
        ({"256": {"content": "<a>"}, "300": {"content": "<a>"}}, 'empty or repeated token "<a>"'),
    ]:
        assert cause in error(added_tokens_decoder=names)
    (tmp_path / "tokenizer_config.json").unlink()
    assert "needs a tokenizer_config.json" in probe([{"load": str(tmp_path)}])[0]["error"]


def test_a_model_chats_with_it_unless_it_has_a_tokenizer_json(forerun, tiny, tmp_path):
    tokens = trained()
    make_model("llama", vocab_size=len(tokens) + 256).bfloat16().save_pretrained(tmp_path)
    template = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}"
    save(tmp_path, tokens, bos_token="[BOS]", eos_token="<|im_end|>", chat_template=template)
    text = "Hello 世界 <|im_end|>[BOS]"
    request = {"messages": [{"role": "user", "content": text}], "max_tokens": 1}
    (answer,) = forerun.answers(tmp_path, [request])
    assert answer["prompt_token_ids"] == [400, *oracle_of(tokens).encode_ordinary(text), 402]

    shutil.copy(tiny / "tokenizer.json", tmp_path)
    request = {"prompt": text, "max_tokens": 1}
    own, tinys = (forerun.answers(folder, [request])[0]["prompt_token_ids"] for folder in (tmp_path, tiny))
    assert own == tinys
