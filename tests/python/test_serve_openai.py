"""Chat and text completions, through the official client."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from oracle import Bounds, absolute_errors, in_bf16
from served import Server
from tiny_models import BOS, CONTEXT, EOS, load_tokenizer
from transformers import AutoModelForCausalLM

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "héllo ✓"}]
ENDLESS = {"ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def server(forerun, tiny, device):
    with Server(forerun, tiny, "--device", device, "--draft", "self", "--draft-tokens", 12) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    return server.openai()


def test_every_option_gives_what_plain_decoding_gives(forerun, tiny, device, server):
    options = [
        {"temperature": 0},
        {"seed": 1, "temperature": 0.7, "top_k": 30, "top_p": 0.9, "min_p": 0.01},
        {"seed": 2, "presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.2},
        {"seed": 3, "logit_bias": {str(EOS): 100}, "ignore_eos": False, "min_tokens": 33},
        {"seed": 4, "chat_template_kwargs": {"mood": "sunny"}, "stop": ["zz", "Q"], "stop_token_ids": [9]},
        {"seed": 5, "guided_regex": "([a-f]{2}-){12}", "prediction": {"type": "content", "content": "ab-"}},
    ]
    bodies = [
        {"messages": HELLO, "max_tokens": 60, "ignore_eos": True, "top_logprobs": 3} | each
        for each in options
    ]
    plain = forerun.answers(tiny, bodies, "--device", device, "--draft", "none", "--max-batch", 1)
    assert len(plain[3]["token_ids"]) == 34
    with ThreadPoolExecutor(len(bodies)) as pool:
        answers = pool.map(
            lambda body: server.post(CHAT, body | {"logprobs": True, "return_token_ids": True}), bodies
        )
    for answer, expected in zip(answers, plain, strict=True):
        [choice] = answer["choices"]
        entries = choice["logprobs"]["content"]
        assert (choice["message"]["content"], choice["finish_reason"]) == (
            expected["text"],
            expected["finish_reason"],
        )
        assert (answer["prompt_token_ids"], choice["token_ids"]) == (
            expected["prompt_token_ids"],
            expected["token_ids"],
        )
        assert [entry["logprob"] for entry in entries] == expected["logprobs"]
        assert [[each["logprob"] for each in entry["top_logprobs"]] for entry in entries] == [
            [each["logprob"] for each in top] for top in expected["top_logprobs"]
        ]
        counts = answer["speculation"]
        assert 0 < counts["accepted"] <= counts["drafted"]
        assert counts["rounds"] + counts["accepted"] == answer["usage"]["completion_tokens"] == len(entries)
        assert "prediction" not in json.dumps(answer["usage"])


def test_a_stream_has_the_order_that_clients_expect_and_joins_to_the_plain_reply(server, client):
    body = {"messages": HELLO, "n": 3, "seed": 7, "max_tokens": 50, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(model="any", **body, extra_body=ENDLESS)
    *chunks, usage, done = server.events(CHAT, body | ENDLESS | {"stream_options": {"include_usage": True}})
    assert done == "[DONE]" and usage["choices"] == [] and usage["speculation"]["accepted"] > 0
    assert len({chunk["id"] for chunk in [*chunks, usage]}) == 1
    assert {(chunk["object"], chunk["usage"]) for chunk in chunks} == {("chat.completion.chunk", None)}
    assert usage["usage"]["completion_tokens"] == whole.usage.completion_tokens == 150
    assert (
        usage["usage"]["prompt_tokens"] == len(whole.prompt_token_ids) == len(chunks[0]["prompt_token_ids"])
    )
    for choice in whole.choices:
        first, *own = [each for chunk in chunks for each in chunk["choices"] if each["index"] == choice.index]
        assert first["delta"]["role"] == "assistant"
        assert [each["finish_reason"] for each in own] == [None] * (len(own) - 1) + ["length"]
        assert "".join(each["delta"].get("content", "") for each in own) == choice.message.content
        assert [token for each in own for token in each["token_ids"]] == choice.token_ids
        entries = [entry for each in own for entry in each["logprobs"]["content"]]
        assert entries == [entry.model_dump() for entry in choice.logprobs.content]
    assert all("usage" not in chunk for chunk in server.events(CHAT, body)[:-1])


def test_text_is_whole_characters_wherever_it_is_cut(server, tiny):
    tokenizer = load_tokenizer(tiny)
    for limit in range(1, 9):
        body = {
            "prompt": "a",
            "guided_regex": "(é✓😀)+",
            "max_tokens": limit,
            "logprobs": 0,
            "temperature": 0,
        }
        [choice] = server.post(TEXT, body | ENDLESS | {"min_tokens": limit})["choices"]
        pieces = [
            chunk["choices"][0]["text"] for chunk in server.events(TEXT, body | {"min_tokens": limit})[:-1]
        ]
        assert "".join(pieces) == choice["text"] == tokenizer.decode(choice["token_ids"])
        assert choice["logprobs"]["tokens"][0] == "bytes:\\xc3"


def test_choices_and_unseeded_requests_each_have_their_own_stream(client):
    def texts(**options):
        answer = client.completions.create(model="any", prompt="abc", extra_body=ENDLESS, **options)
        return [tuple(choice.token_ids) for choice in answer.choices]

    assert len({*texts(n=4), *texts(n=4), *texts(seed=-1), *texts(seed=-1)}) == 10
    seeded = texts(n=4, seed=5)
    assert len(set(seeded)) == 4 and seeded == texts(n=4, seed=5) and seeded[:1] == texts(seed=5)
    assert {len(tokens) for tokens in seeded + texts(max_tokens=None)} == {16}


def test_a_list_of_prompts(client):
    options = {"model": "any", "n": 2, "seed": 3, "extra_body": ENDLESS}
    both = client.completions.create(prompt=["ab", "cde"], **options)
    ids = [choice.prompt_token_ids for choice in both.choices[::2]]
    alone = [
        choice for prompt in ids for choice in client.completions.create(prompt=prompt, **options).choices
    ]
    assert [choice.index for choice in both.choices] == [0, 1, 2, 3]
    assert [choice.text for choice in both.choices] == [choice.text for choice in alone]
    assert [choice.text for choice in client.completions.create(prompt=ids, **options).choices] == [
        choice.text for choice in alone
    ]
    assert both.usage.prompt_tokens == 7


def test_echo_scores_a_text_as_generating_it_did_and_as_transformers_does(server, client, tiny):
    options = {"model": "any", "logprobs": 5, "echo": True, "extra_body": ENDLESS}
    made = client.completions.create(prompt="héllo", max_tokens=70, seed=1, top_p=0.5, **options)
    [choice] = made.choices
    tokens = choice.prompt_token_ids + choice.token_ids
    assert made.speculation["accepted"] > 0 and choice.text.startswith("héllo")
    assert choice.logprobs.text_offset[:8] == [0, 0, 1, 2, 2, 3, 4, 5]
    scored = client.completions.create(prompt=tokens, max_tokens=0, **options)
    assert (scored.usage.completion_tokens, scored.choices[0].token_ids) == (0, [])
    for name in ("tokens", "token_logprobs", "top_logprobs"):
        assert getattr(scored.choices[0].logprobs, name) == getattr(choice.logprobs, name)

    @torch.no_grad()
    def logprobs_of(model):
        """For each position, the token's own log-probability and the top five."""
        rows = model(torch.tensor([tokens])).logits[0, :-1].float().log_softmax(-1)
        return torch.cat([rows[range(len(rows)), tokens[1:], None], rows.topk(5).values], 1).flatten()

    model = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    first, *positions = zip(choice.logprobs.token_logprobs, choice.logprobs.top_logprobs, strict=True)
    assert first == (None, None)
    actual = torch.tensor([[own, *list(top.values())[:5]] for own, top in positions]).flatten()
    exact, rounded = logprobs_of(model), logprobs_of(in_bf16(model))
    Bounds(absolute_errors(rounded, exact), limit=0.04).check(absolute_errors(actual, exact))

    body = {"prompt": "héllo", "max_tokens": 70, "seed": 1, "top_p": 0.5, "logprobs": 5, "echo": True}
    chunks = [chunk["choices"][0] for chunk in server.events(TEXT, body | ENDLESS)[:-1]]
    assert "".join(chunk["text"] for chunk in chunks) == choice.text
    for name, values in choice.logprobs:
        assert [value for chunk in chunks for value in chunk["logprobs"][name]] == values


