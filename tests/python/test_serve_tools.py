"""Reasoning, tool calls and grammars."""

import json
import re

import pydantic
import pytest
from parrot import CALLS, CHAT_TOOLS, SCRIPTS, SPECULATING, THOUGHT, TOOLS, cue, save_parrot, template
from served import Server

CHAT = "/v1/chat/completions"
MENTIONS = {
    "hermes": "<tool_call>",
    "llama": "ipython",
    "granite": "<|tool_call|>",
    "xml": "<function= <parameter=",
}


@pytest.fixture(scope="module", params=MENTIONS)
def form(request, forerun, parrot, device):
    flags = ["--device", device, "--chat-template", template(MENTIONS[request.param]), *SPECULATING]
    with Server(forerun, parrot, *flags) as server:
        yield request.param, server


@pytest.fixture(scope="module")
def server(forerun, parrot, device):
    with Server(forerun, parrot, "--device", device, *SPECULATING) as running:
        yield running


def gist(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
    return getattr(message, "reasoning_content", None), message.content or None, calls, choice.finish_reason


def ask(server, name, **options):
    """The answer, which must be the same streamed, and without drafts."""
    chat = server.openai().chat.completions
    options = {"model": "any", "messages": cue(name), "tools": CHAT_TOOLS, "max_tokens": 900} | options
    whole = chat.create(**options)
    reasoning, content, calls, reasons = "", "", [], []
    for chunk in chat.create(**options, stream=True):
        [choice] = chunk.choices
        reasoning += getattr(choice.delta, "reasoning_content", "")
        content += choice.delta.content or ""
        reasons += filter(None, [choice.finish_reason])
        for call in choice.delta.tool_calls or []:
            assert (call.index == len(calls)) == bool(call.id) == bool(call.function.name)
            name, arguments = (call.function.name, "") if call.id else calls.pop(call.index)
            calls.append((name, arguments + call.function.arguments))
    assert (reasoning or None, content or None, calls, *reasons) == gist(whole.choices[0])
    options["extra_body"] = options.get("extra_body", {}) | {"speculative": False}
    assert gist(chat.create(**options).choices[0]) == gist(whole.choices[0])
    return whole


def calls_of(answer):
    return [(name, json.loads(arguments)) for name, arguments in gist(answer.choices[0])[2]]


def test_calls_in_each_form(form):
    name, server = form
    answer = ask(server, name)
    [choice] = answer.choices
    assert calls_of(answer) == (CALLS[:1] if name == "llama" else CALLS)
    assert choice.finish_reason == "tool_calls" and answer.speculation["accepted"] > 5
    assert choice.message.content == ("On it." if name == "hermes" else None)
    assert len({call.id for call in choice.message.tool_calls}) == len(choice.message.tool_calls)
    strict = [{"type": "function", "function": each | {"strict": True}} for each in TOOLS]
    assert calls_of(ask(server, name, tools=strict)) == calls_of(answer)
    assert calls_of(ask(server, name, parallel_tool_calls=False)) == CALLS[:1]
    assert gist(ask(server, "prose").choices[0]) == (None, SCRIPTS["[prose]"], [], "stop")
    assert calls_of(ask(server, name, tool_choice="none")) == []


def test_a_call_can_be_demanded_of_a_model_that_would_talk(form):
    _, server = form
    # It neither thinks nor pads, and ends as soon as it may.
    options = {
        "logit_bias": {str(ord(" ")): -50, str(ord("\n")): -20, str(ord("]")): 50, "257": 100},
        "extra_body": {"chat_template_kwargs": {"opens": True}},
    }
    answer = ask(server, "prose", tool_choice="required", **options)
    assert calls_of(answer) and answer.choices[0].finish_reason == "tool_calls"
    assert answer.speculation["accepted"] > 0
    [(name, arguments)] = calls_of(
        ask(server, "prose", tool_choice={"type": "function", "function": {"name": "look"}}, **options)
    )
    assert name == "look" and arguments in ({"city": "Zürich"}, {"city": "Oslo"})


def test_strict_tools_leave_the_model_its_choice(server):
    tools = [{"type": "function", "function": each["function"] | {"strict": True}} for each in CHAT_TOOLS[:1]]
    assert ask(server, "prose", tools=tools).choices[0].message.content == SCRIPTS["[prose]"]
    calls = gist(ask(server, "hermes", tools=tools, max_tokens=150).choices[0])[2]
    assert json.loads(calls[0][1]) == CALLS[0][1] and [name for name, _ in calls[:2]] == ["look", "look"]


def test_a_call_that_is_cut_ends_with_length(server):
    tokens = ask(server, "hermes").usage.completion_tokens
    [choice] = ask(server, "hermes", max_tokens=tokens - 9).choices
    assert choice.finish_reason == "length" and len(choice.message.tool_calls) == 2
    assert ask(server, "prose", messages=[choice.message, *cue("prose")]).choices[0].finish_reason == "stop"
    ids = ask(server, "hermes", extra_body={"return_token_ids": True}).choices[0].token_ids
    assert ask(server, "hermes", extra_body={"stop_token_ids": [ids[-9]]}).choices[0].finish_reason == "stop"


def test_a_loose_tool_is_not_held_to_its_schema_beside_a_strict_one(server):
    loose = {"name": "edit", "parameters": {"properties": {"code": {"type": "string", "pattern": "(?<=a)b"}}}}
    tools = [{"type": "function", "function": each} for each in (TOOLS[0] | {"strict": True}, loose)]
    assert calls_of(ask(server, "hermes", tools=tools)) == CALLS


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "minLength": 1, "maxLength": 3}, r'"\"\n\\"', '"\t"'),
        ({"type": "string", "maxLength": 2}, r'"é\u00e9"', r'"\n\n\n"'),
        ({"type": "string", "pattern": "^https://"}, '"https://a.b"', '"http://a.b"'),
        ({"type": "object", "required": ["a"]}, '{"a": [1], "b": 2}', "{}"),
        ({"type": "object"}, '{"a": 1}', "[]"),
        ({"type": "array", "minItems": 1}, '[1, "a"]', "[]"),
        (
            {"properties": {"x": {"const": 1}}, "required": ["x"], "anyOf": [{"type": "object"}]},
            '{"x": 1}',
            "{}",
        ),
    ],
)
def test_schemas_mean_what_json_schema_says(forerun, tmp_path, schema, good, bad):
    save_parrot(tmp_path, {"[good]": good, "[bad]": bad})
    requests = [
        {"prompt": name, "guided_json": schema, "temperature": 0, "max_tokens": 30}
        for name in ("[good]", "[bad]")
    ]
    kept, changed = forerun.answers(tmp_path, requests)
    assert kept["text"] == good and changed["text"].strip() != bad


