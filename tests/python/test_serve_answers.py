"""What holds for whole responses: drafts change none, and those of /v1/responses follow Open Responses."""

import random
import shutil

import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from parrot import CHAT_TOOLS, SCRIPTS, SPECULATING, cue
from served import Server
from test_serve_agents import MESSAGE_TOOLS, RESPONSE_TOOLS

RESPONSES = "/v1/responses"
LOGPROBS = {"include": ["message.output_text.logprobs"]}
MAY_DIFFER = {
    "id",
    "item_id",
    "call_id",
    "created",
    "created_at",
    "completed_at",
    "speculation",
    "sequence_number",
}
# The texts of which a stream sends pieces.
PIECES = {
    "delta",
    "text",
    "thinking",
    "partial_json",
    "content",
    "reasoning",
    "reasoning_content",
    "arguments",
}


@pytest.fixture(scope="module")
def server(forerun, parrot):
    with Server(forerun, parrot, *SPECULATING) as running:
        yield running


def comparable(value):
    if isinstance(value, dict):
        return {key: comparable(each) for key, each in value.items() if key not in MAY_DIFFER}
    return [comparable(each) for each in value] if isinstance(value, list) else value


def merge(whole, piece, key=None):
    """Joins two deltas, as a client does."""
    if whole is None or piece is None:
        return piece if whole is None else whole
    if isinstance(whole, dict):
        return {name: merge(whole.get(name), piece.get(name), name) for name in whole | piece}
    if key in ("choices", "tool_calls"):
        first, second = ({each["index"]: each for each in entries} for entries in (whole, piece))
        return [merge(first.get(index), second.get(index)) for index in sorted(first | second)]
    if isinstance(whole, list) or key in PIECES:
        return whole + piece
    assert whole == piece
    return whole


def joined(events):
    """Chunks have no type. Other events are joined if they are deltas."""
    result = []
    for event in comparable([event for event in events if event != "[DONE]"]):
        kind = event.get("type")
        is_piece = kind is None or kind.endswith((".delta", "block_delta"))
        result.append(
            merge(result.pop(), event) if is_piece and result and result[-1].get("type") == kind else event
        )
    return result


def random_body(path, name, chance):
    limit = chance.choice([200, 200, chance.randint(1, 60)])
    stops = chance.sample(["Zürich", "é.", "😀 c", " it", "steps", "</tool_call>", ", with no end", ""], 2)
    body = {"seed": chance.randrange(1000), "temperature": chance.choice([0, 0.7])}
    if path == RESPONSES:
        body |= {"input": cue(name), "tools": RESPONSE_TOOLS, "max_output_tokens": limit, "top_logprobs": 2}
        return body | LOGPROBS | {"stop": stops, "parallel_tool_calls": chance.random() < 0.7}
    body["max_tokens"] = limit
    if path == "/v1/messages":
        return body | {"messages": cue(name), "tools": MESSAGE_TOOLS, "stop_sequences": stops}
    body |= {"stop": stops, "return_token_ids": True, "n": chance.randint(1, 2)}
    if path == "/v1/completions":
        return body | {"prompt": f"[{name}]", "logprobs": 2, "echo": chance.random() < 0.5}
    return body | {"messages": cue(name), "tools": CHAT_TOOLS, "logprobs": True, "top_logprobs": 2}


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions", RESPONSES, "/v1/messages"])
def test_drafts_change_no_response(server, path):
    chance = random.Random(path)
    accepted = 0
    for name in ["hermes", "xml", "prose", "unclosed", "tokens", "markup"] * 2:
        body = random_body(path, name, chance)
        server.post(path, body)  # so that the prefix cache gives each of the others as much
        drafted, plain = (server.post(path, body | {"speculative": drafts}) for drafts in (True, False))
        assert comparable(drafted) == comparable(plain), body
        assert plain["speculation"]["accepted"] == 0
        accepted += drafted["speculation"]["accepted"]
        drafted, plain = (server.events(path, body | {"speculative": drafts}) for drafts in (True, False))
        assert joined(drafted) == joined(plain), body
    assert accepted > 50


