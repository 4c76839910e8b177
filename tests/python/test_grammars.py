"""What schemas, regular expressions and the forms of calls allow, with `jsonschema` and `re` as oracles."""

import datetime
import decimal
import json
import pathlib
import random
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

TEXT, COUNT = {"type": "string"}, {"type": "integer"}
FORMS = ["hermes", "llama", "granite", "xml", "gemma", "harmony"]


@pytest.fixture
def probe(grammar_probe):
    return grammar_probe


def allowed(probe, texts, **request):
    reply = probe(texts=texts, **request)
    assert "error" not in reply, reply
    return [each is not None for each in reply["allowed"]]


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def tool(name, parameters, strict=True):
    return {"name": name, "parameters": parameters, "strict": strict}


def in_gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{in_gemma(each)}" for key, each in value.items()) + "}"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def call(form, name, **arguments):
    whole = json.dumps({"name": name, "parameters" if form == "llama" else "arguments": arguments})
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return {
        "hermes": f"<tool_call>\n{whole}\n</tool_call>",
        "llama": whole,
        "granite": f"<|tool_call|>[{whole}]",
        "xml": f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>",
        "gemma": f"<|tool_call>call:{name}{in_gemma(arguments)}<tool_call|>",
        "harmony": f"<|channel|>commentary to=functions.{name}<|message|>{json.dumps(arguments)}",
    }[form]


def random_schema(chance, depth=0, refers=True):
    def inner():
        return random_schema(chance, depth + 1, refers)

    def some(values):
        return chance.sample(values, chance.randint(1, 3))

    def pick(*values):
        return lambda: chance.choice(values)

    constants = [None, True, 0, 1, 2.5, -3, "", "a", "ab", "1", " a", "é\n", [1], {"a": 1}]
    bound, size = pick(0, 1, -1, 5, 12, 0.5, -2.25, 100), pick(0, 1, 2, 3, 5)
    groups = {
        "string": {
            "minLength": size,
            "maxLength": pick(0, 2, 5, 9, 20, 40, 90),
            "pattern": pick(
                "^a", "b$", "^[ab ]{2,4}$", "a+", "^(?!ab)[a-z]+$", "^[0-9]+$", "^(a|b )+é?$", "^(b|a{45})+$"
            ),
            "format": pick("date", "uuid", "ipv4", "path"),
        },
        "number": dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], bound)
        | {"multipleOf": pick(2, 7, 10)},
        "array": {
            "items": inner,
            "prefixItems": lambda: [inner(), inner()],
            "unevaluatedItems": inner,
            "minItems": size,
            "maxItems": size,
        },
        "object": {
            "properties": lambda: {name: inner() for name in some(["a", "b", "ab", "a b"])},
            "required": lambda: some(["a", "b", "ab"]),
            "additionalProperties": inner,
            "unevaluatedProperties": inner,
            "patternProperties": lambda: {name: inner() for name in some(["^a", "b", "^[0-9]"])},
            "propertyNames": pick({"maxLength": 1}, {"pattern": "^a"}, {"enum": ["a", "b", "c"]}),
            "minProperties": size,
            "maxProperties": size,
        },
    }
    groups["integer"] = groups["number"]
    anywhere = {
        "enum": lambda: some(constants),
        "const": pick(*constants),
        "not": inner,
        "uniqueItems": pick(True, False),
        "dependentRequired": pick({"a": ["b"]}),
    } | dict.fromkeys(["anyOf", "oneOf", "allOf"], lambda: [inner(), inner()])
    if refers:
        anywhere["$ref"] = pick("#/$defs/shared")
    if depth > 2 or (depth and chance.random() < 0.15):
        return chance.choice([True, True, False, TEXT, COUNT, {"type": "boolean"}])
    types = chance.sample([*groups, "object", "string", "null"], chance.choice([1, 1, 2]))
    schema = {"type": sorted(set(types))} if chance.random() < 0.8 else {}
    for kind in types:
        schema |= {key: make() for key, make in groups.get(kind, {}).items() if chance.random() < 0.3}
    schema |= {key: make() for key, make in anywhere.items() if chance.random() < 0.05}
    return dict(chance.sample(list(schema.items()), len(schema)))


