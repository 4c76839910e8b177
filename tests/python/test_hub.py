"""Downloads and the cache, against a mock hub."""

import fcntl
import hashlib
import json
import os
import random
import resource
import signal
import socket
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import _CACHED_NO_EXIST, scan_cache_dir, snapshot_download, try_to_load_from_cache
from mock_hub import REPO, MockHub, Reply, etag, refusal

WEIGHTS = random.Random(0).randbytes(100_000)
CONFIGS = {"config.json": b"{}", "tokenizer.json": b"[1]", "chat_template.jinja": b"{{ x }}"}
MODEL = CONFIGS | {"model.safetensors": WEIGHTS}
STRAYS = {"README.md": b"text", "pytorch_model.bin": b"zip", "consolidated.safetensors": b"stray"}


def sharded(*names):
    index = json.dumps({"weight_map": {f"t{i}": name for i, name in enumerate(names)}}).encode()
    return CONFIGS | {"model.safetensors.index.json": index} | {name: name.encode() * 9 for name in names}


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Probe:
    def __init__(self, program, hub, home):
        self.program = program
        self.home = home
        self.cache = home / ".cache/huggingface/hub"
        self.repo = self.cache / "models--owner--model"
        self.partial = self.repo / "blobs" / f"{etag(WEIGHTS)}.incomplete"
        self.env = {"HOME": str(home), "HF_ENDPOINT": hub.url}
        self.env |= {name: value for name, value in os.environ.items() if name.endswith("SAN_OPTIONS")}

    def start(self, model=REPO, *flags, setup=None, **env):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [self.program, model, *flags]
        return subprocess.Popen(command, env=self.env | env, cwd=self.home, preexec_fn=setup, **pipes)

    def finish(self, process, status=0):
        try:
            out, error = process.communicate(timeout=20)
        finally:
            process.kill()
        assert process.returncode == status, error
        self.lines = out.splitlines()
        return error if status else Path(self.lines[-1])

    def folder(self, *args, **env):
        return self.finish(self.start(*args, **env))

    def notes(self):
        return "\n".join(line for line in self.lines if line.startswith("note: "))

    def error(self, *args, **env):
        return self.finish(self.start(*args, **env), status=1)


def asked(hub):
    """The requests since the last call, without those that only follow a redirect."""
    requests, hub.requests = hub.requests, []
    return [
        f"{r.method} {r.path.removeprefix(f'/{REPO}/resolve/')}"
        for r in requests
        if not r.path.startswith("/content")
    ]


def wait_for(process, line):
    assert line + "\n" in iter(process.stdout.readline, "")


def limit_file_size():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


def on_weights(hub, **changes):
    hub.tamper = lambda request, reply: replace(reply, **changes) if request.to_storage else None


def ranges(hub):
    return [request.headers.get("range") for request in hub.requests if request.to_storage]


@pytest.fixture
def hub():
    hub = MockHub()
    hub.publish(MODEL | STRAYS)
    yield hub
    hub.close()


@pytest.fixture
def probe(build, hub, tmp_path):
    return Probe(build / "hub_probe", hub, tmp_path)


@pytest.fixture
def dead_url():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unheard.getsockname()[1]}"


@pytest.fixture
def reference(hub, probe, monkeypatch):
    """Downloads with huggingface_hub."""
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    options = {"cache_dir": probe.cache, "endpoint": hub.url, "token": False}
    return lambda **more: Path(snapshot_download(REPO, **options, **more))


def test_downloads_what_it_needs_once(hub, probe):
    folder = probe.folder()
    assert folder == probe.repo / "snapshots" / hub.refs["main"]
    assert contents(folder) == MODEL
    assert os.readlink(folder / "model.safetensors") == f"../../blobs/{etag(WEIGHTS)}"
    steps = [line.split()[2:] for line in probe.lines if line.startswith("progress model.safetensors")]
    assert (steps[0], steps[-1]) == (["0", "100000"], ["100000", "100000"])
    hub.requests.clear()
    assert probe.folder() == probe.folder(f"{REPO}@{folder.name}") == folder
    assert probe.folder(HF_HUB_OFFLINE="1") == folder
    assert asked(hub) == ["HEAD main/config.json"]


