"""What `init=` does while `.init` traces: it gives the slot a type, and declares how to make its value."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from _jax_effects import compat
from _jax_effects.compat import Aval, Jaxpr, Values
from _jax_effects.core import context, traces
from _jax_effects.core.errors import EffectError, refusal
from _jax_effects.core.requests import Address, Request, perform
from _jax_effects.core.traces import is_traced
from _jax_effects.discharge.capture import close_over_reads
from _jax_effects.discharge.dataflow import needed_for
from _jax_effects.discharge.hoisting import HoistedRule, hoist
from _jax_effects.discharge.rules import discharge_rules
from effects._values.conversion import as_leaves
from effects._values.value_types import LEAF, SlotType, checked_type_of, type_of

from .growing import GrowingSlotTable
from .locating import SlotPlace, locate
from .slot_requests import Set, SlotRequest
from .updates import Add


class Initializer(NamedTuple):
    """How to make a slot's first value: `make(key, *operands)` gives its leaves, and `random` says if it needs the key.

    It runs after the tracing, so only once, and only if needed.
    """

    make: Callable[..., Values]
    random: bool


@dataclasses.dataclass(frozen=True, repr=False)
class Declare(SlotRequest, name="declare_state"):
    """Tells `.init` of a slot's initializer. Its operands are the traced values that the initializer needs."""

    initializer: Initializer
    #: False in a branch or loop that may never run, in which case a later `init` of the slot would be the first.
    is_certain: bool = True

    hoisted = True

    def uncertain(self) -> "Declare":
        return dataclasses.replace(self, is_certain=False)

    def in_current_scope(self, relative: str) -> Request:
        """The trace may come from another scope, so that this one does not have the slot yet."""
        if is_initializing(place := locate(relative, self.address.spelling)):
            _register_init(place, self.type, replace=True)
        return super().in_current_scope(relative)

    def group(self) -> Hashable:
        return Declare, self.address

    def differs(self) -> EffectError:
        return refusal(
            f"The init of {self} differs between the lanes that share the slot. Compute it from shapes or from a "
            "common value (after lax.pmean, say), or give each lane its own with fx.vmap(state_axes=...)."
        )


discharge_rules.register(Declare, HoistedRule)


def is_initializing(place: SlotPlace) -> bool:
    return isinstance(place.table, GrowingSlotTable)


def _register(place: SlotPlace, found: SlotType, *, weak: bool, replace: bool) -> None:
    """Records the slot's type. With `replace`, it may promote a weak type, and must otherwise be the known one."""
    table, name = place.table, place.address.name
    assert isinstance(table, GrowingSlotTable)
    # Shardings that the value has inside a shard_map mean nothing outside it.
    if jax.sharding.get_abstract_mesh().manual_axes != table.mesh.manual_axes:
        found = found.map(lambda aval: compat.replicated_type(aval, table.mesh))
    for stack, axis in reversed(place.stacks):
        found = stack.stacked(found, axis, name)
    known = table.types.get(name)
    if table.saved.has(name) and replace and name not in table.declared:
        table.saved.use_as(name, found)
        known = table.types[name] = table.saved.types[name] if table.saved.has(name) else found
    if known is None or (name in table.weak and replace and _shapes(known) == _shapes(found)):
        table.set_type(name, found)
        (table.weak.add if weak else table.weak.discard)(name)
    elif replace and known.layout() != found.layout():
        raise refusal(f"'{name}' is declared both as {known} and as {found}. Give the two different names or scopes.")


def _shapes(kind: SlotType) -> Any:
    return kind.tree, [aval.shape for aval in kind.avals]


def note_written(place: SlotPlace, value: Any, kind: type) -> None:
    """A slot that has no `init` takes its type from what is written or added."""
    table, name = place.table, place.address.name
    if not isinstance(table, GrowingSlotTable):
        return
    table.changed_by.setdefault(name, []).append(kind)
    if table.saved.has(name) and name not in table.declared:
        try:
            saved = place.type()
            as_leaves(value, saved, name, combined_as=None if kind is Set else saved)
        except EffectError:
            _register(place, checked_type_of(value, place.address), weak=False, replace=True)
    elif name not in table.types or name in table.weak:
        found = checked_type_of(value, place.address)
        if kind is Add:
            found = found.map(lambda aval: aval.update(dtype=jnp.result_type(int)) if aval.dtype == bool else aval)
        weak = all(compat.abstract(leaf).weak_type for leaf in jax.tree.leaves(value))
        known = table.types.get(name)
        widens = known is not None and any(
            old.dtype.kind in "biu" and new.dtype.kind not in "biu"
            for old, new in zip(known.avals, found.avals, strict=False)
        )
        _register(place, found, weak=weak, replace=not weak or widens)


def is_initializer(init: Any) -> bool:
    return callable(init) and not (jax.tree.leaves(init) and type_of(init))


def declare(place: SlotPlace, init: Any, *, any_type: bool = False) -> None:
    """Gives the slot its type and initializer. With `any_type`, an earlier declaration of another type stands."""
    table = place.table
    assert isinstance(table, GrowingSlotTable)
    if is_initializer(init):
        found, initializer, operands = _traced(init, place, table)
    else:
        found = checked_type_of(init, place.address)
        initializer, operands = _given(init, found, place)
    if _register_init(place, found, replace=not any_type) and not table.saved.has(place.address.name):
        perform(Declare(place.address, place.type(), initializer), *operands)


