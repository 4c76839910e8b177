"""The request side of images: links, other media, large bodies and malformed parts."""

import base64
import json
import os
import random
import socket
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from served import Server, read_all, wait_until
from tiny_models import load_tokenizer
from vision_models import file_of, picture, save_vision_model, turn, url_of

TEXT, CHAT, MESSAGES, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses"
PHOTO = file_of(picture(1))
SHORT = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}


class Photos(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, dict(self.headers)))
        if self.path == "/silent":
            self.server.waiting.append(self.connection)
            self.rfile.read()  # until the client hangs up
            self.server.hang_ups.append(self.path)
            return
        target = self.path.removeprefix("/to?") if self.path.startswith(("/to?", "/loop")) else None
        self.send_response(302 if target else 404 if self.path == "/missing" else 200)
        self.send_header("Set-Cookie", "a=b")
        if target:
            self.send_header("Location", target)
        if self.path == "/cut":
            self.send_header("Content-Length", len(PHOTO) + 1)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(PHOTO)
            while self.path == "/endless":
                self.wfile.write(bytes(1 << 20))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Photos) as running:
        running.seen, running.waiting, running.hang_ups = [], [], []
        running.name = f"127.0.0.1:{running.server_port}"
        running.url = f"http://{running.name}"
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield running
        running.shutdown()


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smolvlm")
    save_vision_model(folder, "smolvlm")
    return folder


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    (folder / "a photo.png").write_bytes(PHOTO)
    return folder


@pytest.fixture(scope="module")
def server(forerun, smolvlm, host, media):
    """`localhost` is the same mock, as a second allowed host."""
    flags = ["--allowed-media-domains", host.name, f"localhost:{host.server_port}"]
    flags += ["--allowed-local-media-path", media, "--api-key", "secret"]
    env = os.environ | {"HF_TOKEN": "secret", "no_proxy": "*"}
    with Server(forerun, smolvlm, *flags, key="secret", env=env) as running:
        yield running


def user(*parts):
    return {"role": "user", "content": list(parts)}


def linking(url):
    return user({"type": "image_url", "image_url": {"url": url}})


def bodies_with(url):
    return {
        CHAT: {"messages": [linking(url)]},
        RESPONSES: {"input": [user({"type": "input_image", "image_url": url})]},
        MESSAGES: {"messages": [user({"type": "image", "source": {"type": "url", "url": url}})]},
        TEXT: {"prompt": "user:<image><end>\nassistant:", "images": [url]},
    }


def text_of(reply):
    if "choices" in reply:
        choice = reply["choices"][0]
        return choice["text"] if "text" in choice else choice["message"]["content"]
    return reply.get("output", [reply])[0]["content"][0]["text"]


def prompt_of(server, messages):
    return server.post("/detokenize", server.post("/tokenize", {"messages": messages}))["prompt"]


def test_every_api_reads_allowed_links_and_sends_no_credentials(server, host, media):
    expected, other = (
        text_of(server.post(CHAT, {"messages": [turn(image)]} | SHORT)) for image in (PHOTO, picture(2))
    )
    assert expected != other
    for url in (f"{host.url}/to?/photo", (media / "a photo.png").as_uri()):
        for route, body in bodies_with(url).items():
            assert text_of(server.post(route, body | SHORT)) == expected
    assert {name for _, headers in host.seen for name in headers} == {"Host", "User-Agent", "Accept"}
    several = {"prompt": ["<image>"] * 2, "images": [f"{host.url}/photo"]}
    assert "one prompt" in server.refusal(TEXT, several)["message"]


def test_a_failed_link_is_an_error_in_the_newest_message_and_a_note_before(server, host, media):
    for url, words in [
        (f"{host.url}/missing", "status 404"),
        (f"{host.url}/cut", "download from"),
        (f"{host.url}/endless", "over 67108864 bytes"),
        (f"{host.url}/loop", "redirects over 5 times"),
        (f"{host.url}/to?http://localhost:{host.server_port}/unreached", "redirects away"),
        (f"{host.url}/to?{(media / 'a photo.png').as_uri()}", "redirects away"),
        (f"http://me:word@{host.name}/unreached", "a user name"),
        (f"ftp://{host.name}/unreached", "http, https or file URL"),
        (url_of(f"{host.url}/unreached".encode()), "a link in base64"),
        ((media / "missing.png").as_uri(), "no regular file"),
    ]:
        message = server.refusal(CHAT, {"messages": [linking(url)]})["message"]
        assert message.startswith("image 1 of the last user message: ") and words in message
        assert words in prompt_of(server, [linking(url), turn("Yes.", role="assistant"), turn("And?")])
    assert "/unreached" not in dict(host.seen)


