"""The tokenizer against its oracle, Hugging Face `tokenizers`."""

import functools
import json
import random
import subprocess
import unicodedata
from pathlib import Path

import pytest
from command import few_sanitized
from hub_models import E5, GRANITE
from huggingface_hub import hf_hub_download
from tokenizer_families import (
    FAMILIES,
    FRAGMENTS,
    added,
    byte_level,
    metaspace,
    random_texts,
    replace,
    sentencepiece_family,
    sequence,
    split,
    strip,
    template,
)
from tokenizers import Tokenizer

BEHAVIORS = ["Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"]


@pytest.fixture
def probe(build):
    def ask(requests, timeout=60):
        lines = "".join(json.dumps(request) + "\n" for request in requests).encode()
        done = subprocess.run(
            [build / "tokenizer_probe"], input=lines, stdout=subprocess.PIPE, timeout=timeout, check=True
        )
        return [json.loads(line) for line in done.stdout.splitlines()]

    return ask


@pytest.fixture
def save(tmp_path):
    def write(file, name="tokenizer.json"):
        (tmp_path / name).write_text(json.dumps(file))
        return str(tmp_path / name)

    return write


@functools.cache
def family(name):
    return FAMILIES[name]()


@functools.cache
def unsplit():
    """Without normalizer and pre-tokenizer. Byte fallback lets no character go unseen."""
    return sentencepiece_family()


def showing_cuts(pre_tokenizer):
    """Byte-level text never holds "▁", so the one put before each word shows every cut in the ids."""
    steps = sequence("pretokenizers", pre_tokenizer, byte_level(), metaspace("always", False))
    return unsplit() | {"pre_tokenizer": steps}


def assert_same_ids(probe, path, texts):
    oracle = Tokenizer.from_file(str(path))
    requests = [{"encode": text, "special": i % 2 == 0} for i, text in enumerate(texts)]
    size, *replies = probe([{"load": str(path)}, *requests])
    assert size == max(oracle.get_vocab().values()) + 1
    for request, ids in zip(requests, replies, strict=True):
        expected = oracle.encode(request["encode"], add_special_tokens=request["special"]).ids
        assert ids == expected, ascii(request)[:300]
    return oracle, replies


