"""The insides of `custom_jvp`, `custom_vjp` and `custom_gradient`."""

import functools
import os
import types
from collections.abc import Callable
from typing import Any

import jax
from jax._src import linear_util as lu
from jax._src.api_util import resolve_kwargs as resolve_kwargs

from .aliases import Function, Params
from .hijax import around_hijax_rules, is_hijax
from .jit import is_array_library


@lu.transformation2
def _around_rule(rule: Function, run: Function, *args: Any) -> Any:
    return run(functools.partial(rule, *args))


def around_rules(params: Params, run: Function) -> Params:
    """The parameters of a custom function's primitive, with each call of a derivative rule made as `run(call)`."""
    if is_hijax(params):
        return around_hijax_rules(params, lambda rule: lambda *args: run(functools.partial(rule, *args)))
    fun, *rules = params["subfuns"]
    return params | {"subfuns": (fun, *(_around_rule(rule, run) for rule in rules))}


def is_classic_custom_jvp(params: Params) -> bool:
    return "subfuns" in params and "out_trees" not in params


def remat_rules(custom: Any) -> tuple[Any, ...]:
    """What `defremat` has defined: three rules, and an option."""
    return getattr(custom, "remat_rules", None) or ()


def backward_rule_with_inputs(custom: Any, rule: Function) -> Function:
    """From a backward rule for `f(*args)`, one for `f(inputs, args)` that gives `inputs` no cotangent."""

    def as_tuple(cotangents: Any) -> Any:
        return None, tuple(cotangents) if isinstance(cotangents, list) else cotangents

    def with_inputs(residuals: Any, cotangent: Any, *accumulators: Any) -> Any:
        if accumulators:  # `defvjp_with_accums`
            return rule(residuals, cotangent, *accumulators[1])
        results = rule(residuals, cotangent)
        return (as_tuple(results[0]), *results[1:]) if getattr(custom, "with_logs", False) else as_tuple(results)

    return with_inputs


def around_gradient_rule(fwd: Any, wrap: Callable[[Any], Any]) -> Any:
    """If `fwd` is the forward rule of a `jax.custom_gradient`, a copy that applies `wrap` to the user's rule."""
    code = getattr(fwd, "__code__", None)
    if code is None or code.co_qualname != "custom_gradient.<locals>.fwd":
        return fwd
    cells = dict(zip(code.co_freevars, fwd.__closure__, strict=True))
    fun = cells["fun"].cell_contents

    def with_wrapped_rule(*args: Any, **kwargs: Any) -> Any:
        result, rule = fun(*args, **kwargs)
        return result, wrap(rule)

    cells["fun"] = types.CellType(with_wrapped_rule)
    return types.FunctionType(code, fwd.__globals__, closure=tuple(cells.values()))


def is_array_library_rule(custom: Any) -> bool:
    """Whether a custom function is JAX's own, such as `relu`, and not a user's that borrows its name."""
    code = getattr(custom.fun, "__code__", None) or getattr(getattr(custom.fun, "_fun", None), "__code__", None)
    rule = getattr(getattr(custom, "jvp", None) or getattr(custom, "bwd", None), "__code__", None)
    codes = [code, rule]
    return is_array_library(custom.fun) and all(c and c.co_filename.startswith(jax.__path__[0] + os.sep) for c in codes)
