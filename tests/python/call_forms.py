"""Small chat templates, each with another way to write reasoning, content and tool calls."""

from dataclasses import dataclass

END = "<|stop|>"
NAME, ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
OBJECT = '{"name": "' + NAME + '", "arguments": ' + ARGUMENTS + "}"
RAW = "{{ v if v is string else v | tojson }}"


def each_argument(text):
    return "{% for k, v in c.function.arguments | items %}" + text + "{% endfor %}"


def by_type(text, other):
    return f"{{{{ '{text}' if v is string else '{other}' }}}}"


def in_python(value):
    return NAME + "(" + each_argument("{{ k }}=" + value + "{{ ', ' if not loop.last }}") + ")"


PYTHON = in_python("{{ v | tojson if v is string else v }}")


@dataclass
class Form:
    call: str
    series: tuple[str, str, str] = ("", "", "")  # before, between and after the calls
    thought: tuple[str, str] = ("<think>\n", "\n</think>\n\n")
    content: tuple[str, str] = ("", "")
    opens_thought: bool = False  # the prompt ends with the opening mark
    takes_preamble: bool = True  # calls may follow content

    def template(self):
        opening, closing = self.thought
        before, between, after = self.series
        return (
            "{{ tools | tojson if tools }}{% for m in messages %}<|turn|>{{ m.role }}\n"
            "{{ m.tool_call_id if m.role == 'tool' }}{% if m.role != 'assistant' %}{{ m.content }}{% else %}"
            f"{{% if m.reasoning_content or {self.opens_thought} %}}"
            f"{opening}{{{{ m.reasoning_content }}}}{closing}{{% endif %}}"
            f"{{% if m.content %}}{self.content[0]}{{{{ m.content }}}}{self.content[1]}{{% endif %}}"
            f"{{% if m.tool_calls %}}{before}{{% for c in m.tool_calls %}}{self.call}"
            f"{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}{after}{{% endif %}}"
            f"{{% endif %}}{END}\n{{% endfor %}}"
            f"{{% if add_generation_prompt %}}<|turn|>assistant\n{opening if self.opens_thought else ''}"
            "{% endif %}"
        ).replace("%}\n", "%}{{ '\\n' }}")


NINE = "{{ raise_exception('nine characters') if c.id | length != 9 }}"
SPACE = "]<]ns[>["
COMMA = "{{ ',' if not loop.last }}"

