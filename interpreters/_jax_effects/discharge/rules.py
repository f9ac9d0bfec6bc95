"""The protocol between effects and constructs, which lets N constructs and M effects do with N + M rules.

A construct makes a `Discharge` of its bodies, which has one `DischargeRule` for each slot or log. Then it calls:

1. `enter`, before the construct. Each rule makes requests, and gives an input for the bodies and a first carry.
2. `run`, for each body. Each rule answers the body's requests from those values, and gives its next carry and an
output.
3. `leave`, after the construct, with the last carries and the outputs. Each rule makes the requests that stand for all
that the bodies did.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from _jax_effects import compat
from _jax_effects.compat import Values
from _jax_effects.core.requests import Handler, Request, perform

from .equations import Equation

T = TypeVar("T")


class Runs(enum.Enum):
    """How often a construct runs a body."""

    ONCE = enum.auto()
    #: Once, as the body of a custom function. A derivative rule may run in its place and make fewer requests.
    OR_RULE = enum.auto()
    MAYBE = enum.auto()
    REPEATEDLY = enum.auto()


@dataclasses.dataclass(frozen=True)
class DischargeContext:
    """What a discharge rule needs to know about the construct."""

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


class BodyRun:
    """Answers one group of requests during one run of a body. This base class gives each the same answer."""

    def __init__(self, given: Any) -> None:
        self.given = given

    def answer(self, request: Request, args: Values) -> Values:
        return self.given

    def close(self) -> tuple[Any, Any]:
        """The next carry, and an output. Only bodies that run once or a fixed number of times have outputs."""
        return None, None


class DischargeRule:
    """Takes one group of requests into and out of a construct. Inputs, carries and outputs are pytrees of arrays.

    This base class serves a request that has no operands and changes nothing: it is made once, beforehand.
    """

    def __init__(self, equations: Sequence[Equation], ctx: DischargeContext) -> None:
        self.equations, self.ctx = equations, ctx
        self.request = equations[0].request
        self.mutates = any(equation.request.mutates for equation in equations)

    def enter(self) -> tuple[Any, Any]:
        """Before the construct: an input that every run sees, and the first carry."""
        return self.perform(self.equations[0], self.request), None

    def start_run(self, given: Any, carry: Any, body: int) -> BodyRun:
        """At the start of the body with index `body`: what answers the requests in it."""
        return BodyRun(given)

    def leave(self, carry: Any, output: Any) -> None:
        """After the construct. A scan's outputs are stacked."""

    def perform(self, equation: Equation, request: Request, *args: Any) -> Values:
        """Makes a request on behalf of `equation`, so that a refusal shows that equation's line."""
        with compat.at_source(equation.source):
            return perform(request, *args)

    def conflicts(self, request: Request) -> bool:
        """Whether `request` could be out of order if a derivative rule made it directly, while the construct runs."""
        return request.mutates or self.mutates


#: Effects register their rule for each type of request. A group's last mutating request chooses the rule.
discharge_rules: Any = functools.singledispatch(lambda equations, ctx: DischargeRule(equations, ctx))


class AssertionRule(DischargeRule):
    """For a check without operands or results: it is made once, after the construct."""

    def enter(self) -> tuple[Any, Any]:
        return (), None

    def leave(self, carry: Any, output: Any) -> None:
        self.perform(self.equations[0], self.request)


class Discharge:
    """The discharge rules of one construct, in the order of first use."""

    def __init__(self, equations: Sequence[Equation], ctx: DischargeContext) -> None:
        groups: dict[Hashable, list[Equation]] = {}
        for equation in equations:
            groups.setdefault(equation.request.group(), []).append(equation)
        self.rules: dict[Hashable, DischargeRule] = {}
        for group, members in groups.items():
            decider = next((equation for equation in reversed(members) if equation.request.mutates), members[0]).request
            self.rules[group] = discharge_rules.dispatch(type(decider))(members, ctx)

    def enter(self) -> tuple[list[Any], list[Any]]:
        entered = [rule.enter() for rule in self.rules.values()]
        return [given for given, _ in entered], [carry for _, carry in entered]

    def run(
        self, fun: Callable[..., T], args: Values, given: Values, carries: Values, body: int = 0
    ) -> tuple[T, list[Any], list[Any]]:
        """Calls `fun` as a pure function. Gives its result, and each rule's carry and output."""
        rules = zip(self.rules.items(), given, carries, strict=True)
        runs = {group: rule.start_run(value, carry, body) for (group, rule), value, carry in rules}
        result = _BodyHandler(runs).run(fun, *args)
        closed = [run.close() for run in runs.values()]
        return result, [carry for carry, _ in closed], [output for _, output in closed]

    def leave(self, carries: Values, outputs: Values) -> None:
        for rule, carry, output in zip(self.rules.values(), carries, outputs, strict=True):
            rule.leave(carry, output)

    def conflicts(self, request: Request) -> bool:
        rule = self.rules.get(request.group())
        return rule is not None and rule.conflicts(request)


class _BodyHandler(Handler):
    """Hands each request in a body to the run of its group."""

    def __init__(self, runs: dict[Hashable, BodyRun]) -> None:
        self.runs = runs

    def answer(self, request: Request, args: Values) -> Values:
        run = self.runs.get(request.group())
        return perform(request, *args) if run is None else run.answer(request, args)
