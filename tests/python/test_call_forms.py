"""The form of calls and reasoning is derived from the template. Jinja2 writes the replies to read back."""

import json
import random

import jsonschema
import pytest
from call_forms import ARGUMENTS, END, FORMS, NAME, OBJECT, RAW, Form, each_argument, in_python
from command import few_sanitized
from test_grammars import COUNT, TEXT, random_schema, record, tool
from transformers.utils.chat_template_utils import _compile_jinja_template

QUESTION = [{"role": "user", "content": "Well?"}]
EDIT = record(code=TEXT, line=COUNT, dry={"type": "boolean"}, tags={"type": "array"}, more={"type": "object"})
TOOLS = [tool("files.edit", EDIT, strict=False), tool("look", {}, strict=False)]
PIECES = [
    "a",
    "12",
    " ",
    "\n",
    "  ",
    "é",
    '"',
    "'",
    "\\",
    "<b>",
    "</b>",
    "<",
    "]",
    "}",
    ")",
    ",",
    "=",
    "true",
]
every_form = pytest.mark.parametrize("name", few_sanitized(list(FORMS)))


def turn(form, calls=(), **message):
    """The prompt, and what a model would write after it."""
    message["tool_calls"] = [
        {"id": f"functions.{name}:{i}" if "<|go|>" in form.call else f"abcdefgh{i}"}
        | {"function": {"name": name, "arguments": arguments}}
        for i, (name, arguments) in enumerate(calls)
    ]
    render = _compile_jinja_template(form.template()).render
    prompt = render(messages=QUESTION, add_generation_prompt=True)
    whole = render(messages=[*QUESTION, {"role": "assistant"} | message])
    assert whole.startswith(prompt)
    return prompt, whole.removeprefix(prompt).removesuffix(END + "\n")


def ask(grammar_probe, form, **request):
    return grammar_probe(template=form.template(), end=END, **request)


def gist(read):
    calls = [(name, json.loads(text)) for name, text in zip(read["names"], read["arguments"], strict=True)]
    return read["reasoning"], read["content"].strip(), calls


def random_call(chance):
    code = "".join(chance.choices(PIECES, k=chance.randrange(8)))
    arguments = {"code": code, "line": -3, "dry": False, "tags": [1.5, None, "x"], "more": {"a": {"b": []}}}
    kept = dict(chance.sample(list(arguments.items()), chance.randint(1, 5)))
    return chance.choice([("files.edit", kept), ("files.edit", {"code": code}), ("look", {})])


@every_form
def test_what_a_template_writes_is_read_back(grammar_probe, name):
    form, chance = FORMS[name], random.Random(name)
    for _ in range(25):
        calls = [random_call(chance) for _ in range(chance.randrange(4))]
        thought = chance.choice(["", "First this, then that."])
        content = "Allow me." if not calls or (form.takes_preamble and chance.random() < 0.5) else ""
        prompt, reply = turn(form, calls, content=content, reasoning_content=thought)
        read = ask(grammar_probe, form, prompt=prompt, reply=reply, tools=TOOLS)
        assert (gist(read), read["notes"]) == ((thought, content, calls), ""), reply


@every_form
def test_prose_stays_prose(grammar_probe, name):
    form = FORMS[name]
    _, call = turn(form, [("look", {})])
    call = call.split(form.thought[1])[-1].strip()
    quoted = [] if "`" in call or "\n" in call else [f"Write `{call}` for that."]
    for text in ["look (twice) at a < b [1]", "looking {closely}", "to be\nAction: none", *quoted]:
        prompt, reply = turn(form, content=text)
        for tools in (TOOLS, []):
            assert gist(ask(grammar_probe, form, prompt=prompt, reply=reply, tools=tools)) == ("", text, [])


@every_form
@pytest.mark.parametrize("required", [False, True])
def test_the_grammar_takes_a_templates_own_calls_only_if_they_are_valid(grammar_probe, name, required):
    form = FORMS[name]
    tools = [tool("save", record(title=TEXT, mode={"enum": ["new", 2]})), tool("look", record())]
    good, bad = ("save", {"title": "a < b\n", "mode": "new"}), ("save", {"title": "a", "mode": "old"})
    cases = {
        True: [[good], [good, ("look", {}), ("save", {"title": "12", "mode": 2})]],
        False: [[bad], [good, bad], [("save", {"title": "a"})]],
    }
    # The grammar puts the name first, and uses double quotes.
    if name in ("arguments first", "single quotes"):
        del cases[True]
    for is_valid, series in cases.items():
        turns = [turn(form, calls, reasoning_content="Hm.") for calls in series]
        request = {"prompt": turns[0][0], "tools": tools, "required": required, "parallel": True}
        reply = ask(grammar_probe, form, texts=[text for _, text in turns], **request)
        assert [read is not None for read in reply["allowed"]] == [is_valid] * len(series), turns
    [talk] = ask(grammar_probe, form, texts=[turn(form, content="No need.")[1]], **request)["allowed"]
    assert (talk is None) == required


