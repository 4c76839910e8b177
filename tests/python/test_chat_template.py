"""Chat templates render as they do in transformers."""

import json
import random
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from hub_models import GRANITE, TOKENIZER_FILES, download
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

AWKWARD = '\u3000 Straße İΣ ΟΔΟΣ ǆﬁ e\u0301 👩\u200d🚀 it\'s "<b>" \\ \x00\x7f\xad\r\n\u2028\x1c\xa0'
TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Météo <now> & later",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Where", "enum": ["Köln", "東京"]},
                "days": {"type": "array", "description": "When", "items": {"type": "integer"}},
                "margin": {"type": "number", "description": "", "default": 1e-07, "maximum": 2**64 - 1},
            },
            "required": ["city"],
        },
    },
}
CALL = {"name": "weather", "arguments": {"city": "Köln", "days": [1, 2.0], "exact": True, "unit": None}}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": AWKWARD},
    {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nYes. "},
    {"role": "user", "content": "And the weather?"},
]
TOOL_CHAT = [
    *CHAT,
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "abc123XYZ", "type": "function", "function": CALL}],
    },
    {"role": "tool", "tool_call_id": "abc123XYZ", "name": "weather", "content": '{"sky": "☀"}'},
]
CONVERSATIONS = [
    (CHAT[1:2], {"add_generation_prompt": True}),
    (CHAT[:3], {}),
    (CHAT, {"add_generation_prompt": True, "enable_thinking": False}),
    (TOOL_CHAT, {"add_generation_prompt": True, "tools": [TOOL]}),
    (CHAT[1:], {"documents": [{"title": "One", "text": AWKWARD}]}),
]
VARIABLES = {
    "s": AWKWARD,
    "tools": [TOOL],
    "d": {"b": 1, "A": [2.5, None], "items": "x", "pop": 3},
    "n": [3, 1, 2],
}

EXPRESSIONS = r"""
s|length, s[3], s[-1], s[99], s[::-1], s[2:20:3], s[-99:4], s[5:1:-2], s|list, s|reverse
s.upper(), s.lower(), s.title(), s.capitalize(), s|title, 'ßa'|capitalize, 'ǆ'.title(), 'ﬁx'.title()
s|trim, s.lstrip(), s.rstrip(), 'éaè'.strip('èé'), 'éaè'|trim('ê'), none|trim, missing|upper
s.split(), s.split(none, 2), s.rsplit(maxsplit=2), s.split(' '), 'aaa'.rsplit('aa'), ''.split(',')
s.splitlines(), 'a\r\nb'.splitlines(true), dict(a=1, **d), '{}{}{}'.format(0, *n)
s.find('ΟΔ'), s.rfind(' ', 2, -9), s.index('e'), s.count(' '), s.partition('İ'), s.rpartition('?')
s.replace('', '|', 4), 'éé'.replace('', '|'), s|replace(' ', 1), 'ab'.removeprefix('a')
'ab'.removesuffix('b')
s.startswith(('x', '\u3000')), s.endswith('x'), '٣4'.isdigit(), 'é'.isalpha(), 'a1'.islower(), ''.isspace()
'a\n\nb\n'|indent, 'a\r\n\nb'|indent('> ', true, true), '-'.join(d), n|join(', ')
messages|join(attribute='role')
'\x41\101\u00e9\U0001F600\'' "b", '{} {a} {{}}'.format(1, a=[2]), '{1}{0}'.format('a', 'b')
'%s|%5s|%-3d|%03d|%.2f|%r|%%' % ('é', 'é', 1, -2, 2.675, 'a'), '%(b)s' % d, '%s-%x'|format(none, 255)
1.0, 1e15, 1e16, 0.0001, 1e-5, -0.0, 1_000, 0.1 + 0.2, 7 // -2, -7 % 3, 7.5 // 2, 2 ** 3 ** 2
-2 ** 2, 2 ** -1
'12'|int, ' 1.9 '|int, 'x'|int(7), 'ff'|int(base=16), '1e3'|float, 2.5|round, 2.675|round(2)
1.21|round(1, 'ceil')
tools, d, (1,), (), [missing], {1: 2, true: 3, none: {'a': {}}}, dict(d, c=2), dict([(1, 2)])
tools|tojson, tools|tojson(indent=2), s|tojson, s|tojson(ensure_ascii=true), [[], {}]|tojson(indent=0)
d|tojson(sort_keys=true, separators=(',', ':')), d|tojson(indent='\t'), {1: (2,), none: 1.0}|tojson
d.items()|list, d['items'], d.pop is defined, d['pop'], d.get('z', 1), d.values()|list, d|items|list, d.A.0
d|dictsort, d|dictsort(true, reverse=true), n|sort(reverse=true), messages|sort(attribute='role,content')
n|min, n|max, n|sum, n|first, n|last, []|first, ['a', 'A', 'b']|unique|list, n|reverse|list, n.index(2)
messages|selectattr('role', 'equalto', 'user')|list
messages|rejectattr('tool_calls')|map(attribute='role')|list
tools|map(attribute='function.name')|list, n|map('string')|list, n|select('odd')|list
n|reject('in', [1])|list
messages|map(attribute='name', default='-')|join, 1 if []|select else 2, none|map('trim')|list
missing|length, missing|list, missing ~ 1, missing|default(1), ''|d(1, true), 1 in missing, missing == d.z
missing is iterable, missing is sequence, d is sequence, true is number, true is integer, 6 is divisibleby 3
1 is not none, false is sameas false, range is callable, 1 < 2 <= 2 != 3, [1, 2] < [1, 3], 'a' not in d
1 and 'a', 0 or [], not 1 == 2, 1 if 0, 1 if 0 else 2 if 0 else 3, n + n * 2, 'ab' * 2, range(5, 0, -2)|list
'<' + '<'|safe, '<' ~ '<'|safe, s|e|e, strftime_now('%Y %%')|length, tools is none, documents is none
""".strip().splitlines()

