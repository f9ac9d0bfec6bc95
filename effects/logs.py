"""Logs: values that leave loops, branches and backward passes without being returned."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from interpreters import compat, context, traces
from interpreters.channels import Channel, Passage, Runs, Site, Visit, only_in_rule
from interpreters.errors import refusal
from interpreters.lanes import Lanes
from interpreters.requests import Address, Handler, Request, Values, perform

from . import entries
from .entries import Entries, Log
from .installation import prepare
from .scopes import check_name
from .slot_types import SlotType, as_leaves, checked_type_of, sharded_like

P = ParamSpec("P")
R = TypeVar("R")


class _Logs(context.Layer):
    serves_later_rules = True

    def __init__(self, capacity: int | None) -> None:
        self.capacity, self.root = capacity, context.current().path
        self.owner = (_Logs, capacity)

    def view(self, path: str) -> Hashable:
        return self.owner


def _locate(name: str) -> tuple[Address, int | None] | None:
    current = context.current()
    layer = next((layer for layer in reversed(current.layers) if isinstance(layer, _Logs)), None)
    if layer is None:
        return None
    if name.startswith("/"):
        current.pin()
        return Address(layer.owner, name[1:]), layer.capacity
    path = current.path + name
    return Address(layer.owner, path.removeprefix(layer.root), path=path), layer.capacity


def log(name: str, value: Any) -> None:
    """Records a pytree of arrays under `name`. With no `with_logs` around it, it does nothing."""
    found = _locate(check_name(name, "log"))
    if found is None:
        return
    address, capacity = found
    kind = checked_type_of(value, address)
    if not kind.avals:
        raise refusal(f"The value logged as {address} has no arrays in it. Log a number to count calls.")
    entry = kind.map(lambda aval: jax.core.ShapedArray(aval.shape, aval.dtype))
    block = Entries([leaf[None] for leaf in _replicated(as_leaves(value, kind, address))])
    _Record(address, entry, capacity, None).of(block.first(capacity))


def _replicated(leaves: Values) -> list[Any]:
    """Rows are sliced and joined along axes that Explicit sharding cannot follow."""
    avals = tuple(jax.core.ShapedArray(leaf.shape, leaf.dtype) for leaf in leaves)
    return sharded_like(leaves, SlotType(None, avals))


@dataclasses.dataclass(frozen=True, repr=False)
class _Record(Request, name="log"):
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

    def check_like(self, other: "_Record") -> None:
        if self.entry.layout() != other.entry.layout():
            raise refusal(
                f"The log {self} gets entries of two types, {other.entry} and {self.entry}. Convert them to one "
                "type, or log them under two names."
            )

    def group(self) -> Hashable:
        return self.address

    def relocated(self, relative: str) -> Request | None:
        found = _locate(relative)
        return found and dataclasses.replace(self, address=found[0], capacity=found[1])

    def channel(self, sites: Sequence[Site], passage: Passage) -> Channel:
        return _LogChannel(sites, passage)

    def must_be_common(self, axis: Hashable) -> bool:
        return False

    def across(self, lanes: Lanes, args: Values) -> Values:
        stacked = self.entries(_replicated(list(map(lanes.gather, args))))
        return self.of(entries.of_lanes(stacked, self.capacity))


class _LogChannel(Channel):
    """A fixed number of entries leaves as an output. A number that depends on data fills a buffer."""

    request: _Record

    def __init__(self, sites: Sequence[Site], passage: Passage) -> None:
        super().__init__(sites, passage)
        self.capacity = self.request.capacity
        self.blocks: list[Entries] = []
        rows: dict[int, int] = {}
        for site in sites:
            assert isinstance(site.request, _Record)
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
        spare, depth = max(block.rows for block in self.blocks), max(block.depth for block in self.blocks)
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


class _LogVisit(Visit):
    def __init__(self, channel: _LogChannel, carry: Any, body: int) -> None:
        self.channel, self.carry, self.body = channel, carry, body
        self.blocks: list[Entries] = []

    def answer(self, request: Request, args: Values) -> Values:
        assert isinstance(request, _Record)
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


class _Collector(Handler):
    def __init__(self, layer: _Logs) -> None:
        self.layer = layer
        self.logs: dict[str, tuple[_Record, list[Entries]]] = {}

    def answer(self, request: Request, args: Values) -> Values:
        if not isinstance(request, _Record):
            return perform(request, *args)
        if request.address.owner != self.layer.owner:
            return request.unanswered()
        first, blocks = self.logs.setdefault(request.address.name, (request, []))
        request.check_like(first)
        blocks.append(request.entries(args))
        return ()

    def result(self, name: str) -> Any:
        (first, blocks), capacity = self.logs[name], self.layer.capacity
        block = entries.join(blocks, capacity)
        if capacity is None:
            return jax.tree.unflatten(first.entry.tree, block.values)
        return Log(
            jax.tree.unflatten(first.entry.tree, entries.padded(block, capacity)), jnp.asarray(block.total()), name
        )


def with_logs(f: Callable[P, R], *, capacity: int | None = None) -> Callable[P, tuple[R, dict[str, Any]]]:
    """Makes `f` return `(out, logs)`, where `logs[name]` stacks that name's entries in program order.

    >>> _, logs = with_logs(jax.vmap(lambda x: log("x", x)))(jnp.arange(3))
    >>> logs["x"].tolist()
    [0, 1, 2]

    If the number of entries depends on data, pass `capacity`, the most to keep per name. Each value is then a `Log`.
    """
    if not callable(f):
        raise refusal(f"with_logs takes a function. Got {type(f).__name__}.")
    if capacity is not None and (
        isinstance(capacity, bool) or not isinstance(capacity, int | np.integer) or capacity < 0
    ):
        raise refusal(f"The capacity of with_logs must be a whole number of entries, 0 or more. Got {capacity!r}.")
    if capacity is not None and capacity > _MOST_ENTRIES:
        raise refusal(f"The capacity of with_logs can be at most {_MOST_ENTRIES}. Got {capacity}.")

    @traces.wraps(f)
    def logged(*args: P.args, **kwargs: P.kwargs) -> tuple[R, dict[str, Any]]:
        prepare()
        layer = _Logs(None if capacity is None else int(capacity))
        collector = _Collector(layer)
        out = context.current().within(layer).run(collector.run, f, *args, **kwargs)
        return out, {name: collector.result(name) for name in collector.logs}

    return logged


_MOST_ENTRIES = 2**30  # rows are indexed by int32, and a buffer has up to twice its capacity
