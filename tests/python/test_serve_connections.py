"""Limits, keys, and clients that are slow, many or gone."""

import json
import signal
import socket
import subprocess
import sys
from pathlib import Path

import anthropic
import openai
import pytest
from served import Server, events_of, read_all, wait_until
from tiny_models import copy_model

TEXT = "/v1/completions"
SHORT = {"prompt": "abc", "max_tokens": 30, "seed": 1, "ignore_eos": True}
ENDLESS = SHORT | {"max_tokens": 10**6}
ABORTED = 'request_success_total{finished_reason="abort"}'


@pytest.fixture(scope="module")
def roomy(tiny, tmp_path_factory):
    """With a context that no test reaches the end of."""
    return copy_model(tiny, tmp_path_factory.mktemp("roomy"), max_position_embeddings=200_000)


def raw_post(body, *headers, version="1.1"):
    data = json.dumps(body)
    return "\r\n".join(
        [f"POST {TEXT} HTTP/{version}", f"Content-Length: {len(data)}", *headers, "", data]
    ).encode()


@pytest.mark.parametrize("stream", [False, True])
def test_a_closed_connection_frees_its_request_within_two_rounds(forerun, roomy, stream):
    with Server(forerun, roomy, "--max-batch", 8, "--prefill-chunk", 64) as server:

        def hang_up(connection, aborted):
            connection.close()
            server.wait_for(**{ABORTED: aborted})
            return server.metrics()["forerun:rounds_total"]

        decoding = server.send(TEXT, ENDLESS | {"n": 8, "stream": stream})
        wait_until(lambda: server.metrics()["generation_tokens_total"] > 100)
        queued = server.send(TEXT, ENDLESS | {"stream": stream})
        server.wait_for(num_requests_waiting=1)
        hang_up(queued, 1)
        server.wait_for(num_requests_running=8, num_requests_waiting=0)
        rounds = hang_up(decoding, 9)
        assert server.wait_for_rest()["forerun:rounds_total"] <= rounds + 2

        tokens = server.metrics()["generation_tokens_total"]
        reading = server.send(TEXT, ENDLESS | {"prompt": [5] * 190_000, "stream": stream})
        server.wait_for(num_requests_running=1)
        rounds = hang_up(reading, 10)
        metrics = server.wait_for_rest()
        assert metrics["forerun:rounds_total"] <= rounds + 2 and metrics["generation_tokens_total"] == tokens


@pytest.mark.parametrize("idle", [2, pytest.param(600, marks=pytest.mark.full_size, id="until-64-MiB")])
def test_a_reader_that_never_reads_stalls_nobody_and_is_dropped(forerun, roomy, idle):
    with Server(forerun, roomy, "--idle-timeout", idle) as server, socket.socket() as stuck:
        expected = server.post(TEXT, SHORT)["choices"]
        stuck.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stuck.connect(("127.0.0.1", server.port))
        stuck.sendall(
            raw_post(ENDLESS | {"stream": True, "n": 16, "logprobs": 20, "return_tokens_as_token_ids": True})
        )

        def is_dropped():
            assert server.post(TEXT, SHORT)["choices"] == expected
            return server.metrics()[ABORTED] == 16

        wait_until(is_dropped)
        server.wait_for_rest()


def test_a_full_queue_gets_429_and_a_waiting_stream_gets_comments(forerun, roomy):
    with Server(forerun, roomy, "--max-batch", 1, "--max-queue", 1, "--idle-timeout", 1.5) as server:
        running = server.send(TEXT, ENDLESS)
        server.wait_for(num_requests_running=1)
        waiting = server.send(TEXT, SHORT | {"stream": True}).getresponse()
        assert waiting.readline() == b": keep-alive\n"
        with pytest.raises(openai.RateLimitError):
            server.openai().completions.create(model="any", prompt="a")
        with pytest.raises(anthropic.RateLimitError) as refused:
            server.anthropic().messages.create(
                model="any", max_tokens=1, messages=[{"role": "user", "content": "a"}]
            )
        assert refused.value.body["error"]["type"] == "rate_limit_error"
        running.close()
        assert events_of(waiting.read().decode())[-1] == "[DONE]"
        assert "--max-queue" in server.refusal(TEXT, SHORT | {"n": 3})["message"]


