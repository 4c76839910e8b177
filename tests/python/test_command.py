"""forerun run with a prompt or a chat, and forerun bench."""

import json
import os
import pty
import re
import socket
import subprocess
from subprocess import PIPE

import pytest
from tiny_models import load_tokenizer

SUMMARY = re.compile(r"[\d.]+ tokens/s, ([\d.]+) tokens per round, drafter: (\w+) \(.*\)\n")
GREEN = re.compile("\x1b\\[32m(.*?)\x1b\\[0m", re.DOTALL)


def user(text):
    return {"role": "user", "content": text}


def greedy_text(forerun, model, tokens, **request):
    return forerun.answers(model, [request | {"temperature": 0, "max_tokens": tokens}])[0]["text"]


def test_a_prompt_streams_the_answer_and_one_line(forerun, tiny):
    expected = greedy_text(forerun, tiny, 150, messages=[user("hi")]) + "\n"
    plain = forerun("run", tiny, "hi", "--max-tokens", 150, "--draft", "none")
    assert plain.stdout == expected and SUMMARY.fullmatch(plain.stderr).groups() == ("1.00", "none")

    flags = ["--show-drafts", "--draft-tokens", 7]  # the controller would go by the clock
    shown = forerun("run", tiny, "--max-tokens", 150, *flags, stdin=b"hi")
    assert GREEN.search(shown.stdout) and GREEN.sub(r"\1", shown.stdout) == expected
    per_round, drafter = SUMMARY.fullmatch(shown.stderr).groups()
    assert float(per_round) > 1 and drafter == "lookup"

    raw = forerun("run", tiny, "hi", "--raw", "--max-tokens", 9)
    assert raw.stdout == greedy_text(forerun, tiny, 9, prompt="hi") + "\n"


def test_sampling_flags_mean_what_the_fields_do(forerun, tiny):
    fields = {"temperature": 1.5, "top_k": 40, "top_p": 0.8, "min_p": 0.05, "seed": 7, "max_tokens": 40}
    flags = [word for key, value in fields.items() for word in ("--" + key.replace("_", "-"), value)]
    [answer] = forerun.answers(tiny, [fields | {"prompt": "hi"}])
    assert forerun("run", tiny, "hi", "--raw", *flags).stdout == answer["text"] + "\n"


def test_a_terminal_gets_a_chat_that_remembers(forerun, tiny):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"one\n\n" + b"x" * 300 + b"\ntwo\n/clear\none\n\x04")
    command = [forerun.path, "run", tiny, "--max-tokens", "6"]
    result = subprocess.run(command, stdin=terminal, capture_output=True, timeout=60, check=True)
    os.close(keyboard)
    os.close(terminal)
    first = greedy_text(forerun, tiny, 6, messages=[user("one")])
    history = [user("one"), {"role": "assistant", "content": first}, user("two")]
    second = greedy_text(forerun, tiny, 6, messages=history)
    assert result.stdout.decode() == f"{first}\n{second}\n{first}\n"
    assert b"too long" in result.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["a", "--draft", "eagle"], "auto, none, lookup, self or mtp, or the folder"),
        (["a", "--draft-tokens", 64], "from 0 to 63"),
        (["a", "--device", "tpu"], "auto, cpu or cuda"),
        (["a", "--threads", 0], "--threads is 0"),
        (["a", "--max-batch", 0], "--max-batch is 0"),
        (["a", "--temperature", "nan"], "temperature is nan"),
        (["a", "--top-p", 2], "top_p is 2"),
        (["a" * 300], "prompt is too long"),
        (["\udcff"], "not valid UTF-8"),
        ([], "there is no prompt"),
    ],
)
def test_bad_arguments(forerun, tiny, flags, cause):
    assert cause in forerun.refusal("run", tiny, *flags)


def test_a_prompt_may_come_from_a_socket(forerun, tiny):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(b"hi")
        ours.shutdown(socket.SHUT_WR)
        command = [forerun.path, "run", tiny, "--max-tokens", "6"]
        result = subprocess.run(command, stdin=theirs, capture_output=True, timeout=60, check=True)
    assert result.stdout.decode() == greedy_text(forerun, tiny, 6, messages=[user("hi")]) + "\n"