def test_reasoning_is_apart_and_counted_and_no_stop_string_ends_it(server):
    answer = ask(server, "hermes", extra_body={"return_token_ids": True})
    [choice] = answer.choices
    assert choice.message.reasoning_content == choice.message.reasoning == THOUGHT
    assert 3 < answer.usage.completion_tokens_details.reasoning_tokens < 20
    begun = [*cue("x"), {"role": "assistant", "content": "<think>So far\n"}]
    goes_on = ask(server, "x", messages=begun, extra_body={"continue_final_message": True})
    assert goes_on.choices[0].message.content == '{"ok": true}'
    stopped = ask(server, "hermes", stop=["", "steps", "\n", "<", " it"])
    assert gist(stopped.choices[0]) == (THOUGHT, "On", [], "stop")
    assert stopped.usage.completion_tokens_details == answer.usage.completion_tokens_details


def test_calls_in_open_reasoning_count_only_if_the_model_ends_there(server):
    answer = ask(server, "unclosed", extra_body={"return_token_ids": True})
    [choice] = answer.choices
    assert (choice.message.reasoning, calls_of(answer), choice.finish_reason) == ("Go.", CALLS, "tool_calls")
    *ids, end = choice.token_ids
    assert calls_of(ask(server, "unclosed", extra_body={"stop_token_ids": [end]})) == CALLS
    assert calls_of(ask(server, "unclosed", parallel_tool_calls=False)) == CALLS[:1]
    thought = SCRIPTS["[unclosed]"].removeprefix("<think>")
    for cut in [{"max_tokens": len(ids)}, {"stop_token_ids": [ids[-1]], "include_stop_str_in_output": True}]:
        assert gist(ask(server, "unclosed", extra_body=cut).choices[0])[:3] == (thought, None, [])


