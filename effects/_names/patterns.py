"""Patterns over slot names, and the helpers that apply them to a state."""

import functools
from collections.abc import Mapping
from typing import Any, TypeVar

import jax

from _jax_effects.core.errors import refusal

T = TypeVar("T")
Pattern = str | tuple[str, ...]


def check_pattern(pattern: Any) -> tuple[str, ...]:
    alternatives = pattern if isinstance(pattern, tuple) else (pattern,)
    if not all(isinstance(text, str) and text for text in alternatives):
        raise refusal(f"A pattern is a name in which * stands for any text, or a tuple of those. Got {pattern!r}.")
    return alternatives


def matches(pattern: Pattern, name: str) -> bool:
    return any(_matches(_pieces(text), name) for text in check_pattern(pattern))


@functools.lru_cache(maxsize=1024)
def _pieces(text: str) -> list[str]:
    return text.split("*")


def _matches(pieces: list[str], name: str) -> bool:
    # A regular expression would backtrack exponentially in the number of stars.
    if len(pieces) == 1:
        return name == pieces[0]
    first, *middle, last = pieces
    position, end = len(first), len(name) - len(last)
    if position > end or not (name.startswith(first) and name.endswith(last)):
        return False
    for piece in middle:
        position = name.find(piece, position, end)
        if position < 0:
            return False
        position += len(piece)
    return True


def as_dict(state: Any) -> dict[str, Any]:
    """A checked copy of a state, which may be any mapping."""
    if not isinstance(state, Mapping):
        raise refusal(
            f"The state must be a mapping from names to slots, such as the result of .init. Got {type(state).__name__}."
        )
    # A Store's `copy` gives one moment of it, even while another thread takes steps.
    slots = dict(getattr(state, "copy", lambda: state)())
    is_plain = set(map(type, slots)) <= {str} and "" not in slots  # with no Python work for each name
    for name in () if is_plain else slots:
        if not isinstance(name, str) or not name:
            raise refusal(f"The names in a state must be non-empty strings. Got {name!r}.")
    return slots


def split(state: Mapping[str, T], pattern: Pattern) -> tuple[dict[str, T], dict[str, T]]:
    """Divides a state in two by a pattern. Join the parts again with `|`.

    Args:
        state: Any mapping from names to slots.
        pattern: A full name in which `*` stands for any text, or a tuple of those.

    Returns:
        Two dicts: the slots that match, and the rest.

    Raises:
        EffectError: If `state` is no mapping of names, or `pattern` no pattern.

    Example:
        >>> import effects as fx
        >>> fx.split({"params/w": 1, "mean": 2}, "params/*")
        ({'params/w': 1}, {'mean': 2})
    """
    check_pattern(pattern)
    matching, rest = {}, {}
    for name, slot in as_dict(state).items():
        (matching if matches(pattern, name) else rest)[name] = slot
    return matching, rest


def match(state: Mapping[str, Any], rules: Mapping[Any, Any]) -> dict[str, Any]:
    """Chooses a value for each leaf of a state, such as a sharding or an optimiser's label.

    Args:
        state: Any mapping from names to slots.
        rules: Maps patterns to values. A leaf matches by its slot's name, or as `name/<path in the slot>`.

    Returns:
        The state's structure, with the value of the first matching pattern at each leaf.

    Raises:
        EffectError: If no pattern matches some leaf.

    Example:
        >>> import effects as fx
        >>> fx.match({"params/w": 1, "opt": {"count": 2, "mu": 3}}, {"opt/count": None, "*": 0})
        {'params/w': 0, 'opt': {'count': None, 'mu': 0}}
    """
    if not isinstance(rules, Mapping):
        raise refusal(f"match needs a mapping from patterns to values. Got {type(rules).__name__}.")

    def choose(name: str, path: Any, _: Any) -> Any:
        full = f"{name}/{jax.tree_util.keystr(path, simple=True, separator='/')}" if path else name
        for pattern, value in rules.items():
            if matches(pattern, name) or matches(pattern, full):
                return value
        raise refusal(f"No pattern of {list(rules)} matches '{full}'. Add one, or '*' for everything else.")

    return {
        name: jax.tree.map_with_path(functools.partial(choose, name), slot) for name, slot in as_dict(state).items()
    }
