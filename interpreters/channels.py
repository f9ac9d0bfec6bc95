"""How effects cross a construct: requests are made before and after it, and its bodies are answered locally."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from . import compat
from .compat import Aval, Jaxpr
from .errors import EffectError, refusal
from .requests import Handler, Request, Values, is_request, perform, request_of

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


class Site(NamedTuple):
    """A staged request: its operands' types, the user's line, and which of the construct's bodies has it."""

    request: Request
    avals: tuple[Aval, ...]
    source: Any
    body: int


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


@compat.cached_per_jaxpr
def _staged_requests(jaxpr: Jaxpr) -> list[tuple[Any, tuple[Aval, ...], Any]]:
    found = []
    for eqn in jaxpr.eqns:
        if is_request(eqn):
            found.append((eqn.params, tuple(var.aval for var in eqn.invars), eqn.source_info))
        elif compat.EFFECT in eqn.effects:
            with compat.at_source(eqn.source_info):
                raise unsupported(eqn.primitive.name, first_request(bodies_in(eqn.params)))
    return found


def bodies_in(params: dict[str, Any]) -> list[Jaxpr]:
    found = []
    for value in params.values():
        if isinstance(value, compat.JAXPR_TYPES):
            found.append(value)
        elif isinstance(value, tuple) and value and isinstance(value[0], compat.JAXPR_TYPES):
            bodies = [body for body in value if body is not None]
            found += bodies if all(isinstance(body, compat.JAXPR_TYPES) for body in bodies) else []
    return found


def first_request(bodies: Sequence[Jaxpr]) -> Request | None:
    """The request to name in a refusal: one that mutates, if there is one."""
    eqns = [eqn for body in bodies for eqn in body.eqns if compat.EFFECT in eqn.effects]
    requests = [eqn.params["request"] if is_request(eqn) else first_request(bodies_in(eqn.params)) for eqn in eqns]
    return max(requests, key=lambda request: bool(request and request.mutates), default=None)


def unsupported(construct: str, request: Request | None) -> EffectError:
    what = f"{request.primitive.name} of {request}" if request else "An effect"
    return refusal(
        f"{what} is inside the body of '{construct}', where it has no exact meaning. Move it out, and pass values in "
        "and out as usual."
    )


def refuse_mutations(construct: str, bodies: Sequence[Jaxpr]) -> None:
    request = first_request(bodies)
    if request and request.mutates:
        raise unsupported(construct, request)


def sites_of(bodies: Sequence[Jaxpr]) -> list[Site]:
    return [
        Site(request, avals, source, index)
        for index, body in enumerate(bodies)
        for params, avals, source in _staged_requests(body)
        if (request := request_of(params)) is not None
    ]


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


def only_in_rule(request: Request) -> EffectError:
    return refusal(
        f"A derivative rule has an effect on {request} that its custom_jvp or custom_vjp function lacks, and JAX "
        "runs the rule too late to put that effect in order. Give the function and its rule the same effects, for "
        "instance by calling the function from the rule. If they are a solver's, choose an adjoint that "
        "differentiates through its steps, such as RecursiveCheckpointAdjoint."
    )