class Verdict(pydantic.BaseModel):
    ok: bool


def test_a_grammar_starts_at_the_token_after_the_thinking(server):
    opens = {"chat_template_kwargs": {"opens": True}}
    parsed = server.openai().chat.completions.parse(
        model="any", messages=cue("x"), response_format=Verdict, extra_body=opens
    )
    assert parsed.choices[0].message.parsed == Verdict(ok=True)
    assert parsed.speculation["rounds"] < parsed.usage.completion_tokens / 2
    answer = ask(
        server, "x", tools=None, extra_body=opens | {"guided_choice": ["yes", "no"]}, logit_bias={"10": -100}
    )
    reasoning, content, _, reason = gist(answer.choices[0])
    assert (reasoning, reason) == ('Let me see, {"ok": maybe}.', "stop") and content in ("yes", "no")


def test_a_random_model_writes_what_the_schema_says(forerun, tiny, device):
    item = {
        "type": "object",
        "properties": {"k": {"enum": ["é", 3]}, "v": {"type": "boolean"}},
        "required": ["k", "v"],
    }
    schema = {"type": "array", "items": item | {"additionalProperties": False}, "minItems": 2, "maxItems": 3}
    body = {"messages": cue("x"), "n": 8, "seed": 1}
    with Server(forerun, tiny, "--device", device, "--draft", "self", "--draft-tokens", 20) as server:
        blanks = dict.fromkeys(server.post("/tokenize", {"content": " \n\t\r"})["tokens"], -5)
        body |= {
            "logit_bias": blanks,
            "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
        }
        answer = server.post(CHAT, body)
        assert answer["choices"] == server.post(CHAT, body | {"speculative": False})["choices"]
        assert answer["speculation"]["accepted"] > 0
        for choice in answer["choices"]:
            items = json.loads(choice["message"]["content"])
            assert len(items) in (2, 3)
            assert all(
                set(each) == {"k", "v"} and each["k"] in ("é", 3) and isinstance(each["v"], bool)
                for each in items
            )
        closers = dict.fromkeys(server.post("/tokenize", {"content": '"}'})["tokens"], 5)
        body |= {"logit_bias": blanks | closers, "response_format": {"type": "json_object"}}
        for choice in server.post(CHAT, body)["choices"]:
            assert isinstance(json.loads(choice["message"]["content"]), dict)


def writing_calls(call):
    """A template that ends with the last message, and writes each call `c` as `call`."""
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}{{ m.tool_call_id }}{{ m.content }}"
        "{% for c in m.tool_calls %}" + call + "{% endfor %}{% endfor %}"
    )


def call_ids_in_each_api(server, messages):
    """The ids of one answer: from a chat, a streamed chat, a response and an Anthropic message."""
    chat, options = server.openai().chat.completions, {"model": "any", "temperature": 0}
    request = options | {"messages": messages, "tools": CHAT_TOOLS}
    deltas = [chunk.choices[0].delta for chunk in chat.create(**request, stream=True)]
    tools = [{"type": "function"} | each for each in TOOLS]
    response = server.post("/v1/responses", options | {"input": messages, "tools": tools})
    tools = [{"name": each["name"], "input_schema": each["parameters"]} for each in TOOLS]
    message = server.post("/v1/messages", options | {"messages": messages, "tools": tools, "max_tokens": 900})
    return [
        [call.id for call in chat.create(**request).choices[0].message.tool_calls],
        [call.id for delta in deltas for call in delta.tool_calls or [] if call.id],
        [item["call_id"] for item in response["output"] if item["type"] == "function_call"],
        [block["id"] for block in message["content"] if block["type"] == "tool_use"],
    ]


