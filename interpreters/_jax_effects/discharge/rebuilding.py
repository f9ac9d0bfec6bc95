"""Binds the pure form of a construct, between the requests that enter and leave it."""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax

from _jax_effects import compat
from _jax_effects.compat import Function, Jaxpr, Params, Values
from _jax_effects.core import traces
from _jax_effects.core.guards import Guard, only_in_rule
from _jax_effects.core.requests import Address, Request

from .equations import equations_in
from .rules import Discharge, DischargeContext, Runs
from .unknown_tangents import forbid_derivative

T = TypeVar("T")
#: Builds the pure construct from its operands and the discharge rules' inputs and carries. Gives the construct's
#: results, and the rules' carries and outputs.
Rebuild = Callable[[Discharge, Values, Values, Values], tuple[Values, Values, Values]]

ONCE = DischargeContext(Runs.ONCE)


def discharge_of(bodies: Sequence[Jaxpr], ctx: DischargeContext) -> Discharge:
    return Discharge(equations_in(bodies), ctx)


def bind_pure(discharge: Discharge, args: Values, rebuild: Rebuild, body: Jaxpr, key: Hashable) -> Values:
    """Runs the pure construct. `body` and `key` identify it, so that it is traced and compiled only once."""
    results, carries, outputs = enter_and_run(discharge, args, rebuild, body, key)
    discharge.leave(carries, outputs)
    return results


def enter_and_run(discharge: Discharge, args: Values, rebuild: Rebuild, body: Jaxpr, key: Hashable) -> Any:
    """`bind_pure` without the requests that leave the construct. It gives what `rebuild` does."""
    inputs = list(args), *discharge.enter()
    return traced_once(functools.partial(rebuild, discharge), inputs, body, key, functools.partial(sealed, discharge))


def traced_once(fun: Callable[..., T], args: Values, body: Jaxpr, key: Hashable, run: Function = operator.call) -> T:
    """`fun(*args)`, from a trace that is kept with `body` under `key`. The trace is evaluated through `run`."""
    leaves, tree, avals = traces.flat_types(tuple(args))
    entry = _rebuilt(body, key, tree, avals)
    if not entry:
        with jax.disable_jit(False):
            entry.append(traces.trace_tree(fun, tree, avals))
    jaxpr, out_tree = entry[0]
    return jax.tree.unflatten(out_tree, run(compat.evaluate, jaxpr, *leaves, keep_lines=compat.EFFECT in jaxpr.effects))


def sealed(discharge: Discharge, construct: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Runs a pure construct.

    JAX may now trace derivative rules in it for the first time. Their requests were not there to be discharged, so they
    are refused if they could be out of order with those that were.
    """
    return Guard(discharge.conflicts, only_in_rule).run(construct, *args, **kwargs)


def construct_key(primitive: Any, params: Params, body: Jaxpr) -> Hashable:
    """The `key` of a construct whose first body is `body`. It leaves that out, so as not to keep it alive."""

    def without_body(value: Any) -> Any:
        if isinstance(value, tuple) and value and value[0] is body:
            return value[1:]
        return None if value is body else value

    return primitive, *map(without_body, compat.own_params(params).values())


def as_function(body: Jaxpr) -> Callable[..., Values]:
    return functools.partial(compat.replay, body)


@compat.cached_per_jaxpr
def _rebuilt(body: Jaxpr, key: Hashable, tree: Any, avals: Any) -> list[Any]:
    return []


def bind_differentiated(bind: Callable[[], T], operands: Values) -> T:
    """Binds a construct that has no effects of its own under a differentiation.

    Its derivative rules may still change a slot, and they run where the differentiation cannot keep the tangent. So a
    derivative through such a slot is refused.
    """
    mutations: dict[Address, Request] = {}

    def note(request: Request) -> None:
        if request.mutates:
            mutations[request.address] = request

    results = Guard(note, only_in_rule).run(bind)  # refuses nothing
    for request in mutations.values():
        request.map_written(lambda value, request=request: forbid_derivative(value, operands, str(request)))
    return results
