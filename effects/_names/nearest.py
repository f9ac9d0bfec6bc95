"""Finds the name that a mistyped one was probably meant to be."""

import difflib
from collections.abc import Collection, Sequence

import numpy as np

#: How many characters at the end of each name count in the first, rough comparison, and how many names pass it.
_LONGEST, _FINALISTS = 96, 16


def _trigrams(names: Sequence[str]) -> np.ndarray:
    """A row of numbers for each name, one for each three characters in a row, and then zeros."""
    codes = np.array([f"^{name[-_LONGEST:]}$" for name in names]).view(np.uint32).reshape(len(names), -1)
    return (codes[:, :-2] * 1_000_003 + codes[:, 1:-1] * 1_009 + codes[:, 2:]) * (codes[:, 2:] != 0)


def nearest_names(names: Sequence[str], candidates: Collection[str]) -> list[str | None]:
    """The most similar candidate for each name. `difflib` alone would take seconds for a large state."""
    candidates = list(candidates)
    if not candidates:
        return [None] * len(names)
    known = _trigrams(candidates)
    lengths = np.count_nonzero(known, axis=1)

    def nearest(name: str) -> str:
        (own,) = _trigrams([name])
        in_common = np.isin(known, own).sum(1) / (lengths + len(own))
        finalists = [candidates[index] for index in np.argsort(-in_common)[:_FINALISTS]]
        return difflib.get_close_matches(name, finalists, n=1, cutoff=0)[0]

    return list(map(nearest, names))
