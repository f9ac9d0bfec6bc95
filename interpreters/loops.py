"""The rules for `scan` and `while_loop`."""

from collections.abc import Callable
from typing import Any, TypeVar

from jax import lax

from . import compat, requests
from .channels import Crossing, Passage, Runs, bodies_in, first_request, sites_of
from .discharge import ONCE, cross, discharge, identify, runner
from .errors import refusal
from .hoisting import hoist, hoisted_in
from .requests import Address, Handler, Values

T = TypeVar("T")
Params = dict[str, Any]


class Stepwise(Handler):
    """Around a `scan`: some addresses have one value for each step."""

    def owns(self, address: Address) -> bool:
        raise NotImplementedError

    def over_steps(self, fun: Callable[..., T], *args: Any) -> T:
        """Calls `fun` for all steps at once, with arguments and results stacked."""
        raise NotImplementedError


def scan(primitive: Any, args: Values, params: Params) -> Values:
    body, length, reverse = params["jaxpr"], params["length"], params["reverse"]
    start, count = compat.scan_operand_counts(params)
    consts, init, xs = args[:start], args[start : start + count], args[start + count :]
    handler = requests.local.handler
    steps = handler if isinstance(handler, Stepwise) and handler.base is compat.current_trace() else None
    if steps and hoisted_in(body):
        steps.over_steps(lambda xs: hoist(body, [*consts, *[None] * count, *xs]), xs)
    else:
        hoist(body, [*consts, *[None] * (count + len(xs))], certain=length != 0)

    # What belongs to one step crosses it as it would cross a call, and is scanned over like `xs` and `ys`.
    sites = sites_of([body])
    is_own = [bool(steps and steps.owns(site.request.address)) for site in sites]
    own = Crossing([site for site, flag in zip(sites, is_own, strict=True) if flag], ONCE)
    loop = Passage(Runs.REPEATEDLY, length, reverse)
    shared = Crossing([site for site, flag in zip(sites, is_own, strict=True) if not flag], loop)

    def rebuild(shared: Crossing, args: Values, given: Values, carries: Values) -> Any:
        consts, init, xs, own_inputs = args

        def step(carry: Any, x: Any) -> Any:
            call = runner(body), [*consts, *carry[0], *x[0]], *x[1]
            (outs, *own_outputs), carries, outputs = shared.run(own.run, call, given, carry[1])
            return (outs[:count], carries), (outs[count:], own_outputs, outputs)

        scanned = lax.scan(step, (init, carries), (xs, own_inputs), length, reverse, params["unroll"])
        (last, carries), (ys, own_outputs, outputs) = scanned
        return ([*last, *ys], own_outputs), carries, outputs

    own_inputs = steps.over_steps(own.enter) if steps and own.channels else own.enter()
    key = identify(primitive, params, body), tuple(is_own)
    results, own_outputs = discharge(shared, [consts, list(init), xs, own_inputs], rebuild, body, key)
    if steps and own.channels:
        steps.over_steps(own.leave, *own_outputs)
    return results


def while_loop(primitive: Any, args: Values, params: Params) -> Values:
    test, body = params["cond_jaxpr"], params["body_jaxpr"]
    tested, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    unknown = [None] * (len(args) - start)
    test_mutates = any(site.request.mutates for site in sites_of([test]))
    if compat.jit_is_disabled():
        _check_not_begun_in_python(params, [*args[:tested], *args[start:]], test_mutates)
    hoist(test, [*args[:tested], *unknown])
    hoist(body, [*args[tested:start], *unknown], certain=False)
    # A test with effects cannot return them, so it moves to the end of the body and the loop carries its verdict.
    verdict = compat.evaluate(test, *args[:tested], *args[start:]) if test_mutates else []

    def rebuild(crossing: Crossing, args: Values, given: Values, carries: Values) -> Any:
        def advance(*state: Any) -> Values:
            state = tuple(compat.evaluate(body, *args[tested:start], *state[: len(unknown)]))
            return [*state, *(compat.evaluate(test, *args[:tested], *state) if test_mutates else ())]

        def goes_on(carry: Any) -> Any:
            if test_mutates:
                return carry[0][-1]
            return crossing.run(runner(test), [*args[:tested], *carry[0]], given, carry[1])[0][0]

        def step(carry: Any) -> Any:
            return crossing.run(advance, carry[0], given, carry[1])[:2]

        last, carries = lax.while_loop(goes_on, step, (list(args[start:]), carries))
        return last[: len(unknown)], carries, [None] * len(carries)

    passage = Passage(Runs.REPEATEDLY, diverges=compat.varying_axes(test.out_avals[0]))
    return discharge(cross([body, test], passage), [*args, *verdict], rebuild, body, identify(primitive, params, body))


def _check_not_begun_in_python(params: Params, test_args: Values, test_mutates: bool) -> None:
    """Under `disable_jit`, JAX starts a loop in Python, and starts again if it meets a test that is not concrete."""
    request = first_request(bodies_in(params))
    if request is None or not request.mutates:
        return
    if test_mutates or compat.is_concrete(compat.evaluate(params["cond_jaxpr"], *test_args)[0]):
        raise refusal(
            f"Under jax.disable_jit, JAX restarts a while_loop whose test is not concrete, as under vmap, which "
            f"would repeat its effects on {request}. Run this loop under jax.disable_jit(False)."
        )