def test_piped_text_joins_the_prompt(forerun, tiny, tmp_path):
    expected = greedy_text(forerun, tiny, 12, messages=[user("notes\n\nsum up")]) + "\n"
    command = [forerun.path, "run", tiny, "sum up", "--max-tokens", "12"]
    (tmp_path / "notes").write_bytes(b"\xef\xbb\xbfnotes\n")
    with (tmp_path / "notes").open() as file:
        assert subprocess.check_output(command, stdin=file).decode() == expected
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE) as process:
        assert b"add < /dev/null" in process.stderr.readline()
        assert process.communicate(b"notes")[0].decode() == expected
    with open(os.devnull, "w") as as_nohup_leaves_it:
        subprocess.run(command, stdin=as_nohup_leaves_it, capture_output=True, check=True)
    assert "UTF-16" in forerun.refusal(*command[1:], stdin="notes".encode("utf-16"))


def test_under_mpirun_a_prompt_does_not_wait_for_a_silent_pipe(forerun, tiny):
    def answer(text):
        return greedy_text(forerun, tiny, 12, messages=[user(text)]) + "\n"

    env = os.environ | {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "1"}
    command = [forerun.path, "run", tiny, "sum up", "--max-tokens", "12"]
    reading, writing = os.pipe()
    result = subprocess.run(command, stdin=reading, capture_output=True, env=env, timeout=60, check=True)
    assert result.stdout.decode() == answer("sum up") and b"no text so far" in result.stderr
    os.write(writing, b"notes")
    os.close(writing)
    assert subprocess.check_output(command, stdin=reading, env=env).decode() == answer("notes\n\nsum up")
    os.close(reading)


def test_a_stray_pmi_variable_is_no_launcher(forerun, tiny):
    expected = greedy_text(forerun, tiny, 12, messages=[user("notes\n\nsum up")]) + "\n"
    env = os.environ | {"PMI_RANK": "0", "PMI_SIZE": "1"}
    command = [forerun.path, "run", tiny, "sum up", "--max-tokens", "12"]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=env) as process:
        assert b"add < /dev/null" in process.stderr.readline()
        assert process.communicate(b"notes")[0].decode() == expected


def test_a_prompt_may_start_with_a_dash(forerun, tiny):
    for words in (["\u2013 a list"], ["---"], ["--", "---raw"]):
        expected = greedy_text(forerun, tiny, 4, messages=[user(words[-1])]) + "\n"
        assert forerun("run", tiny, "--max-tokens", 4, *words).stdout == expected


def test_a_mistyped_command_never_succeeds(forerun, tiny):
    for line, cause in [
        ("", "subcommand is required"),
        ("sevre --help", "sevre is not a command"),
        ("-help", "-help is not a command"),
        ("--version x", "x is not a command"),
        ("run -help", "no flag -help"),
        ("serve MODEL -h 127.0.0.1", "takes no value"),
        ("serve MODEL --prot 1 --help", "no flag --prot"),
        ("serve -hf", "-hf needs a value"),
        ("run MODEL a --max-tokens --raw", "--max-tokens needs a value"),
        ("run MODEL a b", "the word b was not expected"),
        ("run MODEL ---raw", "type --raw"),
        ("run MODEL \u2013raw", "type --raw"),
        ("run MODEL a --temp.x 1", "no flag --temp.x"),
        ("run MODEL a --jinja=x", "takes no value"),
        ("run MODEL a --\x1b[2J", "\\x1b[2J"),
    ]:
        result = forerun(*[tiny if word == "MODEL" else word for word in line.split()])
        assert (result.returncode, result.stdout) == (2, "") and cause in result.stderr, line
    for line in ("-h", "--version", "run -h", "serve --help=all"):
        result = forerun(*line.split())
        assert result.returncode == 0 and "forerun" in result.stdout.lower()


