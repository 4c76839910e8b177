"""`forerun bench --url`, against a mock server."""

import json
import resource
import socket
import threading
from xml.etree import ElementTree

import pytest
from mock_openai import DONE, MockOpenAi, Reply, delta, event, usage, usual_answer

FINISH = event(choices=[{"delta": {}, "finish_reason": "stop"}])


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


@pytest.fixture
def server():
    with MockOpenAi() as mock:
        yield mock


@pytest.fixture
def bench(forerun, server):
    """Gives the results of a run, with these lines as its prompts if there are any."""

    def run(*flags, lines=(), status=0):
        prompts = ["--prompts", "-"] if lines else []
        stdin = "".join(json.dumps(line) + "\n" for line in lines).encode()
        result = forerun("bench", "--url", server.url, *flags, *prompts, "--json", stdin=stdin)
        assert result.returncode == status, result.stderr
        return json.loads(result.stdout)["results"]

    return run


def test_defaults(bench, server):
    (result,) = bench()
    assert (result["requests"], result["failures"], result["output_tokens"]) == (4, 0, 28)
    assert result["tokens_per_second"] == pytest.approx(28 / result["seconds"])
    assert result["requests_per_second"] == pytest.approx(4 / result["seconds"])
    assert result["cached_share"] is None
    first, second, third, _ = server.posts
    assert (first.path, first.authorization) == ("/v1/chat/completions", None)
    assert first.body == third.body != second.body
    assert "refrigerator" in first.body.pop("messages")[0]["content"]
    sampling = {"temperature": 0, "top_p": 1, "max_tokens": 128, "seed": 0}
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    assert first.body == {"model": "first <&>", **sampling, **streaming}


def test_a_line_outranks_the_flags_and_the_extra_body_outranks_both(bench, server):
    line = {"prompt": [1, 2], "top_k": 3, "top_p": 0.5, "max_completion_tokens": 9, "model": "other"}
    flags = ["--temperature", 0.7, "--top-k", 5, "--min-p", 0.1, "--requests", 1]
    extra = json.dumps({"top_p": 0.9, "seed": None, "ignore_eos": True})
    bench("mine", *flags, "--extra-body", extra, lines=[line | {"stream": False, "category": "a"}])
    (post,) = server.posts
    assert post.path == "/v1/completions"
    assert post.body.pop("stream") and post.body.pop("stream_options")
    changes = {"model": "mine", "temperature": 0.7, "min_p": 0.1, "top_p": 0.9, "ignore_eos": True}
    assert post.body == line | changes


def test_api_key(bench, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "variable")
    bench("--requests", 1)
    bench("--requests", 1, "--api-key", "flag")
    assert [post.authorization for post in server.posts] == ["Bearer variable", "Bearer flag"]


def test_conversations_hold_the_answers(bench, server):
    lines = [{"turns": ["one", "two"]}, {"prompt": "Once"}, {"turns": ["unused"]}]
    (result,) = bench("--turns", 12, "--requests", 2, "--max-prompts", 2, lines=lines)
    assert result["requests"] == 24
    messages = server.posts[11].body["messages"]
    assert messages[1::2] == [{"role": "assistant", "content": "Très bien"}] * 11
    questions = [message["content"] for message in messages[::2]]
    assert questions[:2] == ["one", "two"] and len(set(questions)) > 5
    assert server.posts[13].body["prompt"] == f"OnceTrès bien\n\n{questions[2]}\n\n"


def test_500_clients_run_together_and_keep_their_connections(bench, server):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    together = threading.Barrier(500, timeout=60)

    def answer(post):
        together.wait()
        return usual_answer(post)

    server.answer = answer
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))  # the usual limit, which the command inherits
    try:
        (result,) = bench("--concurrency", 500, "--requests", 1000)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert result["requests"] == 1000
    assert len({post.port for post in server.posts}) == 500


def test_servers_take_turns(bench, server):
    with MockOpenAi() as other:
        other.models = ["another"]
        results = bench("--url", other.url + "/v1/", "--concurrency", "1,2", "--requests", 2)
    order = [(result["concurrency"], result["url"]) for result in results]
    assert order == [(level, mock.url) for level in (1, 2) for mock in (server, other)]
    posts = sorted(server.posts + other.posts, key=lambda post: post.time)
    assert [post.body["model"] for post in posts] == (["first <&>"] * 2 + ["another"] * 2) * 2


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("size", [1, 1000])
def test_events_may_be_split_anywhere(bench, server, newline, size):
    two_lines = b'id: 1\ndata:{"choices":\n: comment\ndata: [{"delta": {"content": "b"}}]}\n\n'
    counts = usage(9, prompt_tokens_details={"cached_tokens": 5})
    stream = b"\xef\xbb\xbf" + delta(content="é") + b": ping\n\n" + two_lines + counts + DONE
    stream = stream.replace(b"\n", newline)
    server.answer = lambda post: Reply([stream[i : i + size] for i in range(0, len(stream), size)])
    (result,) = bench("--requests", 1, "--turns", 2)
    assert (result["output_tokens"], result["cached_share"]) == (18, 0.25)
    assert server.posts[1].body["messages"][1]["content"] == "éb"


