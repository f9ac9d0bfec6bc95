"""The discharge rule for a slot whose value, or whose updates' total, goes through the construct."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax

from _jax_effects import compat
from _jax_effects.compat import Values
from _jax_effects.core import traces
from _jax_effects.core.guards import only_in_rule
from _jax_effects.core.requests import Request
from _jax_effects.core.varying import typed_like
from _jax_effects.discharge.equations import Equation
from _jax_effects.discharge.rules import BodyRun, DischargeContext, DischargeRule, Runs
from effects._values.placement import sharded_like

from .cell import Cell, Group, group_of
from .slot_requests import Get, NoOtherLanes, Set, SlotRequest
from .updates import Update


def of_type(equations: Sequence[Equation], kind: type) -> list[Any]:
    return [equation for equation in equations if isinstance(equation.request, kind)]


def observed_updates(equations: Sequence[Equation], ctx: DischargeContext) -> list[Group]:
    """The groups of the updates that a read in the body can come after."""
    reads = {id(read) for read in of_type(equations, Get) if not read.request.starts_result}
    if not reads or ctx.runs is Runs.REPEATEDLY:
        return list(dict.fromkeys(group_of(update.request) for update in of_type(equations, Update) if reads))
    observed, pending, body = {}, {}, 0
    for equation in equations:
        if equation.body != body or isinstance(equation.request, Set):
            pending, body = {}, equation.body
        if isinstance(equation.request, Update):
            pending[group_of(equation.request)] = None
        elif id(equation) in reads:
            observed |= pending
    return list(observed)


def varying_axes(equations: Sequence[Equation]) -> frozenset[Hashable]:
    """The mesh axes along which the slot or any operand of `equations` may differ."""
    avals = [aval for equation in equations for aval in (*equation.request.type.avals, *equation.avals)]  # type: ignore
    return frozenset().union(*map(compat.varying_axes, avals))


class SlotRule(DischargeRule):
    """A slot that is only read is an input, and one that is written a carry.

    With `accumulates`, updates leave as their total, which lanes outside can go on combining. With `in_place`, they
    are applied to the carried value, which is only right if there are no lanes outside. With both, either may be used.
    """

    request: SlotRequest

    def __init__(
        self, equations: Sequence[Equation], ctx: DischargeContext, *, accumulates: bool = True, in_place: bool = False
    ) -> None:
        super().__init__(equations, ctx)
        self.accumulates, self.in_place = accumulates, in_place
        self.reads, self.writes, updates = (of_type(equations, kind) for kind in (Get, Set, Update))
        #: The first update of each group.
        self.updates = {group_of(equation.request): equation for equation in reversed(updates)}
        self.observed = [] if not updates else observed_updates(equations, ctx) if accumulates else list(self.updates)
        self.changes_value = bool(self.writes) or in_place
        starts_with_write = bool(self.writes) and equations[0] is self.writes[0] and ctx.runs is Runs.ONCE
        self.needs_value = (bool(self.reads) or self.changes_value) and not starts_with_write

    def initial(self) -> Values:
        is_implicit = all(read.request.is_implicit for read in self.reads)
        starts_result = self.accumulates and not self.writes and all(read.request.starts_result for read in self.reads)
        read = Get(self.request.address, self.request.type, is_implicit, starts_result)
        return self.perform((self.reads or self.equations)[0], read)

    def enter(self) -> tuple[Any, Any]:
        value = list(self.initial()) if self.needs_value else None
        if self.ctx.once:
            return value, None
        carried, totals = self.packed(value, {})
        # A branch starts its own totals. JAX cannot batch a constant operand of a `cond` along an Explicit axis.
        return None if self.changes_value else value, (carried, [] if self.ctx.runs is Runs.MAYBE else totals)

    def packed(self, value: Values | None, totals: dict[Group, Values]) -> Any:
        """The value and totals that leave a body. They have the same types whichever requests the body has made."""
        updates = [(group, equation.request) for group, equation in self.updates.items() if self.accumulates]
        filled = [
            list(totals.get(group) or map(first.neutral, first.operand_type().here())) for group, first in updates
        ]
        value = list(value) if self.changes_value and value is not None else None
        if self.ctx.once:
            return value, filled
        of_updates = self.ctx.diverges | varying_axes(of_type(self.equations, Update))
        return traces.vary(value, varying_axes(self.writes) | (of_updates if self.in_place else set())), traces.vary(
            filled, of_updates
        )

    def start_run(self, given: Any, carry: Any, body: int) -> BodyRun:
        if self.ctx.once:
            return _SlotRun(self, given, {})
        return _SlotRun(
            self, carry[0] if self.changes_value else given, dict(zip(self.updates, carry[1], strict=False))
        )

    def leave(self, carry: Any, output: Any) -> None:
        value, totals = output if self.ctx.once else carry
        address, kind = self.request.address, self.request.type
        shapes = [aval.shape for aval in kind.avals]
        if any([leaf.shape for leaf in leaves] != shapes for leaves in filter(None, [value, *totals])):
            # A custom rule had an effect that its function lacks: JAX has batched its result without checking.
            raise only_in_rule(self.request)
        for group in self.observed:
            self.perform((self.reads or [self.updates[group]])[-1], NoOtherLanes(address, kind, group[1]))
        if self.changes_value:
            value = sharded_like(traces.vary(value, self.ctx.diverges), kind)
        has_result = self.in_place and self.accumulates
        if self.changes_value and not has_result:
            self.write(value)
        for equation, total in zip(self.updates.values(), totals, strict=False):
            update = dataclasses.replace(equation.request, windows=None, has_result=has_result)
            self.perform(equation, update, *total, *(value if has_result else ()))

    def write(self, value: Values) -> None:
        alike = len({type(equation.request) for equation in self.writes}) == 1
        request = self.writes[0].request if alike else Set(self.request.address, self.request.type)
        self.perform((self.writes or self.equations)[0], request, *value)

    def conflicts(self, request: Request) -> bool:
        return (self.in_place or not commutes_with(request, self.equations)) and super().conflicts(request)


def commutes_with(request: Request, equations: Sequence[Equation]) -> bool:
    return isinstance(request, Update) and request.commutes and all(type(e.request) is type(request) for e in equations)


class _SlotRun(BodyRun):
    """Answers a body's requests from a cell."""

    def __init__(self, rule: SlotRule, value: Values | None, totals: dict[Group, Values]) -> None:
        self.rule, self.cell = rule, Cell(value, {} if rule.in_place else totals)
        #: Where the totals are. If the value is updated in place too, a read must not count them again.
        self.accumulator = Cell(None, totals) if rule.in_place else self.cell

    def may_read(self) -> bool:
        """A derivative rule must not see updates where its function does not."""
        return self.rule.ctx.runs is not Runs.OR_RULE or set(self.cell.totals) <= set(self.rule.observed)

    def answer(self, request: Request, args: Values) -> Values:
        rule, cell = self.rule, self.cell
        if isinstance(request, Get) and cell.value is not None and (request.starts_result or self.may_read()):
            values = cell.read()
            pairs = zip(values, request.type.avals, strict=True)
            differs = any(compat.varying_axes(jax.typeof(value)) - compat.varying_axes(aval) for value, aval in pairs)
            if differs and not request.starts_result:
                raise request.differs()
            return list(map(typed_like, values, request.type.avals)) if differs else values
        if isinstance(request, Set) and rule.writes:
            cell.write(sharded_like(args, request.type))
        elif isinstance(request, Update) and group_of(request) in rule.updates:
            if rule.in_place:
                cell.update(request, args)
            if rule.accumulates:
                self.accumulator.accumulate(request, args)
        else:
            raise only_in_rule(request)
        return ()

    def close(self) -> tuple[Any, Any]:
        packed = self.rule.packed(self.cell.read() if self.rule.in_place else self.cell.value, self.accumulator.totals)
        return (None, packed) if self.rule.ctx.once else (packed, None)
