"""Pipeline stages under mpirun: they give one rank's bits, and its drafts too."""

import json
import re

import pytest
from command import accepted, outputs
from expert_models import make_family, save
from family_models import make_recent
from gguf_files import convert, write
from plain_block import Block
from plain_eagle import Eagle
from plain_v4_dspark import V4Dspark
from served import Server
from test_eagle import MIXED_REQUESTS, target  # noqa: F401
from test_family_drafters import DRAFTERS
from test_gguf_architectures import converted
from test_lora import Adapter, weights_of
from test_mtp import WithMtp
from test_ranks import ONE_OR_TWO, REQUESTS, Ranks, two_hosts  # noqa: F401
from test_vision_families import model_of, requests_of  # noqa: F401
from tiny_models import make_model, save_tokenizer

pytestmark = pytest.mark.full_size  # the sanitizers would report what MPI never frees

TREES = ["--draft-tokens", 12, "--prefill-chunk", 23]
GEMMA_LAYERS = {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3}


def check_stages(forerun, device, stages, model, *flags, requests=REQUESTS, leeway=0):
    """Trees have a fixed size, so the same drafts must be accepted."""
    alone = forerun.answers(model, requests, "--device", device, *flags)
    staged = Ranks(forerun, f"--pp {stages}", device).answers(model, requests, *flags)
    assert outputs(staged) == outputs(alone)
    assert abs(accepted(staged) - accepted(alone)) <= leeway and accepted(alone) > 5


@pytest.mark.parametrize(
    ("name", "stages", "changes"),
    [
        ("qwen3.5-alike-experts", 3, {}),
        ("gemma-shared", 2, GEMMA_LAYERS | {"hidden_size_per_layer_input": 128}),
        ("gpt-oss", 2, {}),
        ("nemotron-h", 5, {}),
        ("glm-moe-dsa", 2, {}),
        ("deepseek-v4", 2, {}),
        ("qwen4-experts", 2, {}),
    ],
)
def test_a_family_drafts_with_its_own_copy(forerun, device, tmp_path, name, stages, changes):
    check_stages(
        forerun, device, stages, save(make_recent(name, **changes), tmp_path), "--draft", "self", *TREES
    )


@pytest.mark.parametrize("kind", ["eagle3", "dspark", "model", "lookup", "static"])
def test_a_drafter_runs_in_the_last_stage(forerun, target, device, tmp_path, kind):  # noqa: F811
    folder, model, favourites = target
    if kind in ("eagle3", "static"):
        drafter = Eagle(own_head=False).draw(model, favourites).save(tmp_path / "drafter", "speculators")
    elif kind == "dspark":
        drafter = Block(markov="vanilla", reduced=True).draw(model, favourites).save(tmp_path / "drafter")
    else:
        drafter = folder if kind == "model" else kind
    flags = ["--tree", "[[0], [1], [0, 0]]"] if kind == "static" else TREES
    # One GPU plans a round ahead, so it learns a round later that a smaller model must catch up.
    leeway = 5 if (kind, device) == ("model", "cuda") else 0
    check_stages(
        forerun,
        device,
        3,
        folder,
        "--draft",
        drafter,
        *flags,
        requests=MIXED_REQUESTS + REQUESTS,
        leeway=leeway,
    )


@pytest.mark.parametrize("name", ["mtp", "assistant", "deepseek-v4", "dspark-v4"])
def test_a_familys_own_drafter_runs_in_the_last_stage(forerun, device, tmp_path, name):
    drafter = V4Dspark().draw() if name == "dspark-v4" else DRAFTERS[name]()
    named = drafter.save(tmp_path)
    check_stages(forerun, device, 2, tmp_path, "--draft", "auto" if name == "dspark-v4" else named, *TREES)


@pytest.mark.parametrize("name", ["qwen3-vl", "gemma3"])
def test_images_pass_through_the_stages(forerun, model_of, device, name):  # noqa: F811
    folder = model_of(name)
    check_stages(forerun, device, 2, folder, "--draft", "self", *TREES, requests=requests_of(folder))


def test_gguf_files_adapters_and_fitted_weights_are_split(forerun, device, tmp_path):
    model = make_model("llama", hidden_size=64, intermediate_size=128, head_dim=16, num_hidden_layers=3)
    folder = save(model, tmp_path / "model")
    adapter = Adapter(weights_of(folder)).add_to_layers().save(tmp_path / "lora")
    check_stages(forerun, device, 2, folder, "--quant", "int4", "--lora", adapter, *TREES)
    check_stages(forerun, device, 3, write(tmp_path / "m.gguf", *convert(model, lambda _: "Q8_0")), *TREES)


def test_a_stage_skips_the_tables_of_another_in_a_gguf_file(forerun, device, tmp_path):
    path = write(tmp_path / "m.gguf", *converted("qwen4", tmp_path / "folder"))
    check_stages(forerun, device, 2, path, "--draft", "self", *TREES)