def test_the_earliest_stop_cuts_everything_inside_an_accepted_run(server):
    text = "abcdefghijklmnopqrstuvwxyz"
    body = {
        "prompt": "1",
        "guided_regex": text,
        "prediction": {"content": text},
        "logprobs": 1,
        "max_tokens": 99,
    }
    body["return_token_ids"] = True
    [whole] = server.post(TEXT, body)["choices"]
    assert (whole["text"], whole["token_ids"][26:]) == (text, [EOS])
    for options, kept, tokens, reason, cause in [
        ({"stop": "klm"}, text[:10], 13, "stop", "klm"),
        ({"stop": ["xy", "lm"], "include_stop_str_in_output": True}, text[:13], 13, "stop", "lm"),
        ({"stop": "klm", "max_tokens": 13}, text[:10], 13, "stop", "klm"),
        ({"stop": "klm", "max_tokens": 12}, text[:12], 12, "length", None),
        (
            {"stop": "klm", "stop_token_ids": [whole["token_ids"][11]]},
            text[:11],
            12,
            "stop",
            whole["token_ids"][11],
        ),
        ({"stop": ["c", "t"], "min_tokens": 5}, text[:19], 20, "stop", "t"),
        ({"max_tokens": 26}, text, 26, "stop", None),
    ]:
        answer = server.post(TEXT, body | options)
        [choice], counts = answer["choices"], answer["speculation"]
        assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == (kept, reason, cause)
        assert choice["token_ids"] == whole["token_ids"][:tokens]
        assert choice["logprobs"]["token_logprobs"] == whole["logprobs"]["token_logprobs"][:tokens]
        assert answer["usage"]["completion_tokens"] == counts["rounds"] + counts["accepted"] == tokens
        assert counts["accepted"] > 0
        assert (
            "".join(chunk["choices"][0]["text"] for chunk in server.events(TEXT, body | options)[:-1]) == kept
        )


