"""What is particular to DeepSeek-V4: its published files, its compressed cache, and its DSpark."""

import random

import pytest
import torch
from command import accepted, outputs
from expert_models import edit_tensors, load, save
from family_models import YARN, make_recent
from oracle import LogitsOracle
from plain_mtp import published_v4_name
from plain_v4_dspark import V4Dspark
from test_block import BF16_ERRORS, assert_scores, error_of_bf16, two_chains
from test_eagle import MIXED_REQUESTS, REQUESTS, grown_trees
from test_experts import PROMPTS
from test_models import our_logits
from tiny_models import copy_model, edit_json

PUBLISHED = {"compress_rates": None, "sliding_window": 128, "max_position_embeddings": 1024}
EVERYTHING = {"num_experts_per_tok": 8, "index_topk": 256}  # so that rounding flips no choice
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def publish(folder):
    """Rewrites what `transformers` has saved in the names and keys of DeepSeek's own files."""
    edit_tensors(
        folder,
        lambda own: {
            published_v4_name(name): each.int() if "tid2eid" in name else each for name, each in own.items()
        },
    )
    edit_json(
        folder / "config.json",
        *["layer_types", "compress_rates", "mlp_layer_types", "rope_parameters", "partial_rotary_factor"],
        compress_ratios=[0, 4, 128, 4, 0],
        num_hash_layers=1,
        qk_rope_head_dim=8,
        rope_scaling={"type": "yarn", "factor": YARN["factor"], "original_max_position_embeddings": 64},
    )
    return folder


def test_the_published_names_keys_and_ratios(build, tmp_path, device):
    prompts = [random.Random(n).choices(range(256), k=n) for n in (3, 127, 128, 130, 256, 400)]
    folder = save(make_recent("deepseek-v4", **PUBLISHED | EVERYTHING), tmp_path)
    oracle, saved = LogitsOracle(load(folder), prompts), our_logits(build, folder, device, prompts)
    oracle.check(saved)
    assert torch.equal(our_logits(build, publish(folder), device, prompts), saved)


def test_the_indexer_changes_only_prompts_with_more_entries_than_index_topk(build, tmp_path):
    """Shows that test_families would notice if the indexer were ignored."""
    sparse = save(make_recent("deepseek-v4"), tmp_path / "sparse")
    dense = our_logits(build, copy_model(sparse, tmp_path, index_topk=256), "cpu", PROMPTS)
    differences = (our_logits(build, sparse, "cpu", PROMPTS) - dense).norm(dim=1) / dense.norm(dim=1)
    assert differences[:6].max() == 0 and differences[6:].min() > 0.03


