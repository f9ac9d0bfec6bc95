"""Wrappers around JAX's transformations, which tell the library what a trace alone does not."""

from collections.abc import Iterator
from typing import Any

from _jax_effects import compat
from _jax_effects.caching import operations_used
from _jax_effects.compat import Function
from _jax_effects.constructs.custom import backward, limits
from _jax_effects.core import context, traces
from _jax_effects.core.guards import beneath_transformations
from _jax_effects.core.lanes import JACOBIAN_AXIS
from _jax_effects.core.requests import current_handler


def vmap(original: Function, /, fun: Function, *args: Any, **kwargs: Any) -> Any:
    """Names the `vmap` inside `jacfwd`. Its lanes are the tangents of one run, and must not each have effects."""
    if current_handler.value is not None and compat.is_jacfwd_pushforward(fun):
        kwargs["axis_name"] = JACOBIAN_AXIS
    return original(fun, *args, **kwargs)


def batch_masking(original: Function, /, axis_data: Any, args: Any, dims: Any, **params: Any) -> Any:
    """Flags the bodies of a `cond` or `while_loop` that all lanes will run, although only some should."""
    current = context.local.context
    deciding = compat.deciding_operands(params, dims)
    if current is context.NO_CONTEXT or all(dim is None for dim in deciding) or axis_data.name == JACOBIAN_AXIS:
        return original(axis_data, args, dims, **params)
    return current.within(limits.MASKED).run(original, axis_data, args, dims, **params)


def batch_hijax_rule(original: Function, /, axis_data: Any, rule: Function, *args: Any, **kwargs: Any) -> Any:
    """JAX maps a rule with a new `vmap`, which has to inherit the tags by which a throw finds its lanes."""

    def tagged(*args: Any) -> Any:
        for tag in compat.tags_of(axis_data):
            compat.tag_lanes(compat.current_trace(), tag)
        return rule(*args)

    return original(axis_data, tagged if compat.tags_of(axis_data) else rule, *args, **kwargs)


def eval_context(original: Function) -> Iterator[None]:
    """It steps outside the transformations around it, so an effect in it would skip their loops and lanes."""
    handler, trace = current_handler.value, compat.current_trace()
    if traces.is_staging():
        operations_used.note_any()  # jitted calls in it take JAX's fast path, which leaves no record
    try:
        if handler is not None and trace is not compat.eval_trace:
            guard = beneath_transformations("eval_context", trace)
            guard.outer, current_handler.value = handler, guard
        yield from original()
    finally:
        current_handler.value = handler


def flax_trial(original: Function, /, fun: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Older versions of Flax make their trial trace by partial evaluation, under which no initializer could read a
    slot.
    """
    trial = current_handler.value and compat.flax_trial_by_staging(fun, inputs)
    return trial or original(fun, inputs, *args, **kwargs)


def linearize(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    backward.note_linearized(compat.linearized_jaxpr(result))
    return result


def backward_pass(original: Function, /, jaxpr: Any, *args: Any, **kwargs: Any) -> Any:
    return backward.backward_pass(jaxpr, lambda: original(jaxpr, *args, **kwargs))
