"""The memory that large requests and replies take, and what happens when there is none."""

import http.client
import itertools
import json
import re
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from served import Server
from tiny_models import copy_model

pytestmark = pytest.mark.full_size  # the sanitizers keep freed memory, and die where an allocation fails

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
SIZE = 30_000_000
HELLO = {"prompt": "Hello", "max_tokens": 2}


def memory_of(server, field="VmHWM"):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024


def filled(template, item):
    """A body of SIZE bytes, with `item` repeated in place of the @."""
    return template.replace("@", item * (SIZE // len(item))).encode()


USER = '{"role": "user", "content": "a"}'
BODIES = {
    "ids": (TEXT, '{"prompt": [@1]}', "1,"),
    "prompts": (TEXT, '{"prompt": [@[1]]}', "[1],"),
    "words": (TEXT, '{"prompt": "@"}', "a b "),
    "one-word": ("/tokenize", '{"prompt": "@"}', "a"),
    "tokenize": ("/tokenize", '{"prompt": "@", "return_token_strs": true}', "a b "),
    "detokenize": ("/detokenize", '{"tokens": [@1]}', "100,"),
    "messages": (CHAT, '{"messages": [@' + USER + "]}", USER + ","),
    "control-tokens": (CHAT, '{"messages": [{"role": "user", "content": "@"}]}', "<s><"),
    "unknown-field": (CHAT, '{"messages": [' + USER + '], "odd": [@{}]}', "{},"),
    "arguments": (
        CHAT,
        '{"messages": [{"role": "assistant", "tool_calls": [{"function": {"arguments": "[@0]"}}]}]}',
        "[],",
    ),
    "system": ("/v1/messages", '{"max_tokens": 1, "system": "@", "messages": [' + USER + "]}", "a b "),
    "count": ("/v1/messages/count_tokens", '{"messages": [{"role": "user", "content": "@"}]}', "a b "),
    "input": ("/v1/responses", '{"input": "@"}', "a b "),
    "prediction": (TEXT, '{"prompt": "a", "prediction": {"type": "content", "content": "@"}}', "a b "),
}


@pytest.mark.parametrize("shape", BODIES)
def test_a_request_takes_a_small_multiple_of_its_body(forerun, tiny, shape):
    route, template, item = BODIES[shape]
    with Server(forerun, tiny) as server:
        before = memory_of(server)
        assert server.call(route, filled(template, item)).status in (200, 400)
        assert memory_of(server) - before < 8 * SIZE


def test_choices_share_their_prompt(forerun, tiny, tmp_path):
    with Server(forerun, copy_model(tiny, tmp_path, max_position_embeddings=16_000)) as server:
        body = {"prompt": [[7, 8, 9] * 5000] * 16, "max_tokens": 1}
        server.post(TEXT, body)
        before = memory_of(server)
        assert len(server.post(TEXT, body | {"n": 128})["choices"]) == 2048
        assert memory_of(server) - before < 2048 * 15_000 * 4 / 3  # a third of one copy for each choice


def test_a_large_reply_comes_in_chunks_and_is_never_held_whole(forerun, tiny):
    body = {"prompt": "a", "n": 128, "max_tokens": 250, "ignore_eos": True, "seed": 1}
    with Server(forerun, tiny, "--draft", "none") as server:
        texts = [choice["text"] for choice in server.post(TEXT, body)["choices"]]
        before = memory_of(server)
        reply = server.call(TEXT, body | {"logprobs": 20})
        assert reply.headers["Transfer-Encoding"] == "chunked"
        assert [choice["text"] for choice in json.loads(reply.text)["choices"]] == texts
        assert memory_of(server) - before < len(reply.text)


@pytest.mark.parametrize("spare", [20_000_000, 70_000_000])
def test_a_failed_allocation_fails_one_request(forerun, tiny, spare):
    with Server(forerun, tiny) as server:
        server.post(TEXT, HELLO)
        cap = memory_of(server, "VmData") + spare
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (cap, cap))
        assert "memory" in server.refusal(CHAT, filled(*BODIES["control-tokens"][1:]), 503)["message"]
        server.post(TEXT, HELLO)


HUNGRY = {"prompt": "a", "n": 64, "max_tokens": 20_000, "ignore_eos": True, "logprobs": 20}


def test_an_answer_that_outgrows_the_memory_fails_alone(forerun, tiny, tmp_path):
    with Server(
        forerun, copy_model(tiny, tmp_path, max_position_embeddings=20_000), "--draft", "none"
    ) as server:
        server.post(TEXT, HUNGRY | {"max_tokens": 2})
        cap = memory_of(server, "VmData") + 30_000_000
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (cap, cap))
        for _ in range(2):
            assert "memory" in server.refusal(TEXT, HUNGRY, 503)["message"]
            server.post(TEXT, HELLO)


def test_a_failed_allocation_leaves_a_long_stream_alone(forerun, tiny, tmp_path):
    folder = copy_model(tiny, tmp_path, max_position_embeddings=20_000)
    with Server(forerun, folder, "--draft", "none") as server:
        server.post(TEXT, HELLO)
        body = {"prompt": "a", "n": 16, "max_tokens": 3000, "ignore_eos": True, "stream": True}
        connection = http.client.HTTPConnection("127.0.0.1", server.port)
        connection.request("POST", TEXT, json.dumps(body), {"Content-Type": "application/json"})
        lines = iter(connection.getresponse())
        assert len(list(itertools.islice(lines, 20_000))) == 20_000
        cap = memory_of(server, "VmData") + 40_000_000
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (cap, cap))
        with ThreadPoolExecutor() as pool:
            rest = pool.submit(b"".join, lines)
            server.refusal(CHAT, filled(*BODIES["control-tokens"][1:]), 503)
        assert rest.result().count(b'"finish_reason":"length"') == 16


def test_a_responses_logprobs_are_written_without_a_json_tree(forerun, tiny, tmp_path):
    body = {"input": "a", "max_output_tokens": 6000, "top_logprobs": 20}
    body["logit_bias"] = {"64": 100}  # the letter "a": a token without text would get no entry
    with Server(forerun, copy_model(tiny, tmp_path, max_position_embeddings=8000)) as server:
        server.post("/v1/responses", body)
        before = memory_of(server)
        reply = server.call("/v1/responses", body | {"include": ["message.output_text.logprobs"]})
        assert len(json.loads(reply.text)["output"][0]["content"][0]["logprobs"]) == 6000
        assert memory_of(server) - before < 5 * len(reply.text)  # a tree takes 16 times its text


def test_a_scored_prompt_is_written_without_a_json_tree(forerun, tiny, tmp_path):
    body = {"prompt": [7, 8, 9] * 8000, "max_tokens": 0, "echo": True}
    with Server(forerun, copy_model(tiny, tmp_path, max_position_embeddings=25_000)) as server:
        server.post(TEXT, body | {"logprobs": 0})
        before = memory_of(server)
        reply = server.call(TEXT, body | {"logprobs": 20})
        assert len(json.loads(reply.text)["choices"][0]["logprobs"]["top_logprobs"]) == 24_000
        assert memory_of(server) - before < 2 * len(reply.text)  # a tree takes 7 times its text