def test_no_link_is_read_unless_a_flag_allows_it(forerun, smolvlm, host, media):
    bodies = [
        {"messages": [linking(url)]} | SHORT for url in (f"{host.url}/flag", f"file://{media}/a photo.png")
    ]
    web, file = forerun.answers(smolvlm, bodies)
    assert "--allowed-media-domains" in str(web["error"]) and "/flag" not in dict(host.seen)
    assert "--allowed-local-media-path" in str(file["error"])
    flags = ["--allowed-media-domains", host.name, "--allowed-local-media-path", media]
    web, file = forerun.answers(smolvlm, bodies, *flags)
    assert web["token_ids"] == file["token_ids"]
    for flag, value, words in [
        ("--allowed-media-domains", "*", "exact hosts"),
        ("--allowed-media-domains", host.url, "exact hosts"),
        ("--allowed-local-media-path", media / "a photo.png", "must be a folder"),
    ]:
        assert words in forerun.refusal("serve", smolvlm, "--port", 0, flag, value)


def test_a_silent_host_holds_up_no_other_request(server, host):
    """Each kind of request comes often enough to fill a pool of four workers."""
    silent, grammar = bodies_with(f"{host.url}/silent"), {"guided_regex": "a+", "max_tokens": 2}
    kinds = [
        (TEXT, silent[TEXT]),
        (CHAT, silent[CHAT] | grammar),
        (f"{MESSAGES}/count_tokens", silent[MESSAGES]),
    ]
    waiting = [server.send(*kind) for kind in kinds * 4]
    wait_until(lambda: len(host.waiting) == 12)
    server.post(CHAT, {"messages": [turn(PHOTO)]} | grammar)
    server.post(CHAT, {"messages": [linking(f"{host.url}/photo")]} | SHORT)
    assert not host.hang_ups
    for connection in waiting:
        connection.close()
    wait_until(lambda: len(host.hang_ups) >= 8, seconds=10)  # counting tokens cannot be cancelled
    for connection in host.waiting:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


def test_a_computer_call_and_its_screenshot_are_a_tool_call_and_its_result(server):
    action, url = {"type": "click", "button": "left", "x": 1, "y": 2}, url_of(PHOTO)
    as_computer = [
        {"type": "computer_call", "id": "i", "call_id": "c", "action": action, "pending_safety_checks": []},
        {
            "type": "computer_call_output",
            "call_id": "c",
            "output": {"type": "computer_screenshot", "image_url": url},
        },
    ]
    as_function = [
        {
            "type": "function_call",
            "call_id": "c",
            "name": "computer",
            "arguments": json.dumps({"action": action}),
        },
        {
            "type": "function_call_output",
            "call_id": "c",
            "output": [{"type": "input_image", "image_url": url}],
        },
    ]
    ours, expected = (
        server.post(RESPONSES, {"input": [user("Click."), *items]} | SHORT)
        for items in (as_computer, as_function)
    )
    assert ours["usage"]["input_tokens"] == expected["usage"]["input_tokens"] > 7 * 9
    assert text_of(ours) == text_of(expected)


def test_audio_and_video_become_notes_in_every_api(forerun, smolvlm, host):
    data, url = base64.b64encode(b"RIFF sound").decode(), f"{host.url}/unreached"
    parts = [
        ("audio", {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}),
        ("audio", {"type": "audio_url", "audio_url": {"url": url}}),
        ("audio", {"type": "audio", "source": {"type": "base64", "data": data}}),
        ("video", {"type": "video_url", "video_url": {"url": f"data:video/mp4;base64,{data}"}}),
        ("video", {"type": "input_video", "video_url": url}),
        ("video", {"type": "video", "source": {"type": "url", "url": url}}),
    ]
    flags = [
        "--chat-template",
        "{{ raise_exception(messages | tojson) }}",
        "--allowed-media-domains",
        host.name,
    ]
    with Server(forerun, smolvlm, *flags) as telling:
        for route, key in [(CHAT, "messages"), (RESPONSES, "input"), (MESSAGES, "messages")]:
            for kind, part in parts:
                seen = telling.refusal(route, {key: [user(part)]} | SHORT)["message"]
                assert f"[{kind} " in seen and "left out: this model reads only text" in seen
                assert data not in seen
        wait_until(lambda: "audio is replaced" in telling.log() and "video is replaced" in telling.log())
    assert "/unreached" not in dict(host.seen)


