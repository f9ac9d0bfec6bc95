"""Changing the mesh axes along which a jaxpr's values are typed as varying, inside a `shard_map`."""

import functools
from collections.abc import Hashable
from typing import Any, NoReturn

import jax

from _jax_effects import compat
from _jax_effects.compat import Aval, Eqn, Jaxpr, Values

from . import traces
from .errors import refusal
from .markers import marker


def typed_like(value: Any, aval: Aval) -> Any:
    """`value`, typed as varying along no more axes than `aval`. For a value that matters only in some of the shards."""
    axes = compat.varying_axes(jax.typeof(value)) - compat.varying_axes(aval)
    return _unvary_p.bind(value, axes=axes) if axes else value


def _refuse_transpose(*_: Any, axes: frozenset[Hashable]) -> NoReturn:
    raise refusal(
        f"A gradient passes through a value that all shards along {tuple(axes)} have in common, in code that only some "
        "of them run, so their sum could not be taken. Apply lax.pcast(..., to='varying') to that value beforehand."
    )


_unvary_p = marker("unvary")
_unvary_p.def_abstract_eval(lambda aval, axes: compat.varying_along(aval, compat.varying_axes(aval) - axes))
compat.register_linear(_unvary_p, _refuse_transpose)


def _vary_arrays(values: Values, axes: frozenset[Hashable]) -> list[Any]:
    return [value if compat.is_ref(jax.typeof(value)) else traces.vary(value, axes) for value in values]


def with_varying_inputs(axes: frozenset[Hashable], jaxpr: Jaxpr, args: Values) -> tuple[Jaxpr, list[Any]]:
    """A jaxpr without constants in which every value varies along `axes`, and the inputs that make it `jaxpr(*args)`.

    Where a common value meets a varying one, the transpose has a `psum`. In a branch that only some shards take, that
    would never finish. So the inputs are cast outside the branch, and nothing inside it is common.
    """
    for _ in range(2 if axes else 0):  # the first round brings out the constants of inner calls
        args = _vary_arrays([*jaxpr.consts, *args], axes)
        retyped = functools.partial(_evaluate_varying, axes, compat.without_constants(jaxpr))
        jaxpr = compat.trace_flat(retyped, list(map(jax.typeof, args)))
    return compat.without_constants(jaxpr), [*jaxpr.consts, *args]


def _evaluate_varying(axes: frozenset[Hashable], jaxpr: Jaxpr, *args: Any) -> list[Any]:
    def bind(eqn: Eqn, operands: Values) -> Values:
        return _bind_varying(axes, eqn, _vary_arrays(operands, axes))

    return _vary_arrays(compat.interpret(jaxpr, args, bind), axes)


def _bind_varying(axes: frozenset[Hashable], eqn: Eqn, operands: Values) -> Values:
    name, params = compat.name_of(eqn), eqn.params
    bodies = [functools.partial(_evaluate_varying, axes, body) for body in compat.bodies_in(params)]
    if name == "pvary":
        return traces.vary(list(operands), frozenset(params["axes"]))
    if name == "jit":
        return bodies[0](*operands)
    if name == "remat2":
        return jax.checkpoint(bodies[0], policy=compat.checkpoint_policy(params))(*operands)
    if name == "cond":
        return compat.switch(operands[0], [functools.partial(body, *operands[1:]) for body in bodies], params)
    if name == "scan":
        _, consts, init, xs, *options = compat.scan_parts(params, operands)

        def step(carry: Values, x: Values) -> Any:
            results = bodies[0](*consts, *carry, *x)
            return results[: len(init)], results[len(init) :]

        carry, ys = compat.scan(step, init, xs, *options)
        return [*carry, *ys]
    if name == "two_forms":
        return bodies[1](*operands)
    if eqn.primitive is _unvary_p:
        return [_unvary_p.bind(*operands, axes=params["axes"] - axes)] if params["axes"] - axes else operands
    if bodies and not name.startswith("scatter"):  # its bodies keep the types that they were traced with
        operands = [
            x if compat.is_ref(v.aval) else typed_like(x, v.aval) for x, v in zip(operands, eqn.invars, strict=True)
        ]
    return compat.bind_equation(eqn, operands)
