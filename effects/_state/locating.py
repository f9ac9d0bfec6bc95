"""x"""

from collections.abc import Hashable
from typing import Any, NamedTuple

from _jax_effects import compat
from _jax_effects.core import context
from _jax_effects.core.errors import refusal
from _jax_effects.core.requests import Address
from effects._names.patterns import Pattern, matches
from effects._names.scopes import PARAMS, AbsoluteScope, relative_to, root_of
from effects._values.value_types import SlotType

from .slots import RNG, Slots

#: The `Address.spelling` of a name that starts with "/".
ROOTED = "/"


class Stack(context.Layer):
    """One call of `fx.vmap` or `fx.scan`, inside which some slots lose an axis."""

    def __init__(self, state_axes: tuple[tuple[Pattern, int | None], ...], size: Any, unit: str) -> None:
        current = context.current()
        self.state_axes, self.size, self.unit, self.root = state_axes, size, unit, current.path
        self.number = sum(isinstance(layer, Stack) for layer in current.layers)

    def view(self, path: str) -> Hashable:
        return self.state_axes, self.size, self.root, path

    def axis_of(self, slot: str, holder: Slots) -> int | None:
        relative = relative_to(self.root[len(holder.root) :], slot)
        if relative is None or slot == RNG:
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


class Place(NamedTuple):
    """A slot as one call reaches it."""

    address: Address
    holder: Slots
    #: The calls that map over it, outermost first, each with its axis.
    stacks: list[tuple[Stack, int]]

    def type(self) -> SlotType:
        found = self.holder.type_of(self.address.name)
        for stack, axis in self.stacks:
            found = stack.unstacked(found, axis, self.address.name)
        return found


def locate(name: str, prefix: str = "", *, full: bool = False) -> Place:
    """Finds a slot. A `full` name ignores the scopes, but unlike one that starts with "/" it can be stacked."""
    current = context.current()
    rooted = name.startswith("/")
    if full or (rooted and "/" in name[1:]):
        current.pin()  # whether it is also one of the scope's own slots depends on the scope's name
    if full and name.startswith(PARAMS):
        name, prefix = name.removeprefix(PARAMS), PARAMS
    path = (root_of(current) if full else current.path) + name
    around: list[Stack] = []
    is_absolute, skips_stack = rooted, False
    for layer in reversed(current.layers):
        if isinstance(layer, AbsoluteScope):
            is_absolute |= not full
        elif isinstance(layer, Stack) and is_absolute:
            skips_stack = True
        elif isinstance(layer, Stack):
            around.insert(0, layer)
        elif isinstance(layer, Slots) and layer.owns(
            slot := prefix + (name[1:] if rooted else path[len(layer.root) :])
        ):
            stacks = [(stack, axis) for stack in around if (axis := stack.axis_of(slot, layer)) is not None]
            numbers = tuple((stack.number, axis) for stack, axis in stacks)
            if skips_stack and not rooted:
                current.pin()  # its address will not move with the scope
            fixed = rooted or skips_stack
            spelling = ROOTED if fixed and not stacks else prefix
            return Place(Address(layer.owner, slot, numbers, None if fixed or full else path, spelling), layer, stacks)
    raise refusal(
        f"Nothing handles the slot '{prefix}{name.removeprefix('/')}'. Call this code inside fx.with_state, and if "
        "that has only=, let the pattern match or put another with_state around it."
    )


def visible_names() -> tuple[list[str], list[Slots]]:
    """The full names of all slots that can be reached from here, and the layers that were searched."""
    current = context.current()
    root, names, inner = root_of(current), [], []
    for layer in (layer for layer in reversed(current.layers) if isinstance(layer, Slots)):
        found = (relative_to(root[len(layer.root) :], slot) for slot in layer.names if layer.owns(slot))
        names += [name for name in found if name and not any(other.owns(name) for other in inner)]
        inner.append(layer)
        if layer.only is None:
            break
    return names, inner
