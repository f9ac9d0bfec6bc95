"""The table of everything that the library wraps. No wrapper changes the jaxpr of a program without effects."""

import functools
import os
from typing import Any

import jax
from jax.experimental import io_callback
from jax.experimental.custom_partitioning import custom_partitioning

from _jax_effects import compat
from _jax_effects.caching import operations_used, staleness, stand_ins
from _jax_effects.compat import Function, unsupported_jax
from _jax_effects.constructs import callbacks, closure_conversion, equinox_loops
from _jax_effects.constructs.custom.derivatives import call_custom_derivative
from _jax_effects.constructs.custom.vmap import call_custom_vmap
from _jax_effects.core import partial_eval
from _jax_effects.core.partial_eval import Purpose

from . import binding, compilation, transformations
from .wrapping import Wrapper, when_imported, wrap_attribute, wrap_in_place

_RUNS_PROGRAM = functools.partial(partial_eval.purpose.run, Purpose.RUN)


def _attributes() -> list[tuple[Any, Any, Function]]:
    derivative = functools.partial(binding.custom_function, call_custom_derivative)
    return [
        (*compat.BIND, binding.primitive),
        (*compat.BIND_SHARD_MAP, binding.shard_map),
        (*compat.BIND_CUSTOM_JVP, binding.custom_primitive),
        (*compat.BIND_CUSTOM_VJP, binding.custom_primitive),
        *((*target, binding.call_primitive) for target in compat.BIND_CALLS),
        (jax.custom_jvp, "__call__", derivative),
        (jax.custom_vjp, "__call__", derivative),
        (jax.custom_batching.custom_vmap, "__call__", functools.partial(binding.custom_function, call_custom_vmap)),
        (*compat.CALL_HIJAX, callbacks.call_hijax),
        (custom_partitioning, "__call__", callbacks.call_custom_partitioning),
        (*compat.TRACE_JIT, compilation.trace_jit),
        (*compat.RUN_JIT, compilation.run_jit),
        *((*target, compilation.trace_body) for target in compat.TRACE_BODIES),
        (*compat.LOWER, staleness.lower),
        (*compat.COMPILE, staleness.compile),
        (*compat.COMPILE_PRIMITIVE, compilation.compile_primitive),
        (*compat.INTERNAL_VMAP, transformations.vmap),
        *((*target, transformations.batch_hijax_rule) for target in compat.BATCH_HIJAX_RULE),
        (*compat.PARTIAL_EVAL, transformations.flax_trial),
        (*compat.NEW_PARTIAL_EVAL, partial_eval.new_trace),
        (*compat.LINEARIZE_FROM_JVP, _RUNS_PROGRAM),
        *((*target, functools.partial(partial_eval.purpose.run, Purpose.HOIST)) for target in compat.LOSSY_HOISTING),
        (*compat.LINEARIZE, transformations.linearize),
        (*compat.TRANSPOSE_RULE, callbacks.transpose_rule),
        (*compat.BACKWARD_PASS, transformations.backward_pass),
        *((compat.batching_rules, primitive, transformations.batch_masking) for primitive in compat.MASKING_BATCHERS),
    ]


def _public_functions() -> list[tuple[Function, Wrapper]]:
    return [
        (compat.eval_context, transformations.eval_context),
        (compat.linear_transpose, _RUNS_PROGRAM),
        (compat.trace_without_running, compilation.trace_without_running),
        *((getter, compilation.missing_attribute) for getter in compat.slow_getters),
        (jax.make_jaxpr, closure_conversion.make_jaxpr),
        (jax.closure_convert, closure_conversion.closure_convert),
        (jax.custom_derivatives.linear_call, callbacks.linear_call),
        (jax.lax.custom_root, closure_conversion.custom_root),
        *((function, callbacks.callback) for function in (jax.pure_callback, io_callback, jax.debug.callback)),
    ]


def install() -> None:
    compat.hide_from_tracebacks(os.path.dirname(__file__))
    patches = _attributes()
    missing = [name for owner, name, _ in patches if name not in (owner if isinstance(owner, dict) else vars(owner))]
    if missing:
        raise unsupported_jax(f"it has no {', '.join(map(str, missing))}")
    for patch in patches:
        wrap_attribute(*patch)
    compat.on_eviction(stand_ins.forget)
    compat.on_eviction(operations_used.forget)
    for function, wrapper in _public_functions():
        wrap_in_place(function, wrapper)
    when_imported({"equinox": _install_in_equinox, "lineax": _install_in_lineax})


def uninstall() -> None:
    """Removes the wrappers from JAX."""
    for owner, name, _ in _attributes():
        wrap_attribute(owner, name, None)
    for function, _ in _public_functions():
        wrap_in_place(function, None)


def _install_in_equinox(equinox: Any) -> None:
    wrap_in_place(equinox.filter_closure_convert, closure_conversion.equinox_closure_convert)
    wrap_in_place(equinox.internal.while_loop, equinox_loops.while_loop)
    wrap_in_place(equinox.internal.scan, equinox_loops.scan)


def _install_in_lineax(lineax: Any) -> None:
    for operator in lineax.FunctionLinearOperator, lineax.JacobianLinearOperator:
        wrap_in_place(operator.__init__, closure_conversion.lineax_operator)
