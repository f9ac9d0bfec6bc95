"""Requests that are taken out of a construct and made once before it, as a slot's `init` is.

Their operands are computed outside the construct from the part of the body that they need. So they must not depend on a
carry, or on anything else that changes as the construct runs.
"""

import collections
from collections.abc import Sequence
from typing import Any

from _jax_effects import compat
from _jax_effects.compat import Eqn, Jaxpr, Values
from _jax_effects.core.errors import EffectError, refusal
from _jax_effects.core.requests import Request, is_request, perform, request_of
from _jax_effects.core.traces import is_traced

from .dataflow import needed_for
from .equations import equations_in
from .rules import BodyRun, DischargeRule


@compat.cached_per_jaxpr
def hoisted_in(body: Jaxpr) -> list[Eqn]:
    return [eqn for eqn in body.eqns if is_request(eqn) and eqn.params["request"].hoisted]


def depends_on_run(request: Request) -> EffectError:
    return refusal(
        f"The init of {request} depends on what a loop, branch or custom function computes as it runs, so there is "
        "no single initial value. Compute it from shapes, or from values outside that construct."
    )


def operands_of(eqn: Eqn, body: Jaxpr, known: Sequence[Any], changing: set[Any]) -> Values | None:
    """Computes the operands of `eqn` outside `body`, or gives None if they depend on how the construct runs.

    `known` has the body's inputs, with None for those that change between runs. `changing` has the addresses that do.
    """
    if not eqn.invars:
        return ()
    part, used = needed_for(body, eqn.invars)
    inputs = [value for value, needed in zip(known, used, strict=True) if needed]
    if compat.writes_refs(body) and any(compat.is_ref(var.aval) for var in (*part.jaxpr.invars, *part.jaxpr.constvars)):
        return None
    if any(value is None for value in inputs) or any(
        equation.request.address in changing for equation in equations_in([part])
    ):
        return None
    return compat.evaluate(part, *inputs)


def changed_by(bodies: Sequence[Jaxpr]) -> set[Any]:
    return {equation.request.address for equation in equations_in(bodies) if equation.request.mutates}


def hoist(
    body: Jaxpr, known: Values, *, certain: bool = True, strict: bool = True, known_at: dict[Any, Values] | None = None
) -> None:
    """Makes the hoisted requests of `body`. `known` has its inputs, with None for those that change between runs.

    `certain` says that the body runs at least once. Without `strict`, a request that cannot be hoisted is skipped
    rather than refused. `known_at` replaces `known` for some addresses.
    """
    eqns = hoisted_in(body)
    changing = changed_by([body]) if eqns else set()
    for eqn in eqns:
        with compat.at_source(eqn.source_info):
            request = request_of(eqn.params)
            operands = operands_of(eqn, body, (known_at or {}).get(eqn.params["request"].address, known), changing)
            if request is not None and operands is not None:
                perform(request if certain else request.uncertain(), *operands)
            elif request is not None and strict:
                raise depends_on_run(request)


def hoist_branches(branches: Sequence[Jaxpr], operands: Sequence[Any]) -> None:
    """Hoists from each branch. An address that is in several must not depend on traced operands, as only one branch
    runs.
    """
    counts = collections.Counter(
        address for branch in branches for address in {eqn.params["request"].address for eqn in hoisted_in(branch)}
    )
    constants = [None if is_traced(value) else value for value in operands]
    for branch in branches:
        hoist(
            branch,
            operands,
            certain=False,
            known_at={address: constants for address, count in counts.items() if count > 1},
        )


class HoistedRule(DischargeRule):
    """Drops a request that has been hoisted already. A `shard_map` hoists by running a body, and then it brings the
    operands out.
    """

    def enter(self) -> tuple[Any, Any]:
        return None, None

    def start_run(self, given: Any, carry: Any, body: int) -> BodyRun:
        return _FirstOperands(self.ctx.hoists)

    def leave(self, carry: Any, output: Any) -> None:
        if self.ctx.hoists:
            self.perform(self.equations[0], self.request, *output)

    def conflicts(self, request: Request) -> bool:
        return False


class _FirstOperands(BodyRun):
    """Keeps the operands of the first request, as the body's output."""

    def __init__(self, keep: bool) -> None:
        self.keep, self.operands = keep, None

    def answer(self, request: Request, args: Values) -> Values:
        if self.keep and self.operands is None:
            self.operands = list(args)
        return ()

    def close(self) -> tuple[Any, Any]:
        return None, self.operands
