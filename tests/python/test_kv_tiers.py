"""The prefix cache in host memory and on disk: it saves prefill, and never changes a bit."""

import os
import random
import resource
import shutil
import signal
import stat
import subprocess

import pytest
from command import accepted, few_sanitized, outputs
from expert_models import save
from family_models import make_recent
from plain_eagle import Eagle
from served import Server, wait_until
from test_lora import Adapter, weights_of
from test_ranks import Ranks
from tiny_models import copy_model, make_model

LENGTH = 70
SMALL = ["--kv-cache-tokens", 112, "--max-batch", 1]  # the device holds one conversation
MODELS = {
    "llama": lambda: make_model("llama"),
    "gemma": lambda: make_recent("gemma"),
    "qwen3.5": lambda: make_recent("qwen3.5"),
    "qwen4": lambda: make_recent("qwen4-experts"),
    "deepseek-v4": lambda: make_recent("deepseek-v4"),
    "glm-moe-dsa": lambda: make_recent("glm-moe-dsa"),
    "mistral": lambda: make_model("mistral", sliding_window=21),
}


def conversation(seed, length=LENGTH, **changes):
    tokens = random.Random(seed).choices(range(200), k=length)
    return {"prompt": tokens, "max_tokens": 8, "ignore_eos": True, "seed": 1} | changes


def cached(answers):
    return [answer["stats"]["cached_tokens"] for answer in answers]


def files_in(folder):
    return sorted(folder.glob("*/*.kv"))


@pytest.mark.parametrize("name", few_sanitized(list(MODELS)))
def test_a_conversation_returns_from_each_tier_with_the_same_bits(forerun, device, tmp_path, name):
    model = save(MODELS[name](), tmp_path / "model")
    flags = ["--device", device, *SMALL, "--draft", "none"]
    first = [conversation(seed) for seed in range(4)]
    said = forerun.answers(model, first, *flags, "--kv-dir", tmp_path / "kv")
    later = [
        each | {"prompt": each["prompt"] + answer["token_ids"] + [5, 6]}
        for each, answer in zip(first, said, strict=True)
    ]
    expected = outputs(forerun.answers(model, later, *flags, "--no-prefix-cache"))

    from_host = forerun.answers(model, first + later, *flags, "--kv-host-gib", 0.1)[4:]
    from_disk = forerun.answers(model, later, *flags, "--kv-dir", tmp_path / "kv")
    for answers in (from_host, from_disk):
        assert outputs(answers) == expected
        assert min(cached(answers)) >= 64
    assert max(cached(forerun.answers(model, first + later, *flags, "--kv-host-gib", 0)[4:])) < 64


def test_a_drafters_kv_returns_too(forerun, device, tmp_path):
    target = make_model("llama", num_hidden_layers=5)
    model = save(target, tmp_path / "model")
    drafter = (
        Eagle(reduced=False).draw(target.requires_grad_(False), []).save(tmp_path / "drafter", "speculators")
    )
    flags = [
        "--device",
        device,
        *SMALL,
        "--draft",
        drafter,
        "--draft-tokens",
        12,
        "--no-lookup",
        "--kv-host-gib",
        1,
    ]
    answers = forerun.answers(
        model, [conversation(seed % 4, max_tokens=24, temperature=2) for seed in range(8)], *flags
    )
    assert cached(answers) == [0] * 4 + [64] * 4
    assert [accepted([each]) for each in answers[4:]] == [accepted([each]) for each in answers[:4]]
    assert accepted(answers) > 20


@pytest.mark.parametrize("name", few_sanitized(["llama", "gemma", "deepseek-v4", "qwen3.5"]))
def test_preempted_requests_resume_with_the_same_bits(forerun, device, tmp_path, name):
    model = save(MODELS[name](), tmp_path)
    requests = [conversation(seed, 20, max_tokens=70) for seed in range(6)]
    crowded = forerun.answers(
        model, requests, "--device", device, "--kv-cache-tokens", 160, "--kv-host-gib", 1
    )
    assert outputs(crowded) == outputs(forerun.answers(model, requests, "--device", device))


