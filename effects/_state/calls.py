"""The calls that read and change state."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from _jax_effects.core.errors import refusal
from _jax_effects.core.requests import perform
from effects._names.patterns import Pattern, as_dict, check_pattern, matches
from effects._names.scopes import PARAMS, check_name
from effects._values.conversion import as_leaves
from effects._values.placement import sharded_like

from .declarations import GrowingSlotTable, declare, is_initializer, is_initializing, note_written
from .locating import SlotPlace, locate, visible_names
from .slot_requests import Add, Get, Set, as_shared

_NO_INIT: Any = object()


def _find(name: str, init: Any = _NO_INIT, prefix: str = "") -> SlotPlace:
    place = locate(check_name(name, "slot"), prefix)
    if init is not _NO_INIT and is_initializing(place):
        declare(place, init)
    return place


def _read(place: SlotPlace) -> Any:
    kind = place.type()
    return place.table.copies.read(place.address.name, kind.tree, perform(Get(place.address, kind)))


def _prepared_write(place: SlotPlace, value: Any) -> tuple[Set, list[Any]]:
    note_written(place, value)
    kind = place.type()
    leaves = sharded_like(as_leaves(value, kind, place.address), kind)
    place.table.copies.written(place.address.name, value)
    return Set(place.address, kind), leaves


def get_state(name: str, init: Any = _NO_INIT) -> Any:
    """The slot's current value. Only `.init` uses `init`: a value, or a function from a random key to one."""
    return _read(_find(name, init))


def set_state(name: str, value: Any) -> None:
    """Replaces the slot's value. Its structure, shapes and dtypes stay fixed."""
    request, leaves = _prepared_write(_find(name), value)
    perform(request, *leaves)


def add_state(name: str, delta: Any, init: Any = _NO_INIT, shared: Any = False) -> None:
    """Adds to the slot. Under `vmap` or `shard_map` every lane adds its own `delta`.

    `shared` is True, an axis name or a tuple of names: the lanes along those axes count as one.
    """
    place = _find(name, init)
    note_written(place, delta)
    kind = place.type()
    if not all(jnp.issubdtype(aval.dtype, jnp.number) for aval in kind.avals):
        raise refusal(f"{place.address} has type {kind}, to which nothing can be added. Start it as a number.")
    deltas = as_leaves(delta, kind, place.address, adding=True)
    perform(Add(place.address, kind, as_shared(shared)), *deltas)


def param(name: str, init: Any, shape: Sequence[int] | None = None) -> Any:
    """`get_state` of the slot `params/<scopes>/<name>`.

    With `shape`, `init` is called as a JAX initializer, `init(key, shape)`, and another stored shape is refused.
    """
    if shape is None:
        return _read(_find(name, init, PARAMS))
    if not isinstance(shape, Sequence) or isinstance(shape, str):
        raise refusal(f"The shape of the parameter '{name}' must be a tuple of sizes. Got {shape!r}.")
    shape = tuple(shape)
    place = _find(name, (lambda key: init(key, shape)) if is_initializer(init) else init, PARAMS)
    value = _read(place)
    if getattr(value, "shape", None) != shape:
        raise refusal(
            f"{place.address} has type {place.type()}, but this call needs the shape {shape}. Check the input's size, "
            "and that no two layers have the same name."
        )
    return value


def matching_places(pattern: Pattern, caller: str) -> dict[str, SlotPlace]:
    check_pattern(pattern)
    names, tables = visible_names()
    if not tables:
        raise refusal(f"Nothing handles '{caller}'. Call this code inside fx.with_state.")
    _refuse_under_init(tables, caller)
    return {name: locate(name, full=True) for name in names if matches(pattern, name)}


def _refuse_under_init(tables: Sequence[Any], caller: str) -> None:
    if any(isinstance(table, GrowingSlotTable) for table in tables):
        raise refusal(
            f"'{caller}' needs the whole state, which .init is still finding. Call .init on the model alone, then "
            'add other slots with |, as in state | {"opt": ...}.'
        )


def get_states(pattern: Pattern) -> dict[str, Any]:
    """The matching slots, under their full names."""
    return {name: _read(place) for name, place in matching_places(pattern, "get_states").items()}


def set_states(slots: Mapping[str, Any]) -> None:
    """Writes slots given under their full names. If one is refused, none is written."""
    slots = as_dict(slots)
    places = [locate(name, full=True) for name in slots]
    _refuse_under_init([place.table for place in places], "set_states")
    for request, leaves in [_prepared_write(place, value) for place, value in zip(places, slots.values(), strict=True)]:
        perform(request, *leaves)