def test_more_stages_take_no_more_logits(forerun, tmp_path):
    save_tokenizer(folder := save(make_model("llama", vocab_size=50_000, num_hidden_layers=3), tmp_path))

    def activations(layout):
        ranks = Ranks(forerun, layout)
        server = Server(ranks, folder, *ranks.flags)
        server.process.terminate()
        return float(re.search(r"model: .* activations ([0-9.]+) MB", server.log())[1])

    assert activations("--pp 3") < 1.2 * activations("--pp 1")


def test_auto_gives_up_a_drafter_that_would_shorten_the_context(forerun, tmp_path):
    WithMtp("v3", max_position_embeddings=1 << 20).save(tmp_path)
    ranks = Ranks(forerun, "--pp 2")
    flags = ["--max-batch", 1, *ranks.memory_flags(tmp_path, 60)]
    result = ranks("run", tmp_path, "--input", "-", *flags, stdin=json.dumps(REQUESTS[0]).encode())
    assert result.returncode == 0 and result.stderr.count("drafting with lookup alone") == 1, result.stderr


@pytest.mark.parametrize("name", ["qwen3.5", "gemma"])
def test_preemption_and_the_prefix_cache_change_no_bit(forerun, device, tmp_path, name):
    folder = save(make_recent(name), tmp_path)
    requests = [request | {"max_tokens": 40} for request in REQUESTS] * 2
    expected = outputs(forerun.answers(folder, requests, "--device", device, "--draft", "none"))
    flags = ["--kv-cache-tokens", 224, "--kv-host-gib", 0.1, "--prefill-chunk", 20]
    staged = Ranks(forerun, "--pp 2", device).answers(folder, requests, *flags)
    assert outputs(staged) == expected
    assert sum(answer["stats"]["cached_tokens"] for answer in staged) > 100


@pytest.mark.parametrize(
    ("layout", "drafter"), [("--tp 2 --ep 2", "mtp"), ("--tp 2", "self"), ("--dcp 2", "mtp")]
)
def test_stages_of_several_ranks_give_the_bits_of_one_such_stage(forerun, device, tmp_path, layout, drafter):
    WithMtp("v3.2", index_topk=40).save(tmp_path)
    flags = ["--draft", drafter, *TREES]
    staged = Ranks(forerun, f"{layout} --pp 2", device).answers(tmp_path, REQUESTS, *flags)
    assert outputs(staged) == outputs(Ranks(forerun, layout, device).answers(tmp_path, REQUESTS, *flags))
    assert accepted(staged) > 10


def test_a_server_has_grammars_stop_strings_and_prompt_scores(forerun, tiny):
    """A stop string cancels a request, perhaps while one of its rounds is in the pipeline."""
    ranks = Ranks(forerun, "--pp 2")
    server = Server(ranks, tiny, *ranks.flags, "--draft", "self", "--prefill-chunk", 20)
    try:
        ask = {
            "model": "any",
            "messages": [{"role": "user", "content": "Hello"}],
            "n": 6,
            "seed": 1,
            "max_tokens": 60,
        }
        create = server.openai().chat.completions.create
        whole = [choice.message.content for choice in create(**ask).choices]
        stopped = [choice.message.content for choice in create(**ask, stop=list("aeio")).choices]
        assert stopped == [re.split("[aeio]", text)[0] for text in whole] != whole
        reply = create(**ask, response_format=ONE_OR_TWO)
        assert all(json.loads(choice.message.content)["a"] in (1, 2) for choice in reply.choices)
        scores = server.openai().completions.create(
            model="any", prompt=[*range(90)], echo=True, logprobs=0, max_tokens=0
        )
    finally:
        server.process.terminate()
    alone = Server(forerun, tiny, "--device", "cpu")
    try:
        expected = alone.openai().completions.create(
            model="any", prompt=[*range(90)], echo=True, logprobs=0, max_tokens=0
        )
        assert scores.choices[0].logprobs == expected.choices[0].logprobs
    finally:
        alone.process.terminate()


def test_an_impossible_pipeline_is_refused(forerun, tmp_path):
    folder = save(make_family("qwen3"), tmp_path)
    for layout, words in [("--pp 3", "too few layers"), ("--pp 2 --dp 2", "not with --dp")]:
        result = Ranks(forerun, layout)("run", folder, "--input", "-")
        assert result.returncode != 0 and result.stderr.count(words) == 1, result.stderr
    for flag in ("--pipeline-parallel-size", "-pp", "-dcp"):
        assert "mpirun -n 2" in forerun.refusal("run", folder, "--input", "-", flag, 2)


def test_two_stages_over_tcp(forerun, tiny, two_hosts):  # noqa: F811
    flags = ["--device", "cpu", "--draft", "self", *TREES]
    apart = Ranks(forerun, "--pp 2", launcher=two_hosts).answers(tiny, REQUESTS, *flags)
    assert outputs(apart) == outputs(forerun.answers(tiny, REQUESTS, *flags))