def test_ids_have_nine_characters_if_the_template_demands_it(forerun, parrot):
    call = (
        "{{ raise_exception('Nine.') if c.id | length != 9 }}<tool_call>{{ c.function | tojson }}</tool_call>"
    )
    with Server(forerun, parrot, "--chat-template", writing_calls(call)) as server:
        later = [{"role": "user", "content": "Again. [hermes]"}]
        first, second = (call_ids_in_each_api(server, messages) for messages in (cue("hermes"), later))
    for ids, later_ids in zip(first, second, strict=True):
        assert len({*ids, *later_ids}) == 4 and all(re.fullmatch("[A-Za-z0-9]{9}", each) for each in ids)


def test_ids_hold_the_name_if_the_template_writes_only_the_id(forerun, tmp_path):
    script = '<go>functions.look:0<with>{"city": "Oslo"}</gone><go>functions.edit:1<with>{"line": 1}</gone>'
    save_parrot(tmp_path, {"[named]": script})
    source = writing_calls("<go>{{ c.id }}<with>{{ c.function.arguments | tojson }}</gone>")
    call = {"id": "any", "type": "function", "function": {"name": "edit", "arguments": "{}"}}
    history = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "any", "content": "[named]"},
    ]
    with Server(forerun, tmp_path, "--chat-template", source) as server:
        assert call_ids_in_each_api(server, cue("named")) == [["functions.look:0", "functions.edit:1"]] * 4
        ids = server.post("/tokenize", {"messages": history})["tokens"]
        prompt = server.post("/detokenize", {"tokens": ids})["prompt"]
        assert prompt == "Go.<go>functions.edit:0<with>{}</gone>functions.edit:0[named]"
        answer = server.post(CHAT, {"messages": history, "tools": CHAT_TOOLS, "temperature": 0})
    calls = answer["choices"][0]["message"]["tool_calls"]
    assert [each["id"] for each in calls] == ["functions.look:1", "functions.edit:2"]


def test_a_call_can_be_demanded_in_a_form_that_cannot_be_derived(forerun, parrot):
    source = writing_calls(
        "Run {{ c.function.name }} on {{ c.function.arguments.values() | join(' and ') }}."
    )
    with Server(forerun, parrot, "--chat-template", source, *SPECULATING) as server:
        assert calls_of(ask(server, "llama", tool_choice="required"))[0][0] in ("look", "edit")
        assert "form of tool calls is unknown" in server.log()


def test_run_gives_the_calls_too(forerun, parrot):
    [answer] = forerun.answers(parrot, [{"messages": cue("hermes"), "tools": CHAT_TOOLS, "temperature": 0}])
    assert answer["text"] == SCRIPTS["[hermes]"]
    assert [call["function"]["name"] for call in answer["message"]["tool_calls"]] == ["look", "edit"]


@pytest.mark.full_size
def test_a_real_model_fills_a_schema_with_its_drafts(forerun, smol):
    class Person(pydantic.BaseModel):
        name: str
        age: int

    messages = [{"role": "user", "content": "Give as JSON: Ada Lovelace is 36 years old."}]
    with Server(forerun, smol, "--draft", "self", "--draft-tokens", 3, "--temperature", 0) as server:
        answer = server.openai().chat.completions.parse(
            model="any", messages=messages, response_format=Person
        )
    assert answer.choices[0].message.parsed.name == "Ada Lovelace"
    assert answer.speculation["accepted"] > 3
