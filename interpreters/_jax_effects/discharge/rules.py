"""How effects cross a construct: requests are made before and after it, and its bodies are answered locally."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from _jax_effects import compat
from _jax_effects.compat import Values
from _jax_effects.core.guards import only_in_rule
from _jax_effects.core.requests import Handler, Request, perform

from .equations import Site

T = TypeVar("T")


class Runs(enum.Enum):
    """How often a construct runs a body."""

    ONCE = enum.auto()
    #: Once, but a derivative rule may run in its place and make fewer requests.
    OR_RULE = enum.auto()
    MAYBE = enum.auto()
    REPEATEDLY = enum.auto()


@dataclasses.dataclass(frozen=True)
class Passage:
    """What a channel needs to know about the construct that it crosses."""

    runs: Runs
    #: The number of steps of a loop, if that does not depend on data.
    length: Any = None
    reverse: bool = False
    #: The mesh axes along which the branch taken, or the number of steps, may differ.
    diverges: frozenset[Hashable] = frozenset()
    #: Whether this run exists only to compute the operands of hoisted requests.
    hoists: bool = False

    @property
    def once(self) -> bool:
        return self.runs in (Runs.ONCE, Runs.OR_RULE)


class Visit:
    """A channel's side of one run of a body."""

    def answer(self, request: Request, args: Values) -> Values:
        raise NotImplementedError

    def close(self) -> tuple[Any, Any]:
        """The next carry, and an output. Only bodies that run once or a fixed number of times have outputs."""
        return None, None


class Channel(Visit):
    """Takes one group of requests across a construct. Inputs, carries and outputs are pytrees of arrays.

    This base class serves a request that has no operands and changes nothing: it is made once, beforehand.
    """

    def __init__(self, sites: Sequence[Site], passage: Passage) -> None:
        self.sites, self.passage = sites, passage
        self.request = sites[0].request

    @classmethod
    def of(cls, request: Request, sites: Sequence[Site], passage: Passage) -> "Channel":
        """For `channel_for.register`."""
        return cls(sites, passage)

    def enter(self) -> tuple[Any, Any]:
        """Before the construct: an input that every run sees, and the first carry."""
        return self.perform(self.sites[0], self.request), None

    def visit(self, given: Any, carry: Any, body: int) -> Visit:
        return _Constant(given)

    def leave(self, carry: Any, output: Any) -> None:
        """After the construct. A scan's outputs are stacked."""

    def perform(self, site: Site, request: Request, *args: Any) -> Values:
        with compat.at_source(site.source):
            return perform(request, *args)

    def conflicts(self, request: Request) -> bool:
        """Whether a request to this address that bypasses the channel could be out of order."""
        return request.mutates or any(site.request.mutates for site in self.sites)


@functools.singledispatch
def channel_for(request: Request, sites: Sequence[Site], passage: Passage) -> Channel:
    """The channel for a group of requests. Effects register theirs; the group's last mutating request decides."""
    return Channel(sites, passage)


class _Constant(Visit):
    def __init__(self, values: Values) -> None:
        self.values = values

    def answer(self, request: Request, args: Values) -> Values:
        return self.values


class Afterwards(Channel):
    """For a check without operands or results: it is made once, after the construct."""

    def enter(self) -> tuple[Any, Any]:
        return (), None

    def leave(self, carry: Any, output: Any) -> None:
        self.perform(self.sites[0], self.request)


class Crossing:
    """All the channels of one construct, in the order of first use."""

    def __init__(self, sites: Sequence[Site], passage: Passage) -> None:
        groups: dict[Hashable, list[Site]] = {}
        for site in sites:
            groups.setdefault(site.request.group(), []).append(site)
        self.channels: dict[Hashable, Channel] = {}
        for group, members in groups.items():
            decider = next((site for site in reversed(members) if site.request.mutates), members[0]).request
            self.channels[group] = channel_for(decider, members, passage)

    def enter(self) -> tuple[list[Any], list[Any]]:
        entered = [channel.enter() for channel in self.channels.values()]
        return [given for given, _ in entered], [carry for _, carry in entered]

    def run(
        self, fun: Callable[..., T], args: Values, given: Values, carries: Values, body: int = 0
    ) -> tuple[T, list[Any], list[Any]]:
        """Calls `fun` as a pure function. Gives its result, and each channel's carry and output."""
        channels = zip(self.channels.items(), given, carries, strict=True)
        visits = {group: channel.visit(value, carry, body) for (group, channel), value, carry in channels}
        result = _Visits(visits).run(fun, *args)
        closed = [visit.close() for visit in visits.values()]
        return result, [carry for carry, _ in closed], [output for _, output in closed]

    def leave(self, carries: Values, outputs: Values) -> None:
        for channel, carry, output in zip(self.channels.values(), carries, outputs, strict=True):
            channel.leave(carry, output)

    def check_bypass(self, request: Request) -> None:
        channel = self.channels.get(request.group())
        if channel is not None and channel.conflicts(request):
            raise only_in_rule(request)


class _Visits(Handler):
    def __init__(self, visits: dict[Hashable, Visit]) -> None:
        self.visits = visits

    def answer(self, request: Request, args: Values) -> Values:
        visit = self.visits.get(request.group())
        return perform(request, *args) if visit is None else visit.answer(request, args)
