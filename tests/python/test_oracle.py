"""Plants faults, to show that oracle.py catches them. test_ranks.py plants one in a rank's shard."""

import pytest
import torch
from expert_models import edit_tensors, load, make_family, save
from oracle import LogitsOracle, assert_close, check_drafts, in_bf16, run
from test_eagle import CHOICES, grown_trees
from test_experts import PROMPTS
from test_models import our_logits
from test_mtp import WithMtp
from tiny_models import copy_model

pytestmark = pytest.mark.full_size  # they test the tests, so the sanitizers have nothing to add

SHORT = PROMPTS[:7]


def caught():
    return pytest.raises(AssertionError, match="exceed")


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    folder = save(make_family("qwen3"), tmp_path_factory.mktemp("moe"))
    return folder, LogitsOracle(load(folder), SHORT)


def test_a_fault_in_any_one_prompt_is_caught(build, moe, device):
    folder, oracle = moe
    ours = our_logits(build, folder, device, SHORT)
    oracle.check(ours)
    exact = torch.cat([case.exact.result for case in oracle.cases])
    rounded = torch.cat([case.rounded.result for case in oracle.cases])
    assert_close(exact, exact, rounded)
    for prompt in range(len(SHORT)):
        for factor in (1.06, torch.nan):
            gains = torch.ones(len(SHORT), 1).index_fill(0, torch.tensor(prompt), factor)
            with caught():
                oracle.check(gains * ours)
            with caught():
                assert_close(gains * exact, exact, rounded)


def test_a_fault_in_one_expert_is_caught(build, moe, tmp_path, device):
    """Of the last layer's experts, it takes the one that the fewest prompts use."""
    folder, oracle = moe
    uses = torch.cat([case.exact.chosen[-1][-1] for case in oracle.cases]).bincount()
    name = f"model.layers.1.mlp.experts.{uses.masked_fill(uses == 0, 99).argmin()}.down_proj.weight"
    edit_tensors(faulty := copy_model(folder, tmp_path), lambda own: own | {name: own[name].roll(1, 1)})
    with caught():
        oracle.check(our_logits(build, faulty, device, SHORT))


def test_a_wrong_expert_is_excused_only_by_a_near_tie(moe):
    """The last token takes its fourth-best expert instead of its third-best, in the last layer."""
    oracle = LogitsOracle(load(moe[0]), [PROMPTS[5][:length] for length in range(10, 34)])

    def margin(case):
        third, fourth = case.exact.scores[-1][-1].sort(descending=True).values[2:4]
        return (third - fourth) / case.tie_margins[-1]

    def take_the_fourth(call, scores, chosen):
        if call == 1:
            chosen[-1, 2] = scores[-1].argsort(descending=True)[3]
        return chosen

    def results(wrong):
        runs = [
            run(own.function, own.case, take_the_fourth) if own is wrong else own.exact
            for own in oracle.cases
        ]
        return torch.cat([each.result for each in runs])

    tied, clear = min(oracle.cases, key=margin), max(oracle.cases, key=margin)
    assert margin(tied) < 1 < margin(clear)
    oracle.check(results(tied), limit=1e-3)
    assert len(tied.flips) == 1
    with caught():
        oracle.check(results(clear))


def test_a_fault_in_one_draft_is_caught(build, tmp_path, device):
    model = WithMtp("v3")
    trees = grown_trees(build, tmp_path, model.save(tmp_path), device, CHOICES, "bf16")[:4]
    check_drafts(model, in_bf16(model), trees)
    trees[2]["scores"][-1] /= 2
    with caught():
        check_drafts(model, in_bf16(model), trees)