def test_a_prediction_is_a_source_of_drafts(forerun, tiny, device):
    bias = {str(token): 100 for token in range(32, 90)}
    body = {"messages": HELLO, "seed": 1, "temperature": 5, "max_tokens": 150, "logit_bias": bias}
    with Server(forerun, tiny, "--device", device, "--draft", "lookup", "--draft-tokens", 15) as server:
        blind = server.post(CHAT, body)
        text = blind["choices"][0]["message"]["content"]
        parts = [{"type": "text", "text": text[:60]}, {"type": "text", "text": "a change" + text[70:]}]
        told = server.openai().chat.completions.create(
            model="any", **body, prediction={"type": "content", "content": parts}
        )
    assert told.choices[0].message.content == text
    assert blind["speculation"]["accepted"] < 30 and told.speculation["accepted"] > 100
    assert told.usage.completion_tokens_details.accepted_prediction_tokens is None


def test_what_clients_really_send(server):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None},
        {"role": "tool", "tool_call_id": "1", "content": "3"},
    ]
    optional = "model n stop seed tools tool_choice logprobs top_logprobs logit_bias max_tokens"
    optional += " temperature stream stream_options response_format prediction functions audio"
    body = dict.fromkeys(optional.split()) | ENDLESS | {"messages": messages, "max_completion_tokens": 3}
    answer = server.post(CHAT, body | {"colour": "red"})
    assert answer["usage"]["completion_tokens"] == 3 and '"colour" is unknown' in server.log()
    prompt = server.post("/detokenize", {"tokens": answer["prompt_token_ids"]})["prompt"]
    written = '{"name": "f", "arguments": {}}'  # the template itself drops calls
    assert prompt == f"<s>system: Be brief.<end>assistant: {written}<end>tool: 3<end>assistant: "
    assert (
        server.post(TEXT, ENDLESS | {"prompt": "a", "n_predict": 20, "repeat_penalty": 1.1})["usage"][
            "completion_tokens"
        ]
        == 20
    )


