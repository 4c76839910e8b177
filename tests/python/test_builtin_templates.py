"""DeepSeek-V4 has no Jinja template, so Forerun brings one that writes what DeepSeek's encoder does."""

import json

import pytest
from parrot import CALLS, CHAT_TOOLS, CODE, THOUGHT
from test_chat_template import probe

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
USER, ASSISTANT = "<｜User｜>", "<｜Assistant｜>"
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "One?"},
    {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."},
    {"role": "user", "content": "Two?"},
]
WRITTEN_CALLS = (
    '\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="look">\n'
    '<｜DSML｜parameter name="city" string="true">Zürich</｜DSML｜parameter>\n'
    '</｜DSML｜invoke>\n<｜DSML｜invoke name="edit">\n'
    f'<｜DSML｜parameter name="code" string="true">{CODE}</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="line" string="false">12</｜DSML｜parameter>\n'
    "</｜DSML｜invoke>\n</｜DSML｜tool_calls>"
)


def calling(calls, **message):
    listed = [{"id": name, "function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    return {"role": "assistant", "content": "", "tool_calls": listed} | message


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "deepseek_v4"}')
    return tmp_path


@pytest.fixture
def render(build, folder):
    def rendered(messages, **variables):
        [answer] = probe(build, [(folder, messages, {"add_generation_prompt": True} | variables)])
        return answer.get("text") or answer["error"]

    return rendered


@pytest.mark.parametrize(
    ("variables", "earlier", "last"),
    [
        ({}, "</think>", "</think>"),
        ({"enable_thinking": False, "reasoning_effort": "max"}, "</think>", "</think>"),
        ({"enable_thinking": True}, "</think>", "<think>"),
        ({"reasoning_effort": "low"}, "</think>", "<think>"),
        ({"thinking": True, "drop_thinking": False}, "<think>Hm.</think>", "<think>"),
    ],
)
def test_reasoning_is_off_by_default_and_earlier_reasoning_is_dropped(render, variables, earlier, last):
    expected = f"{BOS}Be brief.{USER}One?{ASSISTANT}{earlier}Yes.{EOS}{USER}Two?{ASSISTANT}{last}"
    assert render(CHAT, **variables) == expected


@pytest.mark.parametrize(("effort", "words"), [("high", "Absolute maximum"), ("max", "Beyond maximum")])
def test_a_high_effort_comes_before_the_system_message(render, effort, words):
    prompt = render(CHAT, reasoning_effort=effort)
    assert prompt.startswith(f"{BOS}Reasoning Effort: {words}") and f".\n\nBe brief.{USER}" in prompt


def test_tools_keep_earlier_reasoning_and_results_follow_the_order_of_their_calls(render):
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in ("edit", "look")]
    messages = [*CHAT[:2], calling(CALLS, reasoning_content=THOUGHT), *results, CHAT[3]]
    system, turns = render(messages, tools=CHAT_TOOLS, thinking=True).split(USER, 1)
    schemas = "\n".join(json.dumps(each["function"], ensure_ascii=False) for each in CHAT_TOOLS)
    assert system.startswith(f"{BOS}Be brief.\n\n## Tools\n\nYou have access")
    assert f"### Available Tool Schemas\n\n{schemas}\n\nYou MUST" in system
    assert system.endswith("to invoke tool calls.\n")
    assert turns == (
        f"One?{ASSISTANT}<think>{THOUGHT}</think>{WRITTEN_CALLS}{EOS}{USER}"
        f"<tool_result>LOOK</tool_result>\n\n<tool_result>EDIT</tool_result>\n\nTwo?{ASSISTANT}<think>"
    )


def test_a_call_without_arguments_has_an_empty_line(render):
    assert '<｜DSML｜invoke name="look">\n\n</｜DSML｜invoke>' in render([CHAT[1], calling([("look", {})])])


def test_a_late_system_message_is_refused_so_that_it_gets_moved(render):
    assert "no message of the role system at index 1" in render([CHAT[1], CHAT[0]])


def test_a_models_own_template_comes_first(render, folder):
    (folder / "chat_template.jinja").write_text("own")
    assert render(CHAT) == "own"


@pytest.mark.parametrize("thinks", [False, True])
def test_reasoning_and_calls_are_read_back(grammar_probe, render, folder, thinks):
    request = {"folder": str(folder), "end": EOS, "prompt": render(CHAT, thinking=thinks)}
    thought = f"{THOUGHT}</think>" if thinks else ""
    read = grammar_probe(**request, tools=CHAT_TOOLS, reply=f"{thought}On it.{WRITTEN_CALLS}")
    assert (read["reasoning"], read["content"], read["notes"]) == (THOUGHT if thinks else "", "On it.", "")
    assert list(zip(read["names"], map(json.loads, read["arguments"]), strict=True)) == CALLS

    texts = [thought + WRITTEN_CALLS, thought + WRITTEN_CALLS.replace("12", "120")]
    good, bad = grammar_probe(**request, tools=CHAT_TOOLS, required=True, parallel=True, texts=texts)[
        "allowed"
    ]
    assert (good["names"], bad) == (["look", "edit"], None)
