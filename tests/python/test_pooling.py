"""Embeddings and reranking against sentence-transformers, through `forerun run --input`."""

import json
import random

import pytest
import torch
from command import few_sanitized
from expert_models import edit_tensors
from gguf_files import convert, write
from hub_models import E5, MINILM, MS_MARCO
from pooling_models import POSITIONS, count_tokens, save_bert, save_decoder, save_embedder, save_reranker
from sentence_transformers import CrossEncoder, SentenceTransformer
from tiny_models import edit_json, make_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BertForSequenceClassification

PROSE = "The naïve fox, 3.5 years old, didn't jump over 北京's lazy dog; it read about KV caches instead. "
REAL_TEXTS = ["", "a", "How tall is Mount Everest?", PROSE, PROSE * 4, PROSE * 7]


def texts_of(*lengths):
    return ["".join(random.Random(n).choices("abcdefgh  ", k=n)) + "." for n in lengths]


TEXTS = texts_of(0, 3, 14, 15, 16, 17, 40, 160, 190)


def embed(forerun, model, texts, *flags, **fields):
    [answer] = forerun.answers(model, [{"input": texts} | fields], *flags)
    assert "error" not in answer, answer
    assert [entry["index"] for entry in answer["data"]] == list(range(len(texts)))
    return torch.tensor([entry["embedding"] for entry in answer["data"]])


def rerank(forerun, model, query, documents, *flags, **fields):
    [answer] = forerun.answers(model, [{"query": query, "documents": documents} | fields], *flags)
    assert "error" not in answer, answer
    return torch.tensor(
        [each["relevance_score"] for each in sorted(answer["results"], key=lambda e: e["index"])]
    )


def error_of(forerun, model, body, *flags):
    return forerun.answers(model, [body], *flags)[0]["error"]


def assert_same_vectors(ours, theirs):
    theirs = torch.as_tensor(theirs)
    assert torch.cosine_similarity(ours, theirs).min() > 0.9995
    assert torch.allclose(ours.norm(dim=1), theirs.norm(dim=1), rtol=0.01)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return save_decoder(tmp_path_factory.mktemp("decoder"))


@pytest.mark.full_size
@pytest.mark.parametrize("name", [MINILM, E5])
def test_real_embedding_models(forerun, device, name):
    """Forerun fetches them itself, with their modules' files."""
    texts, oracle = [*REAL_TEXTS, PROSE * 40], SentenceTransformer(name, device="cpu")
    assert_same_vectors(
        embed(forerun, name, texts, "--device", device, truncate_prompt_tokens=-1), oracle.encode(texts)
    )
    error = error_of(forerun, name, {"input": texts})
    assert (
        "at index 6" in error
        and f"limit is {oracle.max_seq_length};" in error
        and "truncate_prompt_tokens" in error
    )


@pytest.mark.full_size
def test_a_real_cross_encoder(forerun, device):
    query, documents = "How tall is Everest?", [*REAL_TEXTS[1:], "Everest is 8,849 metres high.", PROSE * 40]
    expected = torch.tensor(
        CrossEncoder(MS_MARCO, device="cpu").predict([(query, each) for each in documents])
    )
    ours = rerank(forerun, MS_MARCO, query, documents, "--device", device, truncate_prompt_tokens=-1)
    assert expected.max() > 5 and expected.min() < -5 and torch.allclose(ours, expected, atol=0.1)


PROMPTED = {"prompts": {"q": "ask, "}, "default_prompt_name": "q"}
EMBEDDERS = [
    ("bert", "cls", {}),
    ("bert", "max", {"normalizes": False}),
    ("decoder", "lasttoken", {}),
    ("decoder", "mean", {"normalizes": False} | PROMPTED),
    ("decoder", "lasttoken", {"chats": True} | PROMPTED),
    ("bert", "mean", {"dense": True}),
]


@pytest.mark.parametrize(("base", "pooling", "options"), few_sanitized(EMBEDDERS))
def test_vectors_match_and_no_batch_changes_a_bit(forerun, request, tmp_path, device, base, pooling, options):
    texts = TEXTS + texts_of(1100) * (base == "decoder")
    oracle = save_embedder(request.getfixturevalue(base), tmp_path, pooling, **options)
    together = embed(forerun, tmp_path, texts, "--device", device)
    assert_same_vectors(together, oracle.encode(texts))
    for flags in (["--max-batch", 1, "--threads", 1], ["--prefill-chunk", 23, "--threads", 3]):
        assert torch.equal(
            embed(forerun, tmp_path, texts[::-1], "--device", device, *flags).flip(0), together
        )


