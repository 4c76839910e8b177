"""Decode context parallelism under mpirun: each rank has the KV of some positions."""

import re

import pytest
from command import accepted, outputs
from expert_models import load, make_family, save
from family_models import make_recent
from plain_block import Block
from plain_eagle import Eagle
from served import Server
from test_eagle import MIXED_REQUESTS, target  # noqa: F401
from test_family_drafters import DRAFTERS
from test_mtp import WithMtp
from test_ranks import REQUESTS, Ranks, check_answers, two_hosts  # noqa: F401
from test_vision_families import CASES, model_of, requests_of  # noqa: F401
from tiny_models import make_model, save_tokenizer
from vision_models import VisionOracle

pytestmark = pytest.mark.full_size  # the sanitizers would report what MPI never frees

PLAIN = ["--draft", "none", "--max-batch", 1, "--no-prefix-cache"]
# Over 150 tokens, bf16 flips more sparse keys than the oracle can search for.
SHORTER = [REQUESTS[0] | {"prompt": REQUESTS[0]["prompt"][:10]}, *REQUESTS[1:]]
MODELS = {
    "llama": lambda: make_model("llama"),
    "one-kv-head": lambda: make_model("llama", num_key_value_heads=1),
    "gpt-oss": lambda: make_recent("gpt-oss"),
    "gemma-shared": lambda: make_recent("gemma-shared"),
    "qwen3.5": lambda: make_recent("qwen3.5"),
    "latent": lambda: make_family("v3"),
    "sparse": lambda: make_family("v3.2", index_topk=40),
    "shared-indexer": lambda: make_recent("glm-moe-dsa"),
}


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("llama", "--dcp 3"),
        ("one-kv-head", "--tp 4 --dcp 2"),
        ("gpt-oss", "--dcp 2"),
        ("llama", "--dcp 2 --dp 2"),
        ("gemma-shared", "--dcp 2"),
        ("qwen3.5", "--dcp 2"),
        ("latent", "--tp 2 --dcp 2 --ep 2"),
        ("sparse", "--dcp 3"),
        ("shared-indexer", "--tp 2 --dcp 2"),
    ],
)
def test_answers_match_transformers_and_no_schedule_changes_a_bit(forerun, device, tmp_path, name, layout):
    folder, ranks = save(MODELS[name](), tmp_path), Ranks(forerun, layout, device)
    requests = SHORTER if name == "sparse" else REQUESTS
    plain = ranks.answers(folder, requests, *PLAIN)
    check_answers(load(folder), requests, plain)
    # Trees are deep and bushy, requests are preempted, and the second half returns from the host.
    flags = ["--draft", "self", "--draft-tokens", 40, "--prefill-chunk", 23, "--kv-cache-tokens", 288]
    drafted = ranks.answers(folder, requests * 2, *flags, "--kv-host-gib", 0.1)
    assert outputs(drafted) == outputs(plain * 2)
    assert accepted(drafted) > 20
    if "--dp" not in layout:  # each replica has its own prefix cache
        assert sum(answer["stats"]["cached_tokens"] for answer in drafted) >= 48


@pytest.mark.parametrize("kind", ["eagle3", "dspark", "mtp", "assistant"])
def test_a_trained_drafter_guesses_as_on_one_rank(forerun, target, device, tmp_path, kind):  # noqa: F811
    folder, model, favourites = target
    if kind == "eagle3":
        drafter = Eagle(own_head=False).draw(model, favourites).save(tmp_path / "drafter", "speculators")
    elif kind == "dspark":
        drafter = Block(markov="vanilla", reduced=True).draw(model, favourites).save(tmp_path / "drafter")
    elif kind == "mtp":
        WithMtp("v3.2", index_topk=40).save(folder := tmp_path)
        drafter = kind
    else:
        drafter = DRAFTERS[kind]().save(folder := tmp_path)
    ranks, requests = Ranks(forerun, "--dcp 2", device), MIXED_REQUESTS + REQUESTS * 2
    flags = ["--draft", drafter, "--draft-tokens", 15, "--no-lookup"]
    drafted = ranks.answers(folder, requests, *flags)
    assert outputs(drafted) == outputs(ranks.answers(folder, requests, *PLAIN))
    assert (
        accepted(drafted) > 0.8 * accepted(forerun.answers(folder, requests, "--device", device, *flags)) > 10
    )


@pytest.mark.parametrize("name", ["qwen3-vl", "gemma3"])
def test_images_match_transformers(forerun, model_of, device, name):  # noqa: F811
    folder = model_of(name)
    VisionOracle(folder, name).check(
        CASES, Ranks(forerun, "--dcp 2", device).answers(folder, requests_of(folder))
    )


def test_a_rank_holds_its_share_of_the_kv(forerun, tmp_path):
    save_tokenizer(folder := save(make_model("llama", max_position_embeddings=1 << 20), tmp_path))

    def megabytes(layout):
        ranks = Ranks(forerun, layout)
        server = Server(ranks, folder, *ranks.flags, "--kv-cache-tokens", 3 << 18)
        server.process.terminate()
        return float(re.search(r"model: weights .*, KV ([0-9.]+) MB", server.log())[1])

    assert megabytes("--dcp 3") == pytest.approx(megabytes("--dcp 1") / 3, rel=0.02)


def test_the_longest_context_grows_with_the_ranks(forerun, tmp_path):
    save_tokenizer(folder := save(make_model("llama", max_position_embeddings=1 << 20), tmp_path))

    def context(layout):
        ranks = Ranks(forerun, layout)
        flags = [*ranks.memory_flags(folder, 80), "--max-batch", 1, "--draft", "none"]
        return int(
            re.search(r"cache holds (\d+) tokens", ranks("run", folder, "--input", "-", *flags).stderr)[1]
        )

    assert context("--dcp 2") > 1.8 * context("--dcp 1")


def test_what_cannot_be_sharded_is_refused(forerun, tmp_path):
    for model, layout, words in [
        (make_model("llama"), "--tp 2 --dcp 2", "needs as many ranks with the same KV head"),
        (make_family("v3"), "--tp 2 --dcp 3", "does not divide --tp 2"),
        (make_recent("deepseek-v4"), "--dcp 2", "cannot shard"),
        (make_family("mixtral-window"), "--dcp 2", "no full attention"),
    ]:
        result = Ranks(forerun, layout)("run", save(model, tmp_path / words), "--input", "-")
        assert result.returncode != 0 and result.stderr.count(words) == 1, result.stderr


def test_two_shards_over_tcp(forerun, tiny, two_hosts):  # noqa: F811
    apart = Ranks(forerun, "--dcp 2", launcher=two_hosts).answers(tiny, REQUESTS, "--draft", "self")
    assert outputs(apart) == outputs(Ranks(forerun, "--dcp 2").answers(tiny, REQUESTS, *PLAIN))
