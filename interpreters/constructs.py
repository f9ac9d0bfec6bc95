"""One rule for each JAX primitive that has a jaxpr for a body."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax

from . import compat, requests, traces
from .channels import Crossing, Passage, Runs, bodies_in, first_request, sites_of, unsupported
from .compat import Jaxpr
from .discharge import ONCE, cross, discharge, run_pure
from .errors import refusal
from .hoisting import hoist, hoist_branches, hoisted_in
from .requests import Address, Handler, Values

T = TypeVar("T")
Params = dict[str, Any]


def bind_with_effects(primitive: Any, args: Values, params: Params) -> Values:
    rule = RULES.get(primitive.name)
    if rule is None:
        raise unsupported(primitive.name, first_request(params))
    return rule(primitive, args, params)


def _runner(body: Jaxpr) -> Callable[..., Values]:
    return functools.partial(compat.evaluate, body)


def _key(primitive: Any, params: Params, body: Jaxpr) -> Any:
    """Identifies a construct together with `body`, which it must not keep alive."""

    def others(value: Any) -> Any:
        if isinstance(value, tuple) and any(item is body for item in value):
            return tuple(map(others, value))
        return None if value is body else value

    return primitive, *map(others, params.values())


def _call(primitive: Any, args: Values, params: Params, bind: Callable[[Jaxpr, Values, Params], Values]) -> Values:
    """A body that runs once. `bind` gets it with further inputs and outputs after its own."""
    body = params["jaxpr"]
    # JAX finds the source of a NaN by running Python again, which the pure body does not have.
    if hoisted_in(body) or (compat.checks_special_values() and compat.is_top_level()):
        return compat.evaluate(body, *args)

    def rebuild(crossing: Crossing, *inputs: Values) -> Any:
        leaves, tree, avals = traces.flat_types(inputs)
        pure, out_tree = traces.trace_tree(functools.partial(crossing.run, _runner(body)), tree, avals)
        return jax.tree.unflatten(out_tree, bind(pure, leaves, params))

    return discharge(cross([body], ONCE), args, rebuild, body, _key(primitive, params, body))


def _bind_jit(body: Jaxpr, args: Values, params: Params) -> Values:
    def padded(name: str, count: int, filler: Any) -> tuple[Any, ...]:
        return params[name] + (filler,) * (count - len(params[name]))

    inputs, outputs = len(args), len(body.out_avals)
    changes = {
        "jaxpr": body,
        "in_shardings": padded("in_shardings", inputs, compat.UNSPECIFIED),
        "in_layouts": padded("in_layouts", inputs, None),
        "donated_invars": padded("donated_invars", inputs, False),
        "out_shardings": padded("out_shardings", outputs, compat.UNSPECIFIED),
        "out_layouts": padded("out_layouts", outputs, None),
    }
    return compat.jit_p.bind(*args, **params | changes)


def _inline(primitive: Any, args: Values, params: Params) -> Values:
    """A call that only annotates its body for the compiler."""
    (body,) = bodies_in(params)
    return compat.evaluate(body, *args)


class Stepwise(Handler):
    """Around a `scan`: some addresses have one value for each step."""

    def owns(self, address: Address) -> bool:
        raise NotImplementedError

    def over_steps(self, fun: Callable[..., T], *args: Any) -> T:
        """Calls `fun` for all steps at once, with arguments and results stacked."""
        raise NotImplementedError


def _scan(primitive: Any, args: Values, params: Params) -> Values:
    body, length, reverse = params["jaxpr"], params["length"], params["reverse"]
    start, count = compat.scan_operand_counts(params)
    handler = requests.local.handler
    steps = handler if isinstance(handler, Stepwise) and handler.base is compat.current_trace() else None
    loop = Passage(Runs.REPEATEDLY, length, reverse)
    crossing = Crossing(sites_of([body]), lambda request: ONCE if steps and steps.owns(request.address) else loop)
    channels = list(crossing.channels.values())
    stepped = [channel.passage is ONCE for channel in channels]

    def only(values: Values, wanted: bool) -> list[Any]:
        return [value if flag == wanted else None for value, flag in zip(values, stepped, strict=True)]

    def merged(shared: Values, own: Values) -> list[Any]:
        return [b if flag else a for a, b, flag in zip(shared, own, stepped, strict=True)]

    def each(method: str, wanted: bool, *columns: Values) -> list[Any]:
        rows = zip(only(channels, wanted), *columns, strict=True)
        return [channel and getattr(channel, method)(*values) for channel, *values in rows]

    def rebuild(crossing: Crossing, args: Values, given: Values, carries: Values) -> Any:
        def step(carry: Any, xs: Any) -> Any:
            inputs = [*args[:start], *carry[0], *xs[0]]
            outs, next_carries, outputs = crossing.run(
                _runner(body), inputs, merged(given, xs[1]), merged(carry[1], xs[2])
            )
            return (outs[:count], only(next_carries, False)), (outs[count:], only(next_carries, True), outputs)

        init = list(args[start : start + count]), only(carries, False)
        xs = args[start + count :], only(given, True), only(carries, True)
        (last, shared), (ys, own, outputs) = lax.scan(step, init, xs, length, reverse, params["unroll"])
        return [*last, *ys], merged(shared, own), outputs

    unknown = [None] * count
    if steps and hoisted_in(body):
        steps.over_steps(lambda xs: hoist(body, [*args[:start], *unknown, *xs]), args[start + count :])
    else:
        hoist(body, [*args[:start]] + [None] * (len(args) - start))
    entered = each("enter", False)
    if steps and any(stepped):
        entered = merged(entered, steps.over_steps(lambda: each("enter", True)))
    key = _key(primitive, params, body), tuple(stepped)
    inputs = [given for given, _ in entered], [carry for _, carry in entered]
    results, carries, outputs = run_pure(crossing, rebuild, body, key, args, *inputs)
    each("leave", False, carries, outputs)
    if steps and any(stepped):
        steps.over_steps(functools.partial(each, "leave", True), only(carries, True), only(outputs, True))
    return results


def _while(primitive: Any, args: Values, params: Params) -> Values:
    test, body = params["cond_jaxpr"], params["body_jaxpr"]
    tested, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    unknown = [None] * (len(args) - start)
    test_mutates = any(site.request.mutates for site in sites_of([test]))
    if compat.jit_is_disabled():
        _check_not_begun_in_python(params, [*args[:tested], *args[start:]], test_mutates)
    hoist(test, [*args[:tested], *unknown])
    hoist(body, [*args[tested:start], *unknown])
    # A test with effects cannot return them, so it moves to the end of the body and the loop carries its verdict.
    verdict = compat.evaluate(test, *args[:tested], *args[start:]) if test_mutates else []

    def rebuild(crossing: Crossing, args: Values, given: Values, carries: Values) -> Any:
        def advance(*state: Any) -> Values:
            state = tuple(compat.evaluate(body, *args[tested:start], *state[: len(unknown)]))
            return [*state, *(compat.evaluate(test, *args[:tested], *state) if test_mutates else ())]

        def goes_on(carry: Any) -> Any:
            if test_mutates:
                return carry[0][-1]
            return crossing.run(_runner(test), [*args[:tested], *carry[0]], given, carry[1])[0][0]

        def step(carry: Any) -> Any:
            return crossing.run(advance, carry[0], given, carry[1])[:2]

        last, carries = lax.while_loop(goes_on, step, (list(args[start:]), carries))
        return last[: len(unknown)], carries, [None] * len(carries)

    passage = Passage(Runs.REPEATEDLY, diverges=compat.varying_axes(test.out_avals[0]))
    return discharge(cross([body, test], passage), [*args, *verdict], rebuild, body, _key(primitive, params, body))


def _check_not_begun_in_python(params: Params, test_args: Values, test_mutates: bool) -> None:
    """Under `disable_jit`, JAX starts a loop in Python, and starts again if it meets a test that is not concrete."""
    request = first_request(params)
    if request is None or not request.mutates:
        return
    if test_mutates or compat.is_concrete(compat.evaluate(params["cond_jaxpr"], *test_args)[0]):
        raise refusal(
            f"Under jax.disable_jit, JAX restarts a while_loop whose test is not concrete, as under vmap, which "
            f"would repeat its effects on {request}. Run this loop under jax.disable_jit(False)."
        )


def _cond(primitive: Any, args: Values, params: Params) -> Values:
    branches = params["branches"]
    hoist_branches(branches, args[1:])

    def rebuild(crossing: Crossing, args: Values, given: Values, carries: Values) -> Any:
        def branch(index: int) -> Any:
            return crossing.run(_runner(branches[index]), args[1:], given, carries, index)

        return compat.switch(args[0], [functools.partial(branch, index) for index in range(len(branches))], params)

    passage = Passage(Runs.MAYBE, diverges=compat.varying_axes(jax.typeof(args[0])))
    return discharge(cross(branches, passage), args, rebuild, branches[0], _key(primitive, params, branches[0]))


def _linear_solve(primitive: Any, args: Values, params: Params) -> Values:
    """JAX decides how often each of the four functions runs, so they may only read."""
    jaxprs, lengths = params["jaxprs"], params["const_lengths"]
    request = first_request(params)
    if request and request.mutates:
        raise unsupported(primitive.name, request)
    starts = [sum(lengths[:index]) for index in range(len(lengths) + 1)]
    for body, begin, end in zip(jaxprs, starts, starts[1:], strict=False):
        if body is not None:
            hoist(body, [*args[begin:end]] + [None] * (len(args) - starts[-1]))

    def rebuild(crossing: Crossing, args: Values, given: Values, carries: Values) -> Any:
        reads, bodies, operands = jax.tree.leaves(given), [], []
        for body, begin, end in zip(jaxprs, starts, starts[1:], strict=False):

            def pure(given: Values, *inputs: Any, body: Jaxpr = body) -> Values:
                return crossing.run(_runner(body), inputs, given, carries)[0]

            _, tree, avals = traces.flat_types((given, *args[begin:end], *args[starts[-1] :]))
            bodies.append(body and traces.trace_tree(pure, tree, avals)[0])
            operands.append([*reads, *args[begin:end]] if body else [])
        changes = {"jaxprs": type(jaxprs)(*bodies), "const_lengths": type(lengths)(*map(len, operands))}
        consts = [value for group in operands for value in group]
        nothing_written = crossing.run(list, (), given, carries)[1:]
        return primitive.bind(*consts, *args[starts[-1] :], **params | changes), *nothing_written

    crossing = cross(bodies_in(params), ONCE)
    return discharge(crossing, args, rebuild, jaxprs[0], _key(primitive, params, jaxprs[0]))


RULES: dict[str, Callable[[Any, Values, Params], Values]] = {
    "jit": functools.partial(_call, bind=_bind_jit),
    "remat2": functools.partial(_call, bind=compat.bind_checkpoint),
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "custom_linear_solve": _linear_solve,
    **dict.fromkeys(["eval_jaxpr", "composite", "xla_metadata_call", "compute_on", "fused_call"], _inline),
}
