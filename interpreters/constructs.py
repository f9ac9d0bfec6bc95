"""The table of rules for primitives whose bodies are jaxprs, and the rules for calls, branches and linear solves."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from . import compat, loops, traces
from .channels import Crossing, Passage, Runs, bodies_in, first_request, refuse_mutations, unsupported
from .compat import Jaxpr
from .discharge import ONCE, cross, discharge, identify, runner
from .hoisting import hoist, hoist_branches, hoisted_in
from .requests import Values

Params = dict[str, Any]


def bind_with_effects(primitive: Any, args: Values, params: Params) -> Values:
    rule = RULES.get(primitive.name)
    if rule is None:
        raise unsupported(primitive.name, first_request(bodies_in(params)))
    return rule(primitive, args, params)


def _call(primitive: Any, args: Values, params: Params, bind: Callable[[Jaxpr, Values, Params], Values]) -> Values:
    """A body that runs once. `bind` gets it with further inputs and outputs after its own."""
    body = params["jaxpr"]
    if hoisted_in(body):
        return compat.evaluate(body, *args)

    def rebuild(crossing: Crossing, *inputs: Values) -> Any:
        pure, out_tree = traces.trace_call(functools.partial(crossing.run, runner(body)), inputs)
        return jax.tree.unflatten(out_tree, bind(pure, jax.tree.leaves(inputs), params))

    return discharge(cross([body], ONCE), args, rebuild, body, identify(primitive, params, body))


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


def _cond(primitive: Any, args: Values, params: Params) -> Values:
    branches = params["branches"]
    hoist_branches(branches, args[1:])

    def rebuild(crossing: Crossing, args: Values, given: Values, carries: Values) -> Any:
        def branch(index: int) -> Any:
            return crossing.run(runner(branches[index]), args[1:], given, carries, index)

        return compat.switch(args[0], [functools.partial(branch, index) for index in range(len(branches))], params)

    passage = Passage(Runs.MAYBE, diverges=compat.varying_axes(jax.typeof(args[0])))
    return discharge(cross(branches, passage), args, rebuild, branches[0], identify(primitive, params, branches[0]))


def _linear_solve(primitive: Any, args: Values, params: Params) -> Values:
    """JAX decides how often each of the four functions runs, so they may only read."""
    jaxprs, lengths = params["jaxprs"], params["const_lengths"]
    refuse_mutations(primitive.name, bodies_in(params))
    starts = [sum(lengths[:index]) for index in range(len(lengths) + 1)]
    for body, begin, end in zip(jaxprs, starts, starts[1:], strict=False):
        if body is not None:
            hoist(body, [*args[begin:end]] + [None] * (len(args) - starts[-1]))

    def rebuild(crossing: Crossing, args: Values, given: Values, carries: Values) -> Any:
        reads, bodies, operands = jax.tree.leaves(given), [], []
        for body, begin, end in zip(jaxprs, starts, starts[1:], strict=False):

            def pure(given: Values, *inputs: Any, body: Jaxpr = body) -> Values:
                return crossing.run(runner(body), inputs, given, carries)[0]

            bodies.append(body and traces.trace_call(pure, [given, *args[begin:end], *args[starts[-1] :]])[0])
            operands.append([*reads, *args[begin:end]] if body else [])
        changes = {"jaxprs": type(jaxprs)(*bodies), "const_lengths": type(lengths)(*map(len, operands))}
        consts = [value for group in operands for value in group]
        nothing_written = crossing.run(list, (), given, carries)[1:]
        return primitive.bind(*consts, *args[starts[-1] :], **params | changes), *nothing_written

    crossing = cross(bodies_in(params), ONCE)
    return discharge(crossing, args, rebuild, jaxprs[0], identify(primitive, params, jaxprs[0]))


RULES: dict[str, Callable[[Any, Values, Params], Values]] = {
    "jit": functools.partial(_call, bind=_bind_jit),
    "remat2": functools.partial(_call, bind=compat.bind_checkpoint),
    "scan": loops.scan,
    "while": loops.while_loop,
    "cond": _cond,
    "custom_linear_solve": _linear_solve,
    **dict.fromkeys(["eval_jaxpr", "composite", "xla_metadata_call", "compute_on", "fused_call"], _inline),
}
