"""x"""

from typing import Any

from jax import lax

from _jax_effects import compat
from _jax_effects.compat import Params, Values
from _jax_effects.core.errors import refusal
from _jax_effects.discharge.equations import equations_in, first_request
from _jax_effects.discharge.hoisting import hoist
from _jax_effects.discharge.rebuilding import as_function, bind_pure, construct_key, discharge_of
from _jax_effects.discharge.rules import Discharge, DischargeContext, Runs


def discharge_while(primitive: Any, args: Values, params: Params) -> Values:
    test, body = params["cond_jaxpr"], params["body_jaxpr"]
    tested, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    unknown = [None] * (len(args) - start)
    test_mutates = any(equation.request.mutates for equation in equations_in([test]))
    if compat.jit_is_disabled():
        _check_not_begun_in_python(params, [*args[:tested], *args[start:]], test_mutates)
    hoist(test, [*args[:tested], *unknown])
    hoist(body, [*args[tested:start], *unknown], certain=False)
    # A test with effects cannot return them, so it moves to the end of the body and the loop carries its verdict.
    verdict = compat.evaluate(test, *args[:tested], *args[start:]) if test_mutates else []

    def rebuild(discharge: Discharge, args: Values, given: Values, carries: Values) -> Any:
        def advance(*state: Any) -> Values:
            state = tuple(compat.evaluate(body, *args[tested:start], *state[: len(unknown)]))
            return [*state, *(compat.evaluate(test, *args[:tested], *state) if test_mutates else ())]

        def goes_on(carry: Any) -> Any:
            if test_mutates:
                return carry[0][-1]
            return discharge.run(as_function(test), [*args[:tested], *carry[0]], given, carry[1])[0][0]

        def step(carry: Any) -> Any:
            return discharge.run(advance, carry[0], given, carry[1])[:2]

        last, carries = lax.while_loop(goes_on, step, (list(args[start:]), carries))
        return last[: len(unknown)], carries, [None] * len(carries)

    ctx = DischargeContext(Runs.REPEATEDLY, diverges=compat.varying_axes(test.out_avals[0]))
    return bind_pure(
        discharge_of([body, test], ctx), [*args, *verdict], rebuild, body, construct_key(primitive, params, body)
    )


def _check_not_begun_in_python(params: Params, test_args: Values, test_mutates: bool) -> None:
    """Under `disable_jit`, JAX starts a loop in Python, and starts again if it meets a test that is not concrete."""
    request = first_request(compat.bodies_in(params))
    if request is None or not request.mutates:
        return
    if test_mutates or compat.is_concrete(compat.evaluate(params["cond_jaxpr"], *test_args)[0]):
        raise refusal(
            f"Under jax.disable_jit, JAX restarts a while_loop whose test is not concrete, as under vmap, which "
            f"would repeat its effects on {request}. Run this loop under jax.disable_jit(False)."
        )
