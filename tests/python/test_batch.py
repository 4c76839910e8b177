"""forerun run --input."""

import json
import os
import socket
import subprocess

import pytest
import torch
from command import accepted, outputs
from openai.types.chat import ChatCompletion
from tiny_models import BOS, CONTEXT, EOS, copy_model, load_tokenizer, save_byte_fallback_tokenizer
from transformers import AutoModelForCausalLM

GREEDY = {"temperature": 0, "ignore_eos": True}
HELLO = [{"role": "user", "content": "héllo ✓"}]


@pytest.fixture(scope="module")
def letters(tiny):
    """A greedy request that writes only a few letters, so that lookup guesses long runs of them."""
    bias = {str(token): 50 for token in load_tokenizer(tiny).encode("abcde", add_special_tokens=False).ids}
    return GREEDY | {"prompt": "abc", "max_tokens": 120, "logit_bias": bias}


def test_nothing_but_the_request_decides_the_answer(forerun, tiny, device, letters):
    requests = [
        letters,
        letters | {"temperature": 0.3, "seed": -5, "frequency_penalty": 0.01},
        GREEDY | {"messages": HELLO, "max_tokens": 90, "repetition_penalty": 0.8},
        {"prompt": [5] * 9, "seed": 2**63 + 1, "top_k": 2, "top_p": 0.9, "min_p": 0.1, "max_tokens": 70},
        GREEDY | {"prompt": "xy" * 100},
    ]
    plain = forerun.answers(tiny, requests, "--device", device, "--draft", "none", "--max-batch", 1)
    assert {answer["stats"]["drafted"] for answer in plain} == {0}
    for flags in (
        ["--max-batch", 1, "--threads", 3],
        ["--draft-tokens", 7, "--max-batch", 1, "--threads", 3],
        ["--draft", "lookup", "--draft-tokens", 1, "--prefill-chunk", 1],
        ["--draft-tokens", 63, "--max-batch", 2, "--prefill-chunk", 17, "--threads", 1],
        ["--kv-cache-tokens", CONTEXT],
        ["--draft-tokens", 7, "--kv-cache-tokens", CONTEXT],
    ):
        answers = forerun.answers(tiny, requests, "--device", device, *flags)
        assert outputs(answers) == outputs(plain)
        if "--draft-tokens" in flags:  # the controller goes by the clock
            assert accepted(answers) > 50
        for answer in answers:
            stats = answer["stats"]
            assert stats["rounds"] + stats["accepted"] == len(answer["token_ids"]) == len(answer["logprobs"])
            assert stats["accepted"] <= stats["drafted"]
            assert stats["prefill_seconds"] > 0 and stats["decode_seconds"] > 0


def test_requests_that_start_alike_share_their_start(forerun, tiny, device):
    requests = [GREEDY | {"prompt": [*range(100), last], "max_tokens": 9} for last in (1, 2)]
    flags = ["--device", device, "--max-batch", 1]
    warm, cold = (forerun.answers(tiny, requests, *flags, *off) for off in ([], ["--no-prefix-cache"]))
    assert outputs(warm) == outputs(cold)
    assert [answer["stats"]["cached_tokens"] for answer in warm + cold] == [0, 96, 0, 0]


def test_logprobs_are_the_models_own_and_penalties_steer_the_tokens(forerun, tiny):
    penalties = {"presence_penalty": 0.5, "frequency_penalty": 0.25, "repetition_penalty": 1.3}
    request = GREEDY | penalties | {"prompt": "abcabc", "max_tokens": 40, "logit_bias": {"7": 6}}
    [answer] = forerun.answers(tiny, [request], "--device", "cpu")
    prompt, tokens = answer["prompt_token_ids"], answer["token_ids"]
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
        rows = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    assert answer["logprobs"] == pytest.approx(rows.log_softmax(-1)[range(40), tokens].tolist(), abs=0.1)
    assert 1 < tokens.count(7) < 30
    for step, logits in enumerate(rows):
        logits[7] += 6
        seen = list(set(prompt + tokens[:step]))
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / 1.3, logits[seen] * 1.3)
        for token in set(tokens[:step]):
            logits[token] -= 0.5 + 0.25 * tokens[:step].count(token)
        assert logits[tokens[step]] > logits.max() - 0.1


