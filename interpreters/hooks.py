"""Every place where the library wraps JAX. None of them changes the jaxpr of a program without effects."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import io_callback
from jax.experimental.custom_partitioning import custom_partitioning

from . import (
    backward,
    capture,
    compat,
    context,
    equinox_loops,
    guards,
    lifetimes,
    opaque_calls,
    requests,
    sharing,
    staleness,
    traces,
    unsupported_jax,
)
from .channels import bodies_in, unsupported
from .constructs import bind_with_effects
from .custom import call_custom_derivative
from .custom_vmap import call_custom_vmap
from .dataflow import staged_equation
from .discharge import bind_differentiated
from .lanes import JACOBIAN_AXIS
from .patching import Wrapper, when_imported, wrap_attribute, wrap_in_place
from .sharded import bind_shard_map

Function = Callable[..., Any]


def _hooks() -> list[tuple[Any, Any, Callable[[Function], Function]]]:
    derivative = functools.partial(_call_custom, call_custom_derivative)
    return [
        (*compat.BIND, _bind),
        (*compat.BIND_SHARD_MAP, _bind_shard_map),
        (*compat.BIND_CUSTOM_JVP, _bind_custom),
        (*compat.BIND_CUSTOM_VJP, _bind_custom),
        *((*target, _bind_call) for target in compat.BIND_CALLS),
        (jax.custom_jvp, "__call__", derivative),
        (jax.custom_vjp, "__call__", derivative),
        (jax.custom_batching.custom_vmap, "__call__", functools.partial(_call_custom, call_custom_vmap)),
        (*compat.CALL_HIJAX, opaque_calls.call_hijax),
        (custom_partitioning, "__call__", opaque_calls.call_custom_partitioning),
        (*compat.TRACE_JIT, _trace_jit),
        (*compat.RUN_JIT, _run_jit),
        *((*target, _trace_body) for target in compat.TRACE_BODIES),
        (*compat.LOWER, staleness.lower),
        (*compat.COMPILE, staleness.compile),
        (*compat.COMPILE_PRIMITIVE, _compile_primitive),
        (*compat.INTERNAL_VMAP, _vmap),
        (*compat.PARTIAL_EVAL, _partial_eval),
        (*compat.LINEARIZE, _linearize),
        (*compat.TRANSPOSE_RULE, opaque_calls.transpose_rule),
        (*compat.BACKWARD_PASS, _backward_pass),
        *((compat.batching_rules, primitive, _batch_masking) for primitive in compat.MASKING_BATCHERS),
    ]


def _public_functions() -> list[tuple[Function, Wrapper]]:
    return [
        (compat.eval_context, _eval_context),
        (jax.make_jaxpr, capture.make_jaxpr),
        (jax.custom_derivatives.linear_call, opaque_calls.linear_call),
        (jax.lax.custom_root, capture.custom_root),
        *((function, opaque_calls.callback) for function in (jax.pure_callback, io_callback, jax.debug.callback)),
    ]


def install() -> None:
    hooks = _hooks()
    missing = [name for owner, name, _ in hooks if name not in (owner if isinstance(owner, dict) else vars(owner))]
    if missing:
        raise unsupported_jax(f"it has no {', '.join(map(str, missing))}")
    for hook in hooks:
        wrap_attribute(*hook)
    for function, wrapper in _public_functions():
        wrap_in_place(function, wrapper)
    when_imported({"equinox": _install_in_equinox, "lineax": _install_in_lineax})


def uninstall() -> None:
    """Removes the hooks in JAX."""
    for owner, name, _ in _hooks():
        wrap_attribute(owner, name, None)
    for function, _ in _public_functions():
        wrap_in_place(function, None)


def _install_in_equinox(equinox: Any) -> None:
    wrap_in_place(equinox.filter_closure_convert, capture.equinox_closure_convert)
    wrap_in_place(equinox.internal.while_loop, equinox_loops.while_loop)
    wrap_in_place(equinox.internal.scan, equinox_loops.scan)


def _install_in_lineax(lineax: Any) -> None:
    for operator in lineax.FunctionLinearOperator, lineax.JacobianLinearOperator:
        wrap_in_place(operator.__init__, capture.lineax_operator)


def _bind(original: Function) -> Function:
    def bind(primitive: Any, trace: Any, args: Any, avals: Any, params: dict[str, Any], /) -> Any:
        if requests.local.handler is None:
            return original(primitive, trace, args, avals, params)
        if not (bodies := bodies_in(params)):
            if not compat.is_foreign(primitive):
                return original(primitive, trace, args, avals, params)
            if compat.EFFECT in compat.declared_effects(params):
                raise unsupported(primitive.name, None)
            return guards.Opaque(primitive.name, trace).run(original, primitive, trace, args, avals, params)
        with compat.under_trace(trace):
            if any(compat.EFFECT in body.effects for body in bodies):
                return bind_with_effects(primitive, args, params)
            if traces.differentiating(trace):
                call = functools.partial(_in_bind, original, primitive, trace, args, avals, params)
                if compat.is_recomputation(params):
                    return guards.NoMutations(guards.RECOMPUTED).run(call)
                return bind_differentiated(call, args)
        return original(primitive, trace, args, avals, params)

    return bind


def _in_bind(original: Function, *args: Any) -> Any:
    with compat.under_trace(compat.TRACE_DURING_BIND):
        return original(*args)


def _bind_shard_map(original: Function) -> Function:
    def bind(primitive: Any, trace: Any, args: Any, avals: Any, params: dict[str, Any], /) -> Any:
        if requests.local.handler is None and params["check_vma"]:
            return original(primitive, trace, args, avals, params)

        def jax_bind(args: Any, params: dict[str, Any]) -> Any:
            trace = compat.current_trace()
            call = functools.partial(_in_bind, original, primitive, trace, args, list(map(jax.typeof, args)), params)
            is_watched = requests.local.handler is not None and traces.differentiating(trace)
            return bind_differentiated(call, args) if is_watched else call()

        with compat.under_trace(trace):
            return bind_shard_map(jax_bind, args, params)

    return bind


def _bind_custom(original: Function) -> Function:
    def bind(primitive: Any, trace: Any, args: Any, avals: Any, params: dict[str, Any], /) -> Any:
        if any(isinstance(layer, guards.Masked) for layer in context.layers()):
            fun, *derivative_rules = params["subfuns"]
            params = params | {"subfuns": (fun, *guards.mask_rules(derivative_rules))}
        if requests.local.handler is not None and "out_trees" not in params and compat.drops_jvp_rule(trace, args):
            with compat.under_trace(trace):
                eqn, operands = staged_equation(lambda *args: primitive.bind(*args, **params), args)
            avals = [var.aval for var in eqn.outvars]
            return compat.stage_unknown(trace, primitive, operands, avals, eqn.params, eqn.effects)
        return original(primitive, trace, args, avals, params)

    return bind


def _bind_call(original: Function) -> Function:
    def bind(primitive: Any, *args: Any) -> Any:
        reason = f"the body of '{primitive.name}', where it has no exact meaning. Use jax.jit."
        return guards.NoMutations(reason).run(original, primitive, *args)

    return bind


def _call_custom(call: Function, original: Function) -> Function:
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if sharing.is_marked(self):
            return original(self, *args, **kwargs)
        if not compat.is_array_library_rule(self):
            return call(original, self, args, kwargs)
        is_traced = requests.local.handler is not None and all(isinstance(arg, compat.Tracer) for arg in args)
        if is_traced and not (kwargs or self.nondiff_argnums):
            return sharing.traced_once(original, self)(*args)
        return original(self, *args, **kwargs)

    return __call__


def _trace_jit(original: Function) -> Function:
    def trace(fun: Any, *args: Any) -> Any:
        current, cached_as = context.local.context, fun
        if current is context.ROOT or current is None:
            traced = original(fun, *args)
        elif not (traced := sharing.trace_jit(original, fun, *args)):
            cached_as = lifetimes.stand_in(fun)
            traced = original(cached_as, *args)
            for layer in current.layers:
                layer.notice(compat.jaxpr_of(traced[0]))
        staleness.note_jit(cached_as, compat.jaxpr_of(traced[0]))
        return traced

    return trace


def _trace_body(original: Function) -> Function:
    def trace(fun: Any, *args: Any, **kwargs: Any) -> Any:
        cached_as = lifetimes.stand_in(fun)
        return staleness.while_tracing(cached_as, original, cached_as, *args, **kwargs)

    compat.on_eviction(trace, original, lifetimes.forget)
    return trace


def _run_jit(original: Function) -> Function:
    """At the top level, JAX would compile a jitted function without binding it."""

    def run(traced: Any, leaves: Any, fun: Any, args: Any, kwargs: Any) -> Any:
        jaxpr = compat.jaxpr_of(traced)
        is_plain = context.local.context is context.ROOT and requests.local.handler is None
        if is_plain or compat.EFFECT not in jaxpr.effects:
            if not is_plain and sharing.needs_no_context(fun):
                return sharing.without_context(original, traced, leaves, fun, args, kwargs)
            result = original(traced, leaves, fun, args, kwargs)
            if (is_plain or lifetimes.has_lasted(jaxpr)) and not staleness.is_stale(jaxpr):
                return result
            return compat.jit_result(traced, leaves, result[1])
        if compat.checks_special_values() and compat.is_top_level():
            # JAX finds the source of a NaN by running the Python again, and the pure body would have none.
            return compat.jit_result(traced, leaves, list(map(jnp.asarray, jax.tree.leaves(fun(*args, **kwargs)))))
        return compat.jit_result(traced, leaves, compat.bind_jit(traced, leaves))

    return run


def _compile_primitive(original: Function) -> Function:
    def compiled(primitive: Any, /, **params: Any) -> Any:
        if context.local.context is context.ROOT:
            return original(primitive, **params)
        return context.ROOT.run(original, primitive, **params)

    return compiled


def _vmap(original: Function) -> Function:
    def vmap(*args: Any, **kwargs: Any) -> Any:
        if requests.local.handler is not None and compat.is_jacfwd_frame(sys._getframe(1)):
            kwargs["axis_name"] = JACOBIAN_AXIS
        return original(*args, **kwargs)

    return vmap


def _batch_masking(original: Function) -> Function:
    def batch(axis_data: Any, args: Any, dims: Any, **params: Any) -> Any:
        current = context.local.context
        deciding = dims[:1] if "branches" in params else dims
        if current is None or all(dim is None for dim in deciding) or axis_data.name == JACOBIAN_AXIS:
            return original(axis_data, args, dims, **params)
        return current.within(guards.Masked()).run(original, axis_data, args, dims, **params)

    return batch


def _eval_context(original: Function) -> Function:
    """It steps outside the transformations around it, so an effect would skip their loops and lanes."""

    def eval_context() -> Iterator[None]:
        handler, trace = requests.local.handler, compat.current_trace()
        try:
            if handler is not None and trace is not compat.eval_trace:
                guard = guards.Opaque("eval_context", trace)
                guard.outer, requests.local.handler = handler, guard
            yield from original()
        finally:
            requests.local.handler = handler

    return eval_context


def _partial_eval(original: Function) -> Function:
    """Under partial evaluation every read would be unknown, so no initializer in a Flax scan could read a slot."""

    def partial_eval(fun: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        trial = requests.local.handler and compat.flax_trial_by_staging(fun, inputs)
        return trial or original(fun, inputs, *args, **kwargs)

    return partial_eval


def _linearize(original: Function) -> Function:
    def linearize(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        backward.note_linearized(compat.linearized_jaxpr(result))
        return result

    return linearize


def _backward_pass(original: Function) -> Function:
    def backward_pass(jaxpr: Any, *args: Any, **kwargs: Any) -> Any:
        return backward.backward_pass(jaxpr, lambda: original(jaxpr, *args, **kwargs))

    return backward_pass