STATEMENTS = [
    "{% set a, (b, c) = 1, 'xy' %}{% set t|upper|trim %} {{ c }}{% set a = 5 %} {% endset %}{{ a, b, t }}",
    "{% set x = 0 %}{% for i in n %}{{ x }}{% set x = i %}{{ x }}{% endfor %}{{ x }}{{ i }}",
    "{% if n %}{% set x = 1 %}{% elif d %}b{% else %}c{% endif %}{{ x }}",
    "{% for i in n if i > 1 %}{{ loop.index, loop.index0, loop.first, loop.last, loop.length, loop.revindex,"
    " loop.revindex0, loop.previtem, loop['nextitem'], loop.cycle('a', 'b') }}{% endfor %}",
    "{% set ns = namespace(end=0) %}{% for i in n if not ns.end %}{{ i }}{% set ns.end = 1 %}{% endfor %}",
    "{% for k, v in d.items() %}{% for c in k %}{{ loop.index }}{% endfor %}{{ loop.index }}{% endfor %}",
    "{% for i in n %}{% if i == 3 %}{% continue %}{% elif i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}",
    "{% for i in missing %}a{% else %}b{% endfor %}{% for i in n %}{% break %}{% else %}c{% endfor %}",
    "{% macro f(a, b=a ~ '!', c=none) %}{{ a, b, c, late, i }}{% endmacro %}{% set late = 1 %}"
    "{% for i in [1] %}{{ f(1) }}{{ f(c=2)|length }}{% endfor %}",
    "{% macro f(k) %}{{ k }}{% if k %}{{ f(k - 1) }}{% endif %}{% endmacro %}{{ f(100) }}",
    "{% set g = n|select %}{{ g|first }}{{ g|list }}{{ g|list }}",
    "{% set ns = namespace() %}{% set ns.me = [ns] %}{% set ns.t %}a{% endset %}{{ ns.me[0].t }}",
    "{% generation %}{% set x = 1 %}a{% endgeneration %}{{ x }}{% filter upper %}é{% endfilter %}",
    "a\r\n  {% if 1 %}\r\nb\r{{ 'c\r\nd }}' }}{% endif %}\r\n{{ {'a': {'b': 1}}}}\n\n",
    "{% if false %}{{ 1|no_such_filter }}{% endif %}ok",
]

