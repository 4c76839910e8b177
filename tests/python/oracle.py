"""Compares Forerun's results with `transformers` in fp32, at every position of every prompt.

The bounds come from the rounding error of `transformers` itself, usually in bf16. A top-k choice (of experts,
or of keys in sparse attention) can flip under rounding, which moves a result far more. Such a result passes
only if `transformers` reproduces it after flipping choices whose margin is below their rounding error.
"""

import copy
from collections import Counter
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import torch


def relative_errors(actual, expected):
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1)


def absolute_errors(actual, expected):
    return (actual - expected).abs()


def rms(errors):
    return float(errors.square().mean().sqrt())


def flat(tensors):
    return torch.cat([each.flatten() for each in tensors])


def in_bf16(model):
    """A copy with bf16 weights and activations. Unlike bfloat16(), it keeps RoPE's frequencies in fp32."""
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    return model


class Bounds:
    """What Forerun's errors may be, given those of `transformers` for the same rows.

    Their RMS may be `factor` times as large, but no more than `limit`. Rounding errors have a long tail, so
    the worst row gets twice that allowance, relative to the worst row of `transformers`.
    """

    def __init__(self, rounding, factor=1, limit=torch.inf, row_limit=torch.inf):
        self.overall = min(factor * rms(rounding), limit)
        self.row = min(2 * float(rounding.max()) * self.overall / rms(rounding), row_limit)

    def hold(self, errors):
        return errors.max() < self.row and rms(errors) < self.overall

    def check(self, errors):
        beyond = {row: error for row, error in enumerate(errors.tolist()) if not error < self.row}
        assert not beyond, f"rows exceed the bound of {self.row}: {beyond}"
        assert rms(errors) < self.overall, f"the RMS of {rms(errors)} exceeds the bound of {self.overall}"


def assert_close(actual, exact, rounded, factor=1, max_rounding=0.05):
    """For models without top-k choices. `actual` may have `factor` times the error of `rounded`."""
    assert actual.shape == exact.shape
    rounding = relative_errors(rounded, exact)
    assert rms(rounding) < max_rounding, "the model is too sensitive to rounding to show a fault"
    Bounds(rounding, factor).check(relative_errors(actual, exact))


class Flip(NamedTuple):
    """In one row of the n-th top-k call of a run, `enters` is chosen instead of `leaves`."""

    call: int
    row: int
    leaves: int
    enters: int


class Run(NamedTuple):
    result: torch.Tensor
    scores: list  # for each top-k call, [rows, candidates]
    chosen: list  # for each top-k call, [rows, k]


@torch.no_grad()
def run(function, case, choose=lambda call, scores, chosen: chosen):
    """Records the top-k calls of function(case), and lets `choose` replace the indices that they return."""
    topk, all_scores, all_chosen = torch.topk, [], []

    def intercepted(scores, k, dim=-1, **options):
        found = topk(scores, k, dim, **options)
        if (scores.ndim, k) == (3, 2):  # DeepSeek-V3 sums each group's two best scores, which is no choice
            return found
        rows = scores.flatten(0, -2).float()
        chosen = choose(len(all_chosen), rows, found.indices.flatten(0, -2))
        all_scores.append(rows.masked_fill(rows < -1e8, torch.nan))  # masked keys
        all_chosen.append(chosen)
        indices = chosen.view_as(found.indices)
        return torch.return_types.topk((scores.gather(dim, indices), indices))

    with patch("torch.topk", intercepted), patch("torch.Tensor.topk", intercepted):
        return Run(function(case).float(), all_scores, all_chosen)