@pytest.mark.parametrize(
    ("name", "more", "text"),
    [
        ("prose", {}, SCRIPTS["[prose]"]),
        ("tokens", {}, "Take a < coat.\n"),
        ("tokens", {"stop": " coat."}, "Take a <"),
        ("tokens", {"stop": "< coat!", "max_output_tokens": 7}, "Take a < coat"),
    ],
)
def test_the_logprobs_of_a_message_are_those_of_its_tokens(server, name, more, text):
    events = server.events(RESPONSES, {"input": cue(name), "tools": RESPONSE_TOOLS} | LOGPROBS | more)
    [[part]] = [item["content"] for item in events[-1]["response"]["output"] if item["type"] == "message"]
    assert b"".join(bytes(entry["bytes"]) for entry in part["logprobs"]).decode() == text
    assert part["text"] == text.rstrip()
    deltas = [event for event in events if event["type"] == "response.output_text.delta"]
    assert [entry for event in deltas for entry in event["logprobs"]] == part["logprobs"]


DEFAULTS = {
    "object": "response",
    "previous_response_id": None,
    "instructions": None,
    "tools": [],
    "tool_choice": "auto",
    "truncation": "disabled",
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "temperature": 0,
    "top_p": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "top_logprobs": 0,
    "reasoning": None,
    "max_output_tokens": None,
    "max_tool_calls": None,
    "store": False,
    "background": False,
    "service_tier": "default",
    "metadata": {},
    "safety_identifier": None,
    "prompt_cache_key": None,
}
STATE = {
    "id",
    "created_at",
    "completed_at",
    "status",
    "incomplete_details",
    "model",
    "output",
    "error",
    "usage",
}


def checked_responses(server, body):
    """The response in each event that has one."""
    events = server.events(RESPONSES, body)
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events, strict=True)
    responses = [event["response"] for event in events if "response" in event]
    for response in responses:
        assert response.keys() >= STATE | DEFAULTS.keys()
        assert (response["completed_at"] is not None) == (response["status"] == "completed")
    return responses


def test_a_response_has_every_required_field(server):
    *_, last = checked_responses(server, {"input": "[prose]"})
    whole = server.post(RESPONSES, {"input": "[prose]"})
    Response.model_validate(whole, strict=True)
    assert comparable(whole) == comparable(last) and whole.items() >= DEFAULTS.items()

    kept = {"instructions": "Be {brief}.", "top_p": 0.7, "presence_penalty": 0.1, "max_output_tokens": 3}
    kept |= {"prompt_cache_key": "k", "metadata": {"a": "b"}, "top_logprobs": 1}
    tool, shape = {"type": "function", "name": "look"}, {"type": "json_schema", "name": "a", "schema": {}}
    body = {"input": "[hermes]", "tools": [tool], "reasoning": {"effort": "low"}, "text": {"format": shape}}
    *_, last = checked_responses(server, body | kept)
    assert last["status"] == "incomplete" and last.items() >= kept.items()
    assert last["tools"] == [tool | {"description": None, "parameters": None, "strict": False}]
    assert last["reasoning"] == {"effort": "low", "summary": None}
    assert last["text"] == {"format": shape | {"description": None, "strict": False}}


def test_a_failed_response_keeps_its_text(forerun, parrot, tmp_path):
    shutil.copytree(parrot, tmp_path, dirs_exist_ok=True)
    tokenizer = tmp_path / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace('"~":', '"no tilde":'))
    with Server(forerun, tmp_path, *SPECULATING) as server:
        body = {"input": "[prose]", "guided_choice": ["Hi~"], "max_output_tokens": 9}
        *_, last = checked_responses(server, body | {"logit_bias": {ord("H"): 100}})
    [item] = last["output"]
    assert (last["status"], item["status"]) == ("failed", "incomplete")
    assert item["content"][0]["text"].startswith("H") and "grammar" in last["error"]["message"]
