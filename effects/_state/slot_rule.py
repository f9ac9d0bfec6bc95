"""The discharge rule for slots."""

import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import jax

from _jax_effects import compat
from _jax_effects.compat import Values
from _jax_effects.core import traces
from _jax_effects.core.guards import only_in_rule
from _jax_effects.core.requests import Request
from _jax_effects.discharge.equations import Equation
from _jax_effects.discharge.rules import AssertionRule, BodyRun, DischargeContext, DischargeRule, Runs, discharge_rules
from effects._values.placement import sharded_like

from .slot_requests import Add, Get, ReadsOwnSum, Set, Shared, SlotRequest


class Cell:
    """A slot's value, and the sums that have been added since it was last written."""

    def __init__(self, value: Values | None, sums: dict[Shared, Values]) -> None:
        self.value, self.sums = value, sums

    def read(self) -> Values:
        assert self.value is not None
        if not self.sums:
            return self.value
        totals = [functools.reduce(operator.add, deltas) for deltas in zip(*self.sums.values(), strict=True)]
        pairs = zip(self.value, totals, strict=True)
        return [(old.astype(total.dtype) + total).astype(old.dtype) for old, total in pairs]

    def write(self, value: Values) -> None:
        self.value, self.sums = value, {}

    def add(self, shared: Shared, deltas: Values) -> None:
        old = self.sums.get(shared)
        self.sums[shared] = deltas if old is None else [a + b for a, b in zip(old, deltas, strict=True)]


class SlotRule(DischargeRule):
    """A slot that is only read is an input, and one that is written a carry. Additions leave as their sum."""

    request: SlotRequest

    def __init__(self, equations: Sequence[Equation], ctx: DischargeContext) -> None:
        super().__init__(equations, ctx)
        self.reads = [equation for equation in equations if isinstance(equation.request, Get)]
        self.writes = [equation for equation in equations if isinstance(equation.request, Set)]
        self.adds = {
            equation.request.shared: equation for equation in reversed(equations) if isinstance(equation.request, Add)
        }
        self.observed = self._observed_additions() if self.reads and self.adds else []
        starts_with_write = bool(self.writes) and equations[0] is self.writes[0] and ctx.runs is Runs.ONCE
        self.needs_value = bool(self.reads or self.writes) and not starts_with_write

    def _observed_additions(self) -> list[Shared]:
        """The `shared` settings of the additions that a read in the body can come after."""
        if self.ctx.runs is Runs.REPEATEDLY:
            return list(self.adds)
        observed, pending, body = {}, {}, 0
        for equation in self.equations:
            if equation.body != body or isinstance(equation.request, Set):
                pending, body = {}, equation.body
            if isinstance(equation.request, Add):
                pending[equation.request.shared] = None
            elif isinstance(equation.request, Get):
                observed |= pending
        return list(observed)

    def initial(self) -> Values:
        wanted = any(isinstance(equation.request, Get) and not equation.request.is_implicit for equation in self.reads)
        return self.perform((self.reads or self.writes)[0], Get(self.request.address, self.request.type, not wanted))

    def enter(self) -> tuple[Any, Any]:
        value = list(self.initial()) if self.needs_value else None
        if self.ctx.once:
            return value, None
        return (None, self.packed(Cell(value, {}))) if self.writes else (value, self.packed(Cell(None, {})))

    def packed(self, cell: Cell) -> Any:
        """The value and sums that leave a body. They have the same types whichever requests the body has made."""
        sums = [
            list(cell.sums.get(shared) or map(compat.zeros, self.request.type.of_sums().here())) for shared in self.adds
        ]
        value = list(cell.value) if self.writes and cell.value is not None else None
        if self.ctx.once:
            return value, sums
        return traces.vary(value, self.axes_of(self.writes)), traces.vary(sums, self.axes_of_sums())

    def axes_of(self, equations: Sequence[Equation]) -> frozenset[Hashable]:
        avals = [*self.request.type.avals, *(aval for equation in equations for aval in equation.avals)]
        return frozenset().union(*map(compat.varying_axes, avals))

    def axes_of_sums(self) -> frozenset[Hashable]:
        return self.ctx.diverges | self.axes_of(
            [equation for equation in self.equations if isinstance(equation.request, Add)]
        )

    def start_run(self, given: Any, carry: Any, body: int) -> BodyRun:
        if self.ctx.once:
            return _SlotRun(self, Cell(given, {}))
        return _SlotRun(self, Cell(carry[0] if self.writes else given, dict(zip(self.adds, carry[1], strict=True))))

    def leave(self, carry: Any, output: Any) -> None:
        value, sums = output if self.ctx.once else carry
        address, kind = self.request.address, self.request.type
        if any(
            [leaf.shape for leaf in leaves] != [aval.shape for aval in kind.avals]
            for leaves in filter(None, [value, *sums])
        ):
            # A custom rule had an effect that its function lacks: JAX has batched its result without checking.
            raise only_in_rule(self.request)
        for shared in self.observed:
            self.perform(self.reads[-1], ReadsOwnSum(address, kind, shared))
        if self.writes:
            self.write(sharded_like(traces.vary(value, self.ctx.diverges), kind))
        for equation, deltas in zip(self.adds.values(), sums, strict=True):
            self.perform(equation, equation.request, *deltas)

    def write(self, value: Values) -> None:
        alike = len({type(equation.request) for equation in self.writes}) == 1
        request = self.writes[0].request if alike else Set(self.request.address, self.request.type)
        self.perform(self.writes[0], request, *value)

    def conflicts(self, request: Request) -> bool:
        commutes = isinstance(request, Add) and not (self.reads or self.writes)
        return not commutes and super().conflicts(request)


class _SlotRun(BodyRun):
    """Answers a body's requests from a cell."""

    def __init__(self, rule: SlotRule, cell: Cell) -> None:
        self.rule, self.cell = rule, cell

    def may_read(self) -> bool:
        """A derivative rule must not see additions where its function does not."""
        return self.rule.ctx.runs is not Runs.OR_RULE or set(self.cell.sums) <= set(self.rule.observed)

    def answer(self, request: Request, args: Values) -> Values:
        rule, cell = self.rule, self.cell
        if isinstance(request, Get) and cell.value is not None and self.may_read():
            values = cell.read()
            pairs = zip(values, request.type.avals, strict=True)
            if any(compat.varying_axes(jax.typeof(value)) - compat.varying_axes(aval) for value, aval in pairs):
                raise request.differs()
            return values
        if isinstance(request, Set) and rule.writes:
            cell.write(sharded_like(args, request.type))
        elif isinstance(request, Add) and request.shared in rule.adds:
            cell.add(request.shared, sharded_like(args, request.type))
        else:
            raise only_in_rule(request)
        return ()

    def close(self) -> tuple[Any, Any]:
        packed = self.rule.packed(self.cell)
        return (None, packed) if self.rule.ctx.once else (packed, None)


discharge_rules.register(SlotRequest, SlotRule)
discharge_rules.register(ReadsOwnSum, AssertionRule)