def test_a_failed_write_to_the_log_fails_nothing(forerun, tiny):
    command = [forerun.path, "run", tiny, "a", "--max-tokens", "3", "--mlock"]  # which gets a note
    expected = forerun(*command[1:]).stdout.encode()
    reading, closed_pipe = os.pipe()
    os.close(reading)
    with open("/dev/full", "w") as full:
        for log in ({"stderr": full}, {"stderr": closed_pipe}, {"preexec_fn": lambda: os.close(2)}):
            assert subprocess.check_output(command, stdin=subprocess.DEVNULL, **log) == expected
    result = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=closed_pipe, stderr=PIPE)
    os.close(closed_pipe)
    assert result.returncode == 1 and b"standard output: Broken pipe" in result.stderr


def test_integer_flags_are_decimal_and_checked(forerun, tiny):
    def tokens(fields, *flags):
        return forerun.answers(tiny, [{"prompt": "a", "ignore_eos": True} | fields], *flags)[0]["token_ids"]

    for flag, seed in (("010", 10), ("-5", -5), (2**64 - 1, 2**64 - 1)):
        assert tokens({}, "--seed", flag, "--max-tokens", "020") == tokens({"seed": seed, "max_tokens": 20})
    for flag, value, cause in (
        ("--seed", 2**64, "out of range"),
        ("--top-k", 2**31, "out of range"),
        ("--max-tokens", "8q", "not a whole decimal number"),
        ("--threads", "0x2", "not a whole decimal number"),
    ):
        result = forerun("run", tiny, "a", flag, value)
        assert result.returncode == 2 and f"{flag}: {value} is {cause}" in result.stderr


def test_without_a_gpu_auto_takes_the_cpu_and_cuda_is_refused(forerun, tiny):
    hidden = {"env": os.environ | {"CUDA_VISIBLE_DEVICES": ""}}
    assert re.search(r"threads?\)", forerun("run", tiny, "a", "--max-tokens", 1, **hidden).stderr)
    assert "use --device cpu" in forerun.refusal("run", tiny, "a", "--device", "cuda", **hidden)


def test_an_instruction_set_can_be_named(forerun, tiny):
    command = ["run", tiny, "a", "--max-tokens", 1, "--device", "cpu"]
    assert ", portable, " in forerun(*command, env=os.environ | {"FORERUN_CPU": "portable"}).stderr
    assert "runs only" in forerun.refusal(*command, env=os.environ | {"FORERUN_CPU": "z80"})


