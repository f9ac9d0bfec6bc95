"""Wrappers around tracing and running jitted functions, which decide what JAX's caches may reuse."""

from typing import Any

import jax
import jax.numpy as jnp

from _jax_effects import compat
from _jax_effects.caching import operations_used, sharing, staleness, stand_ins
from _jax_effects.caching.clauses import without_clauses
from _jax_effects.caching.staleness import being_traced
from _jax_effects.compat import Function
from _jax_effects.core import context
from _jax_effects.core.requests import current_handler


def trace_jit(original: Function, /, fun: Any, *args: Any) -> Any:
    current, cached_as = context.local.context, fun
    is_plain = current is context.ROOT or current is context.NO_CONTEXT
    may_share = not is_plain or (current is context.ROOT and sharing.is_marked(fun))
    if not (may_share and (traced := sharing.trace_jit(original, fun, *args))):
        cached_as = fun if is_plain else stand_ins.stand_in(fun)
        with operations_used.Recording() as recording:
            traced = original(cached_as, *args)
            recording.jaxpr = compat.jaxpr_of(traced[0])
    staleness.note_jit(cached_as, compat.jaxpr_of(traced[0]))
    return traced


def trace_without_running(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    traced = original(*args, **kwargs)
    for item in context.items():
        item.see_trace(traced.jaxpr)
    return traced


def trace_body(original: Function, /, fun: Any, *args: Any, **kwargs: Any) -> Any:
    cached_as, enclosing = stand_ins.stand_in(fun), being_traced.value
    shared = operations_used.SharedTrace(stand_ins.behind(fun), original, *args, **kwargs)
    try:  # not `being_traced.run`: JAX records the whole stack for each equation, so every frame costs time
        being_traced.value = *enclosing, cached_as
        with operations_used.Recording() as recording:
            traced = shared.find() or original(cached_as, *args, **kwargs)
            recording.jaxpr = traced[0]
    finally:
        being_traced.value = enclosing
    staleness.note_body(cached_as)
    shared.offer(traced, staleness.readings_of(cached_as))
    return traced


def run_jit(original: Function, /, traced: Any, leaves: Any, fun: Any, args: Any, kwargs: Any) -> Any:
    """Binds a jitted function that has effects. At the top level, JAX would compile it without binding it."""
    jaxpr = compat.jaxpr_of(traced)
    is_plain = context.local.context is context.ROOT and current_handler.value is None
    if not is_plain and sharing.needs_no_context(fun):
        return sharing.without_context(original, traced, leaves, fun, args, kwargs)
    # JAX finds the source of a NaN by running the function's Python again. Otherwise none is left to run at the top
    # level, so what is compiled there can serve any handlers.
    is_top_level = not is_plain and compat.is_top_level()
    only_compiles = is_top_level and not compat.checks_special_values()
    if is_plain or compat.EFFECT not in jaxpr.effects:
        if only_compiles:
            result = sharing.without_context(original, traced, leaves, fun, args, kwargs)
        else:
            result = original(traced, leaves, fun, args, kwargs)
        if (is_plain or stand_ins.has_lasted(jaxpr)) and not staleness.is_stale(jaxpr):
            return result
        return compat.jit_result(traced, leaves, result[1])
    if only_compiles:
        outs = without_clauses().run(compat.bind_jit, traced, leaves)
    elif is_top_level:  # the pure body would have no Python to run again
        outs = list(map(jnp.asarray, jax.tree.leaves(fun(*args, **kwargs))))
    else:
        outs = compat.bind_jit(traced, leaves)
    return compat.jit_result(traced, leaves, outs)


def clear_cache(original: Function, jitted: Any) -> None:
    stand_ins.forget(compat.function_of(jitted))
    operations_used.forget(compat.function_of(jitted))
    original(jitted)


def compile_primitive(original: Function, primitive: Any, /, **params: Any) -> Any:
    """Shares the executable of an eager operation between all contexts."""
    if context.local.context is context.ROOT:
        return original(primitive, **params)
    return context.ROOT.run(original, primitive, **params)


def missing_attribute(original: Function, tracer: Any) -> Any:
    """Fails at once. Flax NNX asks at each write to a variable, which would make tracing a module quadratic."""
    if context.local.context is context.ROOT:
        return original(tracer)
    raise AttributeError
