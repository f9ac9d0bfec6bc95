"""Reading and writing a slot: what each means under lanes and derivatives."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from _jax_effects import compat
from _jax_effects.compat import Aval, Values
from _jax_effects.core.errors import EffectError, refusal
from _jax_effects.core.lanes import Lanes
from _jax_effects.core.requests import Request, perform
from _jax_effects.core.shared_axes import Shared, SharedAlong
from _jax_effects.core.tangents import Tangents
from effects._values.value_types import SlotType

from .locating import locate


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
            "contribute with add_state, max_state or set_state(..., at=index), or give each lane its own value with "
            "fx.vmap(state_axes=...). For independent copies under shard_map, pass the slot in as varying (lax.pcast)."
        )


@dataclasses.dataclass(frozen=True, repr=False)
class PerLane(SharedAlong, SlotRequest):
    """A request that each lane makes for itself, except along the `shared` axes."""

    shared: Shared


class AboutLanes(PerLane):
    """A question about the lanes between a call and its `with_state`. It does not touch the slot's value."""

    def without_lanes(self) -> Values:
        """The answer once it has passed them all."""
        return ()


@dataclasses.dataclass
class KeptTangents:
    """What a differentiation keeps back of a slot."""

    written: Values
    #: The updates since then. Each gives the next tangents from the last, and runs only if the slot is read.
    pending: list[Callable[[Tangents, Values], Values]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True, repr=False)
class Get(SlotRequest, name="get_state"):
    """Reads the slot's leaves."""

    #: True if the user did not ask for it: a loop or branch that writes the slot may also leave it as it was.
    is_implicit: bool = dataclasses.field(default=False, compare=False)
    #: True if it only starts the result of an update (`Update.has_result`), which lanes and derivatives do not use.
    starts_result: bool = dataclasses.field(default=False, compare=False)

    is_read = True

    def results(self) -> Sequence[Aval]:
        return self.type.here()

    def jvp(self, tangents: Tangents, args: Values) -> Values:
        memory = tangents.memory.get(self.address)
        if memory is None or self.starts_result:
            return perform(self)
        for update in memory.pending:
            memory.written = update(tangents, memory.written)
        memory.pending = []
        pairs = list(zip(perform(self), memory.written, strict=True))
        if any(dot is not None and _shards_of(dot) - _shards_of(primal) for primal, dot in pairs):
            raise self.differs()  # the `shard_map` would say so too, but only after JAX had failed on the types
        return [tangents.join(primal, dot) for primal, dot in pairs]


def _shards_of(value: Any) -> frozenset[Hashable]:
    return compat.varying_axes(jax.typeof(value))


@dataclasses.dataclass(frozen=True, repr=False)
class Set(SlotRequest, name="set_state"):
    """Replaces the slot's leaves by its operands."""

    mutates = True

    def jvp(self, tangents: Tangents, args: Values) -> Values:
        primals, dots = tangents.split(args)
        perform(self, *primals)
        tangents.memory[self.address] = KeptTangents(dots)
        return ()

    def map_written(self, mark: Callable[[Any], Any]) -> None:
        if any(map(compat.is_inexact, self.type.avals)):
            perform(Set(self.address, self.type), *map(mark, perform(Get(self.address, self.type, is_implicit=True))))

    def check_backward(self, *, touched: bool) -> None:
        if touched:
            raise refusal(
                f"A backward rule writes {self}, which its own forward pass has used. Write a slot of the backward "
                "rule's own, or use add_state, max_state or log."
            )


@dataclasses.dataclass(frozen=True, repr=False)
class NoOtherLanes(AboutLanes, name="assert_no_lanes"):
    """Asserts that there are no other lanes, where only this lane's updates could be taken into account."""

    def group(self) -> Hashable:
        return self

    def batch(self, lanes: Lanes, args: Values) -> Values:
        if not self.must_be_common(lanes.name):
            raise refusal(
                f"{self} is updated inside a jit, loop, branch or derivative that is under a vmap or shard_map, in a "
                "way that cannot see the other lanes' updates: it is also read or written there, or updated in two "
                "ways, or set at an index in a loop. Do one of those outside that body, or put the vmap inside it."
            )
        return perform(self.beyond(lanes))
