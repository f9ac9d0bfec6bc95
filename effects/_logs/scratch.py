"""Lets a loop reuse the buffers of the loops inside it. Making a new one at each step would cost its full capacity.

A buffer's old contents never matter. So one that is not given back, or is lent twice, costs only time.
"""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax

from _jax_effects import compat
from _jax_effects.compat import Aval, Values
from _jax_effects.core.lanes import Lanes
from _jax_effects.core.requests import Address, Request, perform
from _jax_effects.discharge.rules import BodyRun, DischargeRule, discharge_rules

from .entries import Entries


@dataclasses.dataclass(frozen=True, repr=False)
class Scratch(Request):
    """A request about a buffer, whose arrays have the types `avals`."""

    avals: tuple[Aval, ...]

    handled_by = "with_logs"

    def group(self) -> Hashable:
        return Scratch, self.address, self.avals

    def unanswered(self) -> Values:
        return list(map(compat.zeros, self.results()))


@dataclasses.dataclass(frozen=True, repr=False)
class Borrow(Scratch, name="borrow_buffer"):
    def results(self) -> Sequence[Aval]:
        return self.avals


@dataclasses.dataclass(frozen=True, repr=False)
class GiveBack(Scratch, name="give_back_buffer"):
    mutates = True

    def batch(self, lanes: Lanes, args: Values) -> Values:
        return ()


def _exchange(kind: type[Scratch], log: Address, buffer: Entries) -> Values:
    arrays = [*buffer.values, buffer.time]
    # In a shard_map, the type of a buffer would depend on the last loop that used it.
    if jax.sharding.get_abstract_mesh().manual_axes:
        return arrays
    request = kind(Address(log.owner, log.name), tuple(map(jax.typeof, arrays)))
    return perform(request, *arrays) if request.mutates else perform(request)


def borrowed(log: Address, like: Entries) -> Entries:
    """An empty buffer like the given one."""
    *values, time = _exchange(Borrow, log, like)
    return dataclasses.replace(like, values=values, time=time)


def give_back(log: Address, buffer: Entries) -> None:
    _exchange(GiveBack, log, buffer)


class _ScratchRule(DischargeRule):
    """Carries the buffer through a construct."""

    request: Scratch

    def enter(self) -> tuple[Any, Any]:
        return None, list(perform(Borrow(self.request.address, self.request.avals)))

    def start_run(self, given: Any, carry: Any, body: int) -> BodyRun:
        return _ScratchRun(carry)

    def leave(self, carry: Any, output: Any) -> None:
        perform(GiveBack(self.request.address, self.request.avals), *carry)

    def conflicts(self, request: Request) -> bool:
        return False


class _ScratchRun(BodyRun):
    def answer(self, request: Request, args: Values) -> Values:
        if isinstance(request, Borrow):
            return self.given
        self.given = list(args)
        return ()

    def close(self) -> tuple[Any, Any]:
        return self.given, None


discharge_rules.register(Scratch, _ScratchRule)
