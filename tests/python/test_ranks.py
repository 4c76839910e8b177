"""Several ranks under mpirun. On a machine with one GPU, they share it."""

import json
import math
import os
import random
import shutil
import signal
import statistics
import subprocess
from pathlib import Path

import pytest
from command import Forerun, accepted, outputs
from expert_models import edit_tensors, make_family, quantise, save
from family_models import make_recent, round_to_mxfp4
from hub_models import GRANITE, download
from plain_block import Block
from plain_eagle import Eagle
from served import Server, wait_until
from test_eagle import MIXED_REQUESTS, target  # noqa: F401
from test_mtp import WithMtp
from tiny_models import make_model, save_tokenizer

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
# The first is so much longer that its replica ends up alone. The bias makes lookup and random drafters right.
REQUESTS = [
    {
        "prompt": random.Random(length).choices(range(256), k=length),
        "max_tokens": tokens,
        "ignore_eos": True,
        "temperature": i % 2,
        "seed": 1,
        "logit_bias": {str(token): 5 for token in range(4)},
    }
    for i, (length, tokens) in enumerate([(150, 30), (1, 5), (37, 12), (9, 3), (70, 12), (20, 8), (3, 12)])
]

# No rounding tips these, so all their log-probabilities can be compared.
FORCED = [request | {"logit_bias": {str(i): 100}} for i, request in enumerate(REQUESTS)]


class Ranks(Forerun):
    """The command under mpirun, with a layout such as "--tp 2 --ep 2"."""

    def __init__(self, forerun, layout, device="cpu", launcher=MPIRUN, ranks=None):
        self.flags = layout.split()
        sizes = dict(zip(self.flags[::2], self.flags[1::2], strict=False))
        ranks = ranks or math.prod(int(sizes.get(flag, 1)) for flag in ("--tp", "--dp", "--cp"))
        super().__init__(forerun.path, [*launcher, "-n", str(ranks)])
        self.flags += ["--device", device]

    def __call__(self, *arguments, **options):
        return super().__call__(*arguments, *self.flags, "--threads", 1, **options)


def usual_error(answers, expected):
    pairs = zip(answers, expected, strict=True)
    return statistics.median(
        abs(a - b) for own, theirs in pairs for a, b in zip(own["logprobs"], theirs["logprobs"], strict=True)
    )


def assert_alike(answers, expected):
    """Rounding may tip a token, and so the rest. A fault moves the log-probabilities by tenths."""
    same = [
        pair for pair in zip(answers, expected, strict=True) if pair[0]["token_ids"] == pair[1]["token_ids"]
    ]
    assert 2 * len(same) > len(expected)
    assert usual_error(*zip(*same, strict=True)) < 0.03


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    save(make_model("llama", attention_bias=True, mlp_bias=True, tie_word_embeddings=True), folder / "llama")
    save(make_family("granite", num_local_experts=8), folder / "granite")
    quantise(save(make_family("qwen3", num_experts=4), folder / "w8a8"), "w8a8")
    quantise(save(make_family("v3", intermediate_size=400, v_head_dim=64), folder / "fp8"), "block-fp8")
    WithMtp("v3.2", index_topk=40).save(folder / "deepseek")
    for name in ("qwen3.5-experts", "gemma-experts", "gemma-shared"):
        save(make_recent(name), folder / name)
    round_to_mxfp4(oss := make_recent("gpt-oss", intermediate_size=128), save(oss, folder / "gpt-oss"))
    save_tokenizer(folder / "granite")
    return folder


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
    ],
)
def test_a_layout_gives_what_one_rank_gives_and_drafts_change_no_bit(
    forerun, models, device, model, layout, drafter
):
    folder, ranks = models / model, Ranks(forerun, layout, device)
    requests = [request | {"logit_bias": {}} for request in REQUESTS] if drafter == "self" else REQUESTS
    drafting = ["--draft", drafter, "--draft-tokens", 6, "--no-lookup", "--prefill-chunk", 45]
    alone = forerun.answers(folder, requests, "--device", device, *drafting)
    drafted = ranks.answers(folder, requests, *drafting)
    assert_alike(drafted, alone)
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
    save(make_model("llama", **shape), tmp_path)
    alone = forerun.answers(tmp_path, FORCED, "--device", "cpu")
    assert_alike(Ranks(forerun, "--tp 2").answers(tmp_path, FORCED), alone)


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("qwen3.5-experts", "--tp 2"),
        ("gemma-experts", "--tp 2 --ep 2"),
        ("gemma-shared", "--cp 2"),
        ("gpt-oss", "--tp 2"),
    ],
)
def test_recent_families_give_what_one_rank_gives(forerun, models, device, model, layout):
    alone = forerun.answers(models / model, FORCED, "--device", device)
    assert usual_error(Ranks(forerun, layout, device).answers(models / model, FORCED), alone) < 0.02


