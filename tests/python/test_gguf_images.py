"""Vision towers in mmproj files: their tensors, their metadata, and which file goes with a model."""

import functools
import json
import random
import re

import numpy as np
import pytest
from command import few_sanitized, outputs
from gguf_files import dequantise, quantise
from gguf_towers import VisionTwins
from mock_hub import REPO, Reply
from test_hub import asked, contents, hub, probe  # noqa: F401
from tiny_models import copy_model, edit_json
from vision_models import VISION_FAMILIES, picture, request, turn

FLAGS = ["--device", "cpu", "--draft", "none", "--threads", 1]
# The small Gemma 4 has too few positions for the usual budget of tokens.
BUDGETS = {name: ["--image-max-tokens", 70] if "gemma4" in name else [] for name in VISION_FAMILIES}


@pytest.fixture(scope="module")
def twins_of(tmp_path_factory):
    return functools.cache(lambda name: VisionTwins(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def twins(twins_of):
    return twins_of("smolvlm")


def answers(forerun, twins, model, *flags):
    cases = [(picture(0), "What is it?"), ("Compare ", picture(1, 130, 41), picture(2, 20, 20))]
    requests = [request(twins.folder, turn(*parts), max_tokens=6) for parts in cases]
    found = forerun.answers(model, requests, *FLAGS, *flags)
    assert all(answer["logprobs"] for answer in found)
    return outputs(found)


def tower_used(forerun, model, *flags, **options):
    """The name of the mmproj file that was found and has read a picture, or None; and the notices."""
    body = json.dumps({"messages": [turn(picture(0))], "max_tokens": 1}).encode()
    result = forerun("run", model, "--input", "-", *FLAGS, *flags, stdin=body, **options)
    assert result.returncode == 0, result.stderr
    found = re.search(r"reading images with (\S+)", result.stderr)
    assert (json.loads(result.stdout)["prompt_token_ids"].count(261) >= 9) == bool(found)  # <image>
    return found and found[1], result.stderr


@pytest.mark.parametrize("name", few_sanitized(list(VISION_FAMILIES)))
def test_a_pair_answers_as_its_folder_does(forerun, twins_of, tmp_path, name):
    twins = twins_of(name)
    model = twins.write_model(tmp_path / "m-BF16.gguf")
    twins.write_mmproj(tmp_path / "mmproj-BF16.gguf")
    expected = answers(forerun, twins, twins.folder, *BUDGETS[name])
    assert answers(forerun, twins, model, *BUDGETS[name]) == expected


def test_early_files_swap_the_mlp_and_leave_sizes_out(forerun, twins, tmp_path):
    folder = copy_model(twins.folder, tmp_path)
    edit_json(folder / "preprocessor_config.json", size={"longest_edge": 4 * 48})
    other = {"up": "down", "down": "up"}
    swapped = {re.sub("up|down", lambda m: other[m[0]], name): own for name, own in twins.tensors.items()}
    sizes = {"clip.vision.preproc_image_size": None, "clip.vision.feed_forward_length": 3072}
    model = twins.write_model(tmp_path / "m.gguf")
    mmproj = twins.write_mmproj(tmp_path / "tower", sizes, swapped)
    assert answers(forerun, twins, model, "-mm", mmproj) == answers(forerun, twins, folder)


def test_a_tower_may_be_quantised(forerun, twins_of, tmp_path):
    """The projector's inputs are whole blocks of Q8_0. A CPU rounds activations for such a matrix."""
    twins = twins_of("mistral3")
    name = "mm.patch_merger.weight"
    stored = quantise(twins.tensors[name], "Q8_0")
    model = twins.write_model(tmp_path / "m.gguf")
    coded = twins.write_mmproj(tmp_path / "coded", tensors={name: (stored, "Q8_0")}, kind="F16")
    plain = twins.write_mmproj(tmp_path / "plain", tensors={name: dequantise(stored, "Q8_0")})
    for ours, expected in zip(
        *(answers(forerun, twins, model, "--mmproj", path) for path in (coded, plain)), strict=True
    ):
        assert ours["logprobs"][0] == pytest.approx(expected["logprobs"][0], abs=0.03)


NAN = np.full((40, 40), np.nan, "f")


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    few_sanitized(
        [
            ({"clip.projector_type": "mlp"}, {}, 'clip.projector_type is "mlp", but must be one of idefics3'),
            ({"clip.has_vision_encoder": None}, {}, "holds no vision tower"),
            ({"clip.projector_type": "gemma3"}, {}, "gemma3 tower, which does not fit the llama model"),
            ({"clip.vision.projection_dim": 64}, {}, "for a model with a width of 64"),
            ({"clip.vision.image_std": [1.0, 0.0, 1.0]}, {}, "image_std"),
            ({"clip.vision.block_count": 1}, {}, "has the tensor v.blk.1."),
            ({"clip.vision.block_count": 3}, {}, "lacks the tensor v.blk.2."),
            ({}, {"v.blk.1.attn_q.weight": NAN}, "v.blk.1.attn_q.weight"),
            ({}, {"v.post_ln.bias": NAN[0]}, "v.post_ln.bias"),
            ({}, {"v.post_ln.bias": NAN[0, :8]}, "has the shape [8], but the metadata implies [40]"),
        ]
    ),
)
def test_a_bad_file_is_an_error_only_if_it_was_named(forerun, twins, tmp_path, metadata, tensors, message):
    model = twins.write_model(tmp_path / "m.gguf")
    mmproj = twins.write_mmproj(tmp_path / "mmproj.gguf", metadata, tensors)
    assert message in forerun.refusal("run", model, "Hi", "--mmproj", mmproj, *FLAGS)
    used, notices = tower_used(forerun, model)
    assert used is None and "images are off" in notices and message in notices


def test_the_model_must_have_the_towers_tokens_and_depth(forerun, twins, twins_of, tmp_path):
    tokens = [token.replace("<image>", "<other>") for token in twins.text_metadata["tokenizer.ggml.tokens"]]
    model = twins.write_model(tmp_path / "m.gguf", {"tokenizer.ggml.tokens": tokens})
    twins.write_mmproj(tmp_path / "mmproj.gguf")
    assert "lacks the added token <image>" in tower_used(forerun, model)[1]
    qwen = twins_of("qwen3-vl")
    qwen.write_model(model, {"qwen3vl.n_deepstack_layers": 3})
    qwen.write_mmproj(tmp_path / "mmproj.gguf")
    assert "a deepstack depth of 2, and" in tower_used(forerun, model)[1]
    qwen.write_model(model, {"qwen3vl.rope.dimension_sections": [3, 2, 1, 1]})
    assert "must be three whole numbers and a 0" in forerun.refusal("run", model, "Hi")


def test_the_flag_needs_a_gguf_file_and_a_gguf_model(forerun, twins, tmp_path):
    model, mmproj = twins.write_model(tmp_path / "m.gguf"), twins.write_mmproj(tmp_path / "mmproj.gguf")
    for flags, message in [
        ([model, "--mmproj", tmp_path / "none.gguf"], "must be the path of a GGUF file"),
        ([model, "--mmproj", mmproj, "--no-mmproj"], "give only one"),
        ([model, "--mmproj", model], "holds no vision tower"),
        ([twins.folder, "--mmproj", mmproj], "is not a GGUF model"),
    ]:
        assert message in forerun.refusal("run", *flags, "Hi")
    used, notices = tower_used(forerun, model, "--no-mmproj")
    assert used is None and "images are off" not in notices


def test_damaged_metadata_never_crashes(forerun, twins_of, tmp_path):
    rng = random.Random(0)
    values = [None, 0, 1, 3, 7, 16, -1, 4096, 2**31 - 1, 0.5, float("nan"), "x", True, [1], [1e38] * 3, ["x"]]
    body = json.dumps({"messages": [turn(picture(0))], "max_tokens": 1}).encode()
    refused = 0
    for name in ("smolvlm", "qwen3-vl", "gemma3", "gemma4-small", "gemma4-unified", "mistral3"):
        twins = twins_of(name)
        model = twins.write_model(tmp_path / "m.gguf")
        keys = [key for key in twins.metadata if key.startswith("clip.")]
        for _ in range(12):
            metadata = {key: rng.choice(values) for key in rng.sample(keys, rng.choice([1, 1, 2]))}
            shape = [rng.choice([1, 3, 40]) for _ in range(rng.randint(1, 4))]
            tensors = {rng.choice(list(twins.tensors)): np.ones(shape, "f")} if rng.random() < 0.2 else {}
            mmproj = twins.write_mmproj(tmp_path / "tower", metadata, tensors, "F32")
            result = forerun(
                "run", model, "--mmproj", mmproj, "--input", "-", *FLAGS, *BUDGETS[name], stdin=body
            )
            assert result.returncode in (0, 1) and "Sanitizer" not in result.stderr, (metadata, result.stderr)
            assert "runtime error" not in result.stderr, (metadata, result.stderr)
            # Unless an error names the file, a model that only found it would not run.
            assert result.stdout or str(mmproj) in result.stderr, (metadata, result.stderr)
            refused += not result.stdout
    assert 36 < refused < 70


# The files beside Big-It-Q4_K_M.gguf, whose general.name is "Big It", and the one that it must take. After a
# colon comes a file's general.name. A file with "wide" in its name is for another width.
FOLDERS = [
    ("mmproj-Q8_0.gguf mmproj-F32.gguf mmproj-F16.gguf Big-It-UD-IQ2_XXS.gguf", "mmproj-F16.gguf"),
    ("mmproj-model-f16-Big.gguf Wide-Q8_0.gguf mtp-Big.gguf", "mmproj-model-f16-Big.gguf"),
    ("mmproj-BF16.gguf BigIt.mmproj-Q8_0.gguf:Other Big-Base.gguf", "BigIt.mmproj-Q8_0.gguf"),
    ("mmproj-BF16.gguf:Big-Base mmproj-F16.gguf:big-it Big-Base.gguf", "mmproj-F16.gguf"),
    ("mmproj-wide-BF16.gguf mmproj-F32.gguf", "mmproj-F32.gguf"),
    ("mmproj-F16.gguf Big-Base-Q4_K_M.gguf", None),
    ("mmproj-Big-Base-F16.gguf", None),
    ("mmproj-F16.gguf:Big-Base", None),
    ("mmproj-Big.gguf mmproj-It.gguf", None),
]


def write_files(twins, folder, files):
    twins.write_model(folder / "Big-It-Q4_K_M.gguf", {"general.name": "Big It"})
    for name, _, title in (file.partition(":") for file in files.split()):
        metadata = {"general.name": title or None}
        if "wide" in name.lower():
            metadata |= {"clip.vision.projection_dim": 96, "llama.embedding_length": 96}
        (twins.write_mmproj if "mmproj" in name else twins.write_model)(folder / name, metadata)
    return folder / "Big-It-Q4_K_M.gguf"


@pytest.mark.parametrize(("files", "expected"), FOLDERS)
def test_a_model_takes_only_its_own_file(forerun, twins, tmp_path, files, expected):
    used, notices = tower_used(forerun, write_files(twins, tmp_path, files))
    assert used == expected
    if expected is None:
        assert all(name in notices for name in re.findall(r"mmproj[^ :]+", files)) and "--mmproj" in notices


def test_only_a_quantisations_folder_reaches_its_parent(forerun, twins, tmp_path):
    twins.write_mmproj(tmp_path / "mmproj-F16.gguf")
    assert tower_used(forerun, twins.write_model(tmp_path / "UD-Q4_K_XL/m.gguf"))[0] == "mmproj-F16.gguf"
    assert tower_used(forerun, twins.write_model(tmp_path / "other/m.gguf"))[0] is None


@pytest.fixture
def from_hub(forerun, twins, hub, probe, tmp_path):  # noqa: F811
    """Publishes the files, if any are given, and starts Big-It."""

    def start(files=None, *flags, **env):
        if files is not None:
            folder = write_files(twins, tmp_path / str(len(hub.commits)), files).parent
            hub.publish({path.name: path.read_bytes() for path in sorted(folder.iterdir())})
        hub.requests.clear()
        return tower_used(forerun, f"{REPO}:Q4_K_M", *flags, env=probe.env | env)

    return start


def cached(probe):  # noqa: F811
    return sorted(path.name for path in probe.repo.glob("snapshots/*/*"))


def test_the_hub_gives_one_file_and_only_for_images(from_hub, hub, probe):  # noqa: F811
    assert from_hub("mmproj-F16.gguf:Folder mmproj-BF16.gguf:Folder", "--no-mmproj")[0] is None
    assert not [line for line in asked(hub) if "mmproj" in line]
    assert from_hub(HF_HUB_OFFLINE="1")[0] is None
    assert from_hub()[0] == "mmproj-BF16.gguf"
    assert cached(probe) == ["Big-It-Q4_K_M.gguf", "mmproj-BF16.gguf"]
    assert from_hub(HF_HUB_OFFLINE="1")[0] == "mmproj-BF16.gguf" and not asked(hub)
    hub.tamper = lambda *_: Reply(503)
    assert from_hub()[0] == "mmproj-BF16.gguf"


def test_the_hub_gives_no_file_that_is_in_doubt(from_hub, hub, probe):  # noqa: F811
    assert "mmproj-F16.gguf may belong to another" in from_hub("mmproj-F16.gguf Big-Base-Q8_0.gguf")[1]
    assert "a width of 96" in from_hub("mmproj-wide.gguf")[1]
    assert set(cached(probe)) == {"Big-It-Q4_K_M.gguf"}
    assert "images are off" not in from_hub("")[1]
    assert from_hub()[0] is None and asked(hub) == ["HEAD main/Big-It-Q4_K_M.gguf"]


def test_a_failed_download_leaves_the_model_running(from_hub, hub):  # noqa: F811
    def refuse(request, _):
        return Reply(403) if "mmproj" in request.path else None

    hub.tamper = refuse
    assert "the mmproj file cannot be fetched" in from_hub("mmproj-F16.gguf")[1]
    hub.tamper = lambda *_: None
    assert from_hub()[0] == "mmproj-F16.gguf"
    hub.tamper = refuse
    used, notices = from_hub("mmproj-F32.gguf")
    assert used == "mmproj-F16.gguf" and "its update failed" in notices


def test_a_vision_model_in_safetensors_brings_its_processor(hub, probe):  # noqa: F811
    names = ["preprocessor_config.json", "processor_config.json", "model.safetensors"]
    files = {"config.json": b'{"vision_config": {}}'} | {name: name.encode() for name in names}
    hub.publish(files)
    assert contents(probe.folder()) == files