@pytest.mark.full_size
@pytest.mark.parametrize("layout", ["--tp 2", "--dp 2"])
def test_ranks_spill_their_own_shards(forerun, tmp_path, layout):
    model = save(make_recent("qwen3.5"), tmp_path)
    requests = [conversation(seed % 5) for seed in range(20)]
    answers = Ranks(forerun, layout).answers(model, requests, *SMALL, "--kv-host-gib", 0.1)
    assert outputs(answers) == outputs(answers[:5]) * 4
    assert min(cached(answers[10:])) == 64


@pytest.fixture
def saved(forerun, tiny, tmp_path):
    """A folder with one conversation's files, and a function that reruns it and counts its cached tokens."""
    folder = tmp_path / "kv"
    expected = outputs(forerun.answers(tiny, [conversation(0)], "--kv-dir", folder))

    def again(*flags, **changes):
        answers = forerun.answers(tiny, [conversation(0, **changes)], "--kv-dir", folder, *flags)
        assert outputs(answers) == expected
        return cached(answers)[0]

    return folder, again


def test_files_are_private_and_scoped(forerun, tiny, saved):
    folder, again = saved
    [own] = folder.iterdir()
    assert {stat.S_IMODE(path.stat().st_mode) for path in own.iterdir()} == {0o600}
    assert stat.S_IMODE(own.stat().st_mode) == 0o700
    assert [again(), again(cache_salt="other"), again(cache_salt="other")] == [64, 0, 64]
    own.chmod(0o777)
    assert "a folder of your own" in forerun.refusal("run", tiny, "a", "--kv-dir", folder)


def test_another_model_format_or_build_finds_nothing(forerun, build, tiny, tmp_path):
    model = copy_model(tiny, tmp_path)

    def hits(*flags, command=forerun):
        return cached(command.answers(model, [conversation(0)], "--kv-dir", tmp_path / "kv", *flags))[0]

    assert [hits(), hits()] == [0, 64]
    adapter = Adapter(weights_of(tiny)).add_to_layers().save(tmp_path / "adapter")
    assert hits("--quant", "int8") == hits("--kv-cache-dtype", "int8") == hits("--lora", adapter) == 0

    # The same program, but for its build id.
    program = (build / "forerun").read_bytes()
    at = program.index(b"\x03\x00\x00\x00GNU\x00") + 8
    (tmp_path / "forerun").write_bytes(program[:at] + bytes([program[at] ^ 1]) + program[at + 1 :])
    (tmp_path / "forerun").chmod(0o755)
    assert hits(command=type(forerun)(tmp_path / "forerun")) == 0

    # The last weight changes in place, and the file keeps its size and its time of modification.
    weights = model / "model.safetensors"
    before, data = weights.stat(), weights.read_bytes()
    weights.write_bytes(data[:-2] + bytes([data[-2] ^ 1]) + data[-1:])
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert hits() == 0


def test_a_damaged_file_costs_only_time(saved):
    folder, again = saved
    generator = random.Random(0)

    def flip(path):
        data = bytearray(path.read_bytes())
        data[generator.randrange(len(data))] ^= 1 << generator.randrange(8)
        path.write_bytes(data)

    def swap(path):
        shutil.copy(next(other for other in files_in(folder) if other != path), path)

    for damage in (flip, flip, swap, lambda path: os.truncate(path, 100), os.unlink):
        assert len(files_in(folder)) == 4
        damage(generator.choice(files_in(folder)))
        assert again() < 64
        assert again() == 64


def test_a_key_keeps_its_own_files_whatever_keys_a_server_has(forerun, tiny, tmp_path):
    def cached_for(key, seeds, *keys):
        flags = ["--kv-dir", tmp_path, *(["--api-key", *keys] if keys else [])]
        with Server(forerun, tiny, *flags, key=key) as server:
            replies = [server.post("/v1/completions", conversation(seed)) for seed in seeds]
        return [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]

    assert cached_for("first", [0], "first", "second") == [0]
    assert cached_for("second", [0, 1], "second") == [0, 0]
    assert cached_for(None, [0]) == [0]
    assert cached_for("first", [0, 1], "second", "first") == [64, 0]


