"""The discharge rule for logs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from _jax_effects import compat
from _jax_effects.compat import Values
from _jax_effects.core import traces
from _jax_effects.core.errors import refusal
from _jax_effects.core.guards import only_in_rule
from _jax_effects.core.requests import Request
from _jax_effects.discharge.equations import Equation
from _jax_effects.discharge.rules import BodyRun, DischargeContext, DischargeRule, Runs, discharge_rules

from .buffers import append, empty_buffer, spare_rows
from .entries import Entries
from .joining import cut_to, join, kept_rows, of_steps
from .log_requests import Record
from .scratch import borrowed, give_back

# Each branch has an output for the blocks of all branches, which is too much for a large `switch`.
_MOST_MASKED = 8


class _LogRule(DischargeRule):
    """A fixed number of rows leaves as an output, masked if some may not be entries. Otherwise they fill a buffer."""

    request: Record

    def __init__(self, equations: Sequence[Equation], ctx: DischargeContext) -> None:
        super().__init__(equations, ctx)
        self.capacity = self.request.capacity
        requests: list[Any] = [equation.request for equation in equations]
        if any(request.is_mixed or request.shared != self.request.shared for request in requests):
            self.request = dataclasses.replace(self.request, shared=frozenset(), is_mixed=True)
        self.blocks: list[Entries] = []
        rows: dict[int, int] = {}
        for equation in equations:
            assert isinstance(equation.request, Record)
            with compat.at_source(equation.source):
                equation.request.check_like(self.request)
            self.blocks.append(equation.request.entries(equation.avals))
            rows[equation.body] = rows.get(equation.body, 0) + self.blocks[-1].rows
        steps = ctx.length if ctx.runs is Runs.REPEATEDLY else 1
        fixed = ctx.runs is not Runs.MAYBE and steps is not None
        if not fixed and self.capacity is None:
            with compat.at_source(equations[0].source):
                raise refusal(
                    f"The number of entries in the log {self.request} depends on data, as in a cond or while_loop. "
                    "Pass with_logs a capacity: the most entries to keep."
                )
        most = self.capacity if steps is None else steps * max(rows.values())
        self.kept = kept_rows(most or 0, self.capacity)
        self.is_loop, self.is_while = ctx.runs is Runs.REPEATEDLY, steps is None
        self.buffered = not ctx.once and (steps is None or not self._fits_in_outputs(steps))
        self.axes = ctx.diverges.union(
            *(compat.varying_axes(aval) for equation in equations for aval in equation.avals)
        )

    def _fits_in_outputs(self, steps: int) -> bool:
        rows = steps * sum(block.rows for block in self.blocks)
        is_branch = self.ctx.runs is Runs.MAYBE
        if any(block.count is not None for block in self.blocks) or (is_branch and len(self.blocks) > _MOST_MASKED):
            return False
        is_masked = is_branch or any(block.mask is not None for block in self.blocks)
        # With the lanes inside a loop, a step has enough rows to pay for its own scatter.
        has_wide_steps = self.is_loop and any(block.width > 1 for block in self.blocks)
        if is_masked and not has_wide_steps:
            return self.blocks[0].may_stay_masked(rows, self.capacity)
        return self.kept == rows

    def enter(self) -> tuple[Any, Any]:
        if not self.buffered:
            return None, None
        spare = spare_rows(self.blocks, self.kept, in_loop=self.is_loop)
        depth = max(block.depth for block in self.blocks)
        buffer = empty_buffer(self.blocks[0], self.kept + spare, 2 + depth)
        if self.is_while:
            buffer = borrowed(self.request.address, buffer)
        return None, traces.vary((buffer, jnp.zeros((), np.int32)), self.axes)

    def start_run(self, given: Any, carry: Any, body: int) -> BodyRun:
        return _LogRun(self, carry, body)

    def leave(self, carry: Any, output: Any) -> None:
        if self.is_while:
            block = carry[0]  # cutting off the spare rows would copy it
            give_back(self.request.address, block)
        elif self.buffered:
            block = cut_to(carry[0], self.kept)
        else:
            block = of_steps(output, self.ctx.reverse) if self.is_loop else output
        with compat.at_source(self.equations[0].source):
            self.request.of(block)


discharge_rules.register(Record, _LogRule)


class _LogRun(BodyRun):
    """Collects the blocks that one run of a body records."""

    def __init__(self, rule: _LogRule, carry: Any, body: int) -> None:
        self.rule, self.carry, self.body = rule, carry, body
        self.blocks: list[Entries] = []

    def answer(self, request: Request, args: Values) -> Values:
        assert isinstance(request, Record)
        request.check_like(self.rule.request)
        self.blocks.append(request.entries(args))
        return ()

    def close(self) -> tuple[Any, Any]:
        rule = self.rule
        if rule.ctx.runs is Runs.OR_RULE and _layout(self.blocks, rule.capacity) != _layout(rule.blocks, rule.capacity):
            raise only_in_rule(rule.request)
        if not rule.buffered:
            return None, join(self._of_all_branches() if rule.ctx.runs is Runs.MAYBE else self.blocks, rule.capacity)
        buffer, step = self.carry
        position = self.body if rule.ctx.runs is Runs.MAYBE else step
        for index, block in enumerate(self.blocks):
            buffer = append(buffer, block, rule.kept, [position, index], in_loop=rule.is_loop)
        return traces.vary((buffer, step + 1), rule.axes), None

    def _of_all_branches(self) -> list[Entries]:
        """A masked block for each call in the `cond`. Those of the other branches have no entries."""
        own, blocks = iter(self.blocks), []
        for equation, like in zip(self.rule.equations, self.rule.blocks, strict=True):
            if equation.body == self.body:
                block = next(own)
                blocks.append(dataclasses.replace(block, mask=block.is_entry()))
            else:
                blocks.append(dataclasses.replace(jax.tree.map(compat.zeros, like), mask=jnp.zeros(like.rows, bool)))
        return traces.vary(blocks, self.rule.axes)


def _layout(blocks: list[Entries], capacity: int | None) -> Any:
    """The structure and shapes of the joined blocks."""
    joined = blocks and jax.eval_shape(lambda blocks: join(blocks, capacity), jax.tree.map(compat.abstract, blocks))
    return jax.tree.structure(joined), [leaf.shape for leaf in jax.tree.leaves(joined)]