def test_a_stop_string_cuts_everything_at_its_last_token(forerun, tiny, device, letters):
    [whole] = forerun.answers(tiny, [letters], "--device", device, "--draft", "none")
    text = whole["text"]
    cuts = range(60, 76)
    requests = [letters | {"stop": ["zzz", text[5:cut]]} for cut in cuts]
    requests += [letters | {"stop": text[5:70], "max_tokens": limit} for limit in (69, 70)]
    *answers, unfinished, just_in_time = forerun.answers(
        tiny, requests, "--device", device, "--draft-tokens", 8
    )
    assert len({answer["stats"]["rounds"] for answer in answers}) < len(cuts) - 4  # cuts inside accepted runs
    for cut, answer in zip(cuts, answers, strict=True):
        assert (answer["text"], answer["finish_reason"]) == (text[:5], "stop")
        assert (answer["token_ids"], answer["logprobs"]) == (
            whole["token_ids"][:cut],
            whole["logprobs"][:cut],
        )
        assert answer["stats"]["rounds"] + answer["stats"]["accepted"] == cut
    assert (unfinished["text"], unfinished["finish_reason"]) == (text[:69], "length")
    assert (just_in_time["text"], just_in_time["finish_reason"]) == (text[:5], "stop")


@pytest.mark.parametrize("letters", ["\nab", "\né▁", "\n \x00"])
def test_a_stop_string_ends_inside_a_run_of_byte_tokens(forerun, tiny, tmp_path, letters):
    folder = copy_model(tiny, tmp_path)
    save_byte_fallback_tokenizer(folder)
    tokenizer = load_tokenizer(folder)
    bias = {str(token): 50 for letter in letters for token in tokenizer.encode(letter).ids}
    base = {"messages": HELLO, "max_tokens": 100, "logit_bias": bias, "temperature": 3}
    seeded = [base | {"seed": seed} for seed in range(8)]
    first, second, third = letters.replace("▁", " ")
    stops = [first, second, first + third, third + first + first, second + first + second + third]
    cases = [
        (request | {"stop": stop}, whole)
        for request, whole in zip(seeded, forerun.answers(folder, seeded), strict=True)
        for stop in stops
    ]
    answers = forerun.answers(folder, [request for request, _ in cases])
    for (request, whole), answer in zip(cases, answers, strict=True):
        ids, stop = whole["token_ids"], request["stop"]
        end = next((n for n in range(len(ids)) if stop in tokenizer.decode(ids[:n])), len(ids))
        assert (answer["token_ids"], answer["logprobs"]) == (ids[:end], whole["logprobs"][:end])
        assert answer["text"] == tokenizer.decode(ids[:end]).split(stop)[0]
    assert sum(answer["finish_reason"] == "stop" for answer in answers) > 15


def test_an_end_token_stops_unless_it_is_ignored(forerun, tiny, device):
    request = {"prompt": "a", "logit_bias": {str(EOS): 100}, "max_tokens": 5}
    requests = [request, request | {"max_tokens": 1}, request | {"ignore_eos": True}]
    answers = forerun.answers(tiny, requests, "--device", device)
    assert [(a["token_ids"], a["finish_reason"], a["text"]) for a in answers] == [
        ([EOS], "stop", ""),
        ([EOS], "stop", ""),
        ([EOS] * 5, "length", ""),
    ]


@pytest.mark.parametrize("draft", [["--draft", "none"], ["--draft-tokens", 63]])
def test_the_last_legal_token_is_produced(forerun, tiny, device, letters, draft):
    unlimited = letters | {"max_tokens": None}
    requests = [unlimited, letters, unlimited | {"prompt": [1] * 79}, unlimited | {"prompt": [1] * 80}]
    *answers, too_long = forerun.answers(tiny, requests, "--device", device, "--max-model-len", 80, *draft)
    for answer in answers:
        assert (len(answer["prompt_token_ids"] + answer["token_ids"]), answer["finish_reason"]) == (
            80,
            "length",
        )
    assert (accepted(answers) > 20) == (draft[1] != "none")
    assert "too long" in too_long["error"] and "80" in too_long["error"]


def test_prompts_and_text_equal_the_tokenizers(forerun, tiny):
    tokenizer = load_tokenizer(tiny)
    parts = [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]
    extras = {"tools": [{"name": "é"}], "chat_template_kwargs": {"mood": "calm"}}
    requests = [{"prompt": "héllo ✓"}, {"messages": HELLO}, {"messages": parts} | extras]
    answers = forerun.answers(tiny, requests, "--max-tokens", 60, "--seed", 1)
    rendered = ["héllo ✓", "user: héllo ✓<end>assistant: ", 'user: a\nb<end>[{"name": "é"}]calmassistant: ']
    for answer, text in zip(answers, rendered, strict=True):
        assert answer["prompt_token_ids"] == tokenizer.encode(text).ids
        assert answer["prompt_token_ids"].count(BOS) == 1
        assert answer["text"] == tokenizer.decode(answer["token_ids"])
    assert any("\ufffd" in answer["text"] for answer in answers)