@pytest.mark.parametrize("form", [None, "xml", "gemma"])
def test_strict_enforces_every_keyword_or_refuses_it(probe, form):
    chance = random.Random(form or "json")
    checked = 0
    for _ in range(150):
        schema = random_schema(chance)
        if form and chance.random() < 0.7:
            schema = record(a=schema, b=random_schema(chance, 1))
        schema["$defs"] = {"shared": random_schema(chance, 2, refers=False)}
        request = (
            {"form": form, "tools": [tool("f", schema)], "required": True} if form else {"schema": schema}
        )
        validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
        for sample in probe(**request, samples=4).get("samples", []):
            [text] = sample["arguments"] if form else [sample["text"]]
            assert validator.is_valid(json.loads(text)), (json.dumps(schema), sample)
            checked += 1
    assert checked > 150


def random_regex(chance, depth=0):
    if depth > 2 or chance.random() < 0.3:
        return chance.choice(["a", "b", "é", "[ab]", "[^a]", r"\w", r"\s", ".", r"\n", "[a-é]", r"\.", ""])
    first, second = random_regex(chance, depth + 1), random_regex(chance, depth + 1)
    count = chance.choice(["*", "+", "?", "{2}", "{1,3}", "{2,}", "*?"])
    return chance.choice([first + second, f"(?:{first}|{second})", f"({first}){count}"])


def test_regular_expressions_match_as_in_python(probe):
    chance = random.Random(0)
    for _ in range(150):
        ahead = chance.choice(["", "", "(?={})", "(?!{})", r"(?!{}\Z)"]).format(random_regex(chance, 1))
        regex = ahead + random_regex(chance)
        texts = ["".join(chance.choices("aabé .\n", k=chance.randint(0, 5))) for _ in range(30)]
        expected = [bool(re.fullmatch(regex, text, re.ASCII | re.DOTALL)) for text in texts]
        assert allowed(probe, texts, regex=regex) == expected, regex


def test_numbers_are_allowed_exactly_within_their_bounds(probe):
    chance = random.Random(0)
    values = [0, 1, -1, 9, 10, 11, 99, 100, -100, 2**63 - 1, 0.5, -0.5, 0.05, 9.75, -10.25, 0.001, 1e-07]
    for _ in range(60):
        keys = chance.sample(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], 2)
        schema = {"type": chance.choice(["integer", "number"])} | {
            key: chance.choice(values[:-1]) for key in keys
        }
        expected = [jsonschema.Draft202012Validator(schema).is_valid(value) for value in values]
        reply = probe(schema=schema, texts=[json.dumps(value) for value in values])
        assert [bool(each) for each in reply.get("allowed", [None] * len(values))] == expected, schema


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = pydantic.Field(9, gt=0)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friends: list["Dog"] = []


