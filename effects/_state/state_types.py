"""The types of all slots of a state. A call looks only at the values that are not those of the call before."""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from _jax_effects.core.context import Token, token_of
from effects._values.value_types import SlotType, type_of


class StateTypes(NamedTuple):
    #: None for an entry that is no slot.
    of: dict[str, SlotType | None]
    sorted_names: list[str]
    #: Equal for equal names and types.
    token: Token
    #: The entries that are no slots, kept to explain why if they are touched.
    others: dict[str, Any]


class _Last(NamedTuple):
    """The last state with some names. It keeps no array alive."""

    types: StateTypes
    #: By name: a weak reference to the value if that is an array, whose type cannot change. For other values,
    #: `object`, which gives something new at each call.
    arrays: dict[str, Callable[[], Any]]


@functools.lru_cache(maxsize=16)
def _last_with(names: tuple[str, ...]) -> list[_Last]:
    return [_Last(StateTypes({}, sorted(names), token_of(((), ())), {}), dict.fromkeys(names, object))]


def types_of(state: Mapping[str, Any]) -> StateTypes:
    cell = _last_with(tuple(state))
    (known, names, token, _), arrays = cell[0]
    is_new = map(operator.is_not, map(operator.call, arrays.values()), state.values())
    has_none = type(None) in set(map(type, state.values()))  # which a dead reference would seem to match
    new = state if has_none else dict(itertools.compress(state.items(), is_new))
    found = {name: type_of(value) for name, value in new.items()}
    types = known | found
    if not found.items() <= known.items():
        token = token_of((tuple(names), tuple(map(types.get, names))))
    refs = {name: weakref.ref(x) if found[name] and isinstance(x, jax.Array) else object for name, x in new.items()}
    cell[0] = _Last(StateTypes(types, names, token, {}), arrays | refs)
    return StateTypes(types, names, token, {name: new[name] for name, kind in found.items() if kind is None})
