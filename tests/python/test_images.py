"""Images in prompts: against `transformers`, through the caches, and by every way in."""

import base64
import json
import re
import shutil

import pytest
import torch
from command import outputs
from conftest import ROOT
from expert_models import edit_tensors
from hub_models import MODEL_FILES, download
from PIL import Image, ImageDraw, ImageFont
from served import Server
from test_lora import Adapter, weights_of
from test_vision_families import CASES, requests_of
from tiny_models import copy_model, edit_json, load_tokenizer
from vision_models import VisionOracle, file_of, picture, request, save_vision_model, turn, url_of

DAMAGED = file_of(picture(0))[:-300]


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("smolvlm"), "smolvlm")


@pytest.mark.parametrize(
    "settings",
    [{"do_image_splitting": False, "resample": 3}, {"size": {"longest_edge": 40}, "do_normalize": False}],
)
def test_other_settings_of_the_processor_match_transformers(forerun, smolvlm, device, tmp_path, settings):
    folder = copy_model(smolvlm, tmp_path)
    edit_json(folder / "preprocessor_config.json", **settings)
    VisionOracle(folder, "smolvlm").check(
        CASES, forerun.answers(folder, requests_of(folder), "--device", device)
    )


@pytest.mark.full_size
def test_the_real_smolvlm_matches_transformers(forerun, device, tmp_path):
    """In one tile, since all 17 would take `transformers` minutes."""
    files = [*MODEL_FILES, "preprocessor_config.json", "processor_config.json", "chat_template.json"]
    folder = shutil.copytree(download("HuggingFaceTB/SmolVLM-256M-Instruct", files), tmp_path / "model")
    edit_json(folder / "preprocessor_config.json", do_image_splitting=False)
    page = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(page).text((60, 200), "Hello 42", fill="black", font=ImageFont.load_default(96))
    parts = (page, "What does the text say?")
    [answer] = forerun.answers(folder, [request(folder, turn(*parts), temperature=0)], "--device", device)
    assert "Hello" in answer["text"]
    VisionOracle(folder).check([parts], [answer])


def test_short_prompts_with_images_pass_a_long_prompt_beside_a_stream(forerun, smolvlm, tmp_path):
    """Several prompts then compete for the one tile that a round may have."""
    folder = copy_model(smolvlm, tmp_path)
    config = json.loads((folder / "config.json").read_text())
    edit_json(folder / "config.json", text_config=config["text_config"] | {"max_position_embeddings": 8192})
    requests = [
        request(folder, turn("Hi"), max_tokens=200),
        request(folder, turn("long " * 1200, picture(9))),
    ]
    requests += [request(folder, turn(str(seed), picture(seed))) for seed in range(5)]
    alone = forerun.answers(folder, requests, "--max-batch", 1)
    assert outputs(forerun.answers(folder, requests)) == outputs(alone)
    assert not any(answer.get("error") for answer in alone)


def test_an_adapter_changes_the_tower_too(forerun, smolvlm, tmp_path):
    adapter = Adapter(weights_of(smolvlm))
    for module in ("model.vision_model.encoder.layers.0.mlp.fc2", "model.text_model.layers.0.mlp.up_proj"):
        adapter.add(module)
    merged = copy_model(smolvlm, tmp_path)
    shutil.copy(adapter.save_merged(smolvlm, tmp_path / "merged") / "model.safetensors", merged)
    flags = ["--lora", adapter.save(tmp_path / "adapter")]
    answers = forerun.answers(smolvlm, requests_of(smolvlm), *flags)
    VisionOracle(merged, "smolvlm").check(CASES, answers)
    without_tower = forerun.answers(smolvlm, requests_of(smolvlm)[-1:], *flags, "--language-model-only")
    assert outputs(without_tower) == outputs(answers[-1:])


