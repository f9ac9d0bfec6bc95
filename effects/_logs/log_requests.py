"""The request that records log entries, and how it finds its `with_logs`."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from _jax_effects.compat import Values
from _jax_effects.constructs.custom.backward import placeholder_items
from _jax_effects.core import context
from _jax_effects.core.errors import EffectError, refusal
from _jax_effects.core.lanes import Lanes
from _jax_effects.core.requests import Address, Request, perform
from _jax_effects.core.shared_axes import Shared, SharedAlong
from effects._names.patterns import Pattern, matches
from effects._values.placement import replicated
from effects._values.value_types import SlotType

from .entries import Entries
from .joining import of_lanes

#: Pairs of a pattern and the most entries to keep. The first match counts.
Capacities = tuple[tuple[Pattern, int], ...]
ANY_NAME = ("*",)


class Logs(context.ContextItem):
    """The context item of one `with_logs` call."""

    is_late_bound = True

    def __init__(self, capacities: Capacities = (), only: Pattern | None = None) -> None:
        current = context.current()
        self.capacities, self.only, self.root = capacities, only, current.path
        self.owner = Logs, sum(isinstance(item, Logs) for item in current.items), capacities, only

    def cache_key(self, path: str) -> Hashable:
        depends_on_name = self.only is not None or any(pattern != ANY_NAME for pattern, _ in self.capacities)
        return self.owner, self.root, path if depends_on_name else None

    def capacity_of(self, name: str) -> int | None:
        return next((rows for pattern, rows in self.capacities if matches(pattern, name)), None)


placeholder_items.append(Logs)


def locate_log(name: str) -> tuple[Address, int | None] | None:
    """The address and capacity of a log, or None if nothing collects it."""
    current, rooted = context.current(), name.startswith("/")
    path = current.path + name
    for item in (item for item in reversed(current.items) if isinstance(item, Logs)):
        if rooted:
            current.depend_on_scope_name()
        seen_as = name[1:] if rooted else path.removeprefix(item.root)
        if item.only is None or matches(item.only, seen_as):
            return Address(item.owner, seen_as, path=path, spelling=name * rooted), item.capacity_of(seen_as)
    return None


@dataclasses.dataclass(frozen=True, repr=False)
class Record(SharedAlong, Request, name="log"):
    """Appends a block of entries to a log."""

    entry: SlotType
    capacity: int | None
    #: The structure of the `Entries` whose leaves are the operands.
    block: Any
    shared: Shared
    #: Whether the entries come from calls that differ in `shared`, so that lanes could not tell them apart.
    is_mixed: bool = False

    mutates = True
    handled_by = "with_logs"

    def __repr__(self) -> str:
        return str(self.address)

    def of(self, block: Entries) -> Values:
        leaves, structure = jax.tree.flatten(block)
        return perform(dataclasses.replace(self, block=structure), *map(jnp.asarray, leaves))

    def entries(self, args: Values) -> Entries:
        return jax.tree.unflatten(self.block, args)

    def check_like(self, other: "Record") -> None:
        if self.entry.layout() != other.entry.layout():
            raise refusal(
                f"The log {self} gets entries of two types, {other.entry} and {self.entry}. Convert them to one "
                "type, or log them under two names."
            )

    def group(self) -> Hashable:
        return self.address

    def in_current_scope(self, relative: str) -> Request | None:
        found = locate_log(self.address.spelling or relative)
        return found and dataclasses.replace(self, address=found[0], capacity=found[1])

    def differs(self) -> EffectError:
        return refusal(
            f"The log {self} is declared shared=, but its value or the condition that it is under differs along a "
            "shared axis. Apply lax.pmean to the value, or drop shared= to get an entry from each lane."
        )

    def batch(self, lanes: Lanes, args: Values) -> Values:
        if self.is_mixed:
            raise refusal(
                f"The log {self} gets entries with and without shared= inside one jit, loop or branch that is under a "
                "vmap or shard_map. Log them under two names."
            )
        if self.must_be_common(lanes.name):
            return perform(self.beyond(lanes), *lanes.common(self, args))
        stacked = self.entries(replicated(list(map(lanes.gather, args))))
        return self.beyond(lanes).of(of_lanes(stacked, self.capacity))
