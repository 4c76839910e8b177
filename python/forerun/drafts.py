"""The interface for drafters written in Python."""

import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple, SupportsIndex

from .errors import Error


class Drafts(NamedTuple):
    """A tree of draft tokens. A parent is the index of an earlier draft, or -1 for the end of the text."""

    tokens: Iterable[SupportsIndex]
    parents: Iterable[SupportsIndex] = ()


# A drafter gets a request's token ids so far and the most drafts wanted, and returns a chain or a tree.
Drafter = Callable[[list[int], int], Drafts | Iterable[SupportsIndex]]


def call_drafter(drafter: Drafter, text: list[int], max_drafts: int) -> tuple[list[int], list[int]]:
    given = drafter(text, max_drafts)
    try:
        drafts = given if isinstance(given, Drafts) else Drafts(given)
        lists = [operator.index(x) for x in drafts.tokens], [operator.index(x) for x in drafts.parents]
    except TypeError as error:
        raise Error(f"the drafter gave {given!r:.100}, but must give token ids or Drafts") from error
    if any(abs(value) >= 2**31 for values in lists for value in values):
        raise Error(f"the drafter gave {given!r:.100}, which has a number that is far too large")
    return lists
