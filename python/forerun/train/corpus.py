"""Splits conversations into training and held-out sets, and batches them.

Column c of a batch stands for token c + 1 of its conversation. The drafter reads that token with the target's
features of token c, and is scored on token c + 2.
"""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .errors import TrainError
from .generate import read_journal

HELD_OUT = 512
LENGTH_STEP = 16  # columns are padded to a multiple, which suits the attention kernels

# Conversations are short, but a drafter must also cope with distant keys. So in this share of them, the
# position ids jump ahead at a random point in the prompt.
JUMP_SHARE = 0.25
MAX_JUMP = 4096


@dataclass(frozen=True)
class Conversation:
    tokens: NDArray[np.int32]
    prompt_length: int

    def scored_columns(self) -> range:
        """The columns that count in the loss. The answer's first token is never drafted."""
        return range(self.prompt_length - 1, len(self.tokens) - 2)


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [conversations, columns + 1], padded at the end
    positions: Tensor  # [conversations, columns], the drafter's RoPE positions
    scored: Tensor  # [rows], indices into the flattened columns
    labels: Tensor  # [rows], the token that came next
    starts: Tensor  # [conversations], the first scored column
    lengths: Tensor  # [conversations], the number of scored columns


def load_corpus(journals: list[Path]) -> tuple[list[Conversation], list[Conversation]]:
    """Returns the training set, and a held-out set of greedy answers to other prompts."""
    everything: list[tuple[bytes, Conversation]] = []
    greedy: dict[bytes, Conversation] = {}
    for journal in journals:
        for entry in read_journal(journal):
            tokens = np.array(entry["prompt"] + entry["answer"], np.int32)
            conversation = Conversation(tokens, len(entry["prompt"]))
            if conversation.scored_columns():
                prompt = tokens[: conversation.prompt_length].tobytes()
                everything.append((prompt, conversation))
                if entry["greedy"]:
                    greedy[prompt] = conversation
    held_out = dict(itertools.islice(greedy.items(), min(HELD_OUT, len(greedy) // 5 + 1)))
    training = [conversation for prompt, conversation in everything if prompt not in held_out]
    if not training or not held_out:
        raise TrainError(
            "too few prompts got an answer of 2 tokens or more; give more --prompts or --minutes"
        )
    return training, list(held_out.values())


def commonest_tokens(conversations: list[Conversation], vocab_size: int, count: int) -> Tensor:
    """The ids of the `count` commonest answer tokens, ascending. Ties go to the lower, commoner BPE id."""
    answers = np.concatenate([each.tokens[each.prompt_length :] for each in conversations])
    ranking = np.argsort(-np.bincount(answers, minlength=vocab_size), kind="stable")
    return torch.from_numpy(np.sort(ranking[:count]))


def padded_columns(conversation: Conversation) -> int:
    return -(-(len(conversation.tokens) - 2) // LENGTH_STEP) * LENGTH_STEP


def group_by_length(conversations: list[Conversation], batch_tokens: int) -> list[list[Conversation]]:
    groups: list[list[Conversation]] = []
    for conversation in sorted(conversations, key=padded_columns):
        if not groups or (len(groups[-1]) + 1) * padded_columns(conversation) > batch_tokens:
            groups.append([])
        groups[-1].append(conversation)
    return groups


def make_batch(group: list[Conversation], device: torch.device, jumps: random.Random | None = None) -> Batch:
    columns = max(map(padded_columns, group))
    tokens = np.zeros((len(group), columns + 2), np.int64)
    positions = np.tile(np.arange(columns), (len(group), 1))
    scored = np.zeros((len(group), columns), bool)
    for row, conversation in enumerate(group):
        span = conversation.scored_columns()
        tokens[row, : len(conversation.tokens)] = conversation.tokens
        scored[row, span.start : span.stop] = True
        if jumps and jumps.random() < JUMP_SHARE:
            positions[row, jumps.randrange(conversation.prompt_length) :] += jumps.randrange(MAX_JUMP)
    arrays = tokens[:, :-1].copy(), positions, np.flatnonzero(scored), tokens[:, 2:][scored]
    spans = scored.argmax(1), scored.sum(1)
    return Batch(*(torch.from_numpy(array).to(device, non_blocking=True) for array in arrays + spans))


def training_groups(conversations: list[Conversation], batch_tokens: int) -> Iterator[list[Conversation]]:
    """Yields batches forever, in the same order in every process and run, so that a run can resume."""
    order = random.Random(0)
    while True:
        groups = group_by_length(order.sample(conversations, len(conversations)), batch_tokens)
        yield from order.sample(groups, len(groups))
