"""The table of hooks: everything that the library wraps. None changes the jaxpr of a program without effects."""

import contextlib
import functools
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import io_callback
from jax.experimental.custom_partitioning import custom_partitioning

from _jax_effects import compat
from _jax_effects.caching import staleness
from _jax_effects.compat import Function, unsupported_jax
from _jax_effects.constructs import callbacks, closure_conversion, equinox_loops
from _jax_effects.constructs.custom.derivatives import call_custom_derivative
from _jax_effects.constructs.custom.vmap import call_custom_vmap
from _jax_effects.core import partial_eval
from _jax_effects.core.partial_eval import Purpose

from . import binding, compilation, transformations
from .wrapping import when_imported, wrap

_RUNS_PROGRAM = functools.partial(partial_eval.purpose.run, Purpose.RUN)
_CUSTOM_DERIVATIVE = functools.partial(binding.custom_function, call_custom_derivative)

#: By name: what is wrapped, and its wrapper. A target is an (owner, attribute) pair, a function to change in place,
#: or None if this version of JAX needs no such hook. The self-check has a program of the same name for each.
HOOKS: dict[str, tuple[Any, Function]] = {
    "bind": (compat.BIND, binding.primitive),
    "bind of shard_map": (compat.BIND_SHARD_MAP, binding.shard_map),
    "bind of custom_jvp": (compat.BIND_CUSTOM_JVP, binding.custom_primitive),
    "bind of custom_vjp": (compat.BIND_CUSTOM_VJP, binding.custom_primitive),
    "bind of calls": (compat.BIND_CALLS, binding.call_primitive),
    "custom_jvp": ((jax.custom_jvp, "__call__"), _CUSTOM_DERIVATIVE),
    "custom_vjp": ((jax.custom_vjp, "__call__"), _CUSTOM_DERIVATIVE),
    "custom_vmap": (
        (jax.custom_batching.custom_vmap, "__call__"),
        functools.partial(binding.custom_function, call_custom_vmap),
    ),
    "hijax": (compat.CALL_HIJAX, callbacks.call_hijax),
    "custom_partitioning": ((custom_partitioning, "__call__"), callbacks.call_custom_partitioning),
    "linear_call": (jax.custom_derivatives.linear_call, callbacks.linear_call),
    "pure_callback": (jax.pure_callback, callbacks.callback),
    "io_callback": (io_callback, callbacks.callback),
    "debug.callback": (jax.debug.callback, callbacks.callback),
    "transpose rules": (compat.TRANSPOSE_RULE, callbacks.transpose_rule),
    "tracing of jit": (compat.TRACE_JIT, compilation.trace_jit),
    "running of jit": (compat.RUN_JIT, compilation.run_jit),
    "tracing of bodies": (compat.TRACE_BODY, compilation.trace_body),
    "tracing of checkpoint": (compat.TRACE_CHECKPOINT, compilation.trace_body),
    "tracing without running": (compat.trace_without_running, compilation.trace_without_running),
    "clear_cache": (compat.clear_cache, compilation.clear_cache),
    "lower": (compat.LOWER, staleness.lower),
    "compile": (compat.COMPILE, staleness.compile),
    "the vmap of jacfwd": (compat.INTERNAL_VMAP, transformations.vmap),
    "batching of cond": (compat.BATCH_COND, transformations.batch_masking),
    "batching of while_loop": (compat.BATCH_WHILE, transformations.batch_masking),
    "batching of hijax rules": (compat.BATCH_HIJAX_RULE, transformations.batch_hijax_rule),
    "partial evaluation": (compat.NEW_PARTIAL_EVAL, partial_eval.new_trace),
    "linearize_from_jvp": (compat.LINEARIZE_FROM_JVP, _RUNS_PROGRAM),
    "linear_transpose": (compat.linear_transpose, _RUNS_PROGRAM),
    "hoisting out of a scan": (compat.LOSSY_HOISTING, functools.partial(partial_eval.purpose.run, Purpose.HOIST)),
    "linearize": (compat.LINEARIZE, transformations.linearize),
    "the backward pass": (compat.BACKWARD_PASS, transformations.backward_pass),
    "eval_context": (compat.eval_context, transformations.eval_context),
    "make_jaxpr": (jax.make_jaxpr, closure_conversion.make_jaxpr),
    "closure_convert": (jax.closure_convert, closure_conversion.closure_convert),
    "custom_root": (jax.lax.custom_root, closure_conversion.custom_root),
}
#: Without one of these, a program is slower or fails. It is never wrong.
_CONVENIENCES: Sequence[tuple[Any, Function]] = (
    (compat.COMPILE_PRIMITIVE, compilation.compile_primitive),
    (compat.slow_getter, compilation.missing_attribute),
    (compat.PARTIAL_EVAL, transformations.flax_trial),
)
#: For other libraries, by name: the path of a function, and its wrapper.
LIBRARY_HOOKS: dict[str, dict[str, tuple[str, Function]]] = {
    "equinox": {
        "filter_closure_convert": ("filter_closure_convert", closure_conversion.equinox_closure_convert),
        "while_loop": ("internal.while_loop", equinox_loops.while_loop),
        "scan": ("internal.scan", equinox_loops.scan),
    },
    "lineax": {
        name: (f"{name}.__init__", closure_conversion.lineax_operator)
        for name in ("FunctionLinearOperator", "JacobianLinearOperator")
    },
}
#: Each is told the name of a library once that has been imported and wrapped.
on_import: list[Callable[[str], None]] = []


def install() -> None:
    compat.hide_from_tracebacks(os.path.dirname(__file__))
    hooks = [*HOOKS.values(), *_CONVENIENCES]
    pairs = [target for target, _ in hooks if isinstance(target, tuple)]
    if missing := [name for owner, name in pairs if name not in (owner if isinstance(owner, dict) else dir(owner))]:
        raise unsupported_jax(f"it has no {', '.join(map(str, missing))}")
    for target, wrapper in hooks:
        wrap(target, wrapper)
    when_imported(dict.fromkeys(LIBRARY_HOOKS, _install_in))


def uninstall() -> None:
    """Removes the hooks from JAX."""
    for target, _ in reversed([*HOOKS.values(), *_CONVENIENCES]):
        wrap(target, None)


def _install_in(library: Any) -> None:
    for path, wrapper in LIBRARY_HOOKS[library.__name__].values():
        # The import must not fail for a version that differs. Its self-check will, if an effect needs the hook.
        with contextlib.suppress(AttributeError, ValueError):
            wrap(operator.attrgetter(path)(library), wrapper)
    for callback in on_import:
        callback(library.__name__)
