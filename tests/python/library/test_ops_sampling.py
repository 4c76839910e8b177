"""Keyed sampling and p/q rejection. The inputs are seeded, so no test here can fail by chance."""

import pytest
import torch
from forerun import LLM, SamplingParams, ops
from on_device import default_device, ints  # noqa: F401
from tiny_models import VOCABULARY
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

DRAWS = 20_000
P, Q = [0.5, 0.3, 0.2], [0.3, 0.3, 0.4]


def draw(chances, position=7, *settings):
    logits = torch.as_tensor(chances).log().expand(DRAWS, -1)
    return ops.sample(logits, torch.arange(DRAWS), ints([position] * DRAWS), *settings).tokens


def assert_follows(tokens, chances):
    chances = torch.as_tensor(chances)
    counts = torch.bincount(tokens, minlength=len(chances))
    assert counts[chances == 0].sum() == 0
    expected = len(tokens) * chances[chances > 0]
    freedom = len(expected) - 1
    assert ((counts[chances > 0] - expected) ** 2 / expected).sum() < freedom + 5 * (2 * freedom) ** 0.5


def share(holds):
    return pytest.approx(holds.float().mean().item(), abs=0.012)


@pytest.mark.parametrize(
    "settings", [(1.0, 0, 1.0, 0.0), (0.7, 12, 1.0, 0.0), (1.3, 30, 0.8, 0.0), (1.0, 0, 1.0, 0.2)]
)
def test_samples_follow_the_filters_of_transformers(settings):
    temperature, top_k, top_p, min_p = settings
    logits = torch.randn(1, 70)
    scores = logits / temperature
    for warp in TopKLogitsWarper(top_k or 70), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p):
        scores = warp(None, scores)
    assert_follows(draw(logits[0].exp(), 7, *settings), scores[0].softmax(-1))


def test_a_row_depends_only_on_its_own_settings():
    logits = 3 * torch.randn(200, 50_257)
    seeds, positions = torch.randint(2**62, (200,)), ints(range(200))
    settings = (
        torch.rand(200).round(decimals=1),
        torch.randint(40, (200,)).int(),
        torch.rand(200),
        torch.rand(200) / 9,
    )
    tokens, logprobs = ops.sample(logits, seeds, positions, *settings)
    assert torch.allclose(logprobs, logits.log_softmax(-1)[range(200), tokens], atol=1e-4)
    assert torch.equal(tokens[settings[0] == 0], ints(logits.argmax(-1))[settings[0] == 0])
    for i in range(0, 200, 23):
        alone = ops.sample(
            logits[i : i + 1], seeds[i : i + 1], positions[i : i + 1], *(x[i].item() for x in settings)
        )
        assert (alone.tokens[0], alone.logprobs[0]) == (tokens[i], logprobs[i])


def test_the_noise_is_the_engines(tiny, default_device):  # noqa: F811
    llm = LLM(tiny, device=default_device, kv_cache_tokens=512)
    [output] = llm.generate(
        [5, 6, 7], SamplingParams(seed=11, top_k=20, logprobs=20, max_tokens=40, ignore_eos=True)
    )
    logits = torch.full((40, VOCABULARY), -torch.inf)
    for row, scores in zip(logits, output.outputs[0].logprobs, strict=True):
        row[list(scores)] = torch.tensor([entry.logprob for entry in scores.values()])
    assert (
        ops.sample(logits, torch.full([40], 11), ints(range(3, 43))).tokens.tolist()
        == output.outputs[0].token_ids
    )


def test_acceptance_of_one_draft():
    target = draw(P)
    assert share(draw(Q) == target) == 0.75
    assert share(draw(Q, position=8) == target) == 0.32
    assert share(target == 2) == 0.2

    p, q = torch.tensor([P, P]).expand(DRAWS, 2, 3), torch.tensor([Q]).expand(DRAWS, 1, 3)
    accepted = ops.reject_chain(draw(Q)[:, None], q, p, torch.arange(DRAWS), ints([7] * DRAWS))
    assert share(accepted.counts == 2) == 0.8
    assert accepted.tokens[accepted.counts == 1].unique(dim=0).tolist() == [[0, -1]]


def test_rejection_keeps_the_targets_distribution_at_every_step():
    """The drafts are drawn with the very seeds and positions that the rejection gets."""
    p, q = torch.randn(4, 9).softmax(-1), torch.randn(3, 9).softmax(-1)
    q = (p[:3] + q) / 2
    drafts = torch.stack([draw(chances, 7 + step) for step, chances in enumerate(q)], 1)
    sizes = ints(range(DRAWS)) % 4
    accepted = ops.reject_chain(
        drafts, q.expand(DRAWS, 3, 9), p.expand(DRAWS, 4, 9), torch.arange(DRAWS), ints([7] * DRAWS), sizes
    )
    assert (accepted.counts <= sizes + 1).all()
    for step in range(4):
        reached = accepted.counts > step
        assert_follows(accepted.tokens[reached, step], p[step])
        assert torch.equal(accepted.path[:, step], ints(torch.where(reached, step, -1)))
    assert share(accepted.counts[sizes > 0] > 1) == p[0].minimum(q[0]).sum().item()


def test_a_residual_without_mass_gives_a_draw_from_the_target():
    p = torch.tensor([[0.0, 0.4, 0.6]] * 2).expand(DRAWS, 2, 3)
    accepted = ops.reject_chain(ints([[0]] * DRAWS), p[:, :1], p, torch.arange(DRAWS), ints([0] * DRAWS))
    assert (accepted.counts == 1).all()
    assert_follows(accepted.tokens[:, 0], p[0, 0])