def test_only_the_same_picture_shares_kv(forerun, smolvlm):
    nearly = picture(1)
    nearly.paste((0, 0, 0), (0, 0, 3, 3))
    for lead in ("", "x" * 7, "x" * 8, "x" * 9):  # the first placeholder falls on each side of a block's end
        requests = [request(smolvlm, turn(lead, image, "?")) for image in (picture(1), nearly, picture(1))]
        answers = forerun.answers(smolvlm, requests, "--max-batch", 1)
        assert outputs(answers) == outputs(forerun.answers(smolvlm, requests, "--no-prefix-cache"))
        prompt = answers[0]["prompt_token_ids"]
        first = prompt.index(load_tokenizer(smolvlm).token_to_id("<image>"))
        cached = [answer["stats"]["cached_tokens"] for answer in answers]
        assert cached == [0, (first - 1) // 16 * 16, (len(prompt) - 1) // 16 * 16]
        assert answers[0]["logprobs"] != answers[1]["logprobs"]


def test_a_typed_marker_stays_text_and_a_raw_prompt_needs_one_for_each_image(forerun, smolvlm):
    image = picture(1)
    typed, chat, raw, few, many = forerun.answers(
        smolvlm,
        [
            request(smolvlm, turn("<image>", image)),
            request(smolvlm, turn(image, "?")),
            request(smolvlm)
            | {"messages": None, "prompt": "user:<image>?<end>\nassistant:", "images": [url_of(image)]},
            {"prompt": "<image><image>", "images": [url_of(image)]},
            {"prompt": "none", "images": [url_of(image)]},
        ],
    )
    marker = load_tokenizer(smolvlm).token_to_id("<image>")
    assert typed["prompt_token_ids"].count(marker) == chat["prompt_token_ids"].count(marker) == 7 * 9
    assert (raw["prompt_token_ids"], raw["logprobs"]) == (chat["prompt_token_ids"], chat["logprobs"])
    assert "2 <image> tokens for 1 images" in str(few["error"])
    assert "0 <image> tokens for 1 images" in str(many["error"])


def test_a_bad_image_is_an_error_only_in_the_newest_user_message(forerun, smolvlm):
    said = turn("Yes.", role="assistant")
    link = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "file:///cat.png"}}]}
    newest, linked, crowded, ruined, *others = forerun.answers(
        smolvlm,
        [
            request(smolvlm, turn(picture(1), DAMAGED)),
            request(smolvlm, link),
            request(smolvlm, turn(*[picture(1)] * 20), said, turn("And?")),
            request(smolvlm, turn(*[DAMAGED] * 102), said, turn("And?")),
            request(smolvlm, turn(DAMAGED), said, turn("And?")),
            request(smolvlm, link, said, turn("And?")),
            request(smolvlm, turn("Look."), said, turn(DAMAGED, role="tool")),
        ],
    )
    assert "image 2 of the last user message: " in str(newest["error"])
    assert "does not fetch" in str(linked["error"])
    assert "send fewer images" in str(crowded["error"])
    assert "over 100 damaged images" in str(ruined["error"])
    for answer in others:
        assert "[image left out: " in load_tokenizer(smolvlm).decode(answer["prompt_token_ids"])


def test_a_flag_or_a_missing_file_leaves_the_tower_out(forerun, smolvlm, tmp_path):
    folder = copy_model(smolvlm, tmp_path)
    (folder / "preprocessor_config.json").unlink()
    assert "images are off" in (notes := forerun("run", folder, "--input", "-").stderr)
    assert "has no preprocessor_config.json" in notes
    assert "--image-max-tokens is given" in forerun.refusal("run", folder, "Hi", "--image-max-tokens", 99)
    [answer] = forerun.answers(smolvlm, [request(folder, turn(picture(1)))], "--language-model-only")
    assert "reads only text" in load_tokenizer(folder).decode(answer["prompt_token_ids"])


def test_a_tower_that_does_not_load_leaves_a_text_model(forerun, smolvlm, tmp_path):
    requests = [request(smolvlm, turn("Hi"))]
    stripped = copy_model(smolvlm, tmp_path)
    edit_tensors(stripped, lambda own: {key: each for key, each in own.items() if "vision_model" not in key})
    assert "images are off" in forerun("run", stripped, "--input", "-").stderr
    assert outputs(forerun.answers(stripped, requests)) == outputs(forerun.answers(smolvlm, requests))

    adapter = Adapter(weights_of(smolvlm)).add("model.text_model.layers.0.mlp.up_proj")
    expected = forerun.answers(smolvlm, requests, "--lora", adapter.save(tmp_path / "text"))
    convolution = "model.vision_model.embeddings.patch_embedding.lora_"
    adapter.tensors[convolution + "A.weight"] = torch.ones(4, 3, 8, 8)
    adapter.tensors[convolution + "B.weight"] = torch.ones(40, 4, 1, 1)
    flags = ["--lora", adapter.save(tmp_path / "both")]
    assert "not supported for the convolution" in forerun("run", smolvlm, "--input", "-", *flags).stderr
    assert outputs(forerun.answers(smolvlm, requests, *flags)) == outputs(expected)


