"""The rule for `while_loop`."""

from typing import Any

from jax import lax

from _jax_effects import compat
from _jax_effects.compat import Function, Jaxpr, Params, Values
from _jax_effects.core.errors import refusal
from _jax_effects.discharge.equations import first_request
from _jax_effects.discharge.hoisting import changed_by, hoist
from _jax_effects.discharge.rebuilding import bind_pure, construct_key, discharge_of, traced_once
from _jax_effects.discharge.rules import Discharge, DischargeContext, Runs
from _jax_effects.exits.loops import first_flag, while_until_throw
from _jax_effects.exits.throws import throws_in


def discharge_while(primitive: Any, args: Values, params: Params) -> Values:
    test, body, test_consts, body_consts, init = compat.while_parts(params, args)
    test_mutates = bool(changed_by([test]))
    if compat.jit_is_disabled():
        _check_not_begun_in_python(test, body, test_consts + init)
    key = construct_key(primitive, params, body)
    if throws_in(test) or throws_in(body):

        def rewritten(args: Values) -> Values:
            return while_until_throw(lax.while_loop, *_functions(params, args), first_flag(test, body))

        return traced_once(rewritten, [list(args)], body, key)
    hoist(test, test_consts + [None] * len(init))
    hoist(body, body_consts + [None] * len(init), certain=False)
    verdict = compat.evaluate(test, *test_consts, *init)[0] if test_mutates else None

    def rebuild(discharge: Discharge, args: Values, given: Values, carries: Values) -> Any:
        return pure_while_loop(lax.while_loop, *_functions(params, args[0]), args[1], discharge, given, carries)

    return bind_pure(discharge_of([body, test], while_context(test)), [list(args), verdict], rebuild, body, key)


def _functions(params: Params, args: Values) -> tuple[Function, Function, Values]:
    """The arguments for `lax.while_loop` that an equation stands for."""
    loop = compat.while_parts(params, args)

    def test(value: Values) -> Any:
        return compat.evaluate(loop.test, *loop.test_consts, *value)[0]

    def body(value: Values) -> Values:
        return compat.evaluate(loop.body, *loop.body_consts, *value)

    return test, body, loop.init


def while_context(test: Jaxpr) -> DischargeContext:
    return DischargeContext(Runs.REPEATEDLY, diverges=compat.varying_axes(test.out_avals[0]))


def pure_while_loop(
    loop: Function,
    test: Function,
    body: Function,
    init: Any,
    verdict: Any,
    discharge: Discharge,
    given: Values,
    carries: Values,
) -> tuple[Any, Values, Values]:
    """Runs `loop(test, body, init)` with the effects in its carry.

    A test has no way to return a change. So a test that makes one moves to the end of the body, and the loop carries
    its verdict. `verdict` is then the first one, and otherwise None.
    """

    def advance(value: Any) -> tuple[Any, Any]:
        value = body(value)
        return value, None if verdict is None else test(value)

    def goes_on(carry: Any) -> Any:
        return discharge.run(test, carry[:1], given, carry[2])[0] if verdict is None else carry[1]

    def step(carry: Any) -> Any:
        (value, verdict), carries, _ = discharge.run(advance, carry[:1], given, carry[2])
        return value, verdict, carries

    value, _, carries = loop(goes_on, step, (init, verdict, carries))
    return value, carries, [None] * len(carries)


def _check_not_begun_in_python(test: Jaxpr, body: Jaxpr, test_args: Values) -> None:
    """Under `disable_jit`, JAX starts a loop in Python, and starts again if it meets a test that is not concrete."""
    request = first_request([test, body])
    if request and request.mutates and (changed_by([test]) or compat.is_concrete(compat.evaluate(test, *test_args)[0])):
        raise refusal(
            f"Under jax.disable_jit, JAX restarts a while_loop whose test is not concrete, as under vmap, which "
            f"would repeat its effects on {request}. Run this loop under jax.disable_jit(False)."
        )