# What follows one line of text, and a part of the message.
REFUSALS = [
    ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
    ("{{ missing.role }}", "'missing' is undefined"),
    ("{{ 'a' + none }}", "cannot apply '+' to str and None"),
    ("{{ n.append(1) }}", "may not change a list"),
    ("{{ 1|no_such_filter }}", "'no_such_filter' is not supported"),
    ("{% extends 'base' %}", "'extends' is not supported"),
    ("{% if 1 %}", "expected 'endif'"),
    ("{% endfor %}", "belongs to no open tag"),
    ("{% break %}", "outside a loop"),
    ("{{ 'a }}", "never closed"),
    ("{{ 2 ** 64 }}", "64 bits"),
    ("{{ range(10 ** 9) }}", "more than 100000 items"),
    ("{{ 'ab' * 10 ** 18 }}", "exceeds 64 MiB"),
    ("{% for i in range(999) %}{{ 'a' * 99999 }}{% endfor %}", "exceeds 64 MiB"),
    ("{% set t = 'a' * 9999999 %}{% for i in range(9999) %}{% set u = t %}{% endfor %}", "steps"),
    ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recurses deeper"),
    ("{% macro f(a=f()) %}{% endmacro %}{{ f() }}", "recurses deeper"),
    (
        "{% set ns = namespace(x=1) %}{% for i in range(999) %}{% set ns.x = [ns.x] %}{% endfor %}",
        "nests deeper",
    ),
    (
        "{% set ns = namespace(x=1) %}{% for i in range(99) %}{% set ns.x = [ns.x] * 2 %}{% endfor %}",
        "64 MiB",
    ),
    ("{{ " + "(" * 9999 + " }}", "nests deeper"),
    ("{{ 1" + "+1" * 9999 + " }}", "nests deeper"),
    ("{% if 1 %}" * 9999, "nests deeper"),
]


def probe(build, requests):
    lines = [json.dumps({"folder": str(f), "messages": m, "variables": v}) + "\n" for f, m, v in requests]
    done = subprocess.run([build / "template_probe"], input="".join(lines).encode(), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return [json.loads(line) for line in done.stdout.splitlines()]


def ours(build, sources):
    with tempfile.TemporaryDirectory() as root:
        folders = [Path(root, str(i)) for i in range(len(sources))]
        for folder, source in zip(folders, sources, strict=True):
            folder.mkdir()
            (folder / "chat_template.jinja").write_bytes(source.encode())
        return probe(build, [(folder, TOOL_CHAT, VARIABLES) for folder in folders])


def theirs(source):
    return render_jinja_template([TOOL_CHAT], chat_template=source, **VARIABLES)[0][0]


def assert_agree(build, sources):
    """Both give the same text or both refuse. Returns how many gave text."""
    rendered = 0
    for source, answer in zip(sources, ours(build, sources), strict=True):
        try:
            expected = theirs(source)
        except Exception as error:
            assert "error" in answer, (source, error)
        else:
            assert answer == {"text": expected}, source
            rendered += 1
    return rendered


def assert_folder_agrees(build, folder):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)

    def expected(messages, variables):
        return {"text": tokenizer.apply_chat_template(messages, tokenize=False, **variables)}

    # A template may write the date, and midnight may come between two readings.
    before = [expected(*each) for each in CONVERSATIONS]
    answers = probe(build, [(folder, m, v) for m, v in CONVERSATIONS])
    for answer, earlier, each in zip(answers, before, CONVERSATIONS, strict=True):
        assert answer in (earlier, expected(*each))