def test_a_full_disk_is_an_error(forerun, tiny):
    with open("/dev/full", "w") as full:
        result = subprocess.run(
            [forerun.path, "run", tiny, "a"], stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert result.returncode == 1 and "No space left" in result.stderr


@pytest.mark.full_size
def test_peak_memory_stays_near_the_weights(forerun, real_model):
    folder = real_model("360M")
    prompt = "Count on: " + " ".join(f"n{i}" for i in range(70))
    peak = forerun.peak_memory(
        "run", folder, prompt, "--raw", "--max-tokens", 16, "--device", "cpu", "--threads", 2
    )
    kv_bytes = (len(load_tokenizer(folder).encode(prompt).ids) + 16) * 32 * 2 * 320 * 2
    weights = (folder / "model.safetensors").stat().st_size
    assert 0.75 * weights < peak < 1.2 * weights + kv_bytes  # some CPUs store bf16 in 12 bits


QUICK = ["--repeats", 1, "--context", 32, "--rows", "4,8", "--max-tokens", 100]


def test_bench_compares_drafters_on_a_prompt_file(forerun, tiny, tmp_path, device):
    repeating = {"prompt": "abab", "ignore_eos": True, "logit_bias": {"97": 100, "98": 100}}
    lines = [{"category": "qa", "turns": ["hi", "unused"]}, {"url": "/v1/completions", "body": repeating}]
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps(line) + "\r\n" for line in lines))
    flags = [
        "--prompts",
        tmp_path / "prompts.jsonl",
        "--device",
        device,
        "--simulate-acceptance",
        0.8,
        "--json",
    ]
    flags += ["--draft-tokens", 15]  # the controller would go by the clock
    report = json.loads(forerun("bench", tiny, *QUICK, *flags).stdout)
    assert (report["random_weights"], report["simulated_acceptance"], report["device"]) == (
        False,
        0.8,
        device,
    )
    assert [cost["rows"] for cost in report["rounds"]] == [1, 4, 8]
    assert report["rounds"][0]["relative_cost"] == 1

    # The share is the bytes of one round over the bandwidth of the same run.
    values = 2 * 48 * (2 * 48 + 2 * 24 + 3 * 70) + 263 * 48 + 2 * 2 * 24 * 32
    first = report["rounds"][0]
    assert first["bandwidth_share"] == pytest.approx(
        2 * values / first["seconds"] / report["read_bytes_per_second"]
    )

    results = {(result["category"], result["drafter"]): result for result in report["drafting"]}
    assert list(results) == [(c, d) for c in ("qa", "other", "all") for d in ("none", "lookup", "simulated")]
    assert {result["changed"] for result in results.values()} == {0}
    assert results["other", "lookup"]["tokens"] == 99
    assert results["all", "none"]["tokens_per_round"] == 1 < results["all", "lookup"]["tokens_per_round"]
    assert results["other", "lookup"]["tokens_per_round"] > 1.5
    assert 3 < results["all", "simulated"]["tokens_per_round"] < 7


def test_bench_sweeps_batches_and_splits_a_gpus_time(forerun, tiny, device):
    flags = ["--random-weights", "--draft", "eagle3", "--draft-tokens", 7, "--brief", "--device", device]
    flags += [*QUICK, "--batches", "1,5", "--prompts-first", "--json"]
    if device == "cpu":
        assert "--profile needs a GPU" in forerun.refusal("bench", tiny / "config.json", *flags, "--profile")
    else:
        flags.append("--profile")
    results = json.loads(forerun("bench", tiny / "config.json", *flags).stdout)["drafting"]
    assert [(each["category"], each["tokens"], each["changed"]) for each in results] == [
        (f"batch {batch}", 99 * batch, 0) for batch in (1, 1, 5, 5)
    ]
    assert [round(each["drafts_per_round"]) for each in results] == [0, 7, 0, 7]
    if device == "cuda":
        plain, drafted = (each["round_seconds"] for each in results[:2])
        assert plain["lookup"] == 0 < drafted["lookup"] and min(drafted.values()) > 0


def test_bench_times_workloads(forerun, tiny, device):
    flags = ["--workloads", "--context", 5, "--max-tokens", 9, "--max-batch", 8, "--device", device]
    results = json.loads(forerun("bench", tiny, *flags, "--json").stdout)["workloads"]
    assert [each["name"] for each in results] == [
        *(f"step at batch {batch}" for batch in (1, 2, 8)),
        "4 prompts of 5",
        "first token after 160",
        "mixed: 24 requests of 5 in and 9 out",
        "beside a prompt of 160: a stream's longest pause",
        "beside a prompt of 160: first token after 1",
    ]
    assert min(each["value"] for each in results) > 0
    assert "RANDOM WEIGHTS" in forerun("bench", tiny / "config.json", "--random-weights", *flags).stdout
    assert "lower them" in forerun.refusal("bench", tiny, "--workloads", "--context", 100_000)


def test_bench_labels_random_weights_and_simulation(forerun, tiny):
    flags = ["--random-weights", "--simulate-acceptance", 0.5, "--max-batch", 3]
    table = forerun("bench", tiny / "config.json", *QUICK, *flags).stdout
    assert "RANDOM WEIGHTS" in table and "SIMULATED ACCEPTANCE of 0.5" in table and "batch 3" in table
    assert "add --random-weights" in forerun.refusal("bench", "Qwen3-8B")
    assert "--rows is 65" in forerun.refusal("bench", tiny, "--rows", 65)