@pytest.mark.parametrize(
    "output",
    [{"content": "a"}, {"reasoning_content": "a"}, {"reasoning": "a"}, {"tool_calls": [{"index": 0}]}],
)
def test_the_first_token_is_the_first_output(bench, server, output):
    nothing = delta(role="assistant", content="", reasoning_content="", tool_calls=[])
    server.answer = lambda post: Reply([nothing, 0.03, delta(**output), FINISH, usage(1)])
    (result,) = bench("--requests", 1)
    assert result["first_token_seconds"]["p50"] >= 0.03
    assert result["per_token_seconds"] is result["chunk_gap_seconds"] is None


def test_a_chunk_may_hold_several_tokens(bench, server):
    chunk = delta(content="a")
    server.answer = lambda post: Reply([chunk, 0.01 * len(server.posts), chunk, usage(5), DONE])
    (result,) = bench("--requests", 3)
    gaps = result["chunk_gap_seconds"]
    assert gaps["p50"] <= gaps["p90"] <= gaps["p99"]
    assert result["per_token_seconds"] == pytest.approx({name: gap / 4 for name, gap in gaps.items()})


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (Reply([b'{"error": {"message": "too long"}}'], 400), "status 400: too long"),
        (Reply([b'{"detail": "no"}'], 401), "status 401: no (check --api-key"),
        (Reply([b"Bad\ngateway \xff"], 502), "status 502: Bad gateway"),
        (Reply([delta(content="a"), event(error={"message": "no room"}), DONE]), "an error event: no room"),
        (Reply([b"event: error\ndata: no room\n\n"]), "an error event: no room"),
        (Reply([delta(content="a")], cut=True), "the stream was cut"),
        (Reply([delta(content="a"), usage(1)]), "the stream was cut"),
        (Reply([delta(content="a"), FINISH, DONE]), "the stream has no usage"),
        (Reply([b"data: {\n\n"]), "an event is not valid JSON"),
        (Reply([b'{"choices": []}']), "no server-sent events"),
    ],
)
def test_a_failure_ends_only_its_conversation(bench, server, reply, cause):
    server.answer = lambda post: reply if len(server.posts) == 1 else usual_answer(post)
    (result,) = bench("--requests", 2, "--turns", 2, status=1)
    assert (result["requests"], result["failures"], result["output_tokens"]) == (3, 1, 14)
    assert cause in result["first_failure"]


@pytest.mark.parametrize(("levels", "fails"), [("1", False), ("1,2", False), ("1", True)])
def test_table_and_plot(forerun, server, tmp_path, levels, fails):
    if fails:
        server.answer = lambda post: Reply([b"busy"], 503)
    plot = tmp_path / "load.svg"
    result = forerun("bench", "--url", server.url + "/", "--concurrency", levels, "--plot", plot)
    assert result.returncode == fails
    assert ["1", "1", "4", "4" if fails else "0"] in [line.split()[:4] for line in result.stdout.splitlines()]
    assert ("status 503: busy" in result.stdout) == ("status 503: busy" in result.stderr) == fails
    labels = "\n".join(ElementTree.parse(plot).getroot().itertext())
    for label in ("concurrency", "output tokens/s", "p99", f"first <&> at {server.url}"):
        assert label in labels
    assert ("FAILED" in labels) == fails
    assert "nan" not in plot.read_text() and "inf" not in plot.read_text()


def test_an_unreachable_server_is_found_before_any_load(forerun, server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert "start the server" in forerun.refusal("bench", "name", "--url", server.url, "--url", url)
    assert not server.posts


def test_a_server_without_models_needs_a_name(forerun, bench, server):
    server.models = []
    assert "give MODEL" in forerun.refusal("bench", "--url", server.url)
    bench("name")


@pytest.mark.parametrize(
    ("flags", "line", "message"),
    [
        (["--url", "127.0.0.1"], "", "must start with http://"),
        (["--concurrency", "1,0"], "", "--concurrency is 0"),
        (["--concurrency", 8, "--requests", 4], "", "too few"),
        (["--turns", 0], "", "--turns is 0"),
        (["--max-prompts", 0], "", "--max-prompts is 0"),
        (["--temperature", -1], "", "temperature"),
        (["--extra-body", "[]"], "", "must be a JSON object"),
        (["--extra-body", '{"stream": false}'], "", "has stream"),
        (["--api-key", "a\nb"], "", "line break"),
        (["--plot", "missing/load.svg"], "", "a folder that exists"),
        (["--prompts", "-"], "{}", "line 1: a request needs either"),
        (["--prompts", "-"], '{"turns": ["a", 1]}', "a list of strings"),
        (["--prompts", "-", "--turns", 2], '{"prompt": [1]}', "a string, for --turns"),
    ],
)
def test_bad_input_is_refused(forerun, server, flags, line, message):
    assert message in forerun.refusal("bench", "--url", server.url, *flags, stdin=line.encode())
    assert not server.posts


def test_each_mode_refuses_the_flags_of_the_other(forerun, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "variable")
    for flags, message in [
        ([], "MODEL is required"),
        (["name", "--turns", 2], "requires --url"),
        (["--url", server.url, "--draft", "none"], "excludes"),
        (["--url", server.url, "--no-lookup"], "excludes"),
        (["--url", server.url, "--batches", 2], "excludes"),
    ]:
        result = forerun("bench", *flags)
        assert result.returncode == 2 and message in result.stderr