def test_smol(build, smol):
    assert_folder_agrees(build, smol)


def test_granite(build):
    assert_folder_agrees(build, download(GRANITE, TOKENIZER_FILES))


@pytest.mark.parametrize("extra", [{}, {"added_tokens_decoder": {}}])
def test_special_tokens_and_template_files(build, smol, tmp_path, extra):
    shutil.copy(smol / "tokenizer.json", tmp_path)
    config = {"bos_token": "<a>", "eos_token": "<b>", "pad_token": None, "image_token": "<c>", **extra}
    config |= {"extra_special_tokens": {"audio_token": "<d>"}, "chat_template": "outranked"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "<e>"}}))
    (tmp_path / "chat_template.jinja").write_text(
        "{{ bos_token, eos_token, pad_token, image_token, audio_token }}"
    )
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("{{ tools|length }}")
    assert_folder_agrees(build, tmp_path)


@pytest.mark.parametrize("source", ["{{ " + line + " }}" for line in EXPRESSIONS] + STATEMENTS)
def test_language(build, source):
    assert ours(build, [source]) == [{"text": theirs(source)}]


@pytest.mark.parametrize(("source", "message"), REFUSALS, ids=[source[:40] for source, _ in REFUSALS])
def test_refusals_name_the_line(build, source, message):
    [answer] = ours(build, ["text\r\n" + source])
    assert answer["error"].startswith("chat template: line 2: ")
    assert message in answer["error"]


def random_layout(rng, depth=2):
    def space():
        return "".join(rng.choices([" ", "\t", "\n", "\n", "\r\n", "\r", "\u3000", "x"], k=rng.randrange(4)))

    def tag(opener, inner, closer):
        last = rng.choice(["", "", "-"] if closer == "}}" else ["", "", "-", "+"])
        return space() + opener + rng.choice(["", "", "-", "+"]) + inner + last + closer + space()

    makers = [
        lambda: tag("{{", " 1 ", "}}"),
        lambda: tag("{#", rng.choice(["", " note\n"]), "#}"),
        lambda: tag("{%", " raw ", "%}").replace("+%}", "%}") + "{{" + tag("{%", " endraw ", "%}"),
        lambda: (
            tag("{%", " for i in 1, 2 ", "%}") + random_layout(rng, depth - 1) + tag("{%", "endfor", "%}")
        ),
    ]
    return "".join(rng.choice(makers if depth else makers[:3])() for _ in range(rng.randrange(3)))


def test_random_white_space(build):
    rng = random.Random(1)
    assert assert_agree(build, [random_layout(rng) for _ in range(600)]) == 600


ATOMS = "0 1 2 -3 2.5 true none missing s n d '' 'é,B' [] (1,'a') d.A messages[1].role"
FORMS = (
    "@ + @; @ - @; @ * @; @ / @; @ // @; @ ~ @; @ == @; @ < @; @ >= @; @ in @; @ and @; @ or @; (not @); "
    "(@); (@ if @ else @); (@ if @); [@, @]; {'k': @}; (@)[@]; (@).b; @|length; @|string; @|list; @|trim; "
    "@|first; @|tojson; @|int; @|float; @|upper; @|join(@); @|default(@, true); @|sort; @|select|list; "
    "@|abs; (@ is string); (@ is iterable); (@ is sequence); (@ is number); (@ is mapping); (@ is defined); "
    "(n|list)[@:@]; s[@::@]"
)


def random_expression(rng, depth):
    if depth == 0 or rng.random() < 0.2:
        return rng.choice(ATOMS.split())
    first, *rest = rng.choice(FORMS.split("; ")).split("@")
    return first + "".join(random_expression(rng, depth - 1) + piece for piece in rest)


def test_random_expressions(build):
    rng = random.Random(2)
    sources = ["{{ [" + random_expression(rng, rng.randint(1, 3)) + "] }}" for _ in range(2500)]
    assert assert_agree(build, sources) > 1000
