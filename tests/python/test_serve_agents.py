"""/v1/responses and /v1/messages, through the official clients."""

import json

import anthropic
import openai
import pydantic
import pytest
from parrot import CALLS, SCRIPTS, SPECULATING, THOUGHT, TOOLS, cue
from served import Server

RESPONSE_TOOLS = [{"type": "function"} | each for each in TOOLS]
MESSAGE_TOOLS = [
    {"name": each["name"], "description": each["description"], "input_schema": each["parameters"]}
    for each in TOOLS
]
OPENS = {"chat_template_kwargs": {"opens": True}}


class Verdict(pydantic.BaseModel):
    ok: bool


@pytest.fixture(scope="module")
def server(forerun, parrot):
    with Server(forerun, parrot, *SPECULATING) as running:
        yield running


def seen_by_template(server, path, body):
    """The messages, the tools, and whether thinking is off."""
    message = server.refusal(path, body | {"chat_template_kwargs": {"tell": True}})["message"]
    return json.JSONDecoder().raw_decode(message.split("SAW", 1)[1])[0]


def history(ids):
    """What the template must get of the turn that the [hermes] script writes."""
    calls = [
        {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
        for id_, (name, arguments) in zip(ids, CALLS, strict=True)
    ]
    return [
        {"role": "system", "content": "Be brief.\n\nBe right."},
        *cue("hermes"),
        {"role": "assistant", "content": "On it.", "reasoning_content": THOUGHT, "tool_calls": calls},
        *({"role": "tool", "content": "done", "tool_call_id": id_} for id_ in ids),
        {"role": "user", "content": "Thanks"},
    ]


def without_ids(items):
    dropped = {"id", "call_id", "parsed", "parsed_arguments", "parsed_output"}
    if isinstance(items, list):
        return [without_ids(each) for each in items]
    if isinstance(items, dict):
        return {
            key: without_ids(value)
            for key, value in items.items()
            if key not in dropped and value is not None
        }
    return items


def test_a_response_with_reasoning_text_and_calls_streams_and_comes_back_as_history(server):
    responses = server.openai().responses
    options = {"model": "any", "input": cue("hermes"), "tools": RESPONSE_TOOLS}
    whole = responses.create(**options)
    openai.types.responses.Response.model_validate(whole.to_dict())
    assert [item.type for item in whole.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (whole.status, whole.output_text, whole.output[0].content[0].text) == (
        "completed",
        "On it.",
        THOUGHT,
    )
    assert [(item.name, json.loads(item.arguments)) for item in whole.output[2:]] == CALLS
    assert whole.speculation["accepted"] > 0 and whole.usage.output_tokens_details.reasoning_tokens > 0

    with responses.stream(**options) as stream:
        assert stream.get_final_response().output_text == "On it."
    events = server.events("/v1/responses", options)
    for event in events:
        pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent).validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.completed")
    items = events[-1]["response"]["output"]
    assert without_ids(items) == without_ids(whole.to_dict()["output"])
    assert items == [event["item"] for event in events if event["type"] == "response.output_item.done"]
    for item in items:
        pieces = "".join(
            event["delta"] for event in events if "delta" in event and event["item_id"] == item["id"]
        )
        assert pieces == (item.get("arguments") or item["content"][0]["text"])

    ids = [item["call_id"] for item in items[2:]]
    turns = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Be right."}]},
        *cue("hermes"),
        *items,
        *({"type": "function_call_output", "call_id": id_, "output": "done"} for id_ in ids),
        {"type": "message", "role": "user", "content": "Thanks"},
    ]
    body = {
        "input": turns,
        "instructions": "Be brief.",
        "tools": [*RESPONSE_TOOLS, {"type": "web_search"}],
        "reasoning": {"effort": "none"},
    }
    assert seen_by_template(server, "/v1/responses", body) == [
        history(ids),
        [{"type": "function", "function": each} for each in TOOLS],
        True,
    ]
    assert '"web_search" is left out' in server.log()


