"""The handler that holds the values of one `with_state` call."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from _jax_effects import compat
from _jax_effects.compat import Values
from _jax_effects.core import context
from _jax_effects.core.errors import refusal
from _jax_effects.core.lanes import NamedLanes
from _jax_effects.core.named_lanes import merging_lanes
from _jax_effects.core.requests import Handler, Request, perform
from effects._first_use import check_jax
from effects._values.conversion import as_leaves, as_weak_as
from effects._values.placement import placed_like, sharded_like

from .cell import Cell
from .slot_requests import AboutLanes, Get, PerLane, Set, SlotRequest
from .slots import SlotTable
from .updates import Update


class StateHandler(Handler):
    """Answers the requests for the slots in `slots`, starting from the values in `state`."""

    def __init__(self, slots: SlotTable, state: Mapping[str, Any]) -> None:
        self.slots, self.state = slots, state
        self.cells: dict[str, Cell] = {}
        self.read: set[str] = set()
        self.changed: set[str] = set()

    def call(self, fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs `fun` under this handler, with its slots in the context."""
        check_jax()
        shared = merging_lanes(self.lanes(), fun, self.slots.owner)
        with self.slots.copies:
            return context.current().within(self.slots).run(self.run, shared, *args, **kwargs)

    def lanes(self) -> list[NamedLanes]:
        """The axes outside the `with_state` whose lanes share the state."""
        for name in self.slots.axis_names or ():
            if not compat.axis_is_bound(name):
                raise refusal(f"with_state has axis_name={name!r}, but no vmap or shard_map around it has that axis.")
        return [NamedLanes(name) for name in self.slots.axis_names or ()]

    def changes(self) -> dict[str, Any]:
        """The new values of the slots that have been written or updated."""
        return {
            name: jax.tree.unflatten(self.slots.type_of(name).tree, as_weak_as(cell.read(), self.state[name]))
            for name, cell in self.cells.items()
            if name in self.changed
        }

    def initial(self, request: SlotRequest) -> Values:
        self.read.add(request.address.name)
        leaves = as_leaves(self.state[request.address.name], request.type, request.address)
        for name in self.slots.axis_names or ():
            leaves = NamedLanes(name).assume_common(leaves)
        return leaves

    def answer(self, request: Request, args: Values) -> Values:
        if not isinstance(request, SlotRequest):
            return perform(request, *args)
        if request.address.owner != self.slots.owner or request.address.stacks:
            return perform(request, *args) if self.slots.only is not None else request.unanswered()
        if isinstance(request, PerLane):
            self.check_axes(request)
        if isinstance(request, AboutLanes):
            return request.without_lanes()
        name = request.address.name
        if name not in self.cells:
            self.cells[name] = Cell(None if isinstance(request, Set) else self.initial(request), {})
        cell = self.cells[name]
        if isinstance(request, Get):
            return cell.read()
        self.changed.add(name)
        if isinstance(request, Update):
            cell.update(request, args)
        else:
            if self.mesh.explicit_axes:  # a write under `auto_axes` comes without its sharding
                args = sharded_like(args, self.slots.type_of(name))
            cell.write(placed_like(args, self.state.get(name)))
        return ()

    def handles(self, request: Request) -> bool:
        return isinstance(request, SlotRequest)

    def check_axes(self, request: PerLane) -> None:
        """Refuses a per-lane request that names an unknown axis, or that shards outside would each make on a copy."""
        request.check_axes_exist()
        mesh_axes = jax.sharding.get_abstract_mesh().manual_axes
        if self.slots.axis_names is None and not all(map(request.must_be_common, mesh_axes)):
            raise refusal(
                f"This with_state is inside a shard_map over {mesh_axes}, so each shard has its own copy of {request}: "
                "random keys would repeat and updates would be lost. Pass axis_name=... to with_state to share one "
                "state, or axis_name=() for independent copies."
            )
