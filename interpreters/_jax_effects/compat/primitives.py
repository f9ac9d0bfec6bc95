"""Defining primitives, and telling JAX's own from other libraries'."""

import functools
import inspect
import os
from typing import Any

import jax
from jax._src import (
    checkify,
    core,
    effects,
)
from jax._src.interpreters import ad, batching, mlir

from .aliases import Eqn, Function, Values
from .avals import Zero
from .constructs import bodies_in, name_of
from .evaluation import evaluate
from .jaxprs import closed

Primitive: Any = core.Primitive

batching_rules: Any = batching.fancy_primitive_batchers
jvp_rules: Any = ad.primitive_jvps
batch_jaxpr: Function = batching.batch_jaxpr


class _Unhandled(effects.Effect):
    """The JAX effect of every staged request. It keeps JAX from dropping the equation, and marks the bodies that have
    one.
    """

    def __repr__(self) -> str:
        return "UnhandledEffect"


EFFECT = _Unhandled()
for _allowed in (
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
    effects.partial_eval_kept_effects,
    effects.lowerable_effects,
):
    _allowed.add_type(_Unhandled)

register_lowering: Function = mlir.register_lowering
register_linear: Function = ad.deflinear2


def lower_as(primitive: Any, fun: Function, *, multiple_results: bool) -> None:
    """Also where the primitive's bodies have `hijax` primitives, which JAX expands before it lowers a program."""
    primitive.to_lojax = fun
    primitive.is_high = lambda *_, **params: any(closed(body).jaxpr.is_high for body in bodies_in(params))
    register_lowering(primitive, mlir.lower_fun(fun, multiple_results=multiple_results))


def transform_as(primitive: Any, jaxpr_of: Function) -> None:
    """Has differentiation and `checkify` treat a primitive as the jaxpr that `jaxpr_of` picks from its parameters."""

    def jvp(primals: Values, tangents: Values, **params: Any) -> Any:
        jaxpr = jaxpr_of(**params)
        rule, has_tangent = ad.jvp_jaxpr(jaxpr, [type(dot) is not Zero for dot in tangents], False)
        results = evaluate(rule, *primals, *(dot for dot in tangents if type(dot) is not Zero))
        dots, pairs = iter(results[len(has_tangent) :]), zip(jaxpr.out_avals, has_tangent, strict=True)
        return results[: len(has_tangent)], [next(dots) if has else Zero(aval.to_tangent_aval()) for aval, has in pairs]

    def check(*args: Any, **params: Any) -> Any:
        first = int("ctx" in inspect.signature(checkify.checkify_jaxpr).parameters)  # new in JAX 0.12
        error, enabled, *operands = args[first:]
        return checkify.checkify_jaxpr(*args[:first], jaxpr_of(**params), enabled, error, *operands)

    jvp_rules[primitive], checkify.error_checks[primitive] = jvp, check


@functools.cache
def is_foreign(primitive: Any) -> bool:
    """Whether a primitive is defined outside JAX, so that its rules may run any Python."""
    impl = getattr(primitive.impl, "func", primitive.impl)
    is_own = (getattr(impl, "__module__", None) or "").startswith(("jax.", "jaxlib", "_jax_effects."))
    return not is_own or primitive.name == "call_hi_primitive"


def may_run_python(eqn: Eqn) -> bool:
    """Whether the equation has rules that are not JAX's own."""
    name = name_of(eqn)
    if name in ("custom_jvp_call", "custom_vjp_call"):
        filename = closed(bodies_in(eqn.params)[0]).jaxpr.debug_info.func_filename
        return not (filename or "").startswith(jax.__path__[0] + os.sep)
    return name == "pure_callback" or (is_foreign(eqn.primitive) and name != "remat2")


def has_host_callbacks(lowering: Any) -> bool:
    """Whether the part of the program that has been lowered so far calls back into Python."""
    return bool(lowering.module_context.host_callbacks)
