"""The rule for `scan`, and so for `fori_loop` and `lax.map`."""

from collections.abc import Callable
from typing import Any, TypeVar

from jax import lax

from _jax_effects import compat
from _jax_effects.compat import Params, Values
from _jax_effects.core.requests import Address, Handler, current_handler
from _jax_effects.discharge.equations import equations_in
from _jax_effects.discharge.hoisting import hoist, hoisted_in
from _jax_effects.discharge.rebuilding import ONCE, as_function, bind_pure, construct_key
from _jax_effects.discharge.rules import Discharge, DischargeContext, Runs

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
    own = Discharge([equation for equation, flag in zip(equations, is_own, strict=True) if flag], ONCE)
    loop = DischargeContext(Runs.REPEATEDLY, length, reverse)
    shared = Discharge([equation for equation, flag in zip(equations, is_own, strict=True) if not flag], loop)

    def rebuild(shared: Discharge, args: Values, given: Values, carries: Values) -> Any:
        consts, init, xs, own_inputs = args

        def step(carry: Any, x: Any) -> Any:
            call = as_function(body), [*consts, *carry[0], *x[0]], *x[1]
            (outs, *own_outputs), carries, outputs = shared.run(own.run, call, given, carry[1])
            return (outs[:count], carries), (outs[count:], own_outputs, outputs)

        scanned = lax.scan(step, (init, carries), (xs, own_inputs), length, reverse, unroll)
        (last, carries), (ys, own_outputs, outputs) = scanned
        return ([*last, *ys], own_outputs), carries, outputs

    own_inputs = steps.over_steps(own.enter) if steps and own.rules else own.enter()
    key = construct_key(primitive, params, body), tuple(is_own)
    results, own_outputs = bind_pure(shared, [consts, init, xs, own_inputs], rebuild, body, key)
    if steps and own.rules:
        steps.over_steps(own.leave, *own_outputs)
    return results