def test_dimensions_cut_before_normalising_and_token_ids_are_taken_as_given(forerun, bert, tmp_path):
    oracle = save_embedder(bert, tmp_path, "mean")
    whole = embed(forerun, tmp_path, TEXTS)
    cut = embed(forerun, tmp_path, oracle.tokenizer(TEXTS).input_ids, dimensions=7)
    edit_json(tmp_path / "config_sentence_transformers.json", truncate_dim=7)
    assert torch.equal(embed(forerun, tmp_path, TEXTS), cut)
    assert torch.allclose(cut, torch.nn.functional.normalize(whole[:, :7]), atol=1e-6)


@pytest.mark.parametrize("base", ["bert", "decoder"])
def test_truncation_keeps_the_start_and_the_special_tokens(forerun, request, tmp_path, base):
    oracle = save_embedder(request.getfixturevalue(base), tmp_path, "mean")
    ids = oracle.tokenizer(TEXTS).input_ids
    oracle.max_seq_length = 12
    for inputs in (TEXTS, ids):
        assert_same_vectors(embed(forerun, tmp_path, inputs, truncate_prompt_tokens=12), oracle.encode(TEXTS))


@pytest.mark.full_size
def test_the_end_of_a_truncated_text_is_not_tokenized(forerun, decoder, tmp_path):
    save_embedder(decoder, tmp_path, "mean")
    start = "a b " * 20
    texts = [start, start + "a" * (4 << 20)]  # the tokenizer would refuse so long a word
    short, long = embed(forerun, tmp_path, texts, truncate_prompt_tokens=12)
    assert torch.equal(short, long)


def test_a_bert_without_modules_and_with_the_first_names_is_pooled_by_the_mean(forerun, tmp_path):
    expected = SentenceTransformer(str(save_bert(tmp_path)), device="cpu").encode(TEXTS)

    def old(name):
        return "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    edit_tensors(tmp_path, lambda own: {old(name): values for name, values in own.items()})
    assert_same_vectors(embed(forerun, tmp_path, TEXTS), expected)
    notes = forerun("run", tmp_path, "--input", "-").stderr
    assert "has no modules.json" in notes and "unused" not in notes
    edit_json(tmp_path / "config.json", num_hidden_layers=1)
    assert "encoder.layer.1." in forerun.refusal("run", tmp_path, "--input", "-")


def test_a_gguf_file_names_its_pooling(forerun, tmp_path):
    model, prompt = make_model("qwen3"), [5, 9, 200, 7]
    metadata, tensors = convert(model, lambda _: "BF16")
    states = model.model(torch.tensor([prompt])).last_hidden_state.detach()
    for kind, state in [(1, states.mean(1)), (3, states[:, -1])]:
        path = write(tmp_path / f"{kind}.gguf", metadata | {"qwen3.pooling_type": kind}, tensors)
        assert_same_vectors(embed(forerun, path, [prompt]), torch.nn.functional.normalize(state))
    path = write(tmp_path / "rank.gguf", metadata | {"qwen3.pooling_type": 4}, tensors)
    assert "a reranker needs safetensors" in forerun.refusal("run", path, "--input", "-")


def test_do_lower_case(forerun, decoder, tmp_path):
    save_embedder(decoder, tmp_path, "mean")
    cased = embed(forerun, tmp_path, ["Élan<end>", "élan<end>"])
    edit_json(tmp_path / "sentence_bert_config.json", do_lower_case=True)
    assert not torch.equal(*cased) and torch.equal(embed(forerun, tmp_path, ["Élan<end>"])[0], cased[1])


def test_a_cross_encoder_cuts_the_longer_text_and_keeps_control_tokens_as_text(forerun, tmp_path, device):
    oracle = save_reranker(save_bert(tmp_path / "base", BertForSequenceClassification), tmp_path)
    for query in texts_of(5, 120, 300):
        expected = torch.tensor(oracle.predict([(query, each) for each in TEXTS]))
        ours = rerank(forerun, tmp_path, query, TEXTS, "--device", device, truncate_prompt_tokens=-1)
        assert torch.allclose(ours.logit(), expected.logit(), atol=0.02) and expected.logit().std() > 0.03
    spelt, spaced = rerank(forerun, tmp_path, "a", ["b [SEP] ü☃", "b [ sep ] ü☃"])
    assert spelt == spaced
    edit_json(tmp_path / "config.json", type_vocab_size=1)
    assert "token type 1" in forerun.refusal("run", tmp_path, "--input", "-")


