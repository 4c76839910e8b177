"""The flags and the metrics that users know from other servers."""

import contextlib
import http.client
import json
import os
import re
import subprocess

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


def test_a_launch_line_of_llama_server(forerun, tiny, tmp_path):
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbfk\r\n# not a key\r\n\r\n")
    flags = f"{tiny} -c 0.2k -ngl 0 -np 3 -fa -b 2048 -ub 16 -ctk q8_0 -ctv q8_0 -a a,b --temp 0 -n 4"
    flags += f" -s -1 --flash-attn on --repeat-penalty 1.5 --api-key-file {tmp_path / 'keys'}"
    with Server(forerun, "--jinja", "-m", *flags.split(), key="k") as server:
        assert "(cpu, " in server.log() and "context: 200 tokens, batch: 3" in server.log()
        assert [model.id for model in server.openai().models.list()] == ["a", "b"]
        assert server.call("/metrics", headers={"x-api-key": "# not a key"}).status == 401
        request = {"prompt": "abab", "ignore_eos": True}
        explicit = request | {"temperature": 0, "max_tokens": 4, "repetition_penalty": 1.5}
        assert server.post(TEXT, request)["choices"] == server.post(TEXT, explicit)["choices"]


def test_lists_before_the_model_leave_it_alone(forerun, tiny):
    flags = ["--served_model_name", "a", "org/b", "--allowed-origins", '["http://a", "http://[::1]"]']
    flags += ["--allowed-hosts", "one", "two", "--api-key", "k", "k/2", tiny, "--max-model-len=auto"]
    flags += ["--dtype", "auto", "-tp", 1, "--limit-mm-per-prompt.image", 0, "-O3"]
    flags += ["--generation-config", "vllm", "--override-generation-config", '{"max_new_tokens": 2}']
    with Server(forerun, "--trust-remote-code", *flags, key="k/2") as server:
        assert [model.id for model in server.openai().models.list()] == ["a", "org/b"]
        assert server.call("/metrics", headers={"x-api-key": str(tiny)}).status == 401
        for origin in ("http://a", "http://[::1]"):
            assert server.call("/health", headers={"Origin": origin}).status == 200
        assert server.post(TEXT, {"prompt": "a", "ignore_eos": True})["usage"]["completion_tokens"] == 2


def test_a_flag_that_cannot_be_honoured_says_what_to_use(forerun):
    for line, advice in [
        ("m --dtype float32", "use --dtype auto"),
        ("m -q bitsandbytes", "use --quant int4"),
        ("m --kv_cache_dtype=fp8", "use --kv-cache-dtype int8"),
        ("m --lora a --lora b", "runs one adapter"),
        ("m --repeat-last-n 64 --repeat-penalty 1.1", "give -1"),
        ("m --disable-sliding-window", "--max-model-len"),
        ("m --enable-sleep-mode", "stop the server"),
        ("m --sleep-idle-seconds 5", "stop the server"),
        ('m --allowed-methods ["GET"]', "--allowed-origins"),
        ("m --allow-credentials", "--api-key"),
        ("m --response-role bot", "--chat-template"),
        ("m --enable-force-include-usage", "stream_options.include_usage"),
        ("m --enable-request-id-headers", "the id in the response"),
        ("m --kv-transfer-config.kv_role kv_both", "prefix cache"),
        ("m --slot-save-path slots", "prefix cache"),
        ("m --props", "restart"),
        ("m --special", "skip_special_tokens"),
        ("m -ctk q8_0 -ctv f16", "-ctk and -ctv both set --kv-cache-dtype"),
        ("m --speculative-config.method ngram", "one JSON object"),
        ("--api-key one secret", "MODEL is required"),
        ("--api-key one a/secret b/c", "put it before the flags"),
    ]:
        result = forerun("serve", *line.split())
        assert result.returncode == 2 and advice in result.stderr and "secret" not in result.stderr, line


