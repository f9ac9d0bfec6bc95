"""The request that records log entries, and how it finds its `with_logs`."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from _jax_effects import compat
from _jax_effects.compat import Values
from _jax_effects.constructs.custom.backward import placeholder_items
from _jax_effects.core import context
from _jax_effects.core.errors import refusal
from _jax_effects.core.lanes import Lanes
from _jax_effects.core.requests import Address, Request, perform
from effects._values.placement import sharded_like
from effects._values.value_types import SlotType

from . import entries
from .entries import Entries


class Logs(context.ContextItem):
    """The context item of one `with_logs` call."""

    is_late_bound = True

    def __init__(self, capacity: int | None) -> None:
        self.capacity, self.root = capacity, context.current().path
        self.owner = (Logs, capacity)

    def cache_key(self, path: str) -> Hashable:
        return self.owner, self.root


placeholder_items.append(lambda: Logs(None))


def locate_log(name: str) -> tuple[Address, int | None] | None:
    current = context.current()
    item = next((item for item in reversed(current.items) if isinstance(item, Logs)), None)
    if item is None:
        return None
    path = current.path + name
    if name.startswith("/"):
        current.depend_on_scope_name()
        return Address(item.owner, name[1:], path=path, spelling=name), item.capacity
    return Address(item.owner, path.removeprefix(item.root), path=path), item.capacity


def replicated(leaves: Values) -> list[Any]:
    """Unshards values along Explicit axes, since blocks are sliced and joined in ways that such a sharding cannot
    follow.
    """
    avals = tuple(compat.ShapedArray(leaf.shape, leaf.dtype) for leaf in leaves)
    return sharded_like(leaves, SlotType(None, avals))


@dataclasses.dataclass(frozen=True, repr=False)
class Record(Request, name="log"):
    """Appends a block of entries to a log."""

    entry: SlotType
    capacity: int | None
    #: The structure of the `Entries` whose leaves are the operands.
    block: Any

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

    def must_be_common(self, axis: Hashable) -> bool:
        return False

    def batch(self, lanes: Lanes, args: Values) -> Values:
        stacked = self.entries(replicated(list(map(lanes.gather, args))))
        return self.of(entries.of_lanes(stacked, self.capacity))
