"""Wrappers for the functions that trace Python to find its closure. Each makes the slots that are read part of it."""

import functools
import inspect
from typing import Any

import jax

from _jax_effects import compat
from _jax_effects.caching import operations_used
from _jax_effects.compat import Function
from _jax_effects.core import context, traces
from _jax_effects.core.requests import current_handler
from _jax_effects.discharge.capture import close_over_reads
from _jax_effects.discharge.equations import refuse_mutations
from _jax_effects.discharge.hoisting import hoist


def _capturing(fun: Function) -> Function:
    """One of the functions of `custom_root`, with its reads made at the call. Its last argument is the data."""
    call_trace = compat.current_trace()

    @traces.wraps(fun)
    def closed(*args: Any) -> Any:
        jaxpr, out_tree = traces.trace_call(functools.partial(fun, *args[:-1]), args[-1:])
        refuse_mutations("custom_root", [jaxpr])
        with compat.under_trace(call_trace):
            hoist(jaxpr, [None] * len(jaxpr.in_avals))
            jaxpr = close_over_reads(jaxpr, guard=False)
        return jax.tree.unflatten(out_tree, compat.evaluate(jaxpr, *jax.tree.leaves(args[-1])))

    return closed


def make_jaxpr(original: Function, /, *args: Any, **kwargs: Any) -> Function:
    trace = original(*args, **kwargs)

    @functools.wraps(trace)
    def traced(*args: Any, **kwargs: Any) -> Any:
        result = trace(*args, **kwargs)
        jaxpr, *shapes = result if isinstance(result, tuple) else (result,)
        if current_handler.value is None or compat.EFFECT not in jaxpr.effects:
            return result
        jaxpr = close_over_reads(jaxpr)
        return (jaxpr, *shapes) if shapes else jaxpr

    return traced


def closure_convert(original: Function, /, fun: Function, *example_args: Any) -> Any:
    operations_used.note_any()  # it has a cache of its own
    converted, consts = original(fun, *example_args)
    if current_handler.value is None:
        return converted, consts
    jaxpr, out_tree = traces.trace_call(lambda *args: converted(*args, *consts), example_args)
    hoist(jaxpr, [None] * len(jaxpr.in_avals), strict=False)
    closed = close_over_reads(jaxpr)
    if closed is jaxpr:
        return converted, consts

    # A new function, as a new closure would be: JAX caches the conversion, and with it the values closed over.
    @traces.wraps(fun)
    def closure(*args: Any) -> Any:
        return jax.tree.unflatten(out_tree, compat.evaluate(closed, *jax.tree.leaves(args)))

    return original(closure, *example_args)


def custom_root(
    original: Function, /, f: Any, initial_guess: Any, solve: Any, tangent_solve: Any, *args: Any, **kwargs: Any
) -> Any:
    if current_handler.value is not None:
        f, solve, tangent_solve = (_capturing(fun) for fun in (f, solve, tangent_solve))
    return original(f, initial_guess, solve, tangent_solve, *args, **kwargs)


def _may_use_context() -> bool:
    return current_handler.value is not None or any(item.replaces for item in context.items())


def _uses_context(converted: Any) -> bool:
    """Whether Python that has been closure-converted could mean something else when it is run later."""
    return any(item.replaces for item in context.items()) or compat.EFFECT in converted.jaxpr.effects


def equinox_closure_convert(original: Function, /, fn: Any, *args: Any, **kwargs: Any) -> Any:
    """Equinox does not trace a function without a closure. Lineax would give its slots a gradient of zero."""
    operations_used.note_any()
    if _may_use_context() and inspect.isfunction(fn) and fn.__closure__ is None:
        converted = original(lambda *args, **kwargs: fn(*args, **kwargs), *args, **kwargs)
        if _uses_context(converted):
            return converted
    return original(fn, *args, **kwargs)


def lineax_operator(original: Function, /, *args: Any, **kwargs: Any) -> None:
    """`closure_convert=False` says that a function has no closure. Its slots must become arguments all the same."""
    call = inspect.signature(original).bind(*args, **kwargs)
    operations_used.note_any()
    if _may_use_context() and not call.arguments.get("closure_convert", True):
        original(**call.arguments | {"closure_convert": True})
        converted = call.arguments["self"].fn
        if hasattr(converted, "jaxpr") and _uses_context(converted):
            return
    original(*args, **kwargs)