@pytest.mark.parametrize(
    ("route", "body", "event"),
    [
        ("/v1/messages", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}, "ping"),
        ("/v1/responses", {"input": "a", "max_output_tokens": 1, "ignore_eos": True}, "response.in_progress"),
    ],
)
def test_a_waiting_stream_gets_its_apis_own_keep_alive(forerun, roomy, route, body, event):
    with Server(forerun, roomy, "--max-batch", 1, "--idle-timeout", 1.5) as server:
        running = server.send(TEXT, ENDLESS)
        server.wait_for(num_requests_running=1)
        waiting = server.send(route, body | {"stream": True}).getresponse()
        text = ""
        while text.count(f"event: {event}\n") < 3:
            text += (line := waiting.readline().decode())
            assert line and not line.startswith(":")
        running.close()
        events = events_of(text + waiting.read().decode())
        assert events[-1]["type"] in ("message_stop", "response.incomplete")
        assert [each.get("sequence_number", i) for i, each in enumerate(events)] == list(range(len(events)))


def test_a_long_prefill_gets_comments(forerun, roomy):
    with Server(forerun, roomy, "--idle-timeout", 1.5) as server:
        reading = server.send(TEXT, SHORT | {"prompt": [5] * 190_000, "stream": True})
        assert reading.getresponse().readline() == b": keep-alive\n"
        assert server.metrics()["num_requests_running"] == 1
        reading.close()


def test_http_as_clients_speak_it(forerun, tiny):
    with Server(forerun, tiny, "--max-body-bytes", 1000, "--idle-timeout", 1) as server:

        def exchange(*pieces):
            with server.socket() as connection:
                for piece in pieces:
                    connection.sendall(piece)
                return read_all(connection).decode()

        def refusal(*pieces):
            head, body = exchange(*pieces).split("\r\n\r\n")
            return int(head.split()[1]), json.loads(body)["error"]["message"]

        text = json.dumps(server.post(TEXT, SHORT)["choices"][0]["text"], ensure_ascii=False)
        last = raw_post(SHORT, "Connection: close")
        assert exchange(raw_post(SHORT) + b"GET /health?x=1 HTTP/1.1\r\n\r\n" + last).count(text) == 2
        assert text in exchange(*(bytes([byte]) for byte in last))
        assert exchange(raw_post(SHORT | {"stream": True}, version="1.0")).endswith("}\n\ndata: [DONE]\n\n")
        assert exchange(b"HEAD /health HTTP/1.0\r\n\r\n").endswith("\r\n\r\n")
        data = b"\xef\xbb\xbf" + json.dumps(SHORT).encode()
        chunked = b"POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\nConnection: close\r\n\r\n"
        assert text in exchange(chunked, b"%x\r\n%s\r\n0\r\n\r\n" % (len(data), data))
        with server.socket() as connection:
            head, body = raw_post(SHORT, "Expect: 100-continue", "Connection: close").split(b"\r\n\r\n")
            connection.sendall(head + b"\r\n\r\n")
            assert connection.recv(99) == b"HTTP/1.1 100 Continue\r\n\r\n"
            connection.sendall(body)
            assert text in read_all(connection).decode()

        assert exchange() == ""
        assert refusal(last[:-5])[0] == refusal(last[:10])[0] == 408
        assert refusal(b"POST /v1/completions HTTP/1.1\r\nContent-Length: 1001\r\n\r\n")[0] == 413
        assert refusal(chunked, b"400\r\n" + b" " * 1024)[0] == 413
        assert refusal(b"GET / HTTP/1.1\r\nX: " + b"a" * 70_000)[0] == 431
        assert refusal(b"\x16\x03\x01 this is TLS\r\n\r\n")[0] == 400
        assert server.refusal("/v1/messages", {"system": "a" * 5_000_000}, 413)["type"] == "request_too_large"
        assert "/v1/chat/completions" in server.refusal("/v1/moderations", {}, 404)["message"]
        assert "POST" in server.refusal(TEXT, None, 405)["message"]