def test_messages_are_given_to_the_template_as_it_expects(forerun, tiny, tmp_path):
    def prompts(template, *requests):
        (folder / "chat_template.jinja").write_text(template)
        answers = forerun.answers(folder, requests, "--max-tokens", 1)
        return [load_tokenizer(tiny).decode(answer["prompt_token_ids"]) for answer in answers]

    def call(arguments):
        calls = [{"function": {"name": "f", "arguments": arguments}}]
        return {"messages": [{"role": "assistant", "content": None, "tool_calls": calls}]}

    folder = copy_model(tiny, tmp_path)
    template = "{{ messages[0].content + '|' }}{{ messages[0].tool_calls[0].function.arguments.city }}"
    assert prompts(template, call('{"city": "Oslo"}'), call({"city": "Rome"})) == ["|Oslo", "|Rome"]
    assert prompts("{{ messages[0].tool_calls[0].function.arguments }}", call("{city")) == [
        "{'raw_arguments': '{city'}"
    ]

    developer = {"messages": [{"role": "developer", "content": "x"}]}
    assert prompts("{{ messages[0].role }}", developer) == ["system"]
    assert prompts("{{ messages[0].role }}{% if role == 'developer' %}{% endif %}", developer) == [
        "developer"
    ]

    offers = [{"messages": HELLO, "tools": [1], "tool_choice": choice} for choice in ("auto", "none")]
    assert prompts("{{ tools }}", *offers) == ["[1]", "None"]


def test_flags_are_defaults_and_unseeded_requests_differ(forerun, tiny):
    request = {"prompt": "a", "ignore_eos": True}
    requests = [request, request, request | {"max_completion_tokens": 3}, *[request | {"seed": 4}] * 2]
    tokens = [answer["token_ids"] for answer in forerun.answers(tiny, requests, "--max-tokens", 20)]
    assert [len(ids) for ids in tokens] == [20, 20, 3, 20, 20]
    assert tokens[0] != tokens[1] and tokens[3] == tokens[4]


BAD_LINES = {
    b"{not json": "not valid JSON: parse error at column 3: ",
    b'{"prompt": "caf\xe9"}': "files must be UTF-8",
    b'{"prompt": "a", "top_p": 1e999}': "not valid JSON: number overflow",
    b'{"prompt": "a", "tool_choice": "required"}': 'tool_choice is "required"',
    b'{"messages": [{"role": "assistant", "tool_calls": 1}]}': "messages[0].tool_calls is 1",
    b'{"prompt": "\xff"}': "not valid JSON",
    b"[1]": "must be an object",
    b"[" * 100_000: "nests deeper",
    b"{}": "either messages or prompt",
    b'{"prompt": []}': "prompt is empty",
    b'{"prompt": [263]}': "token id 263",
    b'{"prompt": [-1]}': "token id -1",
    b'{"prompt": ["a"]}': "list of token ids",
    b'{"prompt": 7}': "list of token ids",
    b'{"messages": []}': "at least one message",
    b'{"messages": ["hi"]}': "messages[0]",
    b'{"messages": [{"content": "hi"}]}': "messages[0].role",
    b'{"messages": [{"role": "user"}]}': "messages[0].content",
    b'{"prompt": "a", "max_tokens": 0}': "max_tokens is 0",
    b'{"prompt": "a", "max_tokens": 1.5}': "max_tokens is 1.5",
    b'{"prompt": "a", "temperature": -1}': "temperature is -1",
    b'{"prompt": "a", "temperature": 1e300}': "temperature is inf",
    b'{"prompt": "a", "temperature": "0"}': "must be a number",
    b'{"prompt": "a", "top_p": 1.5}': "top_p is 1.5",
    b'{"prompt": "a", "top_k": -2}': "top_k is -2",
    b'{"prompt": "a", "seed": 0.5}': "seed is 0.5",
    b'{"prompt": "a", "repetition_penalty": 0}': "repetition_penalty is 0",
    b'{"prompt": "a", "stop": [1]}': "list of strings",
    b'{"prompt": "a", "logit_bias": {"x": 1}}': "from token ids",
    b'{"prompt": "a", "logit_bias": {"9999": 1}}': "token id 9999",
    b'{"prompt": "a", "logit_bias": {"1": 101}}': "-100 to 100",
    b'{"prompt": "a", "n": 2}': "n is 2",
}


