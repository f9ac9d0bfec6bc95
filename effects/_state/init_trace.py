"""The first half of `.init`: a trace of the function that finds its slots, and how to compute each initial value."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from _jax_effects import compat
from _jax_effects.compat import Aval, Jaxpr, Values
from _jax_effects.core import context
from _jax_effects.core.errors import refusal
from _jax_effects.core.lanes import NamedLanes
from _jax_effects.core.requests import Request
from effects._values.value_types import SlotType

from .abstract_calls import trace_on_arrays
from .cell import Cell
from .declarations import Declare
from .growing import GrowingSlotTable
from .handler import StateHandler
from .slot_requests import Get, PerLane, Set, SlotRequest
from .updates import Add, Update

_MOST_TRACES = 8


@dataclasses.dataclass(frozen=True, repr=False)
class Create(Declare):
    """Stands for a slot's initial value until the trace is evaluated."""

    hoisted = False

    def results(self) -> Sequence[Aval]:
        return self.type.here()


@dataclasses.dataclass(frozen=True, repr=False)
class InitialValue(Get):
    """Stands for the initial value of a slot that is saved, or whose `init` comes later in the trace."""


class _Tracing(StateHandler):
    """The handler while `.init` traces. It runs the program on the declared slots, since an `init` may read earlier
    ones.
    """

    slots: GrowingSlotTable

    def __init__(self, slots: GrowingSlotTable) -> None:
        super().__init__(slots, {})
        self.created: dict[str, Values] = {}
        #: The slots whose every `init` so far may never run, and the later initial values that could count instead.
        self.undecided: set[str] = set()
        self.rivals: list[tuple[str, Values]] = []

    def lanes(self) -> list[NamedLanes]:
        return [NamedLanes(name) for name in self.slots.axis_names or () if compat.axis_is_bound(name)]

    def check_axes(self, request: PerLane) -> None:
        """Nothing is checked: `.init` may be called outside the lanes that the real call will have."""

    def initial(self, request: SlotRequest) -> Values:
        name, slots = request.address.name, self.slots
        if name in slots.declared or name in slots.foreseen or slots.saved.has(name):
            return InitialValue(dataclasses.replace(request.address, path=None), request.type).staged(self.trace, ())
        return self._without_init(name, request.type)

    def _without_init(self, name: str, kind: SlotType) -> Values:
        """Zeros, unless the first change is one that zeros would not leave as it is, as `max_state`."""
        first = self.slots.changed_by.get(name, [Set])[0]
        return list(map(first.neutral if issubclass(first, Update) else compat.zeros, kind.here()))

    def answer(self, request: Request, args: Values) -> Values:
        name = request.address.name
        if not isinstance(request, SlotRequest) or request.address.owner != self.slots.owner:
            return super().answer(request, args)
        cell = self.cells.get(name)
        if cell and cell.value and [leaf.dtype for leaf in cell.value] != [a.dtype for a in request.type.avals]:
            pairs = zip(cell.read(), request.type.avals, strict=True)
            cell.write([leaf.astype(aval.dtype) for leaf, aval in pairs])
        if not isinstance(request, Declare):
            return super().answer(request, args)
        if name not in self.created or name in self.undecided:
            address = dataclasses.replace(request.address, path=None)
            leaves = Create(address, request.type, request.initializer).staged(self.trace, args)
            if self.created.setdefault(name, leaves) is not leaves:
                self.rivals.append((name, leaves))
            (self.undecided.discard if request.is_certain else self.undecided.add)(name)
            self.cells.setdefault(name, Cell(leaves, {}))
        return ()

    def initial_state(self) -> dict[str, Any]:
        state = {}
        for name in itertools.filterfalse(self.slots.saved.has, self.slots.types):
            kind = self.slots.type_of(name)
            if name in self.slots.declared and name not in self.created:
                raise refusal(
                    f"The init of '{name}' depends on the arguments of a function that is only traced, as by "
                    "eval_shape, so it has no value. Compute it from shapes."
                )
            if set(self.slots.changed_by.get(name, ())) == {Add}:
                kind = kind.map(_as_summed)
            state[name] = jax.tree.unflatten(kind.tree, self.created.get(name) or self._without_init(name, kind))
        return state


def _as_summed(aval: Aval) -> Aval:
    return aval.update(dtype=jax.eval_shape(jnp.sum, jax.ShapeDtypeStruct((1,), aval.dtype)).dtype)


class Traced(NamedTuple):
    """The function as `.init` has traced it. `state` and `rivals` have variables of `jaxpr` as their leaves."""

    slots: GrowingSlotTable
    jaxpr: Jaxpr
    arrays: list[Any]
    state: dict[str, Any]
    rivals: list[dict[str, Any]]


def trace_slots(f: Callable[..., Any], slots: GrowingSlotTable, args: Any, kwargs: dict[str, Any]) -> Traced:
    def run(*args: Any, **kwargs: Any) -> Any:
        handler = _Tracing(slots)
        handler.call(f, *args, **kwargs)
        return handler.initial_state(), [{name: leaves} for name, leaves in handler.rivals]

    jaxpr, tree, arrays = _without_logs().run(trace_on_arrays, run, args, kwargs)
    return Traced(slots, jaxpr, arrays, *jax.tree.unflatten(tree, jaxpr.jaxpr.outvars))


def trace_with_all_slots(trace: Callable[[GrowingSlotTable], Traced], table: Callable[..., GrowingSlotTable]) -> Traced:
    """Traces again for as long as a pattern has missed a slot that was found after it."""
    foreseen: dict[str, SlotType] = {}
    for _ in range(_MOST_TRACES):
        slots = table(foreseen)
        try:
            traced = trace(slots)
            if not slots.missed_by_patterns():
                break
        except Exception:  # the function may have failed for want of those very slots, or on a saved one that misfits
            if not slots.missed_by_patterns():
                slots.saved.check(slots.types, slots.declared)
                raise
        foreseen = foreseen | slots.missed_by_patterns()
    else:
        raise refusal(
            f"Each time that a pattern sees more slots, the function makes more that match it, such as "
            f"'{[*foreseen][-1]}'. Narrow the pattern."
        )
    slots.saved.check(slots.types, slots.declared)
    return traced


def _without_logs() -> context.Context:
    """The current context without its `with_logs`, since `.init` does not run the program."""
    current = context.current()
    items = tuple(item for item in current.items if not item.is_late_bound)
    return context.Context(current.path, items, current)
