"""Several ranks under mpirun. On a machine with one GPU, they share it."""

import copy
import json
import math
import os
import random
import shutil
import signal
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from command import Forerun, accepted, outputs
from expert_models import (
    edit_tensors,
    load,
    make_family,
    quantise,
    save,
    to_fp8,
    to_int8,
    with_rounded_inputs,
)
from family_models import make_recent, round_to_mxfp4
from gguf_files import convert, write
from hub_models import GRANITE, download
from oracle import Oracle, in_bf16
from plain_block import Block
from plain_eagle import Eagle
from plain_mtp import Qwen4Mtp
from plain_v4_dspark import V4Dspark
from served import Server, wait_until
from test_eagle import MIXED_REQUESTS, target  # noqa: F401
from test_gguf import SMALL, WIDE
from test_mtp import WithMtp
from tiny_models import copy_model, make_model, save_tokenizer

pytestmark = pytest.mark.full_size  # the sanitizers would report what MPI never frees

MPIRUN = [
    "mpirun",
    "--allow-run-as-root",
    "--oversubscribe",
    "--bind-to",
    "none",
    "--mca",
    "mpi_yield_when_idle",
    "1",
]
EXCHANGES = ["all-gather", "all-to-all", "low-latency", "fused"]
ONE_OR_TWO = {
    "type": "json_schema",
    "json_schema": {
        "name": "a",
        "schema": {
            "type": "object",
            "properties": {"a": {"enum": [1, 2]}},
            "required": ["a"],
            "additionalProperties": False,
        },
    },
}

# The first request outlasts the others, so the other replicas go idle. The bias makes the text repetitive,
# so that drafts from lookup and from random drafters are accepted.
REQUESTS = [
    {
        "prompt": random.Random(length).choices(range(256), k=length),
        "max_tokens": tokens,
        "ignore_eos": True,
        "temperature": i % 2,
        "seed": 1,
        "top_logprobs": 20,
        "logit_bias": {str(token): 5 for token in range(4)},
    }
    for i, (length, tokens) in enumerate([(150, 30), (1, 5), (37, 12), (9, 3), (70, 12), (20, 8), (3, 12)])
]


class Ranks(Forerun):
    """The command under mpirun, with a layout such as "--tp 2 --ep 2"."""

    def __init__(self, forerun, layout, device="cpu", launcher=MPIRUN, ranks=None):
        self.flags = layout.split()
        sizes = dict(zip(self.flags[::2], self.flags[1::2], strict=False))
        counted = ("--tp" if "--tp" in sizes else "--dcp", "--dp", "--cp", "--pp")
        ranks = ranks or math.prod(int(sizes.get(flag, 1)) for flag in counted)
        super().__init__(forerun.path, [*launcher, "-n", str(ranks)])
        self.flags += ["--device", device]

    def __call__(self, *arguments, **options):
        return super().__call__(*arguments, *self.flags, "--threads", 1, **options)


def gumbel_noise(seed, position, size):
    """The sampler's noise for each token, as in src/base/random.h."""

    def splitmix(key, counter):
        x = key + (np.array(counter, np.uint64, ndmin=1) + 1) * 0x9E3779B97F4A7C15
        x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
        x = (x ^ (x >> 27)) * 0x94D049BB133111EB
        return x ^ (x >> 31)

    words = splitmix(splitmix(splitmix(seed, 0), position), range(size)) >> 32
    return torch.tensor(-np.log(-np.log1p(-(words + 0.5) / 2**32)))


