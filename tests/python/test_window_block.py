"""A block drafter whose context is a sliding-window ring buffer of latent KV, on a DeepSeek-V3 target."""

import math
from collections import Counter
from dataclasses import dataclass

import pytest
import torch
from command import accepted, outputs
from expert_models import make_family, round_the_cache, save
from plain_block import Block
from plain_eagle import EPSILON, HEADS, THETA
from test_block import score_errors, two_chains
from test_eagle import MIXED_REQUESTS, REQUESTS, grown_trees

WIDTH, ROTATED, QUERY_RANK, GROUPS, OUTPUT_RANK = 80, 8, 20, 2, 14


def turn(vectors, positions):
    """Rotates neighbouring pairs of the last channels."""
    angles = positions[:, None] * THETA ** -(torch.arange(0, ROTATED, 2) / ROTATED)
    pairs = torch.view_as_complex(vectors[..., -ROTATED:].unflatten(-1, (-1, 2)).contiguous())
    turned = torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)
    return torch.cat([vectors[..., :-ROTATED], turned], -1)


def round_to_fp8(vectors):
    groups = list(vectors[:, :-ROTATED].split(64, -1))
    for i, group in enumerate(groups):
        scale = (group.abs().amax(-1, keepdim=True) / 448).log2().ceil().exp2()
        groups[i] = (group / scale).to(torch.float8_e4m3fn).float() * scale
    return torch.cat([*groups, vectors[:, -ROTATED:]], -1)


@dataclass
class WindowBlock(Block):
    def draw(self, target, favourites):
        super().draw(target, favourites)
        self.w = {name: values for name, values in self.w.items() if "self_attn" not in name}
        d = target.config.hidden_size
        shapes = {
            "wkv": (WIDTH, d),
            "wq_a": (QUERY_RANK, d),
            "wq_b": (HEADS * WIDTH, QUERY_RANK),
            "wo_a": (GROUPS * OUTPUT_RANK, HEADS * WIDTH // GROUPS),
            "wo_b": (d, GROUPS * OUTPUT_RANK),
        }
        for p in (f"layers.{i}.self_attn." for i in range(self.layers)):
            self.w |= {
                f"{p}{name}.weight": torch.randn(shape) / shape[1] ** 0.5 for name, shape in shapes.items()
            }
            self.w |= {
                f"{p}{name}.weight": 1 + 0.3 * torch.randn(size)
                for name, size in (("kv_norm", WIDTH), ("q_norm", QUERY_RANK))
            }
            self.w[p + "attn_sink"] = 2 + torch.randn(HEADS)
            self.w[p + "wo_b.weight"] *= 3
        self.w = {name: values.bfloat16().float() for name, values in self.w.items()}
        return self

    def layer_config(self):
        own = {"head_dim": WIDTH, "qk_rope_head_dim": ROTATED, "q_lora_rank": QUERY_RANK}
        return super().layer_config() | own | {"o_groups": GROUPS, "o_lora_rank": OUTPUT_RANK}

    def attend(self, layer, n, context):
        p, anchor = f"layers.{layer}.self_attn.", len(context)
        positions = torch.arange(anchor + len(n))
        cells = turn(
            round_to_fp8(self.norm(self.linear(torch.cat([context, n]), p + "wkv"), p + "kv_norm")), positions
        )
        cells = cells[max(anchor - self.window, 0) :]
        queries = self.linear(self.norm(self.linear(n, p + "wq_a"), p + "q_norm"), p + "wq_b").view(
            len(n), HEADS, WIDTH
        )
        queries = turn(torch.rms_norm(queries, [WIDTH], None, EPSILON).transpose(0, 1), positions[anchor:])
        sinks = self.w[p + "attn_sink"][:, None, None].expand(-1, len(n), 1)
        weights = torch.cat([queries @ cells.T / math.sqrt(WIDTH), sinks], -1).softmax(-1)[..., :-1]
        mixed = turn(weights @ cells, -positions[anchor:]).transpose(0, 1).reshape(len(n), GROUPS, -1)
        narrow = torch.einsum("rgi,goi->rgo", mixed, self.w[p + "wo_a.weight"].view(GROUPS, OUTPUT_RANK, -1))
        return self.linear(narrow.flatten(1), p + "wo_b")


@pytest.fixture(scope="module")
def pair(forerun, tmp_path_factory):
    """The target's folder, the drafter, and its folder. Prompts wrap around its ring of 16 cells."""
    folder = tmp_path_factory.mktemp("v3")
    model = make_family("v3", num_hidden_layers=3, first_k_dense_replace=2).requires_grad_(False)
    model.lm_head.weight[12:] *= 0.125
    save(model, folder)
    said = Counter(token for answer in forerun.answers(folder, REQUESTS) for token in answer["token_ids"])
    block = WindowBlock(markov="vanilla", reduced=True, window=11, aux_layers=(0, 1, 2))
    block.draw(model, [token for token, _ in said.most_common(5)])
    return folder, block, block.save(folder / "drafter")


def test_draft_probabilities_with_partial_acceptance(build, pair, monkeypatch, device):
    folder, block, drafter = pair
    round_the_cache(monkeypatch, block.target)
    for backend in (device, "reference"):
        trees = grown_trees(build, folder, drafter, backend, two_chains(block.size), "bf16")
        assert len(trees) < 0.9 * 23 * len(REQUESTS)  # so drafts were accepted
        depths, errors = zip(
            *(each for tree in trees for each in score_errors(block, tree, 0.3)), strict=True
        )
        # With bf16 activations, some cached values round to another FP8 code, which is a large step.
        mean, largest = (0.005, 0.1) if backend == "reference" else (0.1, 1)
        assert max(depths) == block.size and sum(errors) / len(errors) < mean and max(errors) < largest


def test_a_long_chunk_and_a_prefix_hit_leave_the_ring_as_short_chunks_do(forerun, pair, device):
    folder, _, drafter = pair
    flags = ["--device", device, "--draft", drafter, "--draft-tokens", 15, "--no-lookup", "--max-batch", 1]
    requests = [REQUESTS[4] | {"prompt": REQUESTS[4]["prompt"] * 2 + [1] * 8, "max_tokens": 90}] * 2
    [short, _] = forerun.answers(folder, requests, *flags, "--prefill-chunk", 3)
    cold, warm = forerun.answers(folder, requests, *flags, "--threads", 3)
    assert [answer["stats"]["cached_tokens"] for answer in (cold, warm)] == [0, 80]
    for answer in (cold, warm):
        assert answer["stats"]["accepted_by_depth"] == short["stats"]["accepted_by_depth"] != []


def test_output_is_that_of_plain_decoding(forerun, pair, device):
    folder, _, drafter = pair
    plain = forerun.answers(folder, MIXED_REQUESTS, "--device", device, "--draft", "none")
    answers = forerun.answers(
        folder, MIXED_REQUESTS, "--device", device, "--draft", drafter, "--draft-tokens", 15, "--max-batch", 4
    )
    assert outputs(answers) == outputs(plain) and accepted(answers) > 30