def _register_init(place: SlotPlace, found: SlotType, *, replace: bool) -> bool:
    """False if the slot has another type, so that this `init` does not count."""
    assert isinstance(place.table, GrowingSlotTable)
    _register(place, found, weak=False, replace=replace)
    place.table.note_declared(place.address.name)
    if fits := place.type().layout() == found.layout():
        place.table.declared.add(place.address.name)
    return fits


@dataclasses.dataclass(frozen=True, repr=False)
class InitKey(Request, name="init_key"):
    """Asks for the key that `.init` derives from a name. It stays in the trace, and is only made if it is needed."""

    type: SlotType

    def results(self) -> Sequence[Aval]:
        return self.type.here()


def init_key(place: SlotPlace, name: str) -> jax.Array:
    """The key for `name`, split as it is for the initializer of the slot at `place`: one for each lane or step."""
    assert isinstance(place.table, GrowingSlotTable)
    context.current().depend_on_scope_name()
    (key,) = perform(InitKey(Address(place.table.owner, name), SlotType(LEAF, (place.table.key_type,))))
    for stack, _ in place.stacks:
        key = jax.random.split(key, stack.size)[perform(stack.step_number())[0]]
    return key


def _given(value: Any, found: SlotType, place: SlotPlace) -> tuple[Initializer, Values]:
    leaves = [leaf.copy() if isinstance(leaf, np.ndarray) else leaf for leaf in jax.tree.leaves(value)]

    def make(key: Any, *leaves: Any) -> Values:
        return as_leaves(jax.tree.unflatten(found.tree, leaves), found, place.address)

    return _closing_over(make, leaves, random=False)


def _closing_over(make: Callable[..., Values], values: Values, random: bool) -> tuple[Initializer, Values]:
    """An initializer that calls `make` on `values`. Only the tracers become operands, which need hoisting."""
    constants = [None if is_traced(value) else value for value in values]
    # Python may make another array for each scope, as numpy.random does.
    if any(getattr(constant, "ndim", 0) for constant in constants):
        context.current().depend_on_scope_name()

    def with_constants(key: Any, *operands: Any) -> Values:
        remaining = iter(operands)
        sources = [next(remaining) if value is None else value for value in constants]
        return _unshared(make(key, *sources), sources)

    return Initializer(with_constants, random), [value for value in values if is_traced(value)]


def _unshared(leaves: Values, sources: Values) -> Values:
    """Copies the leaves that are another slot's array or the user's, since donating a state deletes its arrays."""
    seen, owned = set(map(id, sources)), []
    for leaf in leaves:
        owned.append(jnp.copy(leaf) if id(leaf) in seen else leaf)
        seen.add(id(leaf))
    return owned


def _traced(
    init: Callable[[Any], Any], place: SlotPlace, table: GrowingSlotTable
) -> tuple[SlotType, Initializer, Values]:
    def leaves(key: Any) -> Any:
        value = init(key)
        found = checked_type_of(value, place.address)
        return jax.tree.unflatten(found.tree, as_leaves(value, found, place.address))

    def trace() -> tuple[Jaxpr, Any]:
        return traces.trace_tree(leaves, jax.tree.structure((0,)), tuple(SlotType(LEAF, (table.key_type,)).here()))

    outside = _outside_shards(trace, table.mesh)
    jaxpr, tree = outside or trace()
    if compat.EFFECT in jaxpr.effects:
        hoist(jaxpr, [None])
        jaxpr = close_over_reads(jaxpr, guard=False)
    part, (random,) = needed_for(jaxpr, jaxpr.jaxpr.outvars)
    if compat.EFFECT in part.effects:
        raise refusal(
            f"The init function of {place.address} changes state or draws keys. Use the key that it is given."
        )
    found, body = SlotType(tree, tuple(part.out_avals)), compat.without_constants(part)
    if compat.uses_axis_names(part) or (
        not outside and jax.sharding.get_abstract_mesh().manual_axes != table.mesh.manual_axes
    ):
        # It means nothing outside the lanes, so it becomes part of the trace here.
        key = [init_key(place, place.address.name)] * random
        return found, *_given(jax.tree.unflatten(tree, compat.evaluate(part, *key)), found, place)

    def make(key: Any, *consts: Any) -> Values:
        return compat.evaluate(body, *consts, *([key] if random else []))

    return found, *_closing_over(make, part.consts, random)


def _outside_shards(trace: Callable[[], tuple[Jaxpr, Any]], mesh: Any) -> tuple[Jaxpr, Any] | None:
    """In a `shard_map`: the trace as it is under the `mesh` of `.init`, or None if it needs the shards."""
    if jax.sharding.get_abstract_mesh().manual_axes == mesh.manual_axes:
        return None
    # JAX raises a ValueError where the function uses a value of one shard.
    with contextlib.suppress(ValueError), compat.outside_shard_map(mesh):
        jaxpr, tree = trace()
        needs_shards = compat.uses_axis_names(jaxpr) or any(map(is_traced, jaxpr.consts))
        return None if needs_shards else (jaxpr, tree)
    return None
