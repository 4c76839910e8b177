"""Start-ups from a mock hub: what is refused before the weights, and which revision runs."""

import json
import os
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from gguf_files import convert, tokenizer_metadata, write
from mock_hub import REPO, is_large
from safetensors.torch import load, save
from test_hub import asked, contents, hub  # noqa: F401
from test_lora import DOWN, Adapter, weights_of
from test_models import LLAMA3
from test_ranks import MPIRUN, Ranks
from tiny_models import VOCABULARY, make_model

REQUEST = ["a", "--raw", "--max-tokens", 8, "--temperature", 0, "--device", "cpu", "--threads", 1]
PARTNERS = ["--lora", f"{REPO}@adapter", "--draft", f"{REPO}@drafter"]
CHAT = [word for word in REQUEST if word != "--raw"]


def without_text(files):
    """Each lacks something that a chat needs."""
    weights = {name: data for name, data in retrained(files).items() if name != "chat_template.jinja"}
    yield weights | {"tokenizer_config.json": b"{}"}, "no chat template"
    yield (
        {name: data for name, data in retrained(files).items() if name != "tokenizer.json"},
        "no tokenizer.json",
    )


def changed(files, name, **changes):
    return files | {name: json.dumps(json.loads(files[name]) | changes).encode()}


def retrained(files, *without):
    tensors = {
        name: values.flip(0)
        for name, values in load(files["model.safetensors"]).items()
        if name not in without
    }
    return files | {"model.safetensors": save(tensors)}


class Starts:
    def __init__(self, forerun, mock, cache):
        self.forerun, self.hub, self.cache = forerun, mock, cache
        self.request = REQUEST
        self.env = os.environ | {"HF_ENDPOINT": mock.url, "HF_HUB_CACHE": str(cache), "no_proxy": "*"}
        self.env |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}

    def run(self, *flags, model=REPO):
        result = self.forerun("run", model, *self.request, *flags, env=self.env)
        assert result.returncode == 0, result.stderr
        return result

    def early_refusal(self, *flags, model=REPO):
        """Weights may have been asked for only by closed ranges, which is how headers are read."""
        self.hub.requests.clear()
        message = self.forerun.refusal("run", model, *self.request, *flags, env=self.env)
        assert all(r.headers.get("range", "-")[-1] != "-" for r in self.hub.requests if r.to_storage)
        assert not [path for path in self.cache.rglob("*") if is_large(path.name)]
        return message

    def ref(self, name="main"):
        return (self.cache / "models--owner--model/refs" / name).read_text()


@pytest.fixture
def starts(forerun, hub, tmp_path):  # noqa: F811
    return Starts(forerun, hub, tmp_path / "cache")


@pytest.fixture(scope="module")
def model(tiny):
    return contents(tiny)


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    return contents(Adapter(weights_of(tiny)).add(DOWN).save(tmp_path_factory.mktemp("hub") / "adapter"))