def test_response_options(server):
    responses = server.openai().responses
    cut = responses.create(
        model="any",
        input="[prose]",
        max_output_tokens=4,
        include=["message.output_text.logprobs"],
        top_logprobs=2,
    )
    assert (cut.status, cut.incomplete_details.reason, cut.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        4,
    )
    entries = cut.output[0].content[0].logprobs
    assert "".join(entry.token for entry in entries) == cut.output_text and len(entries[0].top_logprobs) == 2
    assert responses.parse(
        model="any", input="x", text_format=Verdict, extra_body=OPENS
    ).output_parsed == Verdict(ok=True)
    forced = responses.create(
        model="any",
        input="x",
        tools=RESPONSE_TOOLS,
        tool_choice={"type": "function", "name": "look"},
        extra_body=OPENS,
    )
    assert forced.output[-1].name == "look"
    group = {
        "type": "namespace",
        "name": "files",
        "description": "",
        "tools": [{"type": "custom", "name": "patch"}],
    }
    [call] = responses.create(model="any", input="[patch]", tools=[group]).output
    assert (call.type, call.namespace, call.name, call.input) == (
        "custom_tool_call",
        "files",
        "patch",
        "*** a\n+b",
    )
    for options, words in [
        ({"previous_response_id": "resp_1"}, "keeps none"),
        ({"input": [{"type": "message"}]}, r"input\[0\].role"),
        ({"input": "a" * 5000}, "prompt is too long"),
    ]:
        with pytest.raises(openai.BadRequestError, match=words):
            responses.create(**{"model": "any", "input": "x", "stream": True} | options)


def test_a_message_with_thinking_text_and_calls_streams_and_comes_back_as_history(server):
    messages = server.anthropic().messages
    options = {"model": "any", "messages": cue("hermes"), "tools": MESSAGE_TOOLS}
    whole = messages.create(**options, max_tokens=500)
    anthropic.types.Message.model_validate(whole.to_dict())
    assert [block.type for block in whole.content] == ["thinking", "text", "tool_use", "tool_use"]
    assert (whole.stop_reason, whole.content[0].thinking, whole.content[1].text) == (
        "tool_use",
        THOUGHT,
        "On it.",
    )
    assert [(block.name, block.input) for block in whole.content[2:]] == CALLS
    assert whole.speculation["accepted"] > 0

    with messages.stream(**options, max_tokens=500) as stream:
        streamed = stream.get_final_message()
    assert without_ids([block.to_dict() for block in streamed.content]) == without_ids(
        whole.to_dict()["content"]
    )
    assert (streamed.stop_reason, streamed.usage.output_tokens) == ("tool_use", whole.usage.output_tokens)
    assert streamed.usage.cache_read_input_tokens > 0
    assert (
        streamed.usage.input_tokens + streamed.usage.cache_read_input_tokens
        == messages.count_tokens(**options).input_tokens
    )

    ids = [block.id for block in whole.content[2:]]
    results = [
        {"type": "tool_result", "tool_use_id": id_, "content": [{"type": "text", "text": "done"}]}
        for id_ in ids
    ]
    turns = [
        *cue("hermes"),
        {"role": "assistant", "content": whole.to_dict()["content"]},
        {
            "role": "user",
            "content": [*results, {"type": "text", "text": "Thanks", "cache_control": {"type": "ephemeral"}}],
        },
    ]
    system = [
        {"type": "text", "text": text}
        for text in ("x-anthropic-billing-header: cch=1", "Be brief.\n", "Be right.")
    ]
    body = {"messages": turns, "system": system, "tools": MESSAGE_TOOLS, "thinking": {"type": "disabled"}}
    assert seen_by_template(server, "/v1/messages", body) == [
        history(ids),
        [{"type": "function", "function": each} for each in TOOLS],
        True,
    ]


def test_message_options(server):
    def create(**options):
        return server.anthropic().messages.create(
            **{"model": "any", "max_tokens": 500, "messages": cue("prose")} | options
        )

    assert (create().stop_reason, create(max_tokens=2).stop_reason) == ("end_turn", "max_tokens")
    stopped = create(stop_sequences=["no call"])
    assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[0].text) == (
        "stop_sequence",
        "no call",
        "Plain words, with ",
    )
    begun = create(
        messages=[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "[prose]"}],
        extra_body=OPENS,
    )
    assert begun.content[0].text == SCRIPTS["[prose]"]
    assert (
        create(tools=MESSAGE_TOOLS, tool_choice={"type": "tool", "name": "look"}, extra_body=OPENS)
        .content[-1]
        .name
        == "look"
    )
    single = create(
        messages=cue("hermes"),
        tools=MESSAGE_TOOLS,
        tool_choice={"type": "auto", "disable_parallel_tool_use": True},
    )
    assert [block.type for block in single.content].count("tool_use") == 1
    shaped = create(
        output_config={"format": {"type": "json_schema", "schema": {"enum": [7]}}}, extra_body=OPENS
    )
    assert json.loads(shaped.content[-1].text) == 7
    for content, words in [([{"type": "tool_use"}], "missing"), ("a" * 5000, "prompt is too long")]:
        with pytest.raises(anthropic.BadRequestError, match=words) as refused:
            create(messages=[{"role": "user", "content": content}], stream=True)
        assert (refused.value.body["type"], refused.value.body["error"]["type"]) == (
            "error",
            "invalid_request_error",
        )
