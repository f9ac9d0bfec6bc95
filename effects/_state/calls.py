"""The calls that read and change state."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from _jax_effects import compat
from _jax_effects.core import context
from _jax_effects.core.errors import refusal
from _jax_effects.core.requests import perform
from _jax_effects.core.shared_axes import as_shared
from effects._names.patterns import Pattern, as_dict, check_pattern, matches
from effects._names.scopes import PARAMS, check_name, current_scope, root_of
from effects._operations import operation
from effects._values.conversion import as_leaves
from effects._values.placement import sharded_like
from effects._values.value_types import LEAF, checked_type_of

from .declarations import declare, is_initializer, is_initializing, note_written
from .growing import GrowingSlotTable
from .indexing import rows_at
from .locating import SlotPlace, locate, visible_names
from .rows import Rows
from .slot_requests import Get, Set
from .updates import Add, Max, Min, SetAt, Update


class _NoInit:
    def __repr__(self) -> str:
        return "..."


#: The default of `init`, for which None is a value like any other.
NO_INIT: Any = _NoInit()


def _find(name: str, init: Any = NO_INIT, prefix: str = "") -> SlotPlace:
    place = locate(check_name(name, "slot"), prefix)
    if init is not NO_INIT and is_initializing(place):
        declare(place, init)
    return place


def _read(place: SlotPlace) -> Any:
    kind = place.type()
    leaves = perform(Get(place.address, kind))
    return leaves[0] if kind.tree == LEAF else place.table.copies.read(place.address.name, kind.tree, leaves)


def _prepared_write(place: SlotPlace, value: Any) -> tuple[Set, list[Any]]:
    note_written(place, value, Set)
    kind = place.type()
    leaves = sharded_like(as_leaves(value, kind, place.address), kind)
    place.table.copies.written(place.address.name, value)
    return Set(place.address, kind), leaves


@operation
def get_state(name: str, init: Any = NO_INIT) -> Any:
    """Reads a slot.

    Args:
        name: The slot's name, which scopes prefix unless it starts with "/".
        init: The initial value, or a function from a random key to one. Only `.init` uses it.

    Returns:
        The slot's current value. A container is a copy: if you edit it, write it back.

    Raises:
        EffectError: Outside `with_state`, or if the state has no such slot.

    Example:
        >>> import effects as fx
        >>> read = fx.with_state(lambda: fx.get_state("n", init=7))
        >>> int(read(read.init(None))[0])
        7
    """
    return _read(_find(name, init))


@operation
def set_state(name: str, value: Any, *, at: Any = None) -> None:
    """Replaces the value of a slot.

    Args:
        name: The slot's name, which scopes prefix unless it starts with "/".
        value: The new value. A Python number takes the slot's dtype.
        at: An index, as for `add_state`. Each lane may then have its own index and value. Where lanes set one place,
            the highest lane wins.

    Raises:
        EffectError: If the value has another structure, shape or dtype than the slot. Without `at`, also if it differs
            between the lanes of a `vmap` or `shard_map`.

    Example:
        >>> import effects as fx
        >>> int(fx.with_state(lambda: fx.set_state("n", 5))({"n": 0})[1]["n"])
        5
    """
    if at is not None:
        return _update(SetAt, _find(name), value, at)
    request, leaves = _prepared_write(_find(name), value)
    perform(request, *leaves)


@operation
def add_state(name: str, delta: Any, init: Any = NO_INIT, shared: Any = False, *, at: Any = None) -> None:
    """Adds to a slot. Under `vmap` or `shard_map`, each lane adds its own `delta`.

    Args:
        name: The slot's name, which scopes prefix unless it starts with "/".
        delta: A value of the slot's structure. Each leaf has the slot's shape, or is a scalar.
        init: As for `get_state`. Without it, the slot starts at zeros.
        shared: True, an axis name or a tuple of names. The lanes along those axes count as one.
        at: Any index that `.at[]` takes. Only that part of each leaf is updated, and `delta` is broadcast over it. Each
            lane may have its own.

    Raises:
        EffectError: If `delta` or the index does not fit the slot, or differs along a shared axis.

    Example:
        >>> import jax, jax.numpy as jnp, effects as fx
        >>> total = fx.with_state(jax.vmap(lambda x: fx.add_state("sum", x)))
        >>> int(total({"sum": 0}, jnp.arange(4))[1]["sum"])
        6
    """
    _update(Add, _find(name, init), delta, at, shared)


@operation
def max_state(name: str, value: Any, init: Any = NO_INIT, *, at: Any = None) -> None:
    """Keeps the elementwise maximum of a slot and `value`. Each lane that makes the call contributes.

    Args:
        name: The slot's name, which scopes prefix unless it starts with "/".
        value: A value of the slot's structure. Each leaf has the slot's shape, or is a scalar.
        init: As for `get_state`. Without it, the slot starts at the lowest value of its dtype.
        at: An index, as for `add_state`.

    Raises:
        EffectError: If the value or the index does not fit the slot, or a derivative has to pass through the maximum.

    Example:
        >>> import jax, jax.numpy as jnp, effects as fx
        >>> extreme = fx.with_state(jax.vmap(lambda x: fx.max_state("extreme", x)))
        >>> xs = jnp.array([3, 7, 5])
        >>> int(extreme(extreme.init(None, xs), xs)[1]["extreme"])
        7
    """
    _update(Max, _find(name, init), value, at)


@operation
def min_state(name: str, value: Any, init: Any = NO_INIT, *, at: Any = None) -> None:
    """Keeps the elementwise minimum of a slot and `value`. Each lane that makes the call contributes.

    Args:
        name: The slot's name, which scopes prefix unless it starts with "/".
        value: A value of the slot's structure. Each leaf has the slot's shape, or is a scalar.
        init: As for `get_state`. Without it, the slot starts at the highest value of its dtype.
        at: An index, as for `add_state`.

    Raises:
        EffectError: If the value or the index does not fit the slot, or a derivative has to pass through the minimum.

    Example:
        >>> import jax, jax.numpy as jnp, effects as fx
        >>> extreme = fx.with_state(jax.vmap(lambda x: fx.min_state("extreme", x)))
        >>> xs = jnp.array([3, 7, 5])
        >>> int(extreme(extreme.init(None, xs), xs)[1]["extreme"])
        3
    """
    _update(Min, _find(name, init), value, at)


def _update(kind: type[Update], place: SlotPlace, value: Any, at: Any, shared: Any = False) -> None:
    if at is None:
        note_written(place, value, kind)
    elif is_initializing(place) and place.address.name not in place.table.types:
        raise refusal(f"{place.address} is updated with at= before anything has given it a shape. Give it an init=.")
    update = kind(place.address, place.type(), as_shared(shared))
    update.check_type()
    if at is None:
        perform(update, *as_leaves(value, update.type, place.address, combined_as=update.operand_type()))
    else:
        update, args = update.of_rows(_rows_of(update, value, at))
        perform(update, *args)


def _rows_of(update: Update, value: Any, at: Any) -> list[Rows]:
    # The value has the slot's structure and dtypes, but the shapes that the index asks for.
    slot, given = update.type, checked_type_of(value, update.address)
    if given.tree == slot.tree:
        shapes = iter(given.avals)
        slot = slot.map(lambda aval: compat.ShapedArray(next(shapes).shape, aval.dtype))
    combined_as = update.operand_type() if update.commutes else None
    pairs = zip(update.type.avals, as_leaves(value, slot, update.address, combined_as=combined_as), strict=True)
    try:
        return [rows_at(at, leaf, values, overwrites=not update.commutes) for leaf, values in pairs]
    except (IndexError, TypeError, ValueError, OverflowError) as error:
        cause = str(error).partition("\n")[0]
        message = f"{update.address} has type {update.type}, and cannot take {given} at that index: {cause}"
        raise refusal(message) from error


@operation
def param(name: str, init: Any = NO_INIT, shape: Sequence[int] | None = None) -> Any:
    """Reads a parameter: the slot `params/<scopes>/<name>`.

    Args:
        name: The parameter's name.
        init: The initial value, or a function from a random key to one. With `shape`, it is a JAX initializer, called
            as `init(key, shape)`. A parameter that is always loaded needs none.
        shape: The shape that the parameter must have.

    Returns:
        The parameter's current value.

    Raises:
        EffectError: If the state has no such slot, or it has another shape.

    Example:
        >>> import jax, effects as fx
        >>> model = fx.with_state(lambda: fx.param("w", jax.nn.initializers.zeros, (3,)))
        >>> model.init(None)["params/w"].shape
        (3,)
    """
    if shape is None:
        return _read(_find(name, init, PARAMS))
    if not isinstance(shape, Sequence) or isinstance(shape, str):
        raise refusal(f"The shape of the parameter '{name}' must be a tuple of sizes. Got {shape!r}.")
    shape = tuple(shape)
    place = locate(check_name(name, "slot"), PARAMS)
    if init is not NO_INIT and is_initializing(place):
        declare(place, (lambda key: init(key, shape)) if is_initializer(init) else init)
    value = _read(place)
    if getattr(value, "shape", None) != shape:
        raise refusal(
            f"{place.address} has type {place.type()}, but this call needs the shape {shape}. Check the input's size, "
            "and that no two layers have the same name."
        )
    return value


def matching_places(pattern: Pattern, caller: str) -> dict[str, SlotPlace]:
    pattern = check_pattern(pattern)
    names, tables = visible_names()
    if not tables:
        raise refusal(f"Nothing handles '{caller}'. Call this code inside fx.with_state.")
    for table in (table for table in tables if isinstance(table, GrowingSlotTable)):
        table.note_search(pattern, root_of(context.current()))
    return {name: locate(name, full=True) for name in names_matching(pattern, names)}


def names_matching(pattern: Pattern, names: Collection[str]) -> list[str]:
    """The full names that match. If there are none, the pattern must not be one that was meant for this scope."""
    found = [name for name in names if matches(pattern, name)]
    scope = "" if found else current_scope()
    for text in check_pattern(pattern) if scope else ():
        full = f"{PARAMS}{scope}/{text.removeprefix(PARAMS)}" if text.startswith(PARAMS) else f"{scope}/{text}"
        if any(matches(full, name) for name in names):
            raise refusal(f"No slot matches {text!r}. Patterns are for full names, whatever the scope: use {full!r}.")
    return found


def get_states(pattern: Pattern) -> dict[str, Any]:
    """Reads all the slots that match a pattern.

    Args:
        pattern: A full name in which `*` stands for any text, or a tuple of those. Scopes do not apply.

    Returns:
        A dict of the matching slots, under their full names.

    Raises:
        EffectError: Outside `with_state`, or if nothing matches but something would relative to the scope.

    Example:
        >>> import effects as fx
        >>> list(fx.with_state(lambda: fx.get_states("params/*"))({"params/w": 1.0, "n": 0})[0])
        ['params/w']
    """
    return {name: _read(place) for name, place in matching_places(pattern, "get_states").items()}


def set_states(slots: Mapping[str, Any]) -> None:
    """Writes several slots. If one is refused, none is written.

    Args:
        slots: Maps full names to new values, as `get_states` gives them.

    Raises:
        EffectError: As for `set_state`.

    Example:
        >>> import effects as fx
        >>> int(fx.with_state(lambda: fx.set_states({"a": 1, "b": 2}))({"a": 0, "b": 0})[1]["b"])
        2
    """
    slots = as_dict(slots)
    places = [locate(name, full=True) for name in slots]
    for request, leaves in [_prepared_write(place, value) for place, value in zip(places, slots.values(), strict=True)]:
        perform(request, *leaves)