def test_a_model_is_refused_before_its_weights(starts, model):
    for name, changes, words in [
        ("config.json", {"model_type": "rwkv7", "architectures": ["Rwkv7ForCausalLM"]}, "rwkv7"),
        ("config.json", {"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ("tokenizer.json", {"model": {"type": "Unigram"}}, "Unigram"),
        ("generation_config.json", {"do_sample": True, "top_p": 7}, "top_p"),
    ]:
        starts.hub.publish(changed(model, name, **changes))
        assert words in starts.early_refusal().replace("Rwkv", "rwkv")
    starts.hub.publish(model)
    assert "the model's context has" in starts.early_refusal("--max-model-len", 10**6)


def test_an_adapter_or_drafter_is_refused_before_all_weights(starts, model, adapter):
    tokenizer = json.loads(model["tokenizer.json"])["model"]
    tokenizer["vocab"] |= {"a": tokenizer["vocab"]["b"], "b": tokenizer["vocab"]["a"]}
    eagle = {"model.safetensors": save({"fc.weight": load(model["model.safetensors"])[DOWN + ".weight"]})}
    starts.hub.publish(model)
    for ref, files, words in [
        ("adapter", changed(adapter, "adapter_config.json", peft_type="IA3"), "peft_type"),
        ("adapter", changed(adapter, "adapter_config.json", use_dora=True), "lora_magnitude_vector"),
        ("drafter", changed(model, "config.json", architectures=["Gemma4DSparkModel"]), "Gemma 4"),
        ("drafter", changed(model, "config.json", model_type="rwkv7", architectures=None), "rwkv7"),
        ("drafter", changed(model, "tokenizer.json", model=tokenizer), "tokenizer differs"),
        ("drafter", changed(model, "config.json", target_hidden_size=4096) | eagle, "target_hidden_size"),
    ]:
        starts.hub.publish(adapter, "adapter")
        starts.hub.publish(model, "drafter")
        starts.hub.publish(files, ref)
        assert words in starts.early_refusal(*PARTNERS)


def test_flags_that_do_not_fit_the_model_are_refused_before_its_weights(starts, model, adapter):
    starts.hub.publish(model)
    assert "no MTP layer" in starts.early_refusal("--draft", "mtp")
    for draft in ("auto", "lookup"):
        assert "a static tree needs" in starts.early_refusal("--tree", "[[0]]", "--draft", draft)
    factors = load(adapter["adapter_model.safetensors"])
    for tensors, words in [
        ({name.replace("layers.1", "layers.7"): values for name, values in factors.items()}, "has no place"),
        ({name: v.repeat(1, 2) if "lora_A" in name else v for name, v in factors.items()}, "has the shape"),
    ]:
        starts.hub.publish(adapter | {"adapter_model.safetensors": save(tensors)}, "adapter")
        assert words in starts.early_refusal(*PARTNERS[:2])
    starts.run("--tree", "[[0]]", "--draft", "self")


def test_a_model_that_cannot_chat_is_refused_and_displaces_nothing(starts, model):
    starts.request = CHAT
    for files, words in without_text(model):
        starts.hub.publish(files)
        assert words in starts.early_refusal()
    first = starts.hub.publish(model)
    text = starts.run().stdout
    for files, words in without_text(model):
        starts.hub.publish(files)
        result = starts.run()
        assert result.stdout == text and words in result.stderr and starts.ref() == first


def test_gguf_is_judged_by_its_headers(starts, model, tmp_path):
    def publish(more_metadata=None, more_tensors=None):
        folder = tmp_path / f"gguf{len(starts.hub.commits)}"
        folder.mkdir()
        every = tensors | (more_tensors or {})
        write(
            folder / "m-F32.gguf",
            metadata | (more_metadata or {}),
            every,
            split_max_tensors=len(every) // 2 + 1,
        )
        starts.hub.publish(contents(folder))
        return min(folder.iterdir())

    wide = make_model("llama", intermediate_size=1024, rope_parameters=LLAMA3 | {"rope_theta": 1e4})
    metadata, tensors = convert(wide, lambda _: "F32")
    metadata |= tokenizer_metadata(json.loads(model["tokenizer.json"]), "gpt-2", VOCABULARY)
    metadata["general.description"] = "a header of several requests " * 5000
    name = f"{REPO}:F32"
    publish({"general.architecture": "rwkv7"})
    assert "rwkv7" in starts.early_refusal(model=name)
    publish({"tokenizer.ggml.pre": "unheard-of"})
    assert "unheard-of" in starts.early_refusal(model=name)
    publish(None, {"blk.1.last.weight": (np.zeros((1, 66), np.uint8), "TQ2_0")})
    assert "stored as TQ2_0" in starts.early_refusal(model=name)
    local = publish()
    assert "the model's context has" in starts.early_refusal("--max-model-len", 10**6, model=name)

    def without_ranges(request, reply):
        if request.to_storage:
            return starts.hub.answer(replace(request, headers={}))

    starts.hub.tamper = without_ranges
    assert starts.run(model=name).stdout == starts.run(model=local).stdout


def test_a_start_asks_once_and_waits_once(starts, model, adapter):
    for files, ref in [(model, "main"), (adapter, "adapter"), (model, "drafter")]:
        starts.hub.publish(files, ref)
    text = starts.run(*PARTNERS).stdout
    questions = ["HEAD main/config.json", "HEAD adapter/adapter_config.json", "HEAD drafter/config.json"]
    assert [line for line in asked(starts.hub) if line.index("/") < 40] == questions
    starts.run(*PARTNERS)
    assert asked(starts.hub) == questions
    starts.hub.tamper = lambda *_: starts.hub.release.wait() and None
    result = starts.run(*PARTNERS)
    assert result.stdout == text and result.stderr.count("cannot be checked for updates") == 3
    assert asked(starts.hub) == questions[:1]


def test_an_update_that_cannot_run_is_dropped_alone(starts, model, adapter):
    first, first_adapter = starts.hub.publish(model), starts.hub.publish(adapter, "adapter")
    flags = PARTNERS[:2]
    text = starts.run(*flags).stdout
    for files in [
        changed(model, "config.json", model_type="rwkv7", architectures=None),
        retrained(model, DOWN + ".weight"),
    ]:
        starts.hub.publish(files)
        result = starts.run(*flags)
        assert result.stdout == text and "since its update failed" in result.stderr
        assert starts.ref() == first
    second = starts.hub.publish(retrained(model))
    starts.hub.publish(changed(adapter, "adapter_config.json", peft_type="IA3"), "adapter")
    assert starts.run(*flags).stdout != text
    assert (starts.ref(), starts.ref("adapter")) == (second, first_adapter)


@pytest.mark.full_size
@pytest.mark.parametrize("row", [0, -1])
def test_ranks_drop_an_update_that_fails_on_one(starts, model, row):
    starts.forerun = Ranks(starts.forerun, "--tp 2")
    first = starts.hub.publish(model)
    text = starts.run().stdout
    tensors = load(retrained(model)["model.safetensors"])
    tensors["model.layers.1.mlp.up_proj.weight"][row, 0] = float("nan")
    starts.hub.publish(model | {"model.safetensors": save(tensors)})
    result = starts.run()
    assert result.stdout == text and "not finite" in result.stderr and starts.ref() == first
    second = starts.hub.publish(retrained(model))
    assert starts.run().stdout != text and starts.ref() == second


@pytest.mark.full_size  # the sanitizers would report what MPI never frees
def test_ranks_run_one_commit(starts, model):
    def run_ranks():
        """Only the first rank to ask hears of the newest commit."""
        replies = [None]
        starts.hub.tamper = lambda request, _: (
            (replies.pop() if replies else lagging) if "/main/" in request.path else None
        )
        command = [*MPIRUN, "-n", 2, starts.forerun.path, "run", REPO, *REQUEST, "--tp", 2]
        return subprocess.run(
            list(map(str, command)), env=starts.env, input="", capture_output=True, text=True, timeout=120
        )

    first = starts.hub.publish(model)
    starts.run()
    lagging = starts.hub.answer(starts.hub.requests[0])
    starts.hub.publish(retrained(model))
    result = run_ranks()
    assert result.returncode == 0 and starts.ref() == first, result.stderr
    starts.env["HF_HUB_CACHE"] += "-empty"
    result = run_ranks()
    assert result.returncode != 0 and "the ranks have different revisions" in result.stderr, result.stderr