@pytest.mark.parametrize("model", ["w8a8", "fp8"])
def test_8_bit_weights_are_cut_with_their_scales(forerun, models, model):
    """On the CPU. A shard rounds its inputs by its own scale, which in a GPU's FP8 drowns the comparison."""
    alone = forerun.answers(models / model, FORCED, "--device", "cpu")
    assert usual_error(Ranks(forerun, "--tp 2").answers(models / model, FORCED), alone) < 0.1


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
    alone = forerun.answers(folder, MIXED_REQUESTS, "--device", device, *flags)
    drafted = Ranks(forerun, "--tp 2 --cp 2", device).answers(folder, MIXED_REQUESTS, *flags)
    assert_alike(drafted, alone)
    assert accepted(drafted) > 0.7 * accepted(alone) > 10


@pytest.mark.parametrize(("model", "layout"), [("w8a8", "--dp 4"), ("granite", "--tp 2 --dp 2 --ep 4")])
def test_the_exchange_changes_no_bit(forerun, models, device, model, layout):
    """With 4 ranks, each has one expert in W8A8, whose rows each need their own scale."""
    ranks = Ranks(forerun, layout, device)
    chosen = ranks.answers(models / model, REQUESTS)
    assert_alike(chosen, forerun.answers(models / model, REQUESTS, "--device", device))
    for exchange in EXCHANGES[: 4 if device == "cpu" else 3]:
        assert outputs(ranks.answers(models / model, REQUESTS, "--expert-exchange", exchange)) == outputs(
            chosen
        )


def test_replicas_agree_on_the_exchange_when_only_one_passes_its_capacity(forerun, models, device):
    """A rank that went by its own rows would wait in another exchange than its peer, for ever."""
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
    alone = forerun.answers(folder, FORCED[:1], "--device", device)
    for replicas, exchange in [(2, "low-latency"), (4, "fused" if device == "cpu" else "all-to-all")]:
        ranks = Ranks(forerun, f"--dp {replicas} --expert-exchange {exchange}", device)
        assert_alike(ranks.answers(folder, FORCED[:1]), alone)


def test_one_rank_takes_every_exchange_through_its_devices_own_link(forerun, models, device):
    """On a GPU, that is NCCL, inside graphs where the exchange allows."""
    answers = [
        Ranks(forerun, f"--expert-exchange {exchange}", device).answers(models / "granite", REQUESTS)
        for exchange in EXCHANGES[:3]
    ]
    assert outputs(answers[0]) == outputs(answers[1]) == outputs(answers[2])
    assert_alike(answers[0], forerun.answers(models / "granite", REQUESTS, "--device", device))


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
    schema = {
        "type": "object",
        "properties": {"a": {"enum": [1, 2]}},
        "required": ["a"],
        "additionalProperties": False,
    }
    bound = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    server = Server(ranks, models / "granite", *ranks.flags, "--draft", "self", "--draft-tokens", 5)
    try:
        messages = [{"role": "user", "content": "Hello"}]
        reply = server.openai().chat.completions.create(
            model="any", messages=messages, n=4, response_format=bound, seed=1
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
    """Two network namespaces with a cable between them. Gives mpirun, on the first."""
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