class Home(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    since: datetime.datetime | None = None
    stay: datetime.timedelta = datetime.timedelta(hours=30, seconds=5)
    rent: decimal.Decimal = decimal.Decimal("12.50")
    site: pydantic.HttpUrl = pydantic.HttpUrl("https://a.b:8/c?d=e#f")
    key: uuid.UUID = uuid.UUID(int=7)
    path: pathlib.Path = pathlib.Path("/a")
    place: tuple[float, str] = (1e-9, "é")
    rooms: dict[str, int] = {"hall": 1}


HOME = Home(pet=Dog(friends=[Dog()]), since="2024-02-29T10:00:00Z").model_dump(mode="json")
ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)
NAMED = {"$defs": {"a/b": TEXT}, "$ref": "#/$defs/a~1b"}
SCHEMAS = [
    (
        Home.model_json_schema(),
        [HOME, {"pet": {"kind": "cat"}}],
        [{"pet": {}}, {"pet": {"kind": "dog", "lives": 1}}],
    ),
    ({"allOf": [record(a=COUNT), record(b=COUNT)]}, [{"a": 1, "b": 2}], [{"a": 1}, "a"]),
    ({"allOf": [record(a=COUNT)], **record(b=COUNT)}, [{"a": 1, "b": 2}], [{"b": 2}]),
    ({"type": "object", "properties": {}}, [{}, {"a": {"b": [None]}}], [1]),
    (
        COUNT | {"minimum": 0, "exclusiveMinimum": True, "maximum": 2, "exclusiveMaximum": False},
        [1, 2],
        [0, 3],
    ),
    ({"items": [COUNT], "additionalItems": TEXT}, [[1, "a", "b"], []], [[1, 2], ["a"]]),
    (TEXT | {"nullable": True}, ["a", None], [1]),
    ({"allOf": [record(a=COUNT)], "nullable": True}, [None, {"a": 1}], [{}]),
    (NAMED | {"maxLength": 2, "description": "Short."}, ["ab", "\n😀"], ["abc", 1]),
    ({"$id": "Tree", "type": "array", "items": {"$ref": "Tree"}}, [[[], [[]]]], [[1]]),
    (TEXT | {"enum": ["a", "abc", 1], "maxLength": 2}, ["a"], ["abc", 1, "b"]),
    ({"const": {"a": [1, "é"]}, "type": "object"}, [{"a": [1, "é"]}], [{"a": []}]),
    ({"oneOf": [{"const": i, "title": "A"} for i in range(2000)]}, [0, 1999], [2000]),
    ({"anyOf": [{"not": {}}, TEXT]}, ["a"], [1]),
    (
        TEXT | {"format": "email", "pattern": ZOD_EMAIL, "maxLength": 9},
        ["a.b@c.de"],
        ["a..b@c.de", "abcde@f.gh"],
    ),
    (TEXT | {"format": "date", "pattern": "^2031-"}, ["2031-02-28"], ["1999-01-02", "2031-02-29"]),
    (TEXT | {"format": "ipv6"}, ["::", "::1", "1::", "a:b::1.2.3.4", "1:2:3:4:5:6:7:8"], ["1::2::3", "1:2"]),
    (TEXT | {"pattern": "[0-9]{2}"}, ["12", "a123"], ["1a2"]),
    (TEXT | {"pattern": r"\S"}, ["hello"], [" "]),
    (TEXT | {"format": "duration"}, ["PT1.5S"], ["PT"]),
    (TEXT | {"pattern": r"\p{Lu}", "minLength": 3}, ["aÉb"], ["abc", "A"]),
    (TEXT | {"pattern": r"^(\S+\s+){0,49}\S+$"}, ['a"\n' * 49 + "b"], ["a " * 50 + "b"]),
    (TEXT | {"pattern": r"^(\w+\s?){1,100}$"}, ["abc " * 100], ["abc " * 101]),
    (TEXT | {"minLength": 1500, "maxLength": 2000}, ["é" * 2000], ["a" * 1499, "a" * 2001]),
    ({"type": "number", "multipleOf": 0.25}, [1, 1.5, -0.75, 2.0], [0.3, 0.05]),
    ({"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": COUNT}, [{"b": 1, "a": 2}], [{"c": 1}]),
    ({"properties": {"a": COUNT}, "additionalProperties": TEXT}, [{"a": 1, "b": "c"}], [{"a": "b"}]),
    (
        {"properties": dict.fromkeys("abc", COUNT), "maxProperties": 2},
        [{"a": 1, "c": 1}],
        [dict.fromkeys("abc", 1)],
    ),
    ({"properties": {f"p{i}": COUNT for i in range(2000)}}, [{"p7": 1, "p1999": 2}], [{"p": 1}]),
]


@pytest.mark.parametrize(("schema", "good", "bad"), SCHEMAS)
def test_what_libraries_write_is_enforced(probe, schema, good, bad):
    texts = [json.dumps(value) for value in good + bad] + [json.dumps(good[0], indent=2, ensure_ascii=False)]
    assert allowed(probe, texts, schema=schema) == [True] * len(good) + [False] * len(bad) + [True]


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"dependencies": {"a": ["b"]}}, "dependencies"),
        ({"if": TEXT, "then": {"minLength": 1}}, "if"),
        ({"maxLenght": 3}, "maxLenght"),
        (TEXT | {"format": "time", "pattern": r"^\d\d:\d\d$"}, "contradicts"),
        ({"items": {"$id": "inner", "items": {"$ref": "#"}}}, "nested"),
        (TEXT | {"maxLength": "3"}, "maxLength"),
        (TEXT | {"pattern": r"(a)\1"}, "backreference"),
        ({"oneOf": [COUNT, {"type": "number"}]}, "oneOf"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
    ],
)
def test_what_is_not_enforced_is_refused_or_noted(probe, schema, words):
    assert words in probe(schema=schema)["error"]
    [notice] = probe(schema=schema, strict=False)["notices"]
    assert words in notice
    tools = [tool("loose", record(), strict=False), tool("odd", record(x=schema))]
    assert re.search(f'"odd".*{words}', probe(tools=tools, required=True)["error"])
    tools = [tool("fine", record()), tool("odd", record(x=schema), strict=False)]
    assert '"odd"' in probe(tools=tools, required=True, schema=TEXT)["notices"][0]