def test_downloads_a_tiktoken_vocabulary(hub, probe):
    configs = {"config.json": b"{}", "tokenizer_config.json": b"[2]", "tiktoken.model": b"AA== 0"}
    hub.publish(configs | {"model.safetensors": WEIGHTS})
    assert contents(probe.folder(REPO, "--no-weights")) == configs


def test_configs_alone_and_weights_later(hub, probe):
    assert contents(probe.folder(REPO, "--no-weights")) == CONFIGS
    hub.requests.clear()
    probe.folder(REPO, "--no-weights")
    assert "lacks model.safetensors" in probe.error(HF_HUB_OFFLINE="true")
    assert asked(hub) == ["HEAD main/config.json"]
    assert contents(probe.folder()) == MODEL


def test_a_drafter_falls_back_to_a_torch_archive(hub, probe):
    assert contents(probe.folder(REPO, "--drafter")) == MODEL
    hub.publish({"config.json": b"[]"}, "bare")
    assert "no model.safetensors or pytorch_model.bin" in probe.error(f"{REPO}@bare", "--drafter")
    files, name = {"config.json": b"{}", "pytorch_model.bin": b"zip"}, f"{REPO}@archive"
    hub.publish(files, "archive")
    folder = probe.folder(name, "--drafter")
    assert contents(folder) == files
    assert "with safetensors weights" in probe.error(name)
    hub.requests.clear()
    assert probe.folder(name, "--drafter") == probe.folder(name, "--drafter", HF_HUB_OFFLINE="1") == folder
    assert asked(hub) == ["HEAD archive/config.json"]


def test_shards_at_a_revision(hub, probe):
    files = sharded("a #1.safetensors", "deep/b.safetensors")
    commit = hub.publish(files | STRAYS, "refs/pr/1")
    folder = probe.folder(f"{REPO}@refs/pr/1")
    assert contents(folder) == files
    assert (probe.repo / "refs/refs/pr/1").read_text() == commit
    (folder / "deep/b.safetensors").resolve().unlink()
    assert "lacks deep/b.safetensors" in probe.error(f"{REPO}@refs/pr/1", HF_HUB_OFFLINE="1")
    assert contents(probe.folder(f"{REPO}@refs/pr/1")) == files


def test_a_push_during_the_download_mixes_nothing(hub, probe):
    def push(request, reply):
        hub.publish({name: b"new" for name in MODEL})

    hub.tamper = push
    assert contents(probe.folder()) == MODEL


def test_paths_never_reach_the_hub(hub, probe):
    (probe.home / REPO).mkdir(parents=True)
    (probe.home / "owner/file").touch()
    assert probe.folder() == Path(REPO)
    assert "is a file" in probe.error("owner/file")
    for model in ["", "name", "./a", "../a", "/absent", "~/a", "a/", "a/b/c", "a/b.gguf", "a/b@", "a/b@../c"]:
        assert "name a folder, or a hub id" in probe.error(model)
    assert not hub.requests


@pytest.mark.parametrize(
    ("env", "cache"),
    [
        ({"XDG_CACHE_HOME": "x", "HF_HOME": ""}, "x/huggingface/hub"),
        ({"XDG_CACHE_HOME": "x", "HF_HOME": "~/h"}, "h/hub"),
        ({"HF_HOME": "h", "HUGGINGFACE_HUB_CACHE": "./old/"}, "old"),
        ({"HUGGINGFACE_HUB_CACHE": "old", "HF_HUB_CACHE": "$HOME/${A}b/$UNSET", "A": "a"}, "ab/$UNSET"),
    ],
)
def test_cache_variables(probe, env, cache):
    folder = probe.home / probe.folder(**env)
    assert folder.parents[2] == probe.home / cache
    assert contents(folder) == MODEL