def test_a_bad_line_is_named_and_harms_no_other(forerun, tiny):
    good = json.dumps(GREEDY | {"prompt": "a", "max_tokens": 9, "stop": None}).encode()
    [expected] = outputs(forerun.lines(tiny, good))
    text = b"".join(bad + b"\n\n" + good + b"\n" for bad in BAD_LINES)
    answers = forerun.lines(tiny, text, "--max-batch", 2)
    assert outputs(answers[1::2]) == [expected] * len(BAD_LINES)
    for index, (answer, cause) in enumerate(zip(answers[::2], BAD_LINES.values(), strict=True)):
        assert answer["error"].startswith(f"line {3 * index + 1}: ") and cause in answer["error"]


def test_files_as_editors_save_them(forerun, tiny, tmp_path):
    line = json.dumps(GREEDY | {"prompt": "é", "max_tokens": 4, "temprature": 1}, ensure_ascii=False).encode()
    clean = outputs(forerun.lines(tiny, line + b"\n" + line + b"\n"))
    (tmp_path / "in.jsonl").write_bytes(b"\xef\xbb\xbf\r\n" + line + b"\r\n \t\r\n\r\n" + line)
    result = forerun("run", tiny, "--input", tmp_path / "in.jsonl")
    assert outputs(map(json.loads, result.stdout.splitlines())) == clean and len(clean) == 2
    assert result.stderr.count('"temprature" is unknown') == 1
    for path in (tmp_path / "absent.jsonl", tmp_path):
        assert f"cannot read {path}" in forerun.refusal("run", tiny, "--input", path)


def test_indented_objects_and_arrays_are_read(forerun, tiny):
    requests = [GREEDY | {"messages": HELLO, "max_tokens": 3}, GREEDY | {"prompt": '}],"', "max_tokens": 2}]
    clean = outputs(forerun.answers(tiny, requests))
    for indent in (0, 2):
        objects = "\n".join(json.dumps(each, indent=indent) for each in requests)
        for text in (json.dumps(requests, indent=indent), objects, objects.replace("\n", "\r\n")):
            assert outputs(forerun.lines(tiny, text.encode())) == clean


def test_pythons_nan_harms_only_a_field_that_is_read(forerun, tiny):
    request, nan = GREEDY | {"prompt": "NaN", "max_tokens": 2}, float("nan")
    changes = [{}, {"score": nan, "metadata": {"x": [-float("inf")]}}, {"prompt": nan}, {"top_p": nan}]
    changes += [
        {"prompt": None, "messages": [{"role": "user", "content": c}]} for c in (nan, [{"text": nan}])
    ]
    clean, scored, prompt, top_p, content, part = outputs(
        forerun.answers(tiny, [request | c for c in changes])
    )
    assert scored == clean and "prompt" in prompt["error"]
    assert "NaN" in content["error"] and "NaN" in part["error"]
    assert "top_p" in top_p["error"] and "NaN" in top_p["error"]


def test_the_status_is_1_if_nothing_is_answered(forerun, tiny, tmp_path):
    result = forerun("run", tiny, "--input", "-", stdin=b"prompt,max_tokens\nhi,3\n")
    assert result.returncode == 1 and result.stdout.count("one JSON object on each line") == 2
    assert "no request could be answered; line 1: " in result.stderr
    for encoding in ("utf-16", "utf-16-be", "utf-32"):
        (tmp_path / "in.jsonl").write_text('{"prompt": "a"}\n', encoding=encoding)
        assert "UTF-16" in forerun.refusal("run", "/no/model", "--input", tmp_path / "in.jsonl")
    assert "UTF-16" in forerun.refusal("bench", tiny, "--prompts", tmp_path / "in.jsonl")
    for text in (b"", b"\n \r\n"):
        assert "has no requests" in forerun.refusal("run", tiny, "--input", "-", stdin=text)


def test_a_file_of_another_kind_is_named(forerun, tmp_path):
    for start, kind in [
        (b"\x1f\x8b\x08", "gzip"),
        (b"\xfd7zXZ\x00", "xz"),
        (b"\x28\xb5\x2f\xfd", "zstd"),
        (b"BZh91AY&SY", "bzip2"),
        (b"PK\x03\x04", "zip archive"),
        (b"PAR1\x15\x04", "Parquet"),
    ]:
        (tmp_path / "in").write_bytes(start)
        assert kind in forerun.refusal("run", "/no/model", "--input", tmp_path / "in")


def batch_line(name, url, **body):
    return {"custom_id": name, "method": "POST", "url": url, "body": GREEDY | {"model": "any"} | body}