def test_a_folder_that_is_deleted_under_a_server_is_made_again(forerun, tiny, tmp_path):
    with Server(forerun, tiny, "--kv-dir", tmp_path / "kv") as server:
        shutil.rmtree(tmp_path / "kv")
        server.post("/v1/completions", conversation(0))
    assert len(files_in(tmp_path / "kv")) == 4


def test_an_idle_server_finishes_its_writes(forerun, tiny, tmp_path):
    # With this context, only 5 writes start at a time, and one round fills all 160 blocks.
    flags = ["--max-model-len", 80, "--max-batch", 40, "--prefill-chunk", 4096, "--kv-cache-tokens", 4096]
    prompts = [conversation(seed)["prompt"] for seed in range(40)]
    with Server(forerun, tiny, "--device", "cpu", "--kv-dir", tmp_path, *flags) as server:
        server.post("/v1/completions", {"prompt": prompts, "max_tokens": 1})
        wait_until(lambda: len(files_in(tmp_path)) == 160, seconds=30)


def test_a_full_disk_gets_a_note(forerun, build, tiny, tmp_path):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    request = ["run", tiny, "--raw", "x" * 90, "--max-tokens", 20, "--temperature", 0]
    command = [build / "forerun", *map(str, request), "--kv-dir", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", preexec_fn=limit_files)
    assert (result.returncode, result.stdout) == (0, forerun(*request).stdout)
    assert "cannot write to --kv-dir" in result.stderr
    assert [path.name for path in tmp_path.glob("*/*")] == ["usage"]


def test_the_folder_keeps_to_its_limit_and_drops_a_prefixs_end_first(forerun, tiny, saved):
    folder, again = saved
    size = files_in(folder)[0].stat().st_size
    limit = ["--kv-dir-gib", 7.5 * size / 2**30]
    forerun.answers(tiny, [conversation(1)], "--kv-dir", folder, *limit)
    assert len(files_in(folder)) <= 7
    assert 0 < again(*limit) < 64


def test_processes_share_a_folder_and_a_kill_harms_none(forerun, tiny, tmp_path):
    requests = [conversation(seed) for seed in range(60)]
    exact = {"prompt": [each["prompt"] for each in requests[::-1]], "max_tokens": 8, "seed": 1, "logprobs": 0}
    with Server(forerun, tiny) as server:
        expected = server.post("/v1/completions", exact)["choices"]
    flags = ["--kv-dir", tmp_path / "kv", "--kv-dir-gib", 2**-11]
    with Server(forerun, tiny, *flags) as steady:
        for turn in range(3):
            doomed = Server(forerun, tiny, *flags)
            body = {"prompt": [each["prompt"] for each in requests[20 * turn :]], "max_tokens": 8}
            before = files_in(tmp_path / "kv")
            connection = doomed.send("/v1/completions", body)
            wait_until(lambda before=before: files_in(tmp_path / "kv") != before)
            other = steady.send("/v1/completions", body)
            doomed.process.kill()
            doomed.process.wait()
            connection.close()
            assert other.getresponse().status == 200
    assert sum(path.stat().st_size for path in tmp_path.glob("kv/*/*.*")) <= 2**19
    with Server(forerun, tiny, *flags) as later:  # in the same scope as the other servers
        reply = later.post("/v1/completions", exact)
    assert reply["choices"] == expected and reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


def test_flags_that_cannot_work_together_are_named(forerun, tiny, tmp_path):
    (tmp_path / "file").touch()
    for flags, words in [
        (["--kv-dir", tmp_path, "--no-prefix-cache"], "needs the prefix cache"),
        (["--kv-dir", tmp_path / "file"], "a folder that you can write to"),
        (["--kv-dir", tmp_path, "--kv-dir-gib", 0], "above 0"),
        (["--kv-host-gib", 1e-9], "raise --kv-host-gib"),
    ]:
        assert words in forerun.refusal("run", tiny, "a", *flags)
