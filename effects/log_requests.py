"""Recording entries in a log: what it means under lanes, and how it crosses a loop, branch or call."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from interpreters import compat, context, traces
from interpreters.backward import placeholder_layers
from interpreters.channels import Channel, Passage, Runs, Site, Visit, channel_for, only_in_rule
from interpreters.errors import refusal
from interpreters.lanes import Lanes
from interpreters.requests import Address, Request, Values, perform

from . import entries
from .entries import Entries
from .slot_types import SlotType, sharded_like


class Logs(context.Layer):
    serves_later_rules = True

    def __init__(self, capacity: int | None) -> None:
        self.capacity, self.root = capacity, context.current().path
        self.owner = (Logs, capacity)

    def view(self, path: str) -> Hashable:
        return self.owner, self.root


placeholder_layers.append(lambda: Logs(None))


def locate_log(name: str) -> tuple[Address, int | None] | None:
    current = context.current()
    layer = next((layer for layer in reversed(current.layers) if isinstance(layer, Logs)), None)
    if layer is None:
        return None
    path = current.path + name
    if name.startswith("/"):
        current.pin()
        return Address(layer.owner, name[1:], path=path, spelling=name), layer.capacity
    return Address(layer.owner, path.removeprefix(layer.root), path=path), layer.capacity


def replicated(leaves: Values) -> list[Any]:
    """Rows are sliced and joined along axes that Explicit sharding cannot follow."""
    avals = tuple(compat.ShapedArray(leaf.shape, leaf.dtype) for leaf in leaves)
    return sharded_like(leaves, SlotType(None, avals))


@dataclasses.dataclass(frozen=True, repr=False)
class Record(Request, name="log"):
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

    def relocated(self, relative: str) -> Request | None:
        found = locate_log(self.address.spelling or relative)
        return found and dataclasses.replace(self, address=found[0], capacity=found[1])

    def must_be_common(self, axis: Hashable) -> bool:
        return False

    def across(self, lanes: Lanes, args: Values) -> Values:
        stacked = self.entries(replicated(list(map(lanes.gather, args))))
        return self.of(entries.of_lanes(stacked, self.capacity))


class _LogChannel(Channel):
    """A fixed number of entries leaves as an output. A number that depends on data fills a buffer."""

    request: Record

    def __init__(self, sites: Sequence[Site], passage: Passage) -> None:
        super().__init__(sites, passage)
        self.capacity = self.request.capacity
        self.blocks: list[Entries] = []
        rows: dict[int, int] = {}
        for site in sites:
            assert isinstance(site.request, Record)
            with compat.at_source(site.source):
                site.request.check_like(self.request)
            self.blocks.append(site.request.entries(site.avals))
            rows[site.body] = rows.get(site.body, 0) + self.blocks[-1].rows
        steps = passage.length if passage.runs is Runs.REPEATEDLY else 1
        fixed = passage.runs is not Runs.MAYBE and steps is not None
        if not fixed and self.capacity is None:
            with compat.at_source(sites[0].source):
                raise refusal(
                    f"The number of entries in the log {self.request} depends on data, as in a cond or while_loop. "
                    "Pass with_logs a capacity: the most entries to keep."
                )
        most = self.capacity if steps is None else steps * max(rows.values())
        self.kept = entries.kept_rows(most or 0, self.capacity)
        counted = any(block.count is not None for block in self.blocks)
        self.buffered = not passage.once and (not fixed or counted or self.kept != most)
        self.axes = passage.diverges.union(*(compat.varying_axes(aval) for site in sites for aval in site.avals))

    def enter(self) -> tuple[Any, Any]:
        if not self.buffered:
            return None, None
        spare, depth = entries.spare_rows(self.blocks, self.kept), max(block.depth for block in self.blocks)
        buffer = entries.empty(self.blocks[0], self.kept + spare, 2 + depth)
        return None, traces.vary((buffer, jnp.zeros((), np.int32)), self.axes)

    def visit(self, given: Any, carry: Any, body: int) -> Visit:
        return _LogVisit(self, carry, body)

    def leave(self, carry: Any, output: Any) -> None:
        if self.buffered:
            block = carry[0].first(self.kept)
        else:
            block = output if self.passage.once else entries.of_steps(output, self.passage.reverse)
        with compat.at_source(self.sites[0].source):
            self.request.of(block)


channel_for.register(Record, _LogChannel.of)


class _LogVisit(Visit):
    def __init__(self, channel: _LogChannel, carry: Any, body: int) -> None:
        self.channel, self.carry, self.body = channel, carry, body
        self.blocks: list[Entries] = []

    def answer(self, request: Request, args: Values) -> Values:
        assert isinstance(request, Record)
        request.check_like(self.channel.request)
        self.blocks.append(request.entries(args))
        return ()

    def close(self) -> tuple[Any, Any]:
        channel = self.channel
        if channel.passage.runs is Runs.OR_RULE and _layout(self.blocks) != _layout(channel.blocks):
            raise only_in_rule(channel.request)
        if not channel.buffered:
            return None, entries.join(self.blocks, channel.capacity)
        buffer, step = self.carry
        position = self.body if channel.passage.runs is Runs.MAYBE else step
        for index, block in enumerate(self.blocks):
            buffer = entries.append(buffer, block, channel.kept, [position, index])
        return traces.vary((buffer, step + 1), channel.axes), None


def _layout(blocks: list[Entries]) -> Any:
    """What decides the type of the joined blocks."""
    return (
        sum(block.rows for block in blocks),
        {block.width if block.time is None else None for block in blocks},
        any(block.count is not None for block in blocks),
    )
