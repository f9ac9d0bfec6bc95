"""x"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from _jax_effects import compat
from _jax_effects.compat import Values
from _jax_effects.core import traces
from _jax_effects.core.errors import refusal
from _jax_effects.core.guards import only_in_rule
from _jax_effects.core.requests import Request
from _jax_effects.discharge.equations import Site
from _jax_effects.discharge.rules import Channel, Passage, Runs, Visit, channel_for

from . import entries
from .entries import Entries
from .log_requests import Record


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