def test_closed_objects_that_contradict_each_other_are_joined_unless_strict(probe):
    both = {"allOf": [record(**{name: COUNT}) | {"additionalProperties": False} for name in "ab"]}
    assert allowed(probe, ['{"a": 1, "b": 2}', '{"a": 1}'], schema=both, strict=False) == [True, False]
    assert "additionalProperties" in probe(schema=both)["error"]


EXPONENTIAL = {"allOf": [{"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(40)]}


@pytest.mark.parametrize(
    "odd", [{"$ref": "#/$defs/gone"}, {"type": "any"}, {"$ref": "#/properties/x"}, False, EXPONENTIAL]
)
def test_a_tool_that_cannot_be_compiled_fails_no_other(probe, odd):
    tools = [tool("save", record(n=COUNT)), tool("odd", record(x=odd), strict=False)]
    texts = [call("xml", "save", n=1), call("xml", "odd", y="free"), call("xml", "save", n="a")]
    reply = probe(form="xml", tools=tools, required=True, texts=texts)
    assert [bool(each) for each in reply["allowed"]] == [True, True, False]
    assert '"odd"' in reply["notices"][0]


def test_chains_of_references_and_deep_values_take_no_stack(probe):
    chain = {str(i): {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(2000)} | {"2000": {}}
    deep = "[" * 5000 + "]" * 5000
    assert allowed(probe, [deep, "[1]"], schema={"$ref": "#/$defs/0", "$defs": chain}) == [True, False]


@pytest.mark.parametrize(
    "demand", [{"schema": {"const": "new"}}, {"regex": "new"}, {"gbnf": 'root ::= "new"'}]
)
def test_compiling_stops_when_asked(probe, demand):
    assert "cancelled" in probe(**demand, stopped=True)["error"]


@pytest.mark.parametrize("form", FORMS)
def test_128_tools_in_each_form(probe, form):
    kinds = {
        "text": TEXT | {"maxLength": 5},
        "count": COUNT,
        "flag": {"type": "boolean"},
        "list": {"items": TEXT},
    }
    tools = [
        tool(f"t{i}", {"properties": {f"{key}{i}": kind for key, kind in kinds.items()}}) for i in range(128)
    ]
    texts = [call(form, "t99", text99=text, flag99=True) for text in ("tides", "high tide")]
    assert allowed(probe, texts, form=form, tools=tools, required=True, thinks=True) == [True, False]


@pytest.mark.parametrize("form", ["xml", "gemma"])
@pytest.mark.parametrize("bound", [{}, {"minLength": 1}, {"maxLength": 80}, {"pattern": r"^[\s\S]+$"}])
def test_a_string_ends_at_its_end_tag(probe, form, bound):
    tools = [tool("save", record(title=TEXT | bound, mode={"enum": ["new"]}) | {"required": ["title"]})]
    texts = [call(form, "save", title="a < b\nc", mode=mode) for mode in ("new", "erase")]
    assert allowed(probe, texts, form=form, tools=tools) == [True, False]


@pytest.mark.parametrize("form", ["hermes", "llama", "granite", "xml", "gemma"])
@pytest.mark.parametrize("required", [False, True])
def test_an_answer_ends_within_reasoning_only_after_valid_calls(probe, form, required):
    start, end = ("<|channel>thought", "<channel|>") if form == "gemma" else ("<think>", "</think>")
    good, bad = call(form, "save", n=1), call(form, "save", n="a")
    thoughts = [good, f"{bad}\n{end}\n\n{good}", bad, f"{bad}\n{good}", "So."]
    request = {"form": form, "tools": [tool("save", record(n=COUNT))], "required": required, "thinks": True}
    texts = [f"{start}\nSave it.\n{thought}" for thought in thoughts]
    assert allowed(probe, texts, **request) == [True, True, False, False, False]


def test_talk_about_a_mark_is_free_beside_a_strict_tool(probe):
    texts = [
        'Write <tool_call> and </tool_call>, as in `<tool_call>{"name": ...}`.',
        '<tool_call>{"name":"save","arguments":{"n":1}}</tool_call>',
    ]
    texts += ['<tool_call>{"arguments": {"n": "a"}, "name": "save"}', "<tool_call><function=save></function>"]
    assert allowed(probe, texts, tools=[tool("save", record(n=COUNT))]) == [True, True, False, False]


@pytest.mark.parametrize("form", ["hermes", "granite", "xml", "gemma"])
def test_words_may_announce_a_call_beside_a_format(probe, form):
    texts = [
        "I will save it.\n" + call(form, "save", n=1),
        'Sure:\n{"ok": 1}',
        '{"ok": 1}',
        "Sure.",
        '{"ok": ""}',
    ]
    tools = [tool("save", record(n=COUNT), strict=False)]
    called, talked, plain, *others = probe(form=form, tools=tools, schema=record(ok=COUNT), texts=texts)[
        "allowed"
    ]
    assert (called["content"], len(called["arguments"])) == ("I will save it.", 1)
    assert (talked["reasoning"], talked["content"]) == ("Sure:", '{"ok": 1}')
    assert (plain["reasoning"], plain["content"], others) == ("", '{"ok": 1}', [None, None])


def test_a_harmony_preamble_leads_to_a_call_beside_a_format(probe):
    preamble = "<|channel|>commentary<|message|>I will save it.<|end|><|start|>assistant"
    final = '<|channel|>final<|message|>{"ok": 1}'
    request = {
        "form": "harmony",
        "thinks": True,
        "tools": [tool("save", record(n=COUNT))],
        "schema": record(ok=COUNT),
    }
    texts = [preamble + call("harmony", "save", n=1), final, preamble + final]
    assert allowed(probe, texts, **request) == [True, True, False]


@pytest.mark.parametrize("form", ["hermes", "llama"])
def test_content_cannot_pass_for_a_call_of_a_strict_tool(probe, form):
    texts = [call(form, "save", n=1), call(form, "save", n="a")]
    assert allowed(probe, texts, form=form, tools=[tool("save", record(n=COUNT))], regex=".*") == [
        True,
        False,
    ]


def test_tools_work_beside_a_gbnf_grammar(probe):
    request = {"tools": [tool("save", record(n=COUNT))], "gbnf": 'root ::= root "<" | "<"', "thinks": True}
    texts = ["<<", "<think>a</think>\n<", call("hermes", "save", n=1), call("hermes", "save", n="a"), "a"]
    assert allowed(probe, texts, **request) == [True, True, True, False, False]
    assert probe(**request, samples=10)["samples"]


def test_a_strict_xml_call_may_lack_its_wrapper_or_quote_an_end_tag(probe):
    def bare(**arguments):
        return "Saving.\n" + call("xml", "save", **arguments).removeprefix("<tool_call>\n")

    quoting = "Close it with </parameter> and go on."
    texts = [bare(title=quoting, n=1), bare(title="a", n="a"), "Saving.\n<function=save>"]
    texts += ["Write <function=save> to save."]
    tools = [tool("save", record(title=TEXT, n=COUNT))]
    called, mistyped, empty, talk = probe(form="xml", tools=tools, texts=texts)["allowed"]
    assert [json.loads(each) for each in called["arguments"]] == [{"title": quoting, "n": 1}]
    assert (mistyped, empty, talk["content"], talk["arguments"]) == (None, None, texts[-1], [])


def test_a_constant_decides_the_type_of_an_untyped_xml_value(probe):
    tools = [tool("save", record(n={"const": "1", "items": COUNT}))]
    [called] = probe(form="xml", tools=tools, texts=[call("xml", "save", n=1)])["allowed"]
    assert json.loads(called["arguments"][0]) == {"n": "1"}


@pytest.mark.parametrize("form", ["hermes", "xml", "gemma"])
def test_a_loose_tools_optional_arguments_come_in_any_order(probe, form):
    tools = [tool("save", record(a=COUNT, b=COUNT, c=COUNT) | {"required": ["b"]}, strict=False)]
    orders = ["abc", "bca", "cab", "b", "ac", "bd"]
    texts = [call(form, "save", **dict.fromkeys(keys, 1)) for keys in orders]
    assert allowed(probe, texts, form=form, tools=tools, required=True) == [True] * 4 + [False] * 2