def check_answers(model, requests, answers, round_inputs=None):
    """Runs each answer's own text through `transformers`, and checks every position of it.

    The log-probabilities must match, and the token must be the one that the sampler picks from them.
    """

    def logprobs(own, answer):
        text = torch.tensor([answer["prompt_token_ids"] + answer["token_ids"][:-1]])
        logits = own(text, use_cache=False).logits[0, -len(answer["token_ids"]) :]
        return logits.float().log_softmax(-1)

    def reported(answer):
        """NaN for the tokens whose log-probabilities the answer does not give."""
        rows = torch.full([len(answer["token_ids"]), model.config.vocab_size], torch.nan)
        for i, top in enumerate(answer["top_logprobs"]):
            rows[i, [entry["token_id"] for entry in top]] = torch.tensor([entry["logprob"] for entry in top])
            rows[i, answer["token_ids"][i]] = answer["logprobs"][i]
        return rows

    def rounded_logprobs(answer):
        return logprobs(rounded, answer).masked_fill(reported(answer).isnan(), torch.nan)

    def errors(actual, expected):
        return (actual - expected).square().nanmean(-1).sqrt()

    rounded = with_rounded_inputs(in_bf16(model), round_inputs) if round_inputs else in_bf16(model)
    oracle = Oracle(partial(logprobs, model), rounded_logprobs, answers, errors, max_rounding=0.3)
    ours = [reported(answer) for answer in answers]
    oracle.check(ours, factor=1.25 if round_inputs else 1)

    def margins_of(request, answer, own, case):
        """A token that the answer does not report has the oracle's score, which may be off by rounding."""
        scores = own.where(~own.isnan(), case.closest.result)
        for token, bias in request.get("logit_bias", {}).items():
            scores[:, int(token)] += bias
        if temperature := request["temperature"]:
            for i, row in enumerate(scores, len(request["prompt"])):
                row += temperature * gumbel_noise(request["seed"], i, len(row))
        return scores.amax(1) - scores[range(len(scores)), answer["token_ids"]]

    for request, answer, own, case in zip(requests, answers, ours, oracle.cases, strict=True):
        margins = margins_of(request, answer, own, case)
        # A flipped near-tie may move such a token, but the reported ones too little for check() to seek it.
        if margins.max() >= 2 * oracle.rounding.max():
            case.flip_one(own, errors, int(margins.argmax()), tries_earlier=True)
            margins = margins_of(request, answer, own, case)
        assert margins.max() < 2 * oracle.rounding.max(), f"other tokens should have won, by {margins}"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A folder of checkpoints. Beside each quantised one, NAME-exact has its dequantised weights."""
    folder = tmp_path_factory.mktemp("ranks")
    save(make_model("llama", attention_bias=True, mlp_bias=True, tie_word_embeddings=True), folder / "llama")
    save(make_family("granite", num_local_experts=8), folder / "granite")
    for name, form, model in [
        ("w8a8", "w8a8", make_family("qwen3", num_experts=4)),
        ("fp8", "block-fp8", make_family("v3", intermediate_size=400, v_head_dim=64)),
    ]:
        plain = quantise(save(model, folder / name), form)
        edit_tensors(save(model, folder / f"{name}-exact"), lambda _, plain=plain: plain)
    WithMtp("v3.2", index_topk=40).save(folder / "deepseek")
    # With the default epsilon, normalising a first token's tiny output amplifies rounding.
    save(make_recent("qwen3.5-experts", rms_norm_eps=1e-3), folder / "qwen3.5-experts")
    for name in (
        "gemma-experts",
        "gemma-shared",
        "minimax-m2",
        "nemotron-latent",
        "granite4",
        "lfm2-experts",
        "phi3",
        "qwen3-next",
        "smollm3",
        "ministral3",
        "gemma3",
        "glm4-moe",
        "glm4-moe-lite",
        "glm-moe-dsa",
    ):
        save(make_recent(name), folder / name)
    Qwen4Mtp("qwen4-experts", indexer_budget=200).save(folder / "qwen4")
    V4Dspark().draw().save(folder / "v4")
    for name in ("mixtral", "mixtral-window"):
        save(make_family(name), folder / name)
    round_to_mxfp4(oss := make_recent("gpt-oss", intermediate_size=128), save(oss, folder / "gpt-oss"))
    save(oss, folder / "gpt-oss-exact")
    save_tokenizer(folder / "granite")
    return folder


def check_model(models, name, device, answers, requests=REQUESTS):
    """check_answers() for one of `models`."""
    exact = models / f"{name}-exact"
    round_inputs = {"w8a8": to_int8, "fp8": to_fp8 if device == "cuda" else None}.get(name)
    check_answers(load(exact if exact.exists() else models / name), requests, answers, round_inputs)


def test_a_wrong_shard_position_or_token_is_caught(forerun, models, tmp_path, device):
    """Plants faults, to show that check_answers() can fail."""
    ranks, model = Ranks(forerun, "--tp 2", device), load(models / "llama")
    requests, name = REQUESTS[2:], "model.layers.1.mlp.down_proj.weight"
    answers = ranks.answers(models / "llama", requests)
    check_answers(model, requests, answers)

    shifted = copy.deepcopy(answers)
    for entry in shifted[2]["top_logprobs"][7]:
        entry["logprob"] -= 0.3
    with pytest.raises(AssertionError, match="exceed"):
        check_answers(model, requests, shifted)
    with pytest.raises(AssertionError, match="other tokens should have won"):
        check_answers(model, [request | {"seed": 2} for request in requests], answers)

    def weaken_rank_1(tensors):
        tensors[name][:, -16:] *= 0.75  # row parallel, so the last rank has the last columns
        return tensors

    edit_tensors(faulty := copy_model(models / "llama", tmp_path), weaken_rank_1)
    with pytest.raises(AssertionError, match="exceed"):
        check_answers(model, requests, ranks.answers(faulty, requests))


@pytest.mark.parametrize(
    ("model", "layout", "drafter"),
    [
        ("llama", "--tp 4", "self"),
        ("llama", "--dp 2 --cp 2", "lookup"),
        ("granite", "--tp 2 --cp 2 --ep 2", "self"),
        ("granite", "--dp 2 --cp 2", "self"),
        ("fp8", "--dp 2", "lookup"),
        ("deepseek", "--tp 2 --dp 2 --ep 4", "mtp"),
        ("deepseek", "--cp 2 --ep 2", "mtp"),
        ("v4", "--tp 2 --dp 2 --ep 4", "auto"),
    ],
)
def test_a_layout_matches_transformers_and_drafts_change_no_bit(
    forerun, models, device, model, layout, drafter
):
    folder, ranks = models / model, Ranks(forerun, layout, device)
    requests = [request | {"logit_bias": {}} for request in REQUESTS] if drafter == "self" else REQUESTS
    if model == "deepseek":  # over 150 tokens, bf16 flips more sparse keys than the oracle can search for
        requests = [requests[0] | {"prompt": requests[0]["prompt"][:10]}, *requests[1:]]
    drafting = ["--draft", drafter, "--draft-tokens", 6, "--no-lookup", "--prefill-chunk", 45]
    alone = forerun.answers(folder, requests, "--device", device, *drafting)
    drafted = ranks.answers(folder, requests, *drafting)
    check_model(models, model, device, drafted, requests)
    assert accepted(drafted) > 0.7 * accepted(alone) > 10
    assert outputs(ranks.answers(folder, requests, "--draft", "none", "--max-batch", 2)) == outputs(drafted)


def test_ranks_with_unequal_shards_agree_on_the_cache(forerun, tmp_path):
    """384 splits into 128 and 256. The context is so long that free memory decides the number of blocks."""
    shape = {
        "intermediate_size": 384,
        "max_position_embeddings": 1 << 20,
        "num_hidden_layers": 8,
        "head_dim": 64,
    }
    model = make_model("llama", **shape)
    for layer in model.model.layers:  # eight layers of sharp attention would amplify rounding
        layer.self_attn.q_proj.weight.data *= 0.25
    save(model, tmp_path)
    check_answers(load(tmp_path), REQUESTS, Ranks(forerun, "--tp 2").answers(tmp_path, REQUESTS))


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("qwen3.5-experts", "--tp 2"),
        ("gemma-experts", "--tp 2 --ep 2"),
        ("gemma-shared", "--cp 2"),
        ("gpt-oss", "--tp 2"),
        ("minimax-m2", "--tp 4 --ep 2"),
        ("nemotron-latent", "--tp 4 --ep 2"),
        ("granite4", "--tp 2 --ep 2"),
        ("lfm2-experts", "--tp 2 --ep 2"),
        *((name, "--tp 2") for name in ("phi3", "smollm3", "ministral3", "gemma3")),
        *((name, "--tp 2 --ep 2") for name in ("glm4-moe", "glm4-moe-lite", "glm-moe-dsa")),
        ("qwen3-next", "--tp 2 --ep 2"),
        ("qwen4", "--tp 2 --ep 2"),
        ("mixtral", "--tp 2"),
        ("mixtral", "--tp 2 --ep 2"),
        ("mixtral-window", "--tp 2"),
        ("mixtral-window", "--tp 2 --ep 2"),
    ],
)
def test_a_family_matches_transformers(forerun, models, device, model, layout):
    check_model(models, model, device, Ranks(forerun, layout, device).answers(models / model, REQUESTS))


@pytest.mark.parametrize("model", ["w8a8", "fp8"])
def test_8_bit_weights_are_cut_with_their_scales(forerun, models, model):
    """Only on the CPU: a GPU also rounds the inputs to FP8, whose error could hide a wrong scale."""
    check_model(models, model, "cpu", Ranks(forerun, "--tp 2").answers(models / model, REQUESTS))


@pytest.mark.parametrize(("kind", "width"), [("Q4_K", 256), ("IQ2_XS", 512)])
def test_super_blocks_may_be_cut_within_or_between(forerun, tmp_path, kind, width):
    model = make_model("llama", **SMALL | WIDE | {"intermediate_size": width})
    path = write(tmp_path / "m.gguf", *convert(model, lambda _: kind))
    requests = [request | {"prompt": [1, 2, 3], "max_tokens": 1} for request in REQUESTS[:1]]
    [alone], [split] = (
        run.answers(path, requests, "--draft", "none")
        for run in (Ranks(forerun, "--tp 1"), Ranks(forerun, "--tp 2"))
    )
    top = [[entry["logprob"] for entry in answer["top_logprobs"][0]] for answer in (alone, split)]
    assert top[1] == pytest.approx(top[0], abs=0.1)


def test_ranks_fit_4_bit_weights_as_one_rank_does(forerun, tmp_path, device):
    folder = save(make_model("llama", hidden_size=64, intermediate_size=128), tmp_path)
    flags = ["--quant", "int4", "--draft", "self"]
    alone = outputs(forerun.answers(folder, REQUESTS, *flags, "--device", device))
    for layout in ("--cp 2", "--dp 2"):
        assert outputs(Ranks(forerun, layout, device).answers(folder, REQUESTS, *flags)) == alone, layout


@pytest.mark.parametrize("layout", ["--tp 2 --ep 2", "--dp 2 --ep 2"])
def test_drafts_change_no_bit_of_fitted_experts(forerun, tmp_path, device, layout):
    folder = save(make_family("qwen3", num_experts=4, hidden_size=64, moe_intermediate_size=64), tmp_path)
    answer = partial(Ranks(forerun, layout, device).answers, folder, REQUESTS, "--quant", "int4", "--draft")
    drafted = answer("self", "--draft-tokens", 3)
    assert outputs(drafted) == outputs(answer("none")) and accepted(drafted) > 10


def test_splitting_prompts_or_requests_changes_no_bit_of_a_dense_model(forerun, models, device):
    alone = forerun.answers(models / "llama", REQUESTS, "--device", device)
    assert outputs(Ranks(forerun, "--cp 3", device).answers(models / "llama", REQUESTS)) == outputs(alone)


@pytest.mark.parametrize("method", ["eagle3", "dspark"])
def test_a_trained_drafter_guesses_as_on_one_rank(forerun, target, tmp_path, device, method):  # noqa: F811
    folder, model, favourites = target
    if method == "dspark":
        drafter = Block(markov="vanilla", reduced=True).draw(model, favourites).save(tmp_path / "drafter")
    else:
        drafter = Eagle(own_head=False).draw(model, favourites).save(tmp_path / "drafter", "speculators")
    flags = ["--draft", drafter, "--draft-tokens", 15, "--no-lookup"]
    requests = [request | {"top_logprobs": 20} for request in MIXED_REQUESTS]
    alone = forerun.answers(folder, requests, "--device", device, *flags)
    drafted = Ranks(forerun, "--tp 2 --cp 2", device).answers(folder, requests, *flags)
    check_answers(model, requests, drafted)
    assert accepted(drafted) > 0.7 * accepted(alone) > 10


@pytest.mark.parametrize(("model", "layout"), [("w8a8", "--dp 4"), ("granite", "--tp 2 --dp 2 --ep 4")])
def test_the_exchange_changes_no_bit(forerun, models, device, model, layout):
    """In the W8A8 case each rank holds one expert, and every exchanged row needs its own int8 scale."""
    ranks = Ranks(forerun, layout, device)
    chosen = ranks.answers(models / model, REQUESTS)
    check_model(models, model, device, chosen)
    for exchange in EXCHANGES[: 4 if device == "cpu" else 3]:
        assert outputs(ranks.answers(models / model, REQUESTS, "--expert-exchange", exchange)) == outputs(
            chosen
        )


def test_replicas_agree_on_the_exchange_when_only_one_passes_its_capacity(forerun, models, device):
    """If each rank chose the exchange by its own row count, the two would deadlock in different ones."""
    long = REQUESTS[0] | {"logit_bias": {"7": 100}, "max_tokens": 100}
    requests = [long, long | {"speculative": False}] * 10
    flags = ["--draft", "lookup", "--draft-tokens", 63, "--max-batch", 10]
    answers = Ranks(forerun, "--dp 2", device).answers(models / "granite", requests, *flags)
    assert accepted(answers[::2]) > 900 and accepted(answers[1::2]) == 0
    assert all(answer["logprobs"] == answers[0]["logprobs"] for answer in answers)


def test_all_rows_may_choose_one_expert_while_a_replica_is_idle(forerun, tmp_path, device):
    folder = save(make_family("v3", num_experts_per_tok=1), tmp_path)

    def favour_the_last(tensors):
        tensors["model.layers.1.mlp.gate.e_score_correction_bias"][-1] = 100
        return tensors

    edit_tensors(folder, favour_the_last)
    for replicas, exchange in [(2, "low-latency"), (4, "fused" if device == "cpu" else "all-to-all")]:
        ranks = Ranks(forerun, f"--dp {replicas} --expert-exchange {exchange}", device)
        check_answers(load(folder), REQUESTS[:1], ranks.answers(folder, REQUESTS[:1]))


def test_one_rank_takes_every_exchange_through_its_devices_own_link(forerun, models, device):
    """On a GPU this exercises NCCL, inside CUDA graphs for the exchanges that can be captured."""
    answers = [
        Ranks(forerun, f"--expert-exchange {exchange}", device).answers(models / "granite", REQUESTS)
        for exchange in EXCHANGES[:3]
    ]
    assert outputs(answers[0]) == outputs(answers[1]) == outputs(answers[2])
    check_model(models, "granite", device, answers[0])


def test_an_impossible_layout_is_refused_with_one_that_works(forerun, models):
    assert "mpirun -n 2" in forerun.refusal(
        "run", models / "llama", "--input", "-", "--tensor-parallel-size", 2
    )
    assert "from 1 to" in forerun.refusal("run", models / "llama", "--input", "-", "--dp", 0)
    for model, layout, ranks, words in [
        ("llama", "--tp 3", 3, "does not divide the model's 4 heads; for 3 ranks, use --dp 3"),
        ("llama", "--tp 4", 2, "there are 2 ranks; for 2 ranks, use --tp 2"),
        ("llama", "--tp 2 --ep 2", 2, "has no experts"),
        ("granite", "--dp 2 --ep 1", 2, "--ep must be 2"),
        ("granite", "--dp 3", 3, "8 experts; for 3 ranks, use --cp 3"),
        ("granite", "--tp 2 --expert-exchange fused", 2, "only the all-gather"),
    ]:
        result = Ranks(forerun, layout, ranks=ranks)("run", models / model, "--input", "-")
        assert result.returncode != 0 and result.stderr.count(words) == 1, result.stderr


def test_ranks_that_differ_are_refused(forerun, models):
    common = [forerun.path, "run", models / "granite", "--input", "-", "--device", "cpu", "--tp", "2"]
    for flags in (["--ep", "2"], ["--draft", "self"]):
        command = [*MPIRUN, "-n", "1", *common, *flags, ":", "-n", "1", *common]
        result = subprocess.run(command, input="", capture_output=True, text=True, timeout=60)
        assert result.returncode != 0 and "rank 1 is unlike rank 0" in result.stderr, result.stderr


def ranks_of(launcher):
    children = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
    return sorted(map(int, children))


def test_the_server_runs_on_rank_0_and_a_dead_rank_ends_it(forerun, models):
    ranks = Ranks(forerun, "--dp 2")
    server = Server(ranks, models / "granite", *ranks.flags, "--draft", "self", "--draft-tokens", 5)
    try:
        messages = [{"role": "user", "content": "Hello"}]
        reply = server.openai().chat.completions.create(
            model="any", messages=messages, n=4, response_format=ONE_OR_TWO, seed=1
        )
        assert all(json.loads(choice.message.content)["a"] in (1, 2) for choice in reply.choices)
        assert server.log().count("serving") == 1
        os.kill(ranks_of(server.process)[1], signal.SIGKILL)
        assert server.process.wait(30) != 0 and "signal 9" in server.log()
    finally:
        server.process.terminate()


def test_sigterm_to_rank_0_ends_all_cleanly(forerun, models):
    ranks = Ranks(forerun, "--tp 2")
    server = Server(ranks, models / "granite", *ranks.flags)
    os.kill(ranks_of(server.process)[0], signal.SIGTERM)
    wait_until(lambda: server.process.poll() is not None, 30)
    assert server.process.returncode == 0, server.log()


def test_bench_compares_the_exchanges(forerun, models):
    flags = [
        "--random-weights",
        "--random-format",
        "w8a8",
        "--context",
        20,
        "--rows",
        4,
        "--repeats",
        1,
        "--json",
    ]
    result = Ranks(forerun, "--tp 2 --ep 2")(
        "bench", models / "w8a8", *flags, "--exchanges", ",".join(EXCHANGES)
    )
    rounds = [(each["rows"], each["exchange"]) for each in json.loads(result.stdout)["rounds"]]
    assert rounds == [(rows, exchange) for rows in (1, 4) for exchange in EXCHANGES]


@pytest.fixture
def two_hosts(tmp_path):
    """Two network namespaces joined by a veth pair. Yields an mpirun command that starts in the first."""
    names = [f"forerun{os.getpid()}{side}" for side in "ab"]
    if subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode != 0:
        pytest.skip("only root may make network namespaces")
    try:
        commands = [
            f"netns add {names[1]}",
            f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}",
        ]
        for i, name in enumerate(names):
            commands += [
                f"-n {name} {words}"
                for words in (f"addr add 10.9.0.{i + 1}/24 dev cable", "link set cable up", "link set lo up")
            ]
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        agent = tmp_path / "agent"  # in place of ssh
        agent.write_text(
            f'#!/bin/sh\nshift\nexec ip netns exec {names[1]} unshare --uts sh -c "hostname other; $*"\n'
        )
        agent.chmod(0o755)
        settings = [
            "--mca",
            "plm_rsh_agent",
            str(agent),
            "--mca",
            "btl",
            "tcp,self",
            "--host",
            "10.9.0.1,10.9.0.2",
        ]
        yield ["ip", "netns", "exec", names[0], *MPIRUN, *settings]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def test_two_hosts_over_tcp(forerun, models, two_hosts):
    folder, layout = models / "w8a8", "--dp 2 --ep 2"
    apart = Ranks(forerun, layout, launcher=two_hosts)
    assert outputs(apart.answers(folder, REQUESTS)) == outputs(
        Ranks(forerun, layout).answers(folder, REQUESTS)
    )
    assert "on one host" in apart("run", folder, "--input", "-", "--expert-exchange", "fused").stderr


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        (GRANITE, "--dp 2 --ep 2"),
        (GRANITE, "--tp 2 --ep 2"),
        ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "--tp 2"),
    ],
)
def test_each_rank_holds_its_half_of_a_real_model(forerun, tmp_path, name, layout):
    from huggingface_hub import try_to_load_from_cache

    if name != GRANITE and not try_to_load_from_cache(name, "model.safetensors"):
        pytest.skip(f"{name} is large, and runs only if it is downloaded")
    folder = download(name)
    request = {"prompt": "The capital of Norway is", "max_tokens": 3, "temperature": 0}
    ranks = Ranks(forerun, layout)
    ranks.command[-1:-1] = [
        shutil.which("time"),
        "--format",
        "%M",
        "--append",
        "--output",
        tmp_path / "peaks",
    ]
    result = ranks("run", folder, "--input", "-", "--draft", "none", stdin=json.dumps(request).encode())
    assert "Oslo" in json.loads(result.stdout)["text"]
    peaks = [1024 * int(line) for line in (tmp_path / "peaks").read_text().split()]
    assert len(peaks) == 2 and max(peaks) < 0.6 * (Path(folder) / "model.safetensors").stat().st_size
