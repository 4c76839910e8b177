"""The forms whose reasoning goes to a channel: gpt-oss's Harmony, and Gemma 4's."""

import json
import re

import pytest
from parrot import CALLS, CHAT_TOOLS, CODE, SPECULATING, THOUGHT, TOOLS, cue, save_parrot
from served import Server
from test_serve_tools import CHAT, ask, calls_of, gist
from test_terminal import on_terminal

# Both end with the last message. Told to, Harmony's refuses and shows its input.
BODY = (
    "{% if tell or messages[-1].content == 'tell' %}"
    "{{ raise_exception('SAW' ~ [messages, tools, reasoning_effort or 0] | tojson) }}{% endif %}"
    "{% for m in messages %}{{ '<|channel|>final<|message|>' if m.role == 'assistant' }}{{ m.content }}"
    "{% endfor %}"
)
TEMPLATES = {"harmony": BODY, "gemma": "{# tools <|tool_call> <channel|> #}{{ messages[-1].content }}"}
# A mark on its own is a special token, which the parrot can say only in one place.
SCRIPTS = {
    "[harmony]": [
        *("<|channel|>", "analysis", "<|message|>", THOUGHT, "<|end|>", "<|start|>", "assistant"),
        *("<|channel|>commentary", " to=functions.look ", "<|constrain|>", "json<|message|>"),
        *('{"city": "Zürich"}', "<|call|>", " past the call"),
    ],
    "[harmony-talk]": [
        *("<|channel|>analysis<|message|>", "Easy.<|end|><|start|>assistant", "<|channel|>final<|message|>"),
        *('{"ok": true}', "<|return|>", " past the return"),
    ],
    "[gemma]": [
        *(
            "<|channel>",
            "thought",
            f"\n{THOUGHT}\n",
            "<channel|>",
            "<|tool_call>",
            "call:look{city:",
            '<|"|>',
        ),
        *('Zürich<|"|>}<tool_call|>', "<|tool_call>call:edit", '{code:<|"|>' + CODE + '<|"|>,line:12}'),
        *("<tool_call|>", "<|tool_response>", " past the calls"),
    ],
    "[gemma-talk]": [
        "<|channel>thought\n",
        "Easy.<channel|>",
        '{"ok":',
        " true}",
        "<turn|>",
        " past the turn",
    ],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("channels")
    marks = [part for parts in SCRIPTS.values() for part in parts if re.fullmatch(r"<[^<>]*>", part)]
    save_parrot(folder, SCRIPTS, marks)
    (folder / "chat_template.jinja").write_text(TEMPLATES["harmony"])
    return folder


@pytest.fixture(scope="module")
def servers(forerun, model):
    with (
        Server(forerun, model, *SPECULATING) as harmony,
        Server(forerun, model, "--chat-template", TEMPLATES["gemma"], *SPECULATING) as gemma,
    ):
        yield {"harmony": harmony, "gemma": gemma}


@pytest.mark.parametrize("form", TEMPLATES)
def test_reasoning_and_calls_are_taken_apart(servers, form):
    strict = [{"type": "function", "function": TOOLS[0] | {"strict": True}}, CHAT_TOOLS[1]]
    for options in [{}, {"tools": strict}, {"tool_choice": "required"}]:
        answer = ask(servers[form], form, **options)
        assert calls_of(answer) == (CALLS if form == "gemma" else CALLS[:1])
        reasoning, content, _, reason = gist(answer.choices[0])
        assert (reasoning, content, reason) == (THOUGHT, None, "tool_calls")
        assert answer.usage.completion_tokens_details.reasoning_tokens == 3
    for options in [{"tools": None}, {"tools": strict}, {"response_format": {"type": "json_object"}}]:
        answer = ask(servers[form], f"{form}-talk", **options)
        assert gist(answer.choices[0]) == ("Easy.", '{"ok": true}', [], "stop")


@pytest.mark.parametrize("form", TEMPLATES)
def test_a_grammar_takes_over_after_the_reasoning(servers, form):
    terse = {"logit_bias": dict.fromkeys(map(str, b" \n\t\r"), -15)}
    named = {"type": "function", "function": {"name": "look"}}
    answer = ask(servers[form], f"{form}-talk", tool_choice=named, **terse)
    assert calls_of(answer) in ([("look", {"city": "Zürich"})], [("look", {"city": "Oslo"})])
    assert answer.choices[0].message.reasoning == "Easy."
    answer = ask(servers[form], f"{form}-talk", tools=None, extra_body={"guided_choice": ["yes"]})
    assert gist(answer.choices[0]) == ("Easy.", "yes", [], "stop")


def test_a_harmony_answer_goes_on_in_the_final_channel(servers):
    begun = [*cue("x"), {"role": "assistant", "content": "So far"}]
    more = {"continue_final_message": True, "guided_choice": [", so good"]}
    answer = ask(servers["harmony"], "x", messages=begun, tools=None, extra_body=more)
    assert answer.choices[0].message.content == ", so good"


def test_a_harmony_template_gets_what_it_can_show(servers):
    calls = [{"id": name, "function": {"name": name, "arguments": {}}} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": name, "content": name} for name in "ab"]
    messages = [
        {"role": "system", "content": "One."},
        {"role": "developer", "content": "Two."},
        {"role": "assistant", "content": "Hi", "reasoning_content": "Greet."},
        {"role": "assistant", "content": "On it.", "reasoning": "Both.", "tool_calls": calls},
        *reversed(results),
    ]
    body = {"messages": messages, "tools": [{"function": {"name": "a"}}], "reasoning_effort": "high"}
    refusal = servers["harmony"].refusal(CHAT, body | {"chat_template_kwargs": {"tell": True}})
    seen, tools, effort = json.JSONDecoder().raw_decode(refusal["message"].split("SAW", 1)[1])[0]
    assert [(each["content"], each.get("thinking"), each.get("tool_calls")) for each in seen] == [
        ("One.\n\nTwo.", None, None),
        ("Hi", "Greet.", None),
        ("", "Both.\n\nOn it.", calls[:1]),
        ("a", None, None),
        ("", None, calls[1:]),
        ("b", None, None),
    ]
    assert (tools[0]["function"]["description"], effort) == ("", "high")


def test_run_shows_reasoning_between_think_tags_and_sends_it_back_apart(forerun, model):
    with on_terminal([forerun.path, "run", model, *SPECULATING, "--show-drafts"]) as (terminal, _):
        terminal.wait_for_prompt()
        shown = terminal.send("[harmony-talk]\r")
        seen = json.JSONDecoder().raw_decode(terminal.send("tell\r").split("SAW", 1)[1])[0][0][1]
    assert (seen["thinking"], seen["content"]) == ("Easy.", '{"ok": true}')
    assert '<think>\nEasy.\n</think>\n\n{"ok": true}\n' in re.sub(r"\x1b\[\d+m|\r", "", shown)
    assert "\x1b[32m" in shown