def test_the_context_is_the_same_with_and_without_drafts(server, client):
    for speculative in (True, False):
        body = ENDLESS | {"speculative": speculative, "messages": [{"role": "user", "content": "a" * 200}]}
        answer = server.post(CHAT, body)
        assert answer["usage"]["total_tokens"] == CONTEXT
        assert (answer["speculation"]["accepted"] > 0) == speculative
    with pytest.raises(openai.BadRequestError) as refused:
        client.chat.completions.create(
            model="any", messages=[{"role": "user", "content": "a" * 300}], stream=True
        )
    assert refused.value.code == "context_length_exceeded"


def test_bad_input_is_named_and_harms_no_other_request(server):
    good = {"prompt": "a", "n": 16, "seed": 1, "max_tokens": 250} | ENDLESS
    running = server.send(TEXT, good)
    links = "".join(f'r{i} ::= "a" r{i + 1}\n' for i in range(9000))
    chain = f'root ::= r0\n{links}r9000 ::= "a"'

    def schema(value, **more):
        return {
            "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": value} | more}
        }

    for change, words in [
        ({"messages": []}, "messages"),
        ({"messages": None}, "messages is missing"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"n": 129}, "at most 128"),
        ({"n": 0}, "n is 0"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": "hot"}, "temperature"),
        ({"stream": "yes"}, "stream"),
        ({"top_logprobs": 2}, "logprobs"),
        ({"top_logprobs": 21, "logprobs": True}, "0 to 20"),
        ({"logit_bias": {"9999": 1}}, "9999"),
        ({"min_tokens": 9, "max_tokens": 3}, "min_tokens"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": "abc"}, "tools"),
        ({"tools": [{"type": "custom", "custom": {}}]}, "tools[0].function"),
        ({"stop": ["x"] * 257}, "stop strings"),
        ({"metadata": dict.fromkeys(range(4097))}, "4096"),
        ({"messages": [{"role": "user", "content": "a" * 70_000}]}, "bytes, and the context"),
        (schema({"oneOf": [{}, {"type": "string"}]}, strict=True), "oneOf"),
        ({"bad_words": ["x"]}, "not supported"),
        ({"guided_regex": "(a"}, "cannot be used"),
        ({"guided_grammar": "root ::= missing"}, "missing"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        (schema({"type": "teapot"}), "teapot"),
        (schema({"$ref": "#"}), "leads back to itself"),
        ({"guided_grammar": chain}, "more than 8192 rules"),
        ({"guided_choice": ["a" * 200_000]}, "shorten it"),
        (schema({"const": "a" * (1 << 20)}), "shorten them"),
        ({"guided_regex": "a?" * 5000}, "regular expression"),
        (schema({"type": "array", "uniqueItems": True}, strict=True), "uniqueItems"),
    ]:
        error = server.refusal(CHAT, {"messages": HELLO, "stream": True} | change)
        assert words in error["message"] and error["type"] == "invalid_request_error", change
        assert set(error) == {"message", "type", "param", "code"}
    for data in (
        b"",
        b"{",
        b"[]",
        b'{"prompt": "\xff"}',
        b"[" * 100_000,
        b'{"prompt": [[1], 2]}',
    ):
        assert server.refusal(TEXT, data)["message"]
    assert "2048" in server.refusal(TEXT, {"prompt": ["a"] * 17, "n": 128})["message"]
    assert json.load(running.getresponse())["choices"] == server.post(TEXT, good)["choices"]


def test_a_grammar_that_is_stuck_or_too_slow_fails_its_request_alone(server, client):
    stuck = {"prompt": "a", "guided_grammar": 'root ::= "ab" root2\nroot2 ::= root2'}
    assert "no token" in server.refusal(TEXT, stuck)["message"]
    with pytest.raises(openai.APIError, match="no token"):
        list(client.completions.create(model="any", prompt="a", stream=True, extra_body=stuck))
    ambiguous = "root ::= x\nx ::= [a-z] | " + " | ".join("x " * count for count in range(2, 30))
    slow = {"prompt": "a", "guided_grammar": ambiguous, "min_tokens": 250, "max_tokens": 250}
    assert "less ambiguous" in server.refusal(TEXT, slow)["message"]
    optional = {"prompt": "a", "guided_regex": "a?" * 4000, "min_tokens": 16}  # or it may end at once
    assert "less ambiguous" in server.refusal(TEXT, optional)["message"]
    server.wait_for_rest()


def test_tokenize_detokenize_and_models(server, client, tiny):
    tokens = load_tokenizer(tiny).encode("hé<end>").ids
    answer = server.post("/tokenize", {"prompt": "hé<end>", "return_token_strs": True})
    assert (answer["tokens"], answer["count"], answer["max_model_len"]) == (tokens, 5, CONTEXT)
    assert answer["token_strs"] == ["<s>", "h", "bytes:\\xc3", "bytes:\\xa9", "<end>"]
    assert server.post("/tokenize", {"content": "hé<end>"})["tokens"] == tokens[1:]
    assert server.post("/tokenize", {"content": "hé", "with_pieces": True})["tokens"][1] == {
        "id": tokens[2],
        "piece": [0xC3],
    }
    assert server.post("/tokenize", {"prompt": "", "add_special_tokens": False})["tokens"] == []
    chat = server.post("/tokenize", {"messages": HELLO})["tokens"]
    assert chat == server.post(CHAT, {"messages": HELLO, "max_tokens": 1} | ENDLESS)["prompt_token_ids"]
    assert chat.count(BOS) == 1
    assert server.post("/detokenize", {"tokens": tokens}) == dict.fromkeys(
        ["prompt", "content"], "<s>hé<end>"
    )
    assert "9999" in server.refusal("/detokenize", {"tokens": [9999]})["message"]
    [model] = client.models.list()
    assert (
        model.id
        == str(tiny)
        == client.models.retrieve(str(tiny)).id
        == server.anthropic().models.list().data[0].id
    )


def test_warm_and_preempted_requests_answer_and_draft_as_cold_ones(forerun, tiny, device):
    body = {
        "prompt": list(range(100)),
        "seed": 1,
        "max_tokens": 120,
        "guided_regex": "[a-m]+",
        "min_tokens": 120,
        "logprobs": 2,
    }
    flags = ["--draft", "self", "--draft-tokens", 7, "--kv-cache-tokens", CONTEXT + 32]
    with Server(forerun, tiny, "--device", device, *flags) as server:
        cold, warm = server.post(TEXT, body), server.post(TEXT, body)
        assert [each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in (cold, warm)] == [0, 96]
        assert warm["choices"] == cold["choices"] and warm["speculation"] == cold["speculation"]
        assert cold["speculation"]["accepted"] > 0
        crowd = [chunk["choices"][0] for chunk in server.events(TEXT, body | {"n": 4})[:-1]]
        assert server.wait_for_rest()["num_preemptions_total"] > 0
        for index in range(4):
            alone = server.post(TEXT, body | {"seed": 1 + index})["choices"][0]["text"]
            assert "".join(each["text"] for each in crowd if each["index"] == index) == alone
