"""The insides of `custom_jvp`, `custom_vjp`, `custom_gradient` and `hijax` primitives."""

import functools
import os
import types
from collections.abc import Callable
from typing import Any

import jax
from jax._src import linear_util as lu
from jax._src.api_util import resolve_kwargs as resolve_kwargs

from .aliases import Function, Params
from .jit import is_array_library


@lu.transformation2
def _around_rule(rule: Function, run: Function, *args: Any) -> Any:
    return run(functools.partial(rule, *args))


def around_rules(params: Params, run: Function) -> Params:
    """The parameters of a custom function's primitive, with each call of a derivative rule made as `run(call)`."""
    fun, *rules = params["subfuns"]
    return params | {"subfuns": (fun, *(_around_rule(rule, run) for rule in rules))}


def is_custom_vjp(params: Params) -> bool:
    return "out_trees" in params


def is_plain_custom_function(custom: Any) -> bool:
    """False for the kinds of `custom_vjp` that JAX 0.12 adds, whose rules have other signatures."""
    return not any(getattr(custom, name, None) for name in ("with_logs", "with_accums", "remat_rules"))


def hides_its_rules(custom: Any) -> bool:
    """Whether a custom function becomes a `hijax` primitive, whose rules we cannot guard as it is batched."""
    return getattr(custom, "generic_batching", False)


#: The methods through which JAX runs a `hijax` primitive.
HIJAX_RULES = (
    *("expand", "staging", "batch", "batch_dim_rule", "dce", "remat"),
    *("jvp", "lin", "linearized", "transpose", "vjp_fwd", "vjp_bwd"),
)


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