def assert_matches_oracle(probe, path, count=150):
    contents = [token["content"] for token in json.loads(Path(path).read_bytes())["added_tokens"]]
    texts = ["", "", "a  12", *FRAGMENTS, *contents, *random_texts(1, count)]
    texts += random_texts(2, count // 2, [*contents, *FRAGMENTS[:5], " ", "\n", "\u3000", "é", "_", "."])
    oracle, encoded = assert_same_ids(probe, path, texts)

    # Shuffled and cut ids break characters apart; ids past the end are a model's padding rows.
    rng = random.Random(3)
    size = oracle.get_vocab_size()
    lists = encoded + [rng.sample(ids, len(ids)) for ids in encoded] + [ids[1:-1] for ids in encoded]
    lists += [rng.choices(range(size + 20), k=12) for _ in range(count)]
    names = [*contents, "a", "Ġthe", "no such token", ""]
    requests = [{"decode": ids, "continues": False} for ids in lists] + [{"find": name} for name in names]
    _, *replies = probe([{"load": str(path)}, *requests])
    for ids, strings in zip(lists, replies[: len(lists)], strict=True):
        assert "".join(strings) == oracle.decode(ids, skip_special_tokens=True), ids
    assert replies[len(lists) :] == [oracle.token_to_id(name) for name in names]


def test_smollm2(probe, smol):
    assert_matches_oracle(probe, smol / "tokenizer.json", 600)


@pytest.mark.parametrize("model", ["openai-community/gpt2", GRANITE, E5, "google-bert/bert-base-cased"])
def test_real_file(probe, model):
    assert_matches_oracle(probe, hf_hub_download(model, "tokenizer.json"), 600)


def test_word_piece_with_berts_first_post_processor(probe, save):
    file = json.loads(Path(hf_hub_download(E5, "tokenizer.json")).read_bytes())
    file["post_processor"] = {"type": "BertProcessing", "sep": ["[SEP]", 102], "cls": ["[CLS]", 101]}
    assert_same_ids(probe, save(file), ["é" * 100, "é" * 101, "unaffable☃ don't", "a\0b\ufffdc\u200bd\x85e"])


@pytest.mark.parametrize("name", FAMILIES)
def test_family(probe, save, name):
    assert_matches_oracle(probe, save(family(name)), 600)


NORMALIZERS = [
    *({"type": name} for name in ["NFC", "NFD", "NFKC", "NFKD", "Lowercase"]),
    *(
        {
            "type": "BertNormalizer",
            "clean_text": on,
            "handle_chinese_chars": on,
            "strip_accents": on,
            "lowercase": not on,
        }
        for on in [False, True]
    ),
    {"type": "Strip", "strip_left": True, "strip_right": False},
    {"type": "Strip", "strip_left": False, "strip_right": True},
    replace(" {2,}", " ", "Regex"),
    replace("the", "a"),
    replace(" ", ""),
    sequence("normalizers", {"type": "NFKD"}, sequence("normalizers", {"type": "Lowercase"})),
]


@pytest.mark.parametrize("normalizer", NORMALIZERS, ids=json.dumps)
def test_normalizer(probe, save, normalizer):
    file = unsplit() | {"normalizer": normalizer, "pre_tokenizer": metaspace("first", False)}
    assert_same_ids(probe, save(file), FRAGMENTS + random_texts(4, 200))


PRE_TOKENIZERS = [
    *(split(r"\s|\p{P}", behavior, invert) for behavior in BEHAVIORS for invert in [False, True]),
    *(split(r"[a-z]*", behavior) for behavior in BEHAVIORS),
    split(".", "Removed", kind="String"),
    split("", kind="String"),
    *map(
        split, [r"\w+|\W", r"[^\w\s]+", r"\d+", r"\p{Han}+", r"^.|.$", r"\v|\u00e9|\x20|\x{3000}", r"e{,2}l"]
    ),
    {"type": "Digits", "individual_digits": False},
    {"type": "Digits", "individual_digits": True},
    {"type": "BertPreTokenizer"},
    {"type": "Punctuation"},
    {"type": "Punctuation", "behavior": "Contiguous"},
    *(metaspace(scheme, cut) for scheme in ["always", "first", "never"] for cut in [False, True]),
    {"type": "Metaspace", "replacement": "▁", "add_prefix_space": True},
    sequence("pretokenizers", split(r"\d", "Removed"), metaspace("first", True)),
    byte_level(use_regex=True, add_prefix_space=True),
]


@pytest.mark.parametrize("pre_tokenizer", PRE_TOKENIZERS, ids=json.dumps)
def test_pre_tokenizer(probe, save, pre_tokenizer):
    assert_same_ids(probe, save(showing_cuts(pre_tokenizer)), FRAGMENTS + random_texts(5, 150))


DECODERS = [
    None,
    *(metaspace(scheme, True) for scheme in ["always", "first", "never"]),
    sequence("decoders", replace("▁+", "_", "Regex"), strip("_", 2, 0)),
    sequence("decoders", {"type": "ByteFallback"}, metaspace("always", True)),
    sequence("decoders", {"type": "Fuse"}, replace("▁", " "), strip(" ", 3, 0)),
]


@pytest.mark.parametrize("decoder", DECODERS, ids=json.dumps)
def test_decoder(probe, save, decoder):
    assert_matches_oracle(probe, save(family("mistral") | {"decoder": decoder}))


@pytest.mark.parametrize("fuse", [[], [{"type": "Fuse"}]])
def test_strip_decoder_at_the_end(probe, save, fuse):
    """Apart from the others, because the oracle panics if nothing is left of a string."""
    vocab = {"a": 0, " b ": 1, "c   ": 2}
    decoder = sequence("decoders", *fuse, strip(" ", 1, 2))
    path = save({"model": {"type": "BPE", "vocab": vocab, "merges": []}, "decoder": decoder})
    lists = [[a, b, c] for a in range(3) for b in range(3) for c in range(3)]
    _, *replies = probe([{"load": path}, *({"decode": ids, "continues": False} for ids in lists)])
    assert ["".join(strings) for strings in replies] == Tokenizer.from_file(path).decode_batch(lists)


@pytest.mark.parametrize("name", ["llama2", "mistral", "qwen"])
@pytest.mark.parametrize("normalized", [False, True])
def test_added_tokens(probe, save, name, normalized):
    tokens = [
        added("<l>", lstrip=True),
        added("<r>", rstrip=True, special=True),
        added("<lr>", lstrip=True, rstrip=True),
        added("word", single_word=True),
        added("<l><r>"),
        added("the"),
        added("e\u0301e"),
        added("two words"),
        added("\n\n"),
    ]
    tokens = [token | {"normalized": normalized} for token in tokens]
    file = family(name) | {"added_tokens": family(name)["added_tokens"] + tokens}
    assert_matches_oracle(probe, save(file), 400)


@pytest.mark.parametrize("unknown", [None, "<unk>"])
@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("fallback", [False, True])
def test_unknown_characters(probe, save, unknown, fuse, fallback):
    model = unsplit()["model"] | {"unk_token": unknown, "fuse_unk": fuse, "byte_fallback": fallback}
    model["vocab"] = {token: i for token, i in model["vocab"].items() if token != "<0xF0>"}
    assert_same_ids(probe, save(unsplit() | {"model": model}), random_texts(6, 200, FRAGMENTS[-40:]))


def test_template_on_both_sides(probe, save):
    file = unsplit() | {"post_processor": template("both", "<s>", "A", "</s>")}
    assert_same_ids(probe, save(file), ["", "", "the", "the"])


def test_every_character_is_classified_and_normalized_alike(probe, save):
    """Of Unicode 3.2, the newest version that Python has and all three libraries share."""
    codes = [*range(0x3500), *range(0xA000, 0xAD00), *range(0xF900, 0x1D800)]
    known = [chr(code) for code in codes if unicodedata.ucd_3_2_0.category(chr(code)) != "Cn"]
    texts = ["".join(f"a{c}1{c}." for c in known[i : i + 50]) for i in range(0, len(known), 50)]
    normalizer = sequence("normalizers", {"type": "NFKC"}, {"type": "Lowercase"})
    file = showing_cuts(split(r"\p{L}+|\p{N}+|\s+"))
    assert_same_ids(probe, save(file), texts)
    assert_same_ids(probe, save(file | {"normalizer": normalizer}), texts)


@pytest.mark.parametrize("name", ["llama2", "mistral", "qwen"])
def test_continued_text_keeps_its_leading_space(probe, save, name):
    path = save(family(name))
    oracle = Tokenizer.from_file(path)
    prompt = [oracle.token_to_id("a")]
    lists = [oracle.encode(text).ids for text in random_texts(7, 100)]
    _, *replies = probe([{"load": path}, *({"decode": ids, "continues": True} for ids in lists)])
    assert ["a" + "".join(strings) for strings in replies] == [oracle.decode(prompt + ids) for ids in lists]


@pytest.mark.parametrize("name", few_sanitized(["llama2", "qwen", "tekken"]))
def test_long_words_take_no_quadratic_time(probe, save, name):
    """Quadratic work on any of these would take minutes."""
    texts = ["the" * 350_000, "A" * 200_000, " " * 200_000 + "x", "a" + "\u0307\u0323" * 50_000]
    path = save(family(name))
    _, *replies = probe([{"load": path}, *({"encode": text, "special": False} for text in texts)], 30)
    oracle = Tokenizer.from_file(path)
    assert replies == [encoding.ids for encoding in oracle.encode_batch_fast(texts, add_special_tokens=False)]


def test_damaged_files_load_or_are_refused(probe, save):
    """Every value of a file with every kind of component, replaced in turn by values of other types."""
    file = {
        "added_tokens": [added("<s>", normalized=True)],
        "normalizer": sequence(
            "normalizers", {"type": "Prepend", "prepend": "a"}, replace("b+", "a", "Regex")
        ),
        "pre_tokenizer": sequence("pretokenizers", split("b"), metaspace("first", True), byte_level()),
        "post_processor": template("<s>", "A"),
        "decoder": family("mistral")["decoder"],
        "model": {
            "type": "BPE",
            "vocab": {"a": 0, "b": 1, "ab": 2},
            "merges": [["a", "b"]],
            "unk_token": "a",
        },
    }

    def damage(value):
        yield from [None, -1, 2**40, "", "(", [], [[]], {}]
        if isinstance(value, dict):
            for key in value:
                yield from (value | {key: other} for other in damage(value[key]))
        elif isinstance(value, list):
            for i, item in enumerate(value):
                yield from ([*value[:i], other, *value[i + 1 :]] for other in damage(item))

    paths = [save(damaged, f"{i}.json") for i, damaged in enumerate(damage(file))]
    use = [{"encode": "ab <s> é", "special": True}, {"decode": [0, 3, 2, -1], "continues": False}]
    loads = probe([request for path in paths for request in [{"load": path}, *use]])[::3]
    errors = {
        path: reply["error"] for path, reply in zip(paths, loads, strict=True) if isinstance(reply, dict)
    }
    assert len(paths) / 2 < len(errors) < len(paths)
    assert all(error.startswith(path) for path, error in errors.items())