def quantise_like_deepseek(folder, expert_dtype):
    """Returns the dequantised tensors."""
    plain = {}

    def change(tensors):
        stored = dict(tensors)
        plain.update(tensors)
        for name, values in tensors.items():
            if not name.endswith(
                tuple(f"{end}.weight" for end in ["w1", "w2", "w3", "_a", "_b", "attn.wkv"])
            ):
                continue
            (rows, cols), scale = values.shape, name.removesuffix("weight") + "scale"
            if ".experts." in name and expert_dtype == "fp4":
                pairs, exponents = (
                    torch.randint(256, (rows, cols // 2)),
                    torch.randint(121, 124, (rows, cols // 32)),
                )
                stored[name], spread = (
                    pairs.to(torch.uint8).view(torch.int8),
                    exponents.repeat_interleave(32, 1),
                )
                codes = FP4[torch.stack([pairs % 16, pairs // 16], -1).flatten(1)]
            else:
                exponents = torch.randint(119, 122, (-(-rows // 128), -(-cols // 128)))
                spread = exponents.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :cols]
                stored[name] = (values / (spread - 127.0).exp2()).to(torch.float8_e4m3fn)
                codes = stored[name].float()
            plain[name] = codes * (spread - 127.0).exp2()
            stored[scale] = (
                exponents.to(torch.uint8).view(torch.float8_e8m0fnu)
                if expert_dtype == "fp4"
                else (exponents - 127.0).exp2()
            )
        return stored

    edit_tensors(folder, change)
    config = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    edit_json(folder / "config.json", quantization_config=config, expert_dtype=expert_dtype)
    return plain


@pytest.mark.parametrize("expert_dtype", ["fp4", "fp8"])
def test_files_in_fp8_and_fp4(build, forerun, tmp_path, expert_dtype):
    """Only on the CPU: a GPU also rounds the inputs to FP8, whose error could hide a wrong scale."""
    sizes = {"hidden_size": 160, "moe_intermediate_size": 64, "intermediate_size": 64}
    model = make_recent("deepseek-v4", **PUBLISHED | EVERYTHING | sizes)
    folder, exact = (publish(save(model, tmp_path / name)) for name in ("quantised", "exact"))
    plain = quantise_like_deepseek(folder, expert_dtype)
    edit_tensors(exact, lambda _: plain)
    LogitsOracle(load(exact), PROMPTS[:7]).check(our_logits(build, folder, "cpu", PROMPTS[:7]))
    assert "widened" not in forerun("run", folder, "--input", "-", "--device", "cpu").stderr


def test_trees_and_prefix_hits_across_groups_change_no_bit(forerun, tmp_path, device):
    """The roots fall on every position of a group of 4, and trees reach across a multiple of 128."""
    folder = save(make_recent("deepseek-v4", **PUBLISHED), tmp_path)
    history = random.Random(0).choices(range(256), k=270)
    settings = {
        "max_tokens": 40,
        "ignore_eos": True,
        "seed": 1,
        "top_logprobs": 2,
        "logit_bias": {"0": 9, "1": 9},
    }
    requests = [settings | {"prompt": history[:length]} for length in (270, 241, 242, 243, 244, 120, 101)]
    plain = forerun.answers(folder, requests, "--device", device, "--draft", "none", "--no-prefix-cache")
    for flags in (["lookup", "--draft-tokens", 63], ["self", "--draft-tokens", 30, "--prefill-chunk", 37]):
        answers = forerun.answers(folder, requests, "--device", device, "--max-batch", 1, "--draft", *flags)
        assert outputs(answers) == outputs(plain) and accepted(answers) > 100
        assert [answer["stats"]["cached_tokens"] for answer in answers] == [0, 240, 240, 240, 240, 112, 96]


def test_only_the_entries_take_memory_for_a_long_context(forerun, tmp_path):
    """A cell has 192 values. Each sparse layer keeps one for 4 tokens, and the heavy layer one for 16."""

    def megabytes(tokens):
        report = forerun(
            "inspect",
            folder,
            "--draft",
            "none",
            "--max-batch",
            1,
            "--device",
            "cpu",
            "--max-model-len",
            tokens,
        )
        return float(report.stdout.split(", KV ")[1].split(" MB")[0])

    folder = save(make_recent("deepseek-v4", **PUBLISHED | {"max_position_embeddings": 400_000}), tmp_path)
    assert megabytes(400_000) - megabytes(200_000) == pytest.approx(
        0.2 * 2 * (2 * 192 / 4 + 192 / 16), rel=0.05
    )


def test_a_table_that_names_no_expert_is_refused(forerun, tmp_path):
    folder, name = save(make_recent("deepseek-v4"), tmp_path), "model.layers.0.ffn.gate.tid2eid"
    edit_tensors(folder, lambda own: own | {name: own[name] + 1})
    assert f"{name} has the value 8" in forerun.refusal("run", folder, "--input", "-")


@pytest.fixture(scope="module")
def dspark(tmp_path_factory):
    """The drafter, and the folder that has it and its target. Prompts wrap around its ring of 16 cells."""
    block = V4Dspark().draw()
    return block, block.save(tmp_path_factory.mktemp("dspark"))


def test_dsparks_probabilities_with_partial_acceptance(build, dspark, device):
    block, folder = dspark
    for backend in (device, "reference"):
        trees = grown_trees(build, folder, "auto", backend, two_chains(block.size), "bf16")
        assert len(trees) < 23 * len(REQUESTS)  # so drafts were accepted
        trees = [tree for tree in trees if len(tree["text"]) > 1][::2]
        # The cells are rounded to FP8, which amplifies the error of bf16 activations. So a GPU gets the
        # rule for logits: it must be closer than the oracle is in bf16.
        bounds = (error_of_bf16(block, trees), BF16_ERRORS[1]) if backend == "cuda" else None
        assert max(assert_scores(block, trees, backend, bounds)) == block.size


def test_a_long_chunk_and_a_prefix_hit_leave_dsparks_ring_as_short_chunks_do(forerun, dspark, device):
    flags = ["--device", device, "--draft-tokens", 15, "--no-lookup", "--max-batch", 1]
    requests = [REQUESTS[4] | {"prompt": REQUESTS[4]["prompt"] * 2 + [1] * 8, "max_tokens": 90}] * 2
    [short, _] = forerun.answers(dspark[1], requests, *flags, "--prefill-chunk", 3)
    cold, warm = forerun.answers(dspark[1], requests, *flags, "--threads", 3)
    assert [answer["stats"]["cached_tokens"] for answer in (cold, warm)] == [0, 80]
    for answer in (cold, warm):
        assert answer["stats"]["accepted_by_depth"] == short["stats"]["accepted_by_depth"] != []


def test_dspark_is_the_default_and_may_draft_for_a_model_without_it(forerun, dspark, tmp_path, device):
    block, folder = dspark
    assert "drafter: dspark+lookup" in forerun("run", folder, "--input", "-").stderr
    flags = ["--device", device, "--draft-tokens", 15, "--max-batch", 4, "--no-lookup"]
    plain = forerun.answers(folder, MIXED_REQUESTS, "--device", device, "--draft", "none")
    own = forerun.answers(folder, MIXED_REQUESTS, *flags)
    named = forerun.answers(save(block.target, tmp_path), MIXED_REQUESTS, *flags, "--draft", folder)
    assert outputs(own) == outputs(named) == outputs(plain) and accepted(own) == accepted(named) > 30