def test_a_key_guards_all_but_health_and_the_page(forerun, tiny):
    with Server(
        forerun, tiny, "--api-key", "one", "two", "--allowed-origins", '["http://a.test"]', key="two"
    ) as server:
        for headers in (
            {},
            {"Authorization": "Bearer tw"},
            {"Authorization": "Bearer twotwo"},
            {"x-api-key": ""},
        ):
            for path in (
                "/metrics",
                "/v1/models",
                "/v1/models/a",
                "/models",
                "/nothing",
                "//",
                "/health/../metrics",
            ):
                assert server.call(path, headers=headers).status == 401
            for path in (
                TEXT,
                "/v1/chat/completions",
                "/v1/responses",
                "/v1/messages",
                "/v1/messages/count_tokens",
                "/tokenize",
                "/detokenize",
            ):
                assert server.call(path, SHORT, headers).status == 401
            assert (
                server.call("/health", headers=headers).status
                == server.call("/", headers=headers).status
                == 200
            )
        assert server.call("/metrics", headers={"x-api-key": "one"}).status == 200
        assert server.openai().models.list().data and server.anthropic().models.list().data
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            server.anthropic().with_options(api_key="three").models.list()
        for origin, status in (("http://b.test", 403), (server.url, 200), ("app://editor", 200)):
            assert server.call(TEXT, SHORT, {"x-api-key": "one", "Origin": origin}).status == status
        for origin, status in (("http://a.test", 200), ("http://b.test", 403)):
            reply = server.call(
                TEXT,
                method="OPTIONS",
                headers={"Origin": origin, "Access-Control-Request-Headers": "authorization"},
            )
            assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (
                status,
                origin if status == 200 else None,
            )


def test_sigterm_drains(forerun, roomy):
    with Server(forerun, roomy, "--max-batch", 1) as server, server.socket() as idle:
        expected = server.post(TEXT, SHORT)["choices"]
        running = server.send(TEXT, ENDLESS)
        server.wait_for(num_requests_running=1)
        queued = server.send(TEXT, SHORT)
        server.wait_for(num_requests_waiting=1)
        server.process.terminate()
        assert idle.recv(1) == b""
        with pytest.raises(ConnectionRefusedError):
            server.socket()
        running.close()
        assert json.load(queued.getresponse())["choices"] == expected
        assert server.process.wait(120) == 0


def test_a_second_signal_does_not_wait(forerun, roomy):
    server = Server(forerun, roomy)
    running = server.send(TEXT, ENDLESS)
    server.wait_for(num_requests_running=1)
    server.process.send_signal(signal.SIGINT)
    wait_until(lambda: "second signal" in server.log())
    server.process.terminate()
    assert server.process.wait(120) == -signal.SIGTERM
    running.close()


def test_500_streams_are_open_at_once(forerun, roomy):
    with Server(forerun, roomy, "--max-batch", 32) as server:
        expected = server.post(TEXT, SHORT)["choices"][0]["text"]
        blocker = server.send(TEXT, ENDLESS | {"n": 32})
        server.wait_for(num_requests_running=32)
        streams = [server.send(TEXT, SHORT | {"stream": True}).getresponse() for _ in range(500)]
        server.wait_for(num_requests_waiting=500)
        blocker.close()
        for stream in streams:
            assert (
                "".join(chunk["choices"][0]["text"] for chunk in events_of(stream.read().decode())[:-1])
                == expected
            )
            stream.close()
        server.wait_for_rest()


def test_a_short_soak(forerun, tiny):
    script = Path(__file__).parents[2] / "scripts/soak.py"
    flags = ["--draft", "self", "--max-model-len", "256", "--kv-cache-tokens", "512", "--threads", "1"]
    command = [sys.executable, script, "--seconds", "4", "--no-memory-check", forerun.path, tiny, *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stdout + result.stderr