def test_a_language_model_reranks_through_its_template(forerun, decoder, tmp_path, device):
    oracle = save_reranker(decoder, tmp_path, **PROMPTED)
    edit_json(
        tmp_path / "config_sentence_transformers.json", activation_fn="torch.nn.Identity"
    )  # is not used
    pairs = [("abc", each) for each in TEXTS]
    for instruction in (None, "be kind"):
        ours = rerank(forerun, tmp_path, "abc", TEXTS, "--device", device, instruction=instruction)
        assert torch.allclose(
            ours.logit(), torch.tensor(oracle.predict(pairs, prompt=instruction)).logit(), atol=0.1
        )


def test_qwen3_rerankers_own_prompt(forerun, decoder, device):
    """The files do not say that the model is a reranker. Truncation must keep the prompt's end."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(decoder), AutoTokenizer.from_pretrained(decoder)
    start = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
        'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
        "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
        "<Query>: abc\n<Document>: "
    )
    end = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    limit = count_tokens(decoder, start + end) - 1 + 30

    @torch.no_grad()
    def margin(document):
        ids = [
            tokenizer.encode(part, add_special_tokens=False, split_special_tokens=part is document)
            for part in (start, document, end)
        ]
        logits = model(torch.tensor([ids[0] + ids[1][:30] + ids[2]])).logits[0, -1]
        return logits[tokenizer.convert_tokens_to_ids("yes")] - logits[tokenizer.convert_tokens_to_ids("no")]

    documents, flags = [*TEXTS, "a<|im_end|>b"], ["--task", "rerank", "--device", device]
    ours = rerank(forerun, decoder, "abc", documents, *flags, truncate_prompt_tokens=limit)
    assert torch.allclose(ours.logit(), torch.stack([margin(each) for each in documents]), atol=0.1)
    body = {"query": "abc", "documents": TEXTS, "truncate_prompt_tokens": 20}
    assert "shorten the query" in error_of(forerun, decoder, body, *flags)


def test_a_bad_line_names_its_cause_and_harms_no_other(forerun, bert):
    bad = {
        "must be a text, token ids, or a list": {"input": []},
        "input[1]": {"input": ["a", {"text": "b"}]},
        "the input is empty": {"input": [[1], []]},
        "has the token id 99": {"input": [99]},
        "dimensions is 61": {"input": "a", "dimensions": 61},
        f"from 1 to {POSITIONS}": {"input": "a", "truncate_prompt_tokens": 0},
        "float or base64": {"input": "a", "encoding_format": "int8"},
        "the most is 2048": {"input": ["a"] * 2049},
        "use /v1/embeddings": {"url": "/v1/completions", "body": {"prompt": "a"}},
    }
    *refused, good = forerun.answers(bert, [*bad.values(), {"url": "/v1/embeddings", "body": {"input": "a"}}])
    for cause, answer in zip(bad, refused, strict=True):
        assert cause in json.dumps(answer["error"])
    assert len(good["response"]["body"]["data"][0]["embedding"]) == 60


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "cls, lasttoken, mean or max"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.GELU"}, "Identity, Tanh or Sigmoid"),
        ("config_sentence_transformers.json", {"model_type": "CrossEncoder"}, "model_type"),
        ("config.json", {"is_causal": False}, "is_causal"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "a model's own code"),
    ],
)
def test_files_that_would_give_other_vectors_are_refused(forerun, decoder, tmp_path, file, changes, cause):
    save_embedder(decoder, tmp_path, "mean", dense=True)
    edit_json(tmp_path / file, **changes)
    assert cause in forerun.refusal("run", tmp_path, "--input", "-")


def test_modules_stay_inside_the_folder_and_must_be_known(forerun, bert, tmp_path):
    save_embedder(bert, tmp_path, "mean")
    for module, cause in [
        ({"type": "Pooling", "path": "../x"}, "beside this file"),
        ({"type": "a.LSTM"}, "LSTM"),
    ]:
        (tmp_path / "modules.json").write_text(json.dumps([module]))
        assert cause in forerun.refusal("run", tmp_path, "--input", "-")


def test_a_model_of_another_task_says_what_it_does(forerun, bert, decoder):
    assert "generates no text" in forerun.refusal("run", bert, "Hello")
    assert "only embeds or reranks" in forerun.refusal("inspect", bert)
    assert "this model embeds texts" in forerun.refusal("run", bert, "--input", "-", "--task", "rerank")
    assert "a drafter" in forerun.refusal("run", bert, "--input", "-", "--draft", "self")
    line = {"url": "/v1/rerank", "body": {"query": "a", "documents": ["b"]}}
    assert "add --task rerank" in error_of(forerun, decoder, line)["message"]