FORMS = {
    "object": Form(f"<call>\n{OBJECT}\n</call>", ("", "\n", "")),
    "objects in lines": Form(OBJECT, ("<calls>\n", "\n", "\n</calls>"), ("<why>", "</why>")),
    "list with ids": Form(
        OBJECT[:-1] + NINE + ', "id": "{{ c.id }}"}', ("[CALLS][", ", ", "]"), ("[THINK]", "[/THINK]")
    ),
    "list with own keys": Form(
        '{"n": "{{ loop.index0 }}", "tool": "' + NAME + '", "with": ' + ARGUMENTS + "}",
        ("<|ACT|>[\n    ", ",\n    ", "\n]<|END_ACT|>"),
        ("<|MULL|>", "<|END_MULL|>"),
        ("<|SAY|>", "<|END_SAY|>"),
        opens_thought=True,
    ),
    "fenced list": Form(OBJECT, ("\nAction:\n```json\n[", ",\n", "]\n```")),
    "bare list": Form(OBJECT, ("[", ", ", "]"), takes_preamble=False),
    "arguments first": Form(
        '<call>{"type": "function", "function": {"arguments": ' + ARGUMENTS
        + ', "name": "' + NAME + '"}}</call>'
    ),
    "name as key": Form('{"' + NAME + '": ' + ARGUMENTS + "}", ("<|tools|>[", ", ", "]<|no_tools|>")),
    "name and id": Form("[CALL]" + NAME + "[ID]{{ c.id }}[ARGS]" + ARGUMENTS),
    "id and name": Form("<|a|>{{ c.id }}<|b|>" + NAME + "<|c|>" + ARGUMENTS + "<|d|>", ("<|all|>", "", "")),
    "name in the id": Form("<|go|>{{ c.id }}<|with|>" + ARGUMENTS + "<|gone|>", ("<|all|>", "", "<|done|>")),
    "fenced arguments": Form(
        "<｜go｜>function<｜sep｜>" + NAME + "\n```json\n" + ARGUMENTS + "\n```<｜gone｜>",
        ("<｜all｜>", "\n", "<｜done｜>"),
        opens_thought=True,
    ),
    "labelled lines": Form("Do: " + NAME + "\nWith: " + ARGUMENTS, ("\n", "\n", "")),
    "name in a tag": Form("<function=" + NAME + ">" + ARGUMENTS + "</function>"),
    "bare name": Form(NAME + "\n" + ARGUMENTS, ("", ">>>", ""), content=("all\n", ""), takes_preamble=False),
    "name twice": Form(
        NAME + '<|json|>{"name":"' + NAME + '","args":' + ARGUMENTS + "}<|over|>",
        ("", "<|model|>", ""),
        ("<|mull|>", "<|over|><|model|>"),
        ("<|text|>", "<|over|>"),
        takes_preamble=False,
    ),
    "own quotes": Form(
        "<go>call:" + NAME + "{{ '{' }}"
        + each_argument("{{ k }}:{{ '<q>' ~ v ~ '<q>' if v is string else v | tojson }}" + COMMA)
        + "}<gone>"
    ),
    "python list": Form(PYTHON, ("<|calls|>[", ", ", "]<|no_calls|>")),
    "single quotes": Form(in_python("{{ ([v] | string)[1:-1] }}"), ("<calls>", "\n", "</calls>")),
    "bare python": Form(PYTHON, ("[", ", ", "]"), takes_preamble=False),
    "padded tags": Form(
        "<my:call>\n<function=" + NAME + ">\n"
        + each_argument("<parameter={{ k }}>\n" + RAW + "\n</parameter>\n")
        + "</function>\n</my:call>",
        ("", "\n", ""),
        ("<my:think>", "</my:think>"),
    ),
    "key and value tags": Form(
        "<call>" + NAME + each_argument("<key>{{ k }}</key><value>" + RAW + "</value>") + "</call>"
    ),
    "quoted values": Form(
        "<call>" + NAME + "<sep>\n"
        + each_argument("<key>{{ k }}</key>\n<value>{{ v | tojson }}</value>\n")
        + "</call>",
        ("<calls>\n", "\n", "\n</calls>"),
        content=("<answer>\n", "\n</answer>"),
    ),
    "typed tags": Form(
        '<invoke name="' + NAME + '">\n'
        + each_argument('<arg name="{{ k }}" string="' + by_type("true", "false") + '">' + RAW + "</arg>\n")
        + "</invoke>",
        ("\n\n<calls>\n", "\n", "\n</calls>"),
    ),
    "tags of three tokens": Form(
        '<|open|>call tool="' + NAME + '" index="{{ loop.index }}"<|sep|>'
        + each_argument(
            '<|open|>arg key="{{ k }}" type="' + by_type("string", "json") + '"<|sep|>'
            + RAW + "<|close|>arg<|sep|>"
        )
        + "<|close|>call<|sep|>",
        ("<|open|>tools<|sep|>", "", "<|close|>tools<|sep|>"),
        ("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
        ("<|open|>reply<|sep|>", "<|close|>reply<|sep|>"),
        opens_thought=True,
    ),
    "keys as tags": Form(
        SPACE + '<invoke name="' + NAME + '">'
        + each_argument(SPACE + "<{{ k }}>" + RAW + SPACE + "</{{ k }}>")
        + SPACE + "</invoke>\n",
        (SPACE + "<call>\n", "", SPACE + "</call>"),
    ),
    "addressed": Form(
        " to=" + NAME + '<|body|><x:invoke name="' + NAME + '">\n'
        + each_argument('<x:arg name="{{ k }}">' + RAW + "</x:arg>\n")
        + "</x:invoke>",
        ("", "<|more|><|turn|>assistant", ""),
        (" to=self<|body|>", "<|more|><|turn|>assistant"),
        (" to=user<|body|>", ""),
        takes_preamble=False,
    ),
}  # fmt: skip
