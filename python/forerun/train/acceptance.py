"""Measures acceptance by simulating greedy chain speculation on held-out answers."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from .corpus import Conversation, group_by_length, make_batch
from .drafter import Drafter, Example
from .target import Teacher
from .world import World


@dataclass(frozen=True)
class Depth:
    depth: int
    tried: int  # rounds, with the longest chain, in which all earlier drafts were accepted
    acceptance: float  # the share of those rounds in which this depth's draft was accepted too
    tokens_per_round: float  # with chains of this depth


@torch.no_grad()
def find_hits(
    drafter: Drafter, teacher: Teacher, world: World, conversations: list[Conversation]
) -> list[NDArray[np.bool_]]:
    """Per answer, a mask [depths, tokens after the first]: whether the draft at that depth is right."""
    head, vocabulary = drafter.head(teacher), drafter.vocabulary.to(world.device)
    hits = []
    for group in group_by_length(conversations, world.batch_tokens):
        batch = make_batch(group, world.device)
        right = (vocabulary[drafter.choices(Example.of(batch, teacher, head))] == batch.labels).cpu()
        hits += [part.numpy() for part in right.split([len(each.scored_columns()) for each in group], 1)]
    return hits


def play(hits: list[NDArray[np.bool_]], chain: int) -> tuple[list[int], list[int]]:
    """Drafts tried and accepted at each depth. A round starts where the last one ended, as in the engine."""
    tried, accepted = [0] * chain, [0] * chain
    for answer in hits:
        token, length = 0, answer.shape[1]
        while token < length:
            for depth in range(min(chain, length - token)):
                tried[depth] += 1
                if not answer[depth, token]:
                    break
                accepted[depth] += 1
                token += 1
            token += 1
    return tried, accepted


def measure(drafter: Drafter, teacher: Teacher, world: World, held_out: list[Conversation]) -> list[Depth]:
    hits = find_hits(drafter, teacher, world, held_out)
    tokens = sum(answer.shape[1] for answer in hits)
    table = []
    for depth, (tried, accepted) in enumerate(zip(*play(hits, len(hits[0])), strict=True), 1):
        rounds = play(hits, depth)[0][0]
        table.append(Depth(depth, tried, round(accepted / max(tried, 1), 4), round(tokens / rounds, 4)))
    return table