@every_form
def test_what_the_grammar_writes_is_read_back_valid(grammar_probe, name):
    chance, checked = random.Random(name), 0
    for _ in range(24):
        schema = record(a=random_schema(chance, refers=False), b=random_schema(chance, 1, refers=False))
        validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
        request = {"tools": [tool("f", schema)], "required": True, "samples": 4}
        for sample in ask(grammar_probe, FORMS[name], **request).get("samples", []):
            _, content, [(called, arguments)] = gist(sample)
            assert (content, called) == ("", "f") and validator.is_valid(arguments), (schema, sample)
            checked += 1
    assert checked > 4


def test_a_response_format_may_come_between_the_marks_of_content(grammar_probe):
    form = FORMS["list with own keys"]
    prompt, reply = turn(form, content='{"n": 1}', reasoning_content="Hm.")
    texts = [reply, reply.replace("1", "true")]
    good, bad = ask(grammar_probe, form, prompt=prompt, schema=record(n=COUNT), texts=texts)["allowed"]
    assert (good["content"], bad) == ('{"n": 1}', None)


def test_a_form_that_cannot_be_derived_gets_a_note_and_required_still_works(grammar_probe):
    form = Form("Run " + NAME + " with" + each_argument(" {{ v }} for {{ k }}") + ".")
    assert "form of tool calls is unknown" in ask(grammar_probe, form, reply="", tools=TOOLS)["notes"]
    samples = ask(grammar_probe, form, tools=[tool("f", record(n=COUNT))], required=True, samples=8)[
        "samples"
    ]
    assert samples and all(sample["names"] == ["f"] for sample in samples)


def test_values_that_cannot_be_read_back_get_a_note(grammar_probe):
    escaped = RAW.replace("v if", "v | replace('<', '&lt;') if")
    form = Form(
        "<call>" + NAME + each_argument("<key>{{ k }}</key><value>" + escaped + "</value>") + "</call>"
    )
    read = ask(grammar_probe, form, reply=turn(form, [("look", {"a": "b"})])[1], tools=TOOLS)
    assert gist(read) == ("", "", [("look", {"a": "b"})]) and "a value of type string" in read["notes"]


def test_think_marks_that_a_template_only_mentions(grammar_probe):
    source = "{% for m in messages %}{{ m.content.split('</my:thought>')[-1] }}{% endfor %}"
    read = grammar_probe(template=source, end=END, prompt="", reply="<my:thought>Hm.</my:thought>So.")
    assert gist(read) == ("Hm.", "So.", [])


def own_reply(source, **message):
    """The prompt of a template's `source`, and its text for a turn."""
    render = _compile_jinja_template(source).render
    prompt = render(messages=QUESTION, add_generation_prompt=True)
    whole = render(messages=[*QUESTION, {"role": "assistant"} | message])
    return prompt, whole.removeprefix(prompt).removeprefix(prompt.replace("<think>", "")).removesuffix(END)


def around_turn(assistant, opening="", end=END):
    """A template whose assistant turn is `assistant`, and whose prompt ends with `opening`."""
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<|turn|>{{ m.role }}"
        f"{{% if m.role == 'assistant' %}}{assistant}{{% else %}} {{{{ m.content }}}}{{% endif %}}{end}"
        f"{{% endfor %}}{{% if add_generation_prompt %}}<|turn|>assistant{opening}{{% endif %}}"
    )


def each_call(text):
    return "{% for c in m.tool_calls %}" + text + "{% endfor %}"


def if_given(key, before, after, otherwise=""):
    return f"{{% if m.{key} %}}{before}{{{{ m.{key} }}}}{after}{{% else %}}{otherwise}{{% endif %}}"