def test_an_openai_batch_file_gets_batch_output(forerun, tiny):
    requests = [
        GREEDY | {"messages": HELLO, "max_tokens": 5, "custom_id": 7},
        GREEDY | {"prompt": "b", "max_tokens": 5},
        batch_line("chat", "/v1/chat/completions", messages=HELLO, max_tokens=5, stream=True),
        batch_line("text", "/v1/completions", prompt=["a", "b"], n=2, max_tokens=5),
        batch_line("response", "/v1/responses", input=HELLO, max_output_tokens=5),
    ]
    plain_chat, plain_text, *rows = forerun.answers(tiny, requests, "--max-batch", 1)
    assert plain_chat["custom_id"] == 7 and "custom_id" not in plain_text
    assert [(row["custom_id"], row["response"]["status_code"], row["error"]) for row in rows] == [
        (name, 200, None) for name in ("chat", "text", "response")
    ]
    assert len({row["id"] for row in rows}) == len({row["response"]["request_id"] for row in rows}) == 3
    chat, text, response = (row["response"]["body"] for row in rows)
    assert ChatCompletion.model_validate(chat).choices[0].message.content == plain_chat["text"]
    assert [choice["text"] for choice in text["choices"][2:]] == [plain_text["text"]] * 2
    assert response["output"][0]["content"][0]["text"] == plain_chat["text"]


def test_a_failed_line_keeps_its_custom_id(forerun, tiny):
    good = batch_line("good", "/v1/completions", prompt="a", max_tokens=1)
    lines = [
        json.dumps(good | {"custom_id": "cut"})[:-9],
        json.dumps(
            {"body": {"prompt": "a", "top_p": float("nan")}, "url": "/v1/completions", "custom_id": "nan"}
        ),
        json.dumps(batch_line("route", "/v1/moderations", input="a")),
        json.dumps(good | {"custom_id": "get", "method": "GET"}),
        json.dumps(good | {"custom_id": "empty", "body": None}),
        json.dumps(batch_line("long", "/v1/completions", prompt=[1] * CONTEXT)),
        json.dumps(good),
        json.dumps({"custom_id": "plain"}),
    ]
    *failed, answered, plain = forerun.lines(tiny, "\n".join(lines).encode())
    causes = {
        "cut": "JSON",
        "nan": "top_p is",
        "route": "url is",
        "get": "POST",
        "empty": "body is",
        "long": "long",
    }
    for row, (name, cause) in zip(failed, causes.items(), strict=True):
        assert (row["custom_id"], row["response"]["status_code"]) == (name, 400)
        assert cause in row["error"]["message"] and cause in row["response"]["body"]["error"]["message"]
    assert failed[-1]["error"]["code"] == "context_length_exceeded" and answered["error"] is None
    assert (plain["custom_id"], plain["line"]) == ("plain", 8)


@pytest.mark.parametrize("blocking", [True, False])
def test_a_client_may_wait_for_each_answer(forerun, tiny, blocking):
    ours, theirs = socket.socketpair()
    ours.settimeout(60)
    os.set_blocking(theirs.fileno(), blocking)
    command = [forerun.path, "run", tiny, "--input", "-", "--max-tokens", "5"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs) as process, ours, ours.makefile() as answers:
        theirs.close()
        ours.sendall(b'{"prompt": [1]}\n\n{"prom')
        assert json.loads(answers.readline())["prompt_token_ids"] == [1]
        ours.sendall(b'pt": [2]}\n')
        assert json.loads(answers.readline())["prompt_token_ids"] == [2]
        ours.sendall(b"bad\n")
        assert json.loads(answers.readline())["line"] == 4
        ours.shutdown(socket.SHUT_WR)
        assert answers.read() == ""
    assert process.returncode == 0


def test_a_read_error_is_not_the_end_of_the_input(forerun, tiny):
    ours, theirs = socket.socketpair()
    ours.sendall(b'{"prompt": [1], "max_tokens": 1}\n')
    theirs.sendall(b"unread, so that closing resets the connection")
    ours.close()
    with theirs:
        command = [forerun.path, "run", tiny, "--input", "-"]
        result = subprocess.run(command, stdin=theirs, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and "cannot read standard input: Connection reset" in result.stderr


def test_a_large_batch_keeps_its_order(forerun, tiny, device):
    requests = [GREEDY | {"prompt": [i % 250, i // 250], "max_tokens": 1 + i * 7 % 5} for i in range(1100)]
    answers = forerun.answers(
        tiny, requests, "--device", device, "--max-batch", 1100, "--prefill-chunk", 4096
    )
    assert [answer["prompt_token_ids"] for answer in answers] == [request["prompt"] for request in requests]
    assert outputs(answers[-9:]) == outputs(forerun.answers(tiny, requests[-9:], "--device", device))