def test_random_image_parts_are_read_or_refused_and_never_fail_a_later_turn(forerun, smolvlm):
    rng, good = random.Random(1), url_of(picture(1, 4, 4))
    types = [
        "image",
        "image_url",
        "input_image",
        "image_file",
        "computer_screenshot",
        "video",
        "base64",
        "url",
    ]
    keys = ["source", "image_url", "image", "url", "data", "file_id", "type"]

    def value(depth):
        if depth > 0 and rng.random() < 0.4:
            return part(depth - 1)
        at = rng.randrange(len(good))
        damaged = (
            good[:at] + rng.choice(["", "=", ",", "\n", "\0", "é", "-", "A"]) + good[at + rng.randrange(3) :]
        )
        return rng.choice(
            [good, good[22:], damaged, damaged, good[:at], "data:", "data:,", "", None, 1, [good]]
        )

    def part(depth=2):
        return {"type": rng.choice(types)} | {key: value(depth) for key in rng.sample(keys, rng.randrange(3))}

    parts, later = [part() for _ in range(300)], [turn("Yes.", role="assistant"), turn("And?")]
    bodies = [{"messages": [user(each), *rest], "max_tokens": 1} for each in parts for rest in ([], later)]
    answers, tokenizer = forerun.answers(smolvlm, bodies), load_tokenizer(smolvlm)
    read = refused = 0
    for newest, earlier in zip(answers[::2], answers[1::2], strict=True):
        assert not earlier.get("error")
        prompt = tokenizer.decode(earlier["prompt_token_ids"], skip_special_tokens=False)
        if newest.get("error"):
            assert "image 1 of the last" in str(newest["error"]) and "[image left out: " in prompt
        refused += bool(newest.get("error"))
        read += "<global-img>" in prompt
    assert read > 5 and refused > 50


@pytest.mark.full_size
def test_a_body_may_hold_a_large_photo(server):
    padded = PHOTO + bytes(25 << 20)  # 33 MiB in base64
    large, small = (server.post(CHAT, {"messages": [turn(file)]} | SHORT) for file in (padded, PHOTO))
    assert text_of(large) == text_of(small)


@pytest.mark.full_size
def test_bodies_that_would_take_much_memory_or_time_are_refused(server):
    assert "line breaks" in server.refusal(CHAT, b"\n" * 1_100_000 + b"x")["message"]
    keys = {f"{'k' * 20_000}{i}": 0 for i in range(850)}
    assert "bytes of keys" in server.refusal(CHAT, keys)["message"]


def test_large_bodies_share_a_budget_that_leaves_room_for_small_ones(forerun, tiny):
    body = json.dumps({"prompt": "a", "max_tokens": 1}).encode().ljust((1 << 19) - 300)
    head = b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n" % len(body)
    assert "twice" in forerun.refusal("serve", tiny, "--port", 0, "--max-queue-mib", 1)
    flags = ["--max-body-bytes", len(body), "--max-queue-mib", 1]
    with Server(forerun, tiny, *flags) as server, ExitStack() as sockets:
        for leaves in (False, True):
            unfinished = sockets.enter_context(server.socket())
            unfinished.sendall(head + body[:1000])
            wait_until(lambda: server.call(TEXT, body).status == 429)
            assert "--max-queue-mib" in server.refusal(TEXT, body, 429)["message"]
            server.post(TEXT, {"prompt": "a", "max_tokens": 1})
            if not leaves:
                unfinished.sendall(body[1000:])
                assert b" 200 " in read_all(unfinished)
            unfinished.close()
            wait_until(lambda: server.call(TEXT, body).status == 200)
