"""From the name in a call to the slot that it means, through scopes, `only=` and stacked state."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from _jax_effects import compat
from _jax_effects.compat import Aval
from _jax_effects.core import context
from _jax_effects.core.errors import refusal
from _jax_effects.core.requests import Address, Request
from effects._names.patterns import Pattern, matches
from effects._names.scopes import ABSOLUTE_SCOPE, PARAMS, is_stream, relative_to, root_of
from effects._values.value_types import SlotType

from .slots import SlotTable

#: The `Address.spelling` of a name that starts with "/".
ROOTED = "/"


@dataclasses.dataclass(frozen=True, repr=False)
class StepNumber(Request, name="step_number"):
    """Asks an `fx.scan` which step this is, or an `fx.vmap` which lane."""

    is_read = True
    handled_by = "scan"

    def results(self) -> Sequence[Aval]:
        return [compat.scalar_type(np.int32, frozenset())]


class StackedCall(context.ContextItem):
    """The context item of one `fx.vmap` or `fx.scan`, inside which some slots lose an axis."""

    def __init__(self, state_axes: tuple[tuple[Pattern, int | None], ...], size: Any, unit: str) -> None:
        current = context.current()
        self.state_axes, self.size, self.unit, self.root = state_axes, size, unit, current.path
        self.number = sum(isinstance(item, StackedCall) for item in current.items)

    def cache_key(self, path: str) -> Hashable:
        return self.state_axes, self.size, self.unit, self.root, path

    def step_number(self) -> StepNumber:
        return StepNumber(Address(StackedCall, "step", ((self.number, 0),)))

    def axis_of(self, slot: str, table: SlotTable) -> int | None:
        relative = relative_to(self.root[len(table.root) :], slot)
        if relative is None or is_stream(slot):
            return None
        for pattern, axis in self.state_axes:
            if matches(pattern, relative):
                return axis
        raise refusal(
            f"No pattern in state_axes matches '{slot}', which it sees as '{relative}'. Give it an axis to have one "
            f"value per {self.unit}, or None to share it."
        )

    def unstacked(self, stacked: SlotType, axis: int, slot: str) -> SlotType:
        if not all(-aval.ndim <= axis < aval.ndim and aval.shape[axis] == self.size for aval in stacked.avals):
            raise refusal(
                f"'{slot}' has type {stacked}, but state_axes asks for one value per {self.unit}, {self.size} in all, "
                f"along axis {axis}. Stack it, or make the state with .init."
            )
        return stacked.map(lambda aval: compat.mapped_aval(self.size, axis % aval.ndim, aval))

    def stacked(self, single: SlotType, axis: int, slot: str) -> SlotType:
        if not all(-aval.ndim - 1 <= axis <= aval.ndim for aval in single.avals):
            raise refusal(f"state_axes stacks '{slot}' along axis {axis}, which its type {single} does not allow.")
        return single.map(lambda aval: compat.unmapped_aval(self.size, axis % (aval.ndim + 1), aval))


class SlotPlace(NamedTuple):
    """Where a call finds its slot: the address for its requests, and the context items that give the slot's type."""

    address: Address
    table: SlotTable
    #: The calls that map over it, outermost first, each with its axis.
    stacks: list[tuple[StackedCall, int]]

    def type(self) -> SlotType:
        found = self.table.type_of(self.address.name)
        for stack, axis in self.stacks:
            found = stack.unstacked(found, axis, self.address.name)
        return found


def locate(name: str, prefix: str = "", *, full: bool = False) -> SlotPlace:
    """Finds a slot, whose name starts with `prefix` if it is a parameter.

    A `full` name ignores the scopes. Unlike one that starts with "/", it can be stacked.
    """
    current = context.current()
    rooted = name.startswith("/")
    if full or (rooted and "/" in name[1:] and not is_stream(name[1:])):
        # This may be one of the scope's own slots under another name, and only the scope's name can tell.
        current.depend_on_scope_name()
    if full and name.startswith(PARAMS):
        name, prefix = name.removeprefix(PARAMS), PARAMS
    path = (root_of(current) if full else current.path) + name
    around: list[StackedCall] = []
    is_absolute, skips_stack = rooted, False
    for item in reversed(current.items):
        if item is ABSOLUTE_SCOPE:
            is_absolute |= not full
        elif isinstance(item, StackedCall) and is_absolute:
            skips_stack = True
        elif isinstance(item, StackedCall):
            around.insert(0, item)
        elif isinstance(item, SlotTable) and item.owns(
            slot := prefix + (name[1:] if rooted else path[len(item.root) :])
        ):
            stacks = [(stack, axis) for stack in around if (axis := stack.axis_of(slot, item)) is not None]
            numbers = tuple((stack.number, axis) for stack, axis in stacks)
            if skips_stack and not rooted:
                current.depend_on_scope_name()  # the address below is fixed, so the trace cannot serve another scope
            fixed = rooted or skips_stack
            spelling = ROOTED if fixed and not stacks else prefix
            return SlotPlace(
                Address(item.owner, slot, numbers, None if fixed or full else path, spelling), item, stacks
            )
    raise refusal(
        f"Nothing handles the slot '{prefix}{name.removeprefix('/')}'. Call this code inside fx.with_state, and if "
        "that has only=, let the pattern match or put another with_state around it."
    )


def visible_names() -> tuple[list[str], list[SlotTable]]:
    """The full names of all the slots that can be reached from here, and the tables that were searched."""
    current = context.current()
    root, names, inner = root_of(current), [], []
    for item in (item for item in reversed(current.items) if isinstance(item, SlotTable)):
        found = (relative_to(root[len(item.root) :], slot) for slot in item.types if item.owns(slot))
        names += [name for name in found if name and not any(other.owns(name) for other in inner)]
        inner.append(item)
        if item.only is None:
            break
    return sorted(names), inner
