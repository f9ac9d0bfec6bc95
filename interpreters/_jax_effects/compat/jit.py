"""The insides of `jax.jit`, and its caches."""

from collections.abc import Sequence
from typing import Any

import jax
from jax._src import (
    named_sharding,
    pjit,
)

from .aliases import Function, Jaxpr
from .patch_points import TRACE_BODY, TRACE_CHECKPOINT

UNSPECIFIED = named_sharding.UNSPECIFIED
jit_p: Any = pjit.jit_p
_ARRAY_MODULES = tuple(
    f"jax._src.{name}"
    for name in ("numpy", "nn", "random", "prng", "image", "lax", "scipy.special", "scipy.linalg", "scipy.stats")
)


def jaxpr_of(traced: Any) -> Jaxpr:
    """The body in the parameters that `TRACE_JIT` gives and `RUN_JIT` takes."""
    return traced.params["jaxpr"]


def closed_over(traced: Any) -> list[Any]:
    """The tracers that a `jax.stages.Traced` takes before its arguments."""
    return list(traced._consts)


def bind_jit(traced: Any, args: Sequence[Any]) -> Sequence[Any]:
    return jit_p.bind(*args, **traced.params)


def jit_result(traced: Any, args: Sequence[Any], outs: Sequence[Any]) -> tuple[Any, ...]:
    """What `RUN_JIT` returns, for a call that must stay off the C++ fast path."""
    tree = traced.out_tree
    return jax.tree.unflatten(tree, outs), outs, tree, args, jaxpr_of(traced), None, None, []


def resolved_argument_options(jitted: Any) -> dict[str, Any]:
    """A jitted function's static and donated arguments, each both by position and by name."""
    names = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")
    return {name: getattr(jitted._jit_info, name) for name in names}


def function_of(jitted: Any) -> Function:
    return jitted._fun


def evict_traces(functions: Sequence[Any]) -> None:
    """Makes JAX trace these again. Other functions lose only their fast path, for one call."""
    for owner, name in TRACE_BODY, TRACE_CHECKPOINT:
        for fun in functions:
            getattr(owner, name).evict_weakref(fun)
    pjit._infer_params_cached.cache_clear()
    reset_fast_path()


def reset_fast_path() -> None:
    """Empties the C++ caches, so that the next call of each jitted function goes through Python."""
    pjit._cpp_pjit_cache_fun_only.clear()
    pjit._cpp_pjit_cache_explicit_attributes.clear()


def redirect_calls(compiled: Any, call: Function) -> None:
    compiled._call = call


def is_eager_primitive(fun: Any) -> bool:
    return getattr(fun, "_apply_primitive", False)


def is_array_library(fun: Any) -> bool:
    """Whether `fun` belongs to the parts of JAX that compute on arrays, as opposed to transforming functions."""
    module = getattr(fun, "__module__", None) or ""
    return module.startswith(_ARRAY_MODULES) and ".control_flow" not in module
