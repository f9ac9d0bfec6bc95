"""The handler of one `with_logs` call."""

from typing import Any

import jax
import jax.numpy as jnp

from _jax_effects.compat import Values
from _jax_effects.core.requests import Handler, Request, perform

from .bounded_log import Log
from .entries import Entries
from .joining import join, padded
from .log_requests import Logs, Record
from .scratch import Scratch


class Collector(Handler):
    """Keeps the blocks of entries that arrive for each name."""

    def __init__(self, item: Logs) -> None:
        self.item = item
        self.logs: dict[str, tuple[Record, list[Entries]]] = {}

    def answer(self, request: Request, args: Values) -> Values:
        if isinstance(request, Scratch):
            return request.unanswered()
        if not isinstance(request, Record):
            return perform(request, *args)
        if request.address.owner != self.item.owner:
            return request.unanswered() if self.item.only is None else perform(request, *args)
        request.check_axes_exist()
        first, blocks = self.logs.setdefault(request.address.name, (request, []))
        request.check_like(first)
        blocks.append(request.entries(args))
        return ()

    def handles(self, request: Request) -> bool:
        return isinstance(request, Record)

    def result(self, name: str) -> Any:
        first, blocks = self.logs[name]
        block = join(blocks, first.capacity)
        if first.capacity is None:
            return jax.tree.unflatten(first.entry.tree, block.values)
        values = jax.tree.unflatten(first.entry.tree, padded(block, first.capacity))
        return Log(values, jnp.asarray(block.total()), name)
