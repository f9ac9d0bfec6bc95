"""Reading, writing and adding to a slot: what each means under lanes and derivatives."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax import lax

from _jax_effects import compat
from _jax_effects.compat import Aval, Values
from _jax_effects.core.errors import EffectError, refusal
from _jax_effects.core.lanes import Lanes
from _jax_effects.core.requests import Request, perform
from _jax_effects.core.tangents import Tangents
from effects._values.value_types import SlotType

from .locating import locate

#: The axes whose lanes count as one: True for all.
Shared = bool | frozenset[Hashable]


def as_shared(shared: Any) -> Shared:
    if shared is True:
        return True
    try:
        return frozenset(shared if isinstance(shared, tuple) else () if shared is False else [shared])
    except TypeError:
        raise refusal(f"shared= takes True, an axis name or a tuple of names. Got {shared!r}.") from None


@dataclasses.dataclass(frozen=True, repr=False)
class SlotRequest(Request):
    """A request about one slot, with the type that the slot has where the request is made."""

    type: SlotType

    def __repr__(self) -> str:
        return str(self.address)

    def group(self) -> Hashable:
        return self.address

    def in_current_scope(self, relative: str) -> Request:
        place = locate(relative, self.address.spelling)
        found = place.type()
        if found != self.type and found.layout() != self.type.layout():
            raise refusal(f"A function that was traced with {self} as {self.type} is used where it is {found}.")
        return (
            self
            if place.address.path == self.address.path and place.address == self.address
            else self.at(place.address)
        )

    def differs(self) -> EffectError:
        return refusal(
            f"Lanes of a vmap or shard_map share {self}, but would write different values to it, or write under a "
            "condition that differs between them. Write one common value (after lax.pmean, say), let each lane "
            "contribute with add_state, or give each lane its own value with fx.vmap(state_axes=...). For independent "
            "copies under shard_map, pass the slot in as varying (lax.pcast)."
        )


@dataclasses.dataclass(frozen=True, repr=False)
class PerLane(SlotRequest):
    """A request that each lane makes for itself, except along the `shared` axes."""

    shared: Shared

    def must_be_common(self, axis: Hashable) -> bool:
        return self.shared is True or (isinstance(self.shared, frozenset) and axis in self.shared)

    def beyond(self, lanes: Lanes) -> "PerLane":
        """The request as it goes on outside `lanes`. Their name is dropped, since an outer axis may reuse it."""
        return self if isinstance(self.shared, bool) else dataclasses.replace(self, shared=self.shared - {lanes.name})


class AboutLanes(PerLane):
    """A question about the lanes between a call and its `with_state`. It does not touch the slot's value."""

    def without_lanes(self) -> Values:
        """The answer once it has passed them all."""
        return ()


@dataclasses.dataclass
class _Remembered:
    """The tangents of what has been written to a slot, and added to it since."""

    written: list[Any]
    added: list[tuple["Add", list[Any]]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True, repr=False)
class Get(SlotRequest, name="get_state"):
    """Reads the slot's leaves."""

    #: True if the user did not ask for it: a loop or branch that writes the slot may also leave it as it was.
    is_implicit: bool = dataclasses.field(default=False, compare=False)

    is_read = True

    def results(self) -> Sequence[Aval]:
        return self.type.here()

    def jvp(self, tangents: Tangents, args: Values) -> Values:
        memory = tangents.memory.get(self.address)
        if memory is None:
            return perform(self)
        for add, dots in memory.added:
            perform(ReadsOwnSum(add.address, add.type, add.shared))
            with tangents.arithmetic():
                rows = zip(memory.written, dots, self.type.avals, strict=True)
                memory.written = [_add_tangent(old, dot, aval) for old, dot, aval in rows]
        memory.added = []
        pairs = list(zip(perform(self), memory.written, strict=True))
        if any(dot is not None and _shards_of(dot) - _shards_of(primal) for primal, dot in pairs):
            raise self.differs()  # the `shard_map` would say so too, but only after JAX had failed on the types
        return [tangents.join(primal, dot) for primal, dot in pairs]


def _shards_of(value: Any) -> frozenset[Hashable]:
    return compat.varying_axes(jax.typeof(value))


def _add_tangent(old: Any, dot: Any, aval: Aval) -> Any:
    if dot is None:
        return old
    dot = lax.convert_element_type(dot, aval.dtype)
    return dot if old is None else old + dot


@dataclasses.dataclass(frozen=True, repr=False)
class Set(SlotRequest, name="set_state"):
    """Replaces the slot's leaves by its operands."""

    mutates = True

    def jvp(self, tangents: Tangents, args: Values) -> Values:
        primals, dots = tangents.split(args)
        perform(self, *primals)
        tangents.memory[self.address] = _Remembered(dots)
        return ()

    def map_written(self, mark: Callable[[Any], Any]) -> None:
        if any(map(compat.is_inexact, self.type.avals)):
            perform(Set(self.address, self.type), *map(mark, perform(Get(self.address, self.type, is_implicit=True))))

    def check_backward(self) -> None:
        raise refusal(
            f"A backward rule writes {self}, but backward rules have no place in the program's order. Use add_state "
            "or log there; draw random keys in the forward rule and pass them as residuals."
        )


@dataclasses.dataclass(frozen=True, repr=False)
class Add(PerLane, name="add_state"):
    """Adds its operands, which have the type of the slot's sums."""

    mutates = True

    def batch(self, lanes: Lanes, args: Values) -> Values:
        deltas = lanes.common(self, args) if self.must_be_common(lanes.name) else map(lanes.total, args)
        return perform(self.beyond(lanes), *deltas)

    def differs(self) -> EffectError:
        return refusal(
            f"The addition to {self} is declared shared=, but its delta, or the condition that it is under, differs "
            "along a shared axis. Apply lax.pmean to the delta, or drop shared= to let every lane add its own."
        )

    def jvp(self, tangents: Tangents, args: Values) -> Values:
        primals, dots = tangents.split(args)
        perform(self, *primals)
        if any(dot is not None for dot in dots):
            tangents.memory.setdefault(self.address, _Remembered([None] * len(dots))).added.append((self, dots))
        return ()

    def map_written(self, mark: Callable[[Any], Any]) -> None:
        if any(compat.is_inexact(aval) for aval in self.type.avals):
            nothing = [mark(compat.zeros(aval)) for aval in self.type.of_sums().here()]
            perform(dataclasses.replace(self, shared=frozenset()), *nothing)


@dataclasses.dataclass(frozen=True, repr=False)
class ReadsOwnSum(AboutLanes, name="assert_no_lanes"):
    """Asserts that there are no other lanes, after a read has been answered from this lane's additions alone."""

    def group(self) -> Hashable:
        return self

    def batch(self, lanes: Lanes, args: Values) -> Values:
        if not self.must_be_common(lanes.name):
            raise refusal(
                f"{self} is added to and read inside a jit, loop, branch or derivative that is under a vmap or "
                "shard_map, where the read cannot see the other lanes' additions. Read it outside that body, or "
                "write the sum yourself with set_state and lax.psum."
            )
        return perform(self.beyond(lanes))