def test_flags_that_change_nothing_are_accepted(forerun, tiny):
    flags = "-sm layer --top-nsigma -1 --kv-cache-dtype float16 --enable-chunked-prefill true --dry-base 1.75"
    flags += ' --allowed-methods ["*"] --response-role assistant --mm-processor-kwargs {} --stream-interval 4'
    flags += " --enable-log-outputs --disable-frontend-multiprocessing --use-v2-block-manager"
    flags += " --no-prefill-assistant --no-mmproj-offload --spec-ngram-size-n 24 --sleep-idle-seconds -1"
    flags += " --repeat-last-n 64 --repeat-penalty 1.0 --cudagraph-capture-sizes 1 2 4"
    request = ["a", "--max-tokens", 8]
    result = forerun("run", *flags.split(), tiny, *request)
    assert result.returncode == 0 and result.stdout == forerun("run", tiny, *request).stdout, result.stderr


def test_counts_beyond_the_limits_are_lowered(forerun, tiny):
    request = ["run", tiny, "a", "--max-tokens", 2]
    for flags, words in [
        (["--max-num-batched-tokens", "128K"], "lowered to 65536"),
        (["--draft-max", 64], "lowered to 63"),
        (["-md", tiny, "--draft", 64], "lowered to 63"),
    ]:
        result = forerun(*request, *flags)
        assert result.returncode == 0 and words in result.stderr, result.stderr


def test_a_number_after_draft_may_name_a_folder(forerun, tiny, tmp_path):
    (tmp_path / "16").symlink_to(tiny)
    request = ["run", tiny, "a", "--max-tokens", 2, "--draft", 16]
    assert "drafter: lookup" in forerun(*request).stderr
    assert "drafter: model" in forerun(*request, cwd=tmp_path).stderr


def test_repeat_last_n_of_0_turns_the_penalties_off(forerun, tiny):
    def answer(*flags):
        return forerun.answers(tiny, [LONG], *flags)[0]["token_ids"]

    penalty = ["--repeat-penalty", 2, "--presence-penalty", 2]
    assert answer("--repeat-last-n", 0, *penalty) == answer() != answer(*penalty)
    assert answer("--repeat-last-n", -1, *penalty) == answer(*penalty)


def test_hub_flags_name_the_model(forerun, tmp_path):
    offline = ["--port", 0, "--offline", "--download-dir", tmp_path]
    assert "Q4_K_M" in forerun.refusal("serve", "-hf", "owner/name", *offline)
    assert "revision v2" in forerun.refusal("serve", "--model", "owner/name", "--revision", "v2", *offline)


def test_a_chat_template_may_come_from_json(forerun, tiny, tmp_path):
    path = tmp_path / "tokenizer_config.json"
    templates = {"default": "Q: {{ messages[0].content }}\n", "tool_use": "\n{{ tools | length }} tool"}
    named = [{"name": name, "template": text} for name, text in templates.items()]
    tools = [{"type": "function", "function": {"name": "f"}}]
    for field, with_tools in [(templates["default"], "Q: hi"), (named, "\n1 tool")]:
        path.write_text(json.dumps({"chat_template": field, "model_max_length": float("inf")}), "utf-8-sig")
        with Server(forerun, tiny, "--chat-template", path) as server:
            for body, prompt in [({}, "Q: hi"), ({"tools": tools}, with_tools)]:
                tokens = server.post("/tokenize", {"messages": HI} | body)
                assert server.post("/detokenize", tokens)["prompt"] == prompt
    for content, cause in [
        (b'{"eos_token": "a"}', "chat_template is missing"),
        (b'{"chat_template": "{{ a }}', "not valid JSON"),
        (b'{"chat_template": "chatml"}', "no Jinja tags"),
        ("{{ a }}".encode("utf-16"), "UTF-16"),
    ]:
        path.write_bytes(content)
        assert cause in forerun.refusal("serve", "/no/model", "--chat-template", path)


def test_neither_a_flood_of_notices_nor_a_dead_log_stops_the_server(forerun, tiny):
    def ask(**fields):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request("POST", TEXT, json.dumps({"prompt": "a", "max_tokens": 1} | fields))
            assert connection.getresponse().status == 200

    command = [forerun.path, "serve", tiny, "--port", "0", "--threads", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, pipesize=4096) as process:
        try:
            ready = next(line for line in process.stderr if "serving" in line)
            port = int(re.search(r"127.0.0.1:(\d+)", ready)[1])
            ask(**{f"field {i}": 1 for i in range(3000)})  # more than the pipe holds
            os.read(process.stderr.fileno(), 1 << 16)
            ask(model="misspelt")
            assert any("misspelt" in line for line in process.stderr)
            process.stderr.close()
            ask(model="another")
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()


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