@pytest.mark.parametrize(
    "result",
    ["message.content | string", "message.content if message.content is string else message.content[0].text"],
)
def test_a_result_keeps_its_image_in_a_template_that_would_drop_it(forerun, smolvlm, tmp_path, result):
    """Mistral's templates print a result's parts as a list, and Gemma 4's keeps only their text."""
    folder = copy_model(smolvlm, tmp_path)
    (folder / "chat_template.jinja").write_text(
        "{% for message in messages %}{% if message.role == 'tool' %}({{ " + result + " }})"
        "{% elif message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}{% endfor %}"
    )
    chat, raw = forerun.answers(
        folder,
        [
            request(
                folder, turn("Look."), turn("So.", role="assistant"), turn("A", picture(1), "B", role="tool")
            ),
            request(folder)
            | {"messages": None, "prompt": "Look.So.(A<image>B)", "images": [url_of(picture(1))]},
        ],
    )
    assert chat["prompt_token_ids"] == raw["prompt_token_ids"][1:]  # a raw prompt gets a BOS


def test_the_manuals_example(forerun, smolvlm, tmp_path, monkeypatch, capsys):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/images.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    picture(1).save("page.png")
    with Server(forerun, smolvlm) as server:
        exec(example.replace("http://127.0.0.1:8000", server.url), {})
    body = {"messages": [turn(picture(1), "What does it say?")], "max_tokens": 100, "temperature": 0}
    assert capsys.readouterr().out == forerun.answers(smolvlm, [body])[0]["text"] + "\n"


def test_the_command_takes_image_files(forerun, smolvlm, tiny, tmp_path):
    path = tmp_path / "photo.jpg"
    path.write_bytes(file_of(picture(1), "JPEG"))
    body = {"messages": [turn(path.read_bytes(), "Hi")], "max_tokens": 20, "temperature": 0}
    [expected] = forerun.answers(smolvlm, [body])
    assert (
        forerun("run", smolvlm, "--image", path, "Hi", "--max-tokens", 20).stdout == expected["text"] + "\n"
    )
    assert "reads only text" in forerun.refusal("run", tiny, "--image", path, "Hi")


def test_the_three_apis_read_images_from_users_and_from_tools(forerun, smolvlm):
    data = base64.b64encode(file_of(picture(1), "WEBP")).decode()
    url = f"data:image/png;base64,{data}"  # the declared type is wrong
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    settings = {"model": "any", "extra_body": {"temperature": 0, "ignore_eos": True}}
    with Server(forerun, smolvlm) as server:
        part = {"type": "image_url", "image_url": {"url": url}}
        messages = [
            {"role": "user", "content": [part, {"type": "text", "text": "Hi"}]},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": [part]},
        ]
        chat = server.openai().chat.completions.create(messages=messages, max_tokens=20, **settings)
        part = {"type": "input_image", "image_url": url}
        items = [
            {"role": "user", "content": [part, {"type": "input_text", "text": "Hi"}]},
            {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": [part]},
        ]
        response = server.openai().responses.create(input=items, max_output_tokens=20, **settings)
        part = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
        messages = [
            {"role": "user", "content": [part, {"type": "text", "text": "Hi"}]},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [part]}]},
        ]
        message = server.anthropic().messages.create(messages=messages, max_tokens=20, **settings)
        counted = server.anthropic().messages.count_tokens(model="any", messages=messages)
        assert "image 1" in server.refusal("/v1/chat/completions", {"messages": [turn(DAMAGED)]})["message"]
    assert chat.choices[0].message.content == response.output_text == message.content[0].text
    assert chat.usage.prompt_tokens == response.usage.input_tokens == counted.input_tokens > 2 * 7 * 9
