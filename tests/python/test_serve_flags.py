"""The flags and the metrics that users know from other servers."""

import json
import os

import openai
import pytest
from served import Server
from tiny_models import copy_model

TEXT = "/v1/completions"
HI = [{"role": "user", "content": "hi"}]
LONG = {"prompt": list(range(50)), "max_tokens": 60, "temperature": 0, "ignore_eos": True}


def test_vllms_command_line(forerun, tiny, tmp_path):
    (tmp_path / "chat.jinja").write_bytes(b"\xef\xbb\xbfQ: {{ messages[0].content }}\r\nA:\r\n")
    config = {
        "method": "draft_model",
        "model": str(tiny),
        "num_speculative_tokens": 2,
        "draft_tensor_parallel_size": 1,
    }
    flags = ["--speculative-config", json.dumps(config), "--max-num-seqs", 3, "--gpu-memory-utilization", 0.5]
    flags += ["--served-model-name", "a", "b", "--chat-template", tmp_path / "chat.jinja"]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--no-enable-prefix-caching"]
    with Server(forerun, tiny, *flags, key="k", env=os.environ | {"VLLM_API_KEY": "k"}) as server:
        assert "batch: 3" in server.log() and "draft_tensor_parallel_size is ignored" in server.log()
        assert "model: weights" in server.log() and "drafter: weights" in server.log()
        assert server.call("/metrics", headers={}).status == 401
        assert [model.id for model in server.openai().models.list()] == ["a", "b"]
        answer = server.post(TEXT, LONG | {"model": "b"})
        counts = answer["speculation"]
        assert answer["model"] == "b" and 0 < counts["accepted"] <= counts["drafted"] <= 2 * counts["rounds"]
        assert server.post(TEXT, LONG)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert server.post("/detokenize", server.post("/tokenize", {"messages": HI}))["prompt"] == "Q: hi\nA:"
        with pytest.raises(openai.NotFoundError, match="ask for a"):
            server.openai().chat.completions.create(model="c", messages=HI)


def test_md_and_ngram_choose_the_drafter(forerun, tiny):
    for flags, drafter in [
        (["-md", tiny], "model+lookup"),
        (["--speculative-config", '{"method": "ngram"}'], "lookup"),
    ]:
        with Server(forerun, tiny, *flags) as server:
            assert server.openai().models.list().data[0].drafter == drafter


def test_the_memory_share_bounds_the_cache(forerun, tiny, tmp_path):
    model = copy_model(tiny, tmp_path, max_position_embeddings=1 << 24)
    assert "--max-model-len" in forerun.refusal(
        "serve", model, "--port", 0, "--gpu-memory-utilization", 0.001, "--max-model-len", 1 << 24
    )


def test_bad_flags_are_refused_before_the_model_loads(forerun, tiny):
    with Server(forerun, tiny) as server:
        for flags, words in [
            (["--port", server.port], "change --host or --port"),
            (["--port", 70_000], "--port"),
            (["--gpu-memory-utilization", 90], "at most 1"),
            (["--idle-timeout", 0], "--idle-timeout"),
            (["--api-key", ""], "empty"),
            (["--chat-template", "/no/such.jinja"], "/no/such.jinja"),
            (["--speculative-config", "{"], "--speculative-config"),
            (["--speculative-config", '{"method": "eagle3"}'], "model is missing"),
        ]:
            assert words in forerun.refusal("serve", "/no/model", *flags)


def test_metrics_add_up_to_what_the_answers_say(forerun, tiny):
    with Server(forerun, tiny, "--draft", "self", "--draft-tokens", 5) as server:
        answers = [
            server.post(TEXT, LONG),
            server.post(TEXT, LONG | {"stop_token_ids": list(range(0, 256, 9))}),
        ]
        metrics = server.wait_for_rest()

    def total(part, name):
        return sum(answer[part][name] for answer in answers)

    assert metrics["spec_decode_num_accepted_tokens_total"] == total("speculation", "accepted") > 0
    assert metrics["spec_decode_num_draft_tokens_total"] == total("speculation", "drafted")
    assert metrics["spec_decode_num_drafts_total"] == sum(
        each["speculation"]["drafted_by_depth"][0] for each in answers
    )
    assert metrics['spec_decode_num_accepted_tokens_per_pos_total{position="0"}'] == sum(
        each["speculation"]["accepted_by_depth"][0] for each in answers
    )
    assert (
        metrics["generation_tokens_total"]
        == metrics["request_generation_tokens_sum"]
        == total("usage", "completion_tokens")
    )
    assert (
        metrics["prompt_tokens_total"],
        metrics["prefix_cache_queries_total"],
        metrics["prefix_cache_hits_total"],
    ) == (100, 100, 48)
    assert [
        metrics[f'request_success_total{{finished_reason="{why}"}}'] for why in ("stop", "length", "abort")
    ] == [1, 1, 0]
    assert metrics["inter_token_latency_seconds_count"] == total("speculation", "rounds") - 2
    for name in (
        "time_to_first_token",
        "e2e_request_latency",
        "request_queue_time",
        "request_prefill_time",
        "request_decode_time",
    ):
        assert metrics[f"{name}_seconds_count"] == metrics[f'{name}_seconds_bucket{{le="+Inf"}}'] == 2
    assert 0 < metrics["time_to_first_token_seconds_sum"] < metrics["e2e_request_latency_seconds_sum"]


def test_bench_drives_it(forerun, parrot):
    with Server(forerun, parrot, key="k", env=os.environ | {"FORERUN_API_KEY": "k"}) as server:
        flags = [
            "--concurrency",
            3,
            "--requests",
            3,
            "--turns",
            2,
            "--max-tokens",
            9,
            "--extra-body",
            '{"ignore_eos": true}',
        ]
        result = forerun("bench", "--url", server.url, "--api-key", "k", *flags, "--json")
        assert result.returncode == 0, result.stderr
        assert server.metrics()["generation_tokens_total"] == 3 * 2 * 9