CONTENT, TAGGED_CALLS = "{{ m.content }}", each_call(f"<call>{OBJECT}</call>")
QUIRKS = {
    "the prompt ends inside a word": around_turn(
        if_given("content", " >>>all\n", "") + each_call(f" >>>{NAME}\n{ARGUMENTS}"), opening=" >>>"
    ),
    "no thought leaves the closing mark": around_turn(
        if_given("reasoning_content", "<why>", "</why>", "</why>") + CONTENT + TAGGED_CALLS
    ),
    "the next header closes a thought": around_turn(
        if_given("reasoning_content", "<|why|>", "<|end|><|turn|>assistant")
        + if_given("content", "<|say|>", "")
        + TAGGED_CALLS,
        end="{{ '" + END + "' if m.role == 'assistant' else '<|end|>' }}",
    ),
    "empty content has marks": around_turn(
        if_given("reasoning_content", "<|why|>", "<|end|><|turn|>assistant")
        + "{% if m.content is string %}<|say|>{{ m.content }}<|end|>{% endif %}"
        + each_call(
            "{{ '<|turn|>assistant' if m.content is string or not loop.first }}"
            + f"<|call|>{NAME}<|with|>{ARGUMENTS}<|end|>"
        )
    ),
    "the prompt has more of an empty thought": around_turn(
        "</think>" + CONTENT + TAGGED_CALLS, opening="<think></think>"
    ),
    "every turn needs the field for a thought": around_turn(
        "{{ raise_exception('No thought.') if m.reasoning_content is undefined }}"
        + if_given("reasoning_content", "<why>", "</why>")
        + CONTENT
        + TAGGED_CALLS
    ),
    "lists cannot be declared": around_turn(
        "{{ raise_exception('No lists.') if tools and 'array' in tools | tojson }}" + CONTENT + TAGGED_CALLS
    ),
    "the arguments stand beside the name": around_turn(
        CONTENT
        + each_call(
            '<call>{"name": "' + NAME + '"' + each_argument(', "{{ k }}": {{ v | tojson }}') + "}</call>"
        )
    ),
    "all values are quoted": around_turn(
        CONTENT
        + each_call("<call>" + in_python("{{ (v if v is string else v | tojson) | tojson }}") + "</call>")
    ),
}


@pytest.mark.parametrize("name", QUIRKS)
def test_a_template_with_a_quirk_is_read_back(grammar_probe, name):
    source, calls = QUIRKS[name], [("files.edit", {"code": "12", "line": 3, "dry": True}), ("look", {})]
    listed = [{"function": {"name": called, "arguments": arguments}} for called, arguments in calls]
    for thought in ["", "Hm."] if "reasoning_content" in source else [""]:
        for content, made in [("So.", []), ("", calls)]:
            message = {"content": content, "reasoning_content": thought, "tool_calls": listed if made else []}
            prompt, reply = own_reply(source, **message)
            read = grammar_probe(template=source, end=END, prompt=prompt, reply=reply, tools=TOOLS)
            assert (gist(read), read["notes"]) == ((thought, content, made), ""), reply


def test_the_end_of_a_turn_is_dropped_after_calls_if_it_is_no_eos_token(grammar_probe):
    source = around_turn(CONTENT + TAGGED_CALLS, end="[|done|]")
    reply = '<call>{"name": "look", "arguments": {}}</call>[|done|]'
    assert gist(grammar_probe(template=source, end=END, reply=reply, tools=TOOLS)) == ("", "", [("look", {})])


def test_a_python_argument_may_follow_a_string_without_a_comma(grammar_probe):
    reply = '<|calls|>[files.edit(code="a"line=3)]<|no_calls|>'
    read = ask(grammar_probe, FORMS["python list"], reply=reply, tools=TOOLS)
    assert gist(read) == ("", "", [("files.edit", {"code": "a", "line": 3})])


def test_a_strict_tool_is_checked_after_the_mark_of_content(grammar_probe):
    texts = ['all\nf\n{"n": "x"}', "all\nFine."]
    bad, good = ask(grammar_probe, FORMS["bare name"], tools=[tool("f", record(n=COUNT))], texts=texts)[
        "allowed"
    ]
    assert (bad, good["content"]) == (None, "Fine.")


def test_a_lone_call_in_another_form_gets_a_note(grammar_probe):
    lone = "{% if m.tool_calls and m.tool_calls | length == 1 %}" + each_call(f"Do {NAME}: {ARGUMENTS}")
    source = around_turn(CONTENT + lone + "{% else %}" + TAGGED_CALLS + "{% endif %}")
    assert "cannot be read back" in grammar_probe(template=source, end=END, reply="", tools=TOOLS)["notes"]
