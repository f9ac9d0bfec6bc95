"""The discharge rule for updates that leave a construct as they are, and the choice between the rules for a slot."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from _jax_effects.compat import Values
from _jax_effects.core import traces
from _jax_effects.core.guards import only_in_rule
from _jax_effects.core.requests import Request
from _jax_effects.discharge.equations import Equation
from _jax_effects.discharge.rules import AssertionRule, BodyRun, DischargeContext, DischargeRule, Runs, discharge_rules

from .cell import group_of, is_widened
from .slot_requests import Get, NoOtherLanes, Set, SlotRequest
from .slot_rule import SlotRule, commutes_with, observed_updates, of_type, varying_axes
from .updates import Update


class RowsRule(DischargeRule):
    """The operands of each update are outputs of the body, and the updates are made again afterwards, in order.

    The slot itself stays outside. A branch that is not taken gives operands that change nothing.
    """

    def __init__(self, equations: Sequence[Equation], ctx: DischargeContext) -> None:
        super().__init__(equations, ctx)
        self.reads, self.updates = of_type(equations, Get), of_type(equations, Update)

    def enter(self) -> tuple[Any, Any]:
        read = min(self.reads, key=lambda read: (read.request.starts_result, read.request.is_implicit), default=None)
        return read and list(self.perform(read, read.request)), None

    def start_run(self, given: Any, carry: Any, body: int) -> BodyRun:
        return _RowsRun(self, given, body)

    def leave(self, carry: Any, output: Any) -> None:
        for equation, args in zip(self.updates, output, strict=True):
            update = equation.request
            if self.ctx.runs is Runs.REPEATEDLY:
                update, args = update.merged(args)
                update = dataclasses.replace(update, steps=self.ctx.length)  # they commute, so any order will do
            elif not _fits(equation, args):  # JAX has batched the result of a custom rule that has more effects
                raise only_in_rule(update)
            self.perform(equation, update, *args)

    def conflicts(self, request: Request) -> bool:
        return not commutes_with(request, self.equations)


def _fits(equation: Equation, args: Values) -> bool:
    return [arg.shape for arg in args] == [aval.shape for aval in equation.avals]


class _RowsRun(BodyRun):
    def __init__(self, rule: RowsRule, value: Values | None, body: int) -> None:
        self.rule, self.value = rule, value
        self.expected = ((n, equation) for n, equation in enumerate(rule.updates) if equation.body == body)
        self.operands: dict[int, Values] = {}

    def answer(self, request: Request, args: Values) -> Values:
        if isinstance(request, Get) and self.value is not None and (request.starts_result or not self.operands):
            return self.value
        # A derivative rule may skip some of its function's updates, but has no place to put others.
        number = next(
            (n for n, equation in self.expected if equation.request == request and _fits(equation, args)), None
        )
        if number is None:
            raise only_in_rule(request)
        self.operands[number] = list(args)
        return ()

    def close(self) -> tuple[Any, Any]:
        updates = self.rule.updates
        outputs = [self.operands.get(n) or update.request.nothing(update.avals) for n, update in enumerate(updates)]
        return None, traces.vary(outputs, self.rule.ctx.diverges | varying_axes(updates))


def choose_rule(equations: Sequence[Equation], ctx: DischargeContext) -> DischargeRule:
    """The cheapest rule that is exact under lanes. Where there is none, the slot is updated in place without them."""
    updates = [equation.request for equation in of_type(equations, Update)]
    if not updates:
        return SlotRule(equations, ctx)
    groups, has_result = set(map(group_of, updates)), any(update.has_result for update in updates)
    has_total = len({kind for kind, _ in groups}) == 1 and updates[0].commutes
    if has_total and not has_result and all(update.windows is None for update in updates):
        return SlotRule(equations, ctx)
    needs_value = of_type(equations, Set) or observed_updates(equations, ctx)
    is_loop = ctx.runs is Runs.REPEATEDLY
    if not (needs_value or has_result) and (not is_loop or (has_total and _fewer_than_slot(equations, ctx))):
        return RowsRule(equations, ctx)
    if has_total and is_widened(updates[0]):
        return SlotRule(equations, ctx)  # in place, each step would round
    if needs_value or not has_total:
        return SlotRule(equations, ctx, accumulates=False, in_place=True)
    return SlotRule(equations, ctx, in_place=len(groups) == 1 and (has_result or ctx.length is None))


def _fewer_than_slot(equations: Sequence[Any], ctx: DischargeContext) -> bool:
    """Whether the operands of all steps of a loop take less room than one total would."""
    per_step = sum(math.prod(aval.shape) for equation in equations for aval in equation.avals)
    slot = sum(math.prod(aval.shape) for aval in equations[0].request.type.avals)
    return isinstance(ctx.length, int) and isinstance(per_step + slot, int) and ctx.length * per_step < slot


discharge_rules.register(SlotRequest, choose_rule)
discharge_rules.register(NoOtherLanes, AssertionRule)
