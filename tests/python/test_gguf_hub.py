"""owner/name:quant, against a mock hub."""

import pytest
import torch
from gguf_files import convert, write
from huggingface_hub import scan_cache_dir, try_to_load_from_cache
from mock_hub import REPO, Reply
from test_gguf import MODELS, SMALL
from test_hub import MODEL, asked, contents, hub, probe, spoil  # noqa: F401
from test_models import our_logits
from tiny_models import make_model

PARTS = [f"Q8_0/m-Q8_0-0000{i}-of-00002.gguf" for i in (1, 2)]
NAMES = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m.f16.gguf", "m-BF16.gguf", "mmproj-F16.gguf", *PARTS]
NAMES += ["a-Q2_K.gguf", "b-Q2_K.gguf", "../up-Q3_K.gguf", "MTP/mtp-m-BF16.gguf"]
FILES = {name: name.encode() * 9 for name in NAMES}


@pytest.fixture
def files(hub):  # noqa: F811
    """Publishes them, and gives the commit."""
    return hub.publish(MODEL | FILES)


def test_a_quant_fetches_its_files_once(hub, probe, files):  # noqa: F811
    snapshot, fetched = probe.repo / "snapshots" / files, {}
    for quant, names in [("q4_k_m", NAMES[:1]), ("F16", NAMES[2:3]), ("Q8_0", PARTS), ("b-Q2_K", NAMES[8:9])]:
        model = f"{REPO}:{quant}"
        assert "unset HF_HUB_OFFLINE" in probe.error(model, HF_HUB_OFFLINE="1")
        assert probe.folder(model) == snapshot / names[0]
        fetched |= {name: FILES[name] for name in names}
        hub.requests.clear()
        assert probe.folder(model) == probe.folder(model, HF_HUB_OFFLINE="1") == snapshot / names[0]
        assert contents(snapshot) == fetched and asked(hub) == [f"HEAD main/{names[0]}"]
    assert try_to_load_from_cache(REPO, PARTS[1], probe.cache) == str(snapshot / PARTS[1])
    assert not scan_cache_dir(probe.cache).warnings
    (snapshot / PARTS[1]).unlink()
    assert probe.folder(f"{REPO}:Q8_0") and contents(snapshot) == fetched
    assert probe.folder() == snapshot and contents(snapshot) == fetched | MODEL


def test_a_cached_file_does_not_stand_in_for_another(probe, files):  # noqa: F811
    for quant, name in [("mtp-BF16", -1), ("UD-Q4_K_M", 1), ("Q4_K_M", 0), ("BF16", 3), ("F16", 2)]:
        assert probe.folder(f"{REPO}:{quant}") == probe.repo / "snapshots" / files / NAMES[name]


def test_a_dynamic_quant_may_be_split_in_a_subfolder(build, hub, probe, tmp_path):  # noqa: F811
    """The first part holds only the metadata."""
    family, settings, kind, kinds = MODELS["qwen3moe-iq"]
    model = convert(make_model(family, **SMALL | settings), lambda name: kinds.get(name.split(".")[-2], kind))
    write(tmp_path / "x-UD-Q2_K_XL.gguf", *model, split_max_tensors=8, small_first_shard=True)
    parts = {f"UD-Q2_K_XL/{path.name}": path.read_bytes() for path in sorted(tmp_path.glob("*.gguf"))}
    others = ["x-Q2_K.gguf", "x-Q2_K_L.gguf", "UD-IQ1_S/x-UD-IQ1_S-00001-of-00001.gguf"]
    snapshot = probe.repo / "snapshots" / hub.publish(parts | {name: name.encode() for name in others})
    first = probe.folder(f"{REPO}:UD-Q2_K_XL")
    assert first == snapshot / min(parts) and contents(snapshot) == parts and len(parts) == 3
    whole = write(tmp_path / "whole.gguf", *model)
    assert torch.equal(*(our_logits(build, path, "cpu", [[1, 2, 3]]) for path in (first, whole)))


def test_updates(hub, probe, files):  # noqa: F811
    split, other = probe.folder(f"{REPO}:Q8_0"), probe.folder(f"{REPO}:F16")
    hub.publish(FILES | {PARTS[1]: b"new"})
    spoil(hub, PARTS[1])
    assert probe.folder(f"{REPO}:Q8_0") == split and "arrived damaged" in probe.notes()
    hub.tamper = lambda *_: None
    assert contents(probe.folder(f"{REPO}:Q8_0").parents[1]) == {PARTS[0]: FILES[PARTS[0]], PARTS[1]: b"new"}
    assert probe.folder(f"{REPO}:F16", HF_HUB_OFFLINE="1") == other
    hub.publish({"renamed-Q8_0.gguf": b"renamed"})
    assert probe.folder(f"{REPO}:Q8_0").read_bytes() == b"renamed"


def test_a_revision_may_come_first_or_last(hub, probe, files):  # noqa: F811
    commit = hub.publish({"old-Q4_K_M.gguf": b"old"}, "refs/pr/1")
    for model in (f"{REPO}:Q4_K_M@refs/pr/1", f"{REPO}@refs/pr/1:Q4_K_M", f"{REPO}:Q4_K_M@{commit}"):
        assert probe.folder(model).read_bytes() == b"old"
    assert "has no revision v9" in probe.error(f"{REPO}:Q4_K_M@v9")


def test_refusals_list_the_quants(hub, probe, files):  # noqa: F811
    listed = "choose one of these: mtp-BF16, Q8_0, a-Q2_K, b-Q2_K, BF16, Q4_K_M, UD-Q4_K_M, f16\n"
    assert f"no GGUF file for :Q3_K; {listed}" in probe.error(f"{REPO}:Q3_K")
    assert f"more than one GGUF file for :Q2_K; {listed}" in probe.error(f"{REPO}:Q2_K")
    for model in (f"{REPO}:", f"{REPO}:a:b", f"{REPO}:../a"):
        assert "owner/name:Q4_K_M" in probe.error(model)
    hub.publish({PARTS[0]: b"half"})
    assert f"lacks {PARTS[1]}" in probe.error(f"{REPO}:Q8_0")
    assert f"as in {REPO}:Q4_K_M" in probe.error()
    hub.publish(MODEL)
    assert "has no GGUF model; leave :Q8_0 out" in probe.error(f"{REPO}:Q8_0")
    hub.tamper = lambda *_: Reply(200, body=b"<html>")
    assert "is not the hub's list of files" in probe.error(f"{REPO}:Q8_0")