def test_other_variables(hub, probe, dead_url):
    assert "HF_HUB_ETAG_TIMEOUT is" in probe.error(HF_HUB_ETAG_TIMEOUT="soon")
    assert "HF_ENDPOINT is" in probe.error(HF_ENDPOINT="127.0.0.1")
    huge = {"HF_HUB_ETAG_TIMEOUT": "1500000000", "HF_HUB_DOWNLOAD_TIMEOUT": "1" + "0" * 30}
    assert contents(probe.folder(REPO, "--no-weights", HF_ENDPOINT=dead_url, http_proxy=hub.url, **huge))


@pytest.mark.parametrize(
    ("env", "sent"),
    [
        ({}, "Bearer saved"),
        ({"HF_TOKEN_PATH": "other"}, "Bearer moved"),
        ({"HF_TOKEN": "given\r\n"}, "Bearer given"),
        ({"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}, None),
    ],
)
def test_only_the_hub_sees_the_token(hub, probe, env, sent):
    probe.cache.mkdir(parents=True)
    (probe.cache.parent / "token").write_text("saved\n")
    (probe.home / "other").write_text("moved")
    probe.folder(**env)
    seen = {(request.to_storage, request.headers.get("authorization")) for request in hub.requests}
    assert seen == {(False, sent), (True, None)}


def test_resumes_after_a_kill(hub, probe):
    on_weights(hub, cut=30_000, hold=hub.release)
    process = probe.start()
    wait_for(process, "progress model.safetensors 30000 100000")
    process.kill()
    process.communicate()
    assert "lacks model.safetensors" in probe.error(f"{REPO}@{hub.refs['main']}", HF_HUB_OFFLINE="1")
    on_weights(hub)
    assert contents(probe.folder()) == MODEL
    assert ranges(hub) == [None, "bytes=30000-"]
    assert not probe.partial.exists()


@pytest.mark.parametrize("sized", [True, False])
def test_resumes_as_long_as_it_gains(hub, probe, sized):
    on_weights(hub, cut=15_000, sized=sized)
    assert contents(probe.folder()) == MODEL
    assert ranges(hub) == [None] + [f"bytes={start}-" for start in range(15_000, 100_000, 15_000)]


def test_retries_errors_and_silence(hub, probe):
    def falter(request, reply):
        if len(hub.requests) == 1:
            return Reply(503)
        if request.to_storage and len(ranges(hub)) == 1:
            hub.release.wait()

    hub.tamper = falter
    assert contents(probe.folder(HF_HUB_DOWNLOAD_TIMEOUT="1")) == MODEL
    assert len(ranges(hub)) == 2


@pytest.mark.parametrize(
    ("left", "wanted"),
    [(WEIGHTS[:500], ["bytes=500-"]), (WEIGHTS, []), (b"x" * 100_001, [None])],
    ids=["part", "whole", "too long"],
)
def test_leftovers_and_a_server_without_ranges(hub, probe, left, wanted):
    probe.partial.parent.mkdir(parents=True)
    probe.partial.write_bytes(left)
    on_weights(hub, status=200, headers={}, body=WEIGHTS)
    assert contents(probe.folder()) == MODEL
    assert ranges(hub) == wanted


@pytest.mark.parametrize(
    "changes",
    [
        {"body": b"<html>Log in</html>"},
        {"body": b"x" * 2_000_000, "sized": False},
        {"status": 206, "headers": {"Content-Range": "bytes 5-99999/100000"}, "body": WEIGHTS[5:]},
    ],
)
def test_recovers_from_a_wrong_body(hub, probe, changes):
    on_weights(hub, **changes)
    assert "sent something else" in probe.error()
    on_weights(hub)
    assert contents(probe.folder()) == MODEL


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


def spoil(hub, name):
    def tamper(request, reply):
        if request.method == "GET" and request.path.endswith(name) and reply.status == 200:
            return replace(reply, body=flipped(reply.body, len(reply.body) - 1))

    hub.tamper = tamper


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json", "b.safetensors"])
def test_a_damaged_file_stays_out_of_the_cache(hub, probe, name):
    files = sharded("a.safetensors", "b.safetensors")
    hub.publish(files)
    spoil(hub, "/" + name)
    assert f"{name} of {REPO} arrived damaged twice" in probe.error()
    assert set(contents(probe.repo / "blobs").values()) <= set(files.values())
    on_weights(hub)
    assert contents(probe.folder()) == files


@pytest.mark.parametrize("seed", range(6))
def test_any_damage_to_a_partial_file_is_mended(hub, probe, seed):
    rng = random.Random(seed)
    held = rng.randrange(1, len(WEIGHTS)) if seed else len(WEIGHTS)
    probe.partial.parent.mkdir(parents=True)
    probe.partial.write_bytes(flipped(WEIGHTS[:held], rng.randrange(held)))
    on_weights(hub, cut=rng.randrange(10_000, 200_000))
    assert contents(probe.folder()) == MODEL
    assert "model.safetensors of owner/model does not match its digest" in probe.notes()


@pytest.mark.parametrize(
    ("headers", "is_digest"),
    [
        ({"ETag": etag(WEIGHTS).upper()}, True),
        ({"ETag": hashlib.sha1(WEIGHTS).hexdigest()}, True),
        ({"ETag": "a" * 64, "X-Xet-Hash": "a" * 64, "X-Linked-Etag": etag(WEIGHTS)}, True),
        ({"ETag": "a" * 64, "X-Xet-Hash": "a" * 64}, False),
        ({"ETag": "65f1c2d3-186a0"}, False),
    ],
)
def test_the_etags_of_mirrors(hub, probe, headers, is_digest):
    def mirror(request, _):
        if request.path.endswith("model.safetensors"):
            return Reply(200, headers | {"X-Repo-Commit": hub.refs["main"]}, WEIGHTS)

    hub.tamper = mirror
    probe.partial.parent.mkdir(parents=True)
    probe.partial.with_stem(headers.get("X-Linked-Etag", headers["ETag"])).write_bytes(bytes(500))
    assert contents(probe.folder()) == MODEL
    assert ("does not match its digest" if is_digest else "only their size is checked") in probe.notes()


def test_waits_as_the_hub_asks(hub, probe):
    hub.publish({"m-Q8_0.gguf": WEIGHTS})
    dates = {"Date": "Sun, 06 Nov 1994 08:49:37 GMT", "Retry-After": "Sun, 06 Nov 1994 08:49:38 GMT"}
    limits = {  # the list of files, a look-up and a download
        ("GET", False): Reply(429, {"RateLimit": '"api";r=0;t=1'}),
        ("HEAD", False): Reply(503, dates),
        ("GET", True): Reply(429, {"Retry-After": "1"}),
    }
    hub.tamper = lambda request, _: limits.pop((request.method, request.to_storage), None)
    assert probe.folder(f"{REPO}:Q8_0").read_bytes() == WEIGHTS
    assert probe.notes().splitlines() == [f"note: waiting 1 s, as {hub.url} asks"] * 3


@pytest.mark.parametrize(
    "wait", ["301", "9" * 400, "Fri, 31 Dec 9999 23:59:59 GMT"], ids=lambda wait: wait[:3]
)
def test_does_not_wait_for_long(hub, probe, wait):
    hub.tamper = lambda *_: Reply(429, {"Retry-After": wait})
    assert "the longest that Forerun takes is 300 s" in probe.error()
    assert len(hub.requests) == 1


def test_follows_a_branch_but_not_a_commit(hub, probe):
    old = probe.folder()
    files = MODEL | {"tokenizer.json": b"[2]"}
    commit = hub.publish(files)
    hub.requests.clear()
    assert probe.folder(f"{REPO}@{old.name}") == probe.folder(HF_HUB_OFFLINE="1") == old
    assert not hub.requests
    assert probe.folder(REPO, "--no-weights").name == commit
    assert (probe.repo / "refs/main").read_text() == old.name
    assert contents(probe.folder()) == files and not ranges(hub)
    assert f"updated {REPO} from revision {old.name[:7]} to {commit[:7]}" in probe.notes()
    assert (probe.repo / "refs/main").read_text() == commit


@pytest.mark.parametrize(
    "reply", [Reply(503), Reply(429, {"Retry-After": "60"}), Reply(200, body=b"<html>"), Reply(404)]
)
def test_a_hub_that_fails_is_asked_once(hub, probe, reply):
    folder = probe.folder()
    hub.requests.clear()
    hub.tamper = lambda *_: reply
    assert probe.folder() == folder
    assert f"using the cached revision {folder.name[:7]}" in probe.notes()
    assert len(hub.requests) == 1


def test_a_failed_update_keeps_the_cached_revision(hub, probe):
    def keeps(reason, **options):
        assert probe.folder(**options) == old and reason in probe.notes()
        assert (probe.repo / "refs/main").read_text() == old.name

    old = probe.folder()
    hub.publish(CONFIGS)
    keeps("has no model.safetensors")
    files = MODEL | {"model.safetensors": WEIGHTS[::-1]}
    hub.publish(files)
    spoil(hub, "model.safetensors")
    keeps("arrived damaged")
    on_weights(hub, status=429, headers={"Retry-After": "60"})
    keeps("asks for a pause of 60 s")
    hub.tamper = lambda request, _: request.to_storage and hub.release.wait() and None
    hub.requests.clear()
    keeps("cannot fetch model.safetensors", HF_HUB_DOWNLOAD_TIMEOUT="1")
    assert len(ranges(hub)) == 1
    on_weights(hub)
    keeps("make room", setup=limit_file_size)
    assert contents(probe.folder()) == files


def test_outlasts_a_ref_that_moved_for_the_config_alone(hub, probe, reference, dead_url):
    folder = probe.folder()
    hub.publish(MODEL | {"README.md": b"new"})
    assert reference(allow_patterns=["config.json"]) != folder
    assert probe.folder(HF_HUB_OFFLINE="1") == probe.folder(HF_ENDPOINT=dead_url) == folder


def test_interrupted_configs_are_not_complete(hub, probe):
    hub.tamper = lambda request, _: (
        Reply(400) if request.method == "GET" and "jinja" in request.path else None
    )
    model = f"{REPO}@{hub.refs['main']}"
    assert "did not send chat_template.jinja" in probe.error(model, "--no-weights")
    assert "lacks config.json" in probe.error(model, "--no-weights", HF_HUB_OFFLINE="1")


def test_two_processes_share_one_download(hub, probe):
    on_weights(hub, cut=30_000, hold=hub.release)
    processes = [probe.start(), probe.start()]
    for process in processes:
        wait_for(process, "progress model.safetensors 30000 100000")
    with open(probe.cache / ".locks" / probe.repo.name / f"{etag(WEIGHTS)}.lock") as lock:
        pytest.raises(BlockingIOError, fcntl.flock, lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    hub.release.set()
    assert [contents(probe.finish(process)) for process in processes] == [MODEL, MODEL]
    assert ranges(hub) == [None]


def test_refusals_name_the_fix(hub, probe):
    assert "check the spelling" in probe.error("owner/typo")
    assert "has no revision v9" in probe.error(f"{REPO}@v9")
    assert "unset HF_HUB_OFFLINE" in probe.error(HF_HUB_OFFLINE="1")
    assert not probe.cache.exists()
    hub.publish({"model.gguf": b"gguf"})
    assert "has no config.json" in probe.error()
    hub.publish(CONFIGS | STRAYS)
    assert "with safetensors weights" in probe.error()
    hub.publish({name: content for name, content in sharded("a", "b").items() if name != "b"})
    assert "lacks b, which" in probe.error()
    hub.tamper = lambda *_: refusal(401, "GatedRepo")
    assert f"ask for access at {hub.url}/{REPO}, and set HF_TOKEN" in probe.error()
    assert "your token is valid" in probe.error(HF_TOKEN="old")
    hub.tamper = lambda *_: Reply(403)
    assert "is denied (HTTP 403)" in probe.error()
    hub.tamper = lambda *_: Reply(302, {"Location": f"/{REPO}/resolve/main/config.json"})
    assert "redirects more than" in probe.error()


def test_gives_up(hub, probe, dead_url):
    on_weights(hub, cut=0)
    unreachable, stuck = probe.start(HF_ENDPOINT=dead_url), probe.start()
    assert "check the network" in probe.finish(unreachable, status=1)
    assert "cannot fetch model.safetensors" in probe.finish(stuck, status=1)
    assert len(ranges(hub)) == 4


def test_disks_that_take_no_more(hub, probe):
    (probe.home / "file").touch()
    assert "set HF_HUB_CACHE" in probe.error(HF_HUB_CACHE="file/cache")
    assert "make room" in probe.error(setup=limit_file_size)
    hub.tamper = lambda _, reply: reply.headers.update(
        {"X-Linked-Size": str(2**62)} if reply.status == 302 else {}
    )
    assert "are free" in probe.error()


@pytest.mark.parametrize(
    ("header", "value"),
    [
        ("X-Repo-Commit", "../../../../../escaped"),
        ("X-Linked-Etag", '"../../../../../escaped"'),
        ("X-Linked-Etag", '".."'),
        ("X-Linked-Size", "-1"),
    ],
)
def test_refuses_bad_metadata(hub, probe, header, value):
    hub.tamper = lambda _, reply: reply.headers.update({header: value})
    assert "which the Hugging Face hub would not" in probe.error()
    assert not list(probe.home.iterdir())


def test_refuses_shards_outside_the_snapshot(hub, probe):
    for name in ["../../../../../../escaped", str(probe.home / "escaped")]:
        hub.publish(sharded(name))
        assert "not a file inside" in probe.error()
    assert not list(probe.home.rglob("escaped"))


def test_a_mirror_without_redirects_or_error_codes(hub, probe):
    def mirror(request, reply):
        content = MODEL.get(request.path.rpartition("/")[2])
        if content is None:
            return Reply(404)
        return Reply(200, {"ETag": f'W/"{etag(content)}"', "X-Repo-Commit": hub.refs["main"]}, content)

    hub.tamper = mirror
    assert contents(probe.folder()) == MODEL


def test_huggingface_hub_opens_our_download(hub, probe, reference):
    folder = probe.folder()
    assert reference(local_files_only=True) == folder
    assert try_to_load_from_cache(REPO, "generation_config.json", probe.cache) is _CACHED_NO_EXIST
    scan = scan_cache_dir(probe.cache)
    assert (scan.warnings, scan.size_on_disk) == ([], sum(map(len, MODEL.values())))
    hub.requests.clear()
    assert reference(allow_patterns=list(MODEL)) == folder
    assert not [request for request in hub.requests if request.path.startswith("/content")]


def test_opens_a_download_of_huggingface_hub(hub, probe, reference, dead_url):
    folder = reference(allow_patterns=["*.json", "model.safetensors"])
    assert probe.folder(HF_HUB_OFFLINE="1") == probe.folder(HF_ENDPOINT=dead_url) == folder
    hub.tamper = lambda *_: refusal(401, "GatedRepo")
    assert probe.folder() == folder

    hub.tamper = lambda *_: hub.release.wait() and None
    start = time.monotonic()
    assert probe.folder(HF_HUB_ETAG_TIMEOUT="1500000000") == folder
    assert time.monotonic() - start < 6
    assert "chat_template.jinja" not in contents(folder)

    hub.release.set()
    hub.requests.clear()
    assert contents(probe.folder()) == MODEL
    assert not ranges(hub)
    hub.requests.clear()
    probe.folder()
    assert asked(hub) == ["HEAD main/config.json"]


def test_a_lone_config_is_not_a_tokenizer(probe, reference):
    reference(allow_patterns=["config.json"])
    assert "lacks tokenizer.json" in probe.error(REPO, "--no-weights", HF_HUB_OFFLINE="1")
    assert contents(probe.folder(REPO, "--no-weights")) == CONFIGS
