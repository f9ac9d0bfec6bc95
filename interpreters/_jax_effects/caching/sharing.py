"""Lets functions without effects, `jax.numpy` above all, share their traces and executables between contexts.

The context is part of every cache key in JAX. Without this, each state, scope and handler would compile `+` again.
"""

import functools
import weakref
from typing import Any, TypeVar

import jax

from _jax_effects import compat
from _jax_effects.compat import Function
from _jax_effects.core import context, traces
from _jax_effects.core.requests import current_handler

T = TypeVar("T")

_needs_context: weakref.WeakSet[Any] = weakref.WeakSet()


def context_free(fun: T) -> T:
    """Marks a function without effects, so that `jax.jit` shares its trace between all scopes and states."""
    vars(fun)["context_free"] = True
    return fun


def is_marked(fun: Any) -> bool:
    return getattr(fun, "context_free", None) is True


def _is_context_free(fun: Any) -> bool:
    return (compat.is_array_library(fun) or is_marked(fun)) and fun not in _needs_context


def trace_jit(trace: Function, fun: Any, *args: Any) -> Any:
    """Calls JAX's `trace` with no context if `fun` can do without. None if it cannot."""
    if compat.is_eager_primitive(fun):
        return context.ROOT.run(trace, fun, *args)
    if _is_context_free(fun):
        try:
            return context.NO_CONTEXT.run(trace, fun, *args)
        except context.NeedsContext:
            _needs_context.add(fun)
    return None


def needs_no_context(fun: Any) -> bool:
    """Whether `fun`, which has just been traced, did without the context."""
    return context.local.context is not context.NO_CONTEXT and (compat.is_eager_primitive(fun) or _is_context_free(fun))


def without_context(run: Function, *args: Any) -> Any:
    """Calls `run` as plain JAX would, with no context and no handler."""
    return current_handler.run(None, context.ROOT.run, run, *args)


@functools.lru_cache(maxsize=256)
def traced_once(call: Function, custom: Any) -> Function:
    """A jitted form of one of JAX's own custom functions, such as `relu`.

    JAX traces such a function and its rule anew at each call, which takes longer than the rest of a layer.
    """
    return jax.jit(context_free(traces.wraps(custom)(lambda *args: call(custom, *args))), inline=True)