class Case:
    """The results of `transformers` for one input, as [positions, ...]. They end at its last token."""

    def __init__(self, exact, rounded, case):
        self.function, self.case = exact, case
        self.exact = self.closest = run(exact, case)
        self.flips = []  # `closest` is the run with these flips, which Oracle.check() finds
        # The rounded run repeats the exact run's choices, so that no flip inflates the rounding error.
        # oneDNN is off, since its set-up for each new shape takes longer than these small products.
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            self.rounded = run(rounded, case, lambda call, *_: self.exact.chosen[call])
        # For each top-k call, the largest margin that rounding can close, as both scores may move.
        pairs = zip(self.exact.scores, self.rounded.scores, strict=True)
        self.tie_margins = [2 * (own - other).abs().nan_to_num().max() for own, other in pairs]

    def run_with(self, flips):
        def choose(call, scores, chosen):
            for _, row, leaves, enters in (flip for flip in flips if flip.call == call):
                is_tie = scores[row, leaves] - scores[row, enters] <= self.tie_margins[call]
                if is_tie and enters not in chosen[row]:  # an earlier flip may have changed either
                    chosen[row, chosen[row] == leaves] = enters
            return chosen

        return run(self.function, self.case, choose)

    def near_ties(self, back):
        """The flips that rounding allows `back` positions from the end, and those before. Closest first."""
        ties = []
        for call, (scores, chosen) in enumerate(zip(self.closest.scores, self.closest.chosen, strict=True)):
            # Only the three candidates on either side of the cut are considered.
            low, ranks = scores.gather(1, chosen).topk(min(3, chosen.shape[1]), largest=False)
            others = scores.nan_to_num(-torch.inf).scatter(1, chosen, -torch.inf)
            high, entering = others.topk(min(3, scores.shape[1]))
            margins = (low[:, :, None] - high[:, None]) / self.tie_margins[call]
            rows, i, j = (margins <= 1).nonzero().T
            columns = margins[rows, i, j], rows, chosen.gather(1, ranks)[rows, i], entering[rows, j]
            for margin, row, leaves, enters in zip(*(each.tolist() for each in columns), strict=True):
                ties.append((abs(margin), len(scores) - 1 - row, Flip(call, row, leaves, enters)))
        ties.sort()
        return [flip for _, own, flip in ties if own == back], [flip for _, own, flip in ties if own > back]

    def flip_one(self, actual, measure, position, tries_earlier):
        """Adds the flip that brings a position closest to `actual`. Returns whether any helps."""

        def distance(first, second, where=position):
            return rms(measure(first[where], second[where]))

        error, total = (distance(actual, self.closest.result, where) for where in (position, ...))
        here, before = self.near_ties(len(actual) - 1 - position)
        groups, least, best = [[flip] for flip in here], 0.9 * error, None
        # Few flips at earlier positions matter, so those are tried as a group, which is halved if it does.
        groups += [before] if before and tries_earlier else []
        while groups and least > error / 2:
            group = groups.pop(0)
            tried = self.run_with(self.flips + group)
            if len(group) > 1:
                if not best and distance(tried.result, self.closest.result) > error / 3:
                    groups[:0] = group[: len(group) // 2], group[len(group) // 2 :]
            elif distance(actual, tried.result) < least and distance(actual, tried.result, ...) < total:
                least, best = distance(actual, tried.result), (self.flips + group, tried)
        if best:
            self.flips, self.closest = best
        return bool(best)


class Oracle:
    """exact(case) computes in fp32, and rounded(case) with the rounding that Forerun is allowed."""

    def __init__(self, exact, rounded, cases, measure=relative_errors, max_rounding=0.1):
        self.cases, self.measure = [Case(exact, rounded, case) for case in cases], measure
        self.rounding = flat(measure(case.rounded.result, case.exact.result) for case in self.cases)
        assert rms(self.rounding) < max_rounding, "the model is too sensitive to rounding to show a fault"

    def check(self, results, **options):
        """Takes a result for each case, and the options of Bounds."""
        bounds, pairs = Bounds(self.rounding, **options), list(zip(self.cases, results, strict=True))
        for case, actual in pairs:
            assert actual.shape == case.exact.result.shape
            case.flips, case.closest = [], case.exact

        def errors():
            return [self.measure(actual, case.closest.result) for case, actual in pairs]

        # Goes from the worst position down, until the bounds hold. Searching earlier positions is slow.
        for tries_earlier in (False, True):
            stuck = set()
            while not bounds.hold(flat(found := errors())):
                places = [
                    (float(row.max()), i, j) for i, own in enumerate(found) for j, row in enumerate(own)
                ]
                error, i, j = max((each for each in places if each[1:] not in stuck), default=(0, 0, 0))
                if not error >= (bounds.row if rms(flat(found)) < bounds.overall else bounds.overall):
                    break
                if not self.cases[i].flip_one(results[i], self.measure, j, tries_earlier):
                    if tries_earlier and error >= bounds.row:
                        break
                    stuck.add((i, j))
        bounds.check(flat(errors()))


# The reference back end computes in fp32, and rounds only its KV cache.
REFERENCE_DRAFT_LIMITS = {"limit": 0.02, "row_limit": 0.05}


def check_drafts(drafter, rounded, trees, **options):
    """Checks the log-probability of every draft, given its parent.

    drafter.start(text) returns the arguments of drafter.step() at the root. That returns the logits, and a
    function from a child's token to the arguments at that child. Returns the number of drafts at each depth.
    """

    def logprobs(own, tree):
        inputs, steps, found = [own.start(torch.tensor([tree["text"]]))], {}, []
        for token, parent in zip(tree["tokens"][1:], tree["parents"][1:], strict=True):
            if parent not in steps:
                steps[parent] = own.step(*inputs[parent])
            logits, child_of = steps[parent]
            inputs.append(child_of(torch.tensor([[token]])))
            found.append(logits.float().log_softmax(-1)[token])
        return torch.stack(found)[None]

    ours, depths = [], []
    for tree in trees:
        scores, parents = torch.tensor(tree["scores"]).log(), tree["parents"][1:]
        ours.append((scores[1:] - scores[parents])[None])
        own = [0]
        for parent in parents:
            own.append(own[parent] + 1)
        depths += own
    Oracle(partial(logprobs, drafter), partial(logprobs, rounded), trees, absolute_errors).check(
        ours, **options
    )
    return Counter(depths)


class LogitsOracle(Oracle):
    """For the logits after each prompt."""

    def __init__(self, model, prompts, rounded=None, **options):
        def last_logits(own):
            return lambda prompt: own(torch.tensor([prompt]), use_cache=False).logits[:, -1]

        super().__init__(last_logits(model), last_logits(rounded or in_bf16(model)), prompts, **options)

    def check(self, results, **options):
        super().check(results[:, None], **options)
