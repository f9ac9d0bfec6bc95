"""The rule for `scan`, and so for `fori_loop` and `lax.map`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from _jax_effects import compat
from _jax_effects.compat import Aval, Jaxpr, Params, Values
from _jax_effects.core.requests import Address, Handler, current_handler
from _jax_effects.discharge.equations import equations_in
from _jax_effects.discharge.hoisting import hoist, hoisted_in
from _jax_effects.discharge.rebuilding import ONCE, as_function, construct_key, enter_and_run
from _jax_effects.discharge.rules import Discharge, DischargeContext, Runs
from _jax_effects.exits.loops import first_flag, scan_while_set, step_until_throw
from _jax_effects.exits.throws import throws_in

from .scan_in_place import is_worth_trying, scan_in_place

T = TypeVar("T")


class PerStepHandler(Handler):
    """The handler of `fx.scan`, under which some addresses have one value for each step."""

    def owns(self, address: Address) -> bool:
        """Whether `address` has one value for each step."""
        raise NotImplementedError

    def over_steps(self, fun: Callable[..., T], *args: Any) -> T:
        """Calls `fun` for all steps at once, with arguments and results stacked."""
        raise NotImplementedError


def discharge_scan(primitive: Any, args: Values, params: Params) -> Values:
    body, consts, init, xs, length, reverse, unroll = compat.scan_parts(params, args)
    key, may_stop = construct_key(primitive, params, body), bool(throws_in(body))
    if may_stop:  # the first carry then says whether the loop goes on
        init = [first_flag(body), *init]
        body = _stoppable(body, len(consts), len(init) - 1, jax.typeof(init[0]))
    count = len(init)
    handler = current_handler.value
    steps = handler if isinstance(handler, PerStepHandler) and handler.trace is compat.current_trace() else None
    if steps and hoisted_in(body):
        steps.over_steps(lambda xs: hoist(body, [*consts, *[None] * count, *xs]), xs)
    else:
        hoist(body, [*consts, *[None] * (count + len(xs))], certain=length != 0)

    # An address with one value for each step is discharged as for a call. Its inputs and outputs are then scanned over,
    # like `xs` and `ys`. All other addresses are shared by the steps.
    equations = equations_in([body])
    is_own = [bool(steps and steps.owns(equation.request.address)) for equation in equations]
    each_step, loop = ONCE, DischargeContext(Runs.REPEATEDLY, length, reverse)
    if may_stop:
        diverges = compat.varying_axes(jax.typeof(init[0]))
        each_step, loop = (DischargeContext(runs, diverges=diverges) for runs in (Runs.MAYBE, Runs.REPEATEDLY))
    own = Discharge([equation for equation, flag in zip(equations, is_own, strict=True) if flag], each_step)
    shared = Discharge([equation for equation, flag in zip(equations, is_own, strict=True) if not flag], loop)

    def rebuild(shared: Discharge, args: Values, given: Values, carries: Values) -> Any:
        consts, init, xs, own_inputs = args

        def step(carry: Any, x: Any) -> Any:
            call = as_function(body), [*consts, *carry[0], *x[0]], *x[1]
            (outs, *own_outputs), carries, outputs = shared.run(own.run, call, given, carry[1])
            return (outs[:count], carries), (outs[count:], own_outputs, outputs)

        def skipped(x: Any) -> Any:
            _, *own_outputs = own.run(list, (), *x[1], body=1)
            return list(map(compat.zeros, body.out_avals[count:])), own_outputs, [None] * len(carries)

        written = [given for given, rule in zip(own_inputs[0], own.rules.values(), strict=True) if rule.mutates]
        plain = scan_in_place if is_worth_trying(written) else compat.scan
        scan = functools.partial(scan_while_set, skipped) if may_stop else plain
        (last, carries), (ys, own_outputs, outputs) = scan(
            step, (init, carries), (xs, own_inputs), length, reverse, unroll
        )
        return ([*last, *ys], own_outputs), carries, outputs

    own_inputs = steps.over_steps(own.enter) if steps and own.rules else own.enter()
    operands, key = [consts, init, xs, own_inputs], (key, tuple(is_own))
    (results, own_outputs), carries, outputs = enter_and_run(shared, operands, rebuild, body, key)
    if steps and own.rules:
        steps.over_steps(own.leave, *own_outputs)
    shared.leave(carries, outputs)  # last, since it may throw
    return results[1:] if may_stop else results


@compat.cached_per_jaxpr
def _stoppable(body: Jaxpr, consts: int, carries: int, flag: Aval) -> Jaxpr:
    """A scan's body with its throws last, and a flag before the carry."""

    def step(*args: Any) -> Values:
        fixed, goes_on, carry, x = (
            args[:consts],
            args[consts],
            args[consts + 1 :][:carries],
            args[consts + 1 + carries :],
        )
        goes_on, results = step_until_throw(lambda carry: compat.evaluate(body, *fixed, *carry, *x), goes_on, carry)
        return [goes_on, *results]

    with jax.disable_jit(False):
        return compat.trace_flat(step, [*body.in_avals[:consts], flag, *body.in_avals[consts:]])
