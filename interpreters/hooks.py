"""Every place where the library wraps JAX. None of them changes the jaxpr of a program without effects."""

import functools
import inspect
import operator
import sys
import weakref
from collections.abc import Callable
from typing import Any

import jax

from . import compat, context, custom, requests, rules, traces, unsupported_jax
from .capture import close_over_reads, closing_over_reads
from .channels import bodies_in, unsupported
from .constructs import bind_with_effects
from .dataflow import staged_equation
from .discharge import bind_differentiated
from .lanes import JACOBIAN_AXIS
from .sharded import bind_shard_map

Function = Callable[..., Any]

#: The cache key of traces that are known not to have looked at the context.
_CONTEXT_FREE = "context-free"
_needs_context: weakref.WeakSet[Any] = weakref.WeakSet()


def context_free(fun: Function) -> Function:
    """Marks a function without effects, so that `jax.jit` shares its trace between all scopes and states."""
    vars(fun)["context_free"] = True
    return fun


def _hooks() -> list[tuple[Any, Any, Callable[[Function], Function]]]:
    derivative = functools.partial(_call_custom, custom.call_custom_derivative)
    return [
        (*compat.BIND, _bind),
        (*compat.BIND_SHARD_MAP, _bind_shard_map),
        (*compat.BIND_CUSTOM_JVP, _bind_custom),
        (*compat.BIND_CUSTOM_VJP, _bind_custom),
        *((*target, _bind_call) for target in compat.BIND_CALLS),
        (jax.custom_jvp, "__call__", derivative),
        (jax.custom_vjp, "__call__", derivative),
        (jax.custom_batching.custom_vmap, "__call__", functools.partial(_call_custom, custom.call_custom_vmap)),
        (*compat.TRACE_JIT, _trace_jit),
        (*compat.RUN_JIT, _run_jit),
        (*compat.COMPILE_PRIMITIVE, _compile_primitive),
        (*compat.INTERNAL_VMAP, _vmap),
        (*compat.LINEARIZE, _linearize),
        (*compat.BACKWARD_PASS, _backward_pass),
        (jax, "make_jaxpr", _make_jaxpr),
        (jax.lax, "custom_root", _custom_root),
        *((compat.batching_rules, primitive, _batch_masking) for primitive in compat.MASKING_BATCHERS),
    ]


def install() -> None:
    hooks = _hooks()
    missing = [name for owner, name, _ in hooks if name not in (owner if isinstance(owner, dict) else vars(owner))]
    if missing:
        raise unsupported_jax(f"it has no {', '.join(map(str, missing))}")
    for hook in hooks:
        _wrap(*hook)


def uninstall() -> None:
    for owner, name, _ in _hooks():
        _wrap(owner, name, None)


def install_for_equinox() -> None:
    """Equinox is no dependency, so it is wrapped only once something else has imported it."""
    equinox = sys.modules.get("equinox")
    convert = getattr(equinox, "filter_closure_convert", None)
    if convert and not hasattr(convert, "_without_effects"):
        _wrap(equinox, "filter_closure_convert", _closure_convert)


def _wrap(owner: Any, name: Any, make: Callable[[Function], Function] | None) -> None:
    """Wraps an attribute or a dict's entry, replacing any wrapper from an earlier import."""
    current = owner[name] if isinstance(owner, dict) else getattr(owner, name)
    new = original = getattr(current, "_without_effects", current)
    if make is not None:
        new = functools.wraps(original)(make(original))
        vars(new)["_without_effects"] = original
    (operator.setitem if isinstance(owner, dict) else setattr)(owner, name, new)


def _bind(original: Function) -> Function:
    def bind(primitive: Any, trace: Any, args: Any, avals: Any, params: dict[str, Any], /) -> Any:
        if requests.local.handler is None:
            return original(primitive, trace, args, avals, params)
        if not (bodies := bodies_in(params)):
            if compat.is_foreign(primitive):
                if compat.EFFECT in compat.declared_effects(params):
                    raise unsupported(primitive.name, None)
                return rules.Opaque(primitive.name, trace).run(original, primitive, trace, args, avals, params)
            return original(primitive, trace, args, avals, params)
        with compat.under_trace(trace):
            if any(compat.EFFECT in body.effects for body in bodies):
                return bind_with_effects(primitive, args, params)
            if traces.differentiating(trace):
                call = functools.partial(_in_bind, original, primitive, trace, args, avals, params)
                if compat.is_recomputation(params):
                    return rules.NoMutations(rules.RECOMPUTED).run(call)
                return bind_differentiated(call, args)
        return original(primitive, trace, args, avals, params)

    return bind


def _in_bind(original: Function, *args: Any) -> Any:
    with compat.under_trace(compat.TRACE_DURING_BIND):
        return original(*args)


def _bind_shard_map(original: Function) -> Function:
    def bind(primitive: Any, trace: Any, args: Any, avals: Any, params: dict[str, Any], /) -> Any:
        if requests.local.handler is None:
            return original(primitive, trace, args, avals, params)

        def jax_bind(args: Any, params: dict[str, Any]) -> Any:
            trace = compat.current_trace()
            call = functools.partial(_in_bind, original, primitive, trace, args, list(map(jax.typeof, args)), params)
            return bind_differentiated(call, args) if traces.differentiating(trace) else call()

        with compat.under_trace(trace):
            return bind_shard_map(jax_bind, args, params)

    return bind


def _bind_custom(original: Function) -> Function:
    def bind(primitive: Any, trace: Any, args: Any, avals: Any, params: dict[str, Any], /) -> Any:
        if any(isinstance(layer, rules.Masked) for layer in (context.local.context or context.ROOT).layers):
            fun, *derivative_rules = params["subfuns"]
            params = params | {"subfuns": (fun, *rules.mask_rules(derivative_rules))}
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
        return rules.NoMutations(reason).run(original, primitive, *args)

    return bind


def _call_custom(call: Function, original: Function) -> Function:
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if "context_free" in vars(self):
            return original(self, *args, **kwargs)
        if not compat.is_array_library_rule(self):
            return call(original, self, args, kwargs)
        is_traced = requests.local.handler is not None and all(isinstance(arg, compat.Tracer) for arg in args)
        if is_traced and not (kwargs or self.nondiff_argnums):
            return _traced_once(original, self)(*args)
        return original(self, *args, **kwargs)

    return __call__


@functools.lru_cache(maxsize=256)
def _traced_once(call: Function, custom: Any) -> Function:
    """JAX traces `relu` and its rule anew at every call, which takes longer than the rest of a layer."""
    return jax.jit(context_free(traces.wraps(custom)(lambda *args: call(custom, *args))), inline=True)


def _is_context_free(fun: Any) -> bool:
    marked = compat.is_array_library(fun) or getattr(fun, "context_free", None) is True
    return marked and fun not in _needs_context


def _trace_jit(original: Function) -> Function:
    """Traces `jax.numpy` and the like once for all contexts, rather than once for each state, scope and handler."""

    def trace(fun: Any, *args: Any) -> Any:
        current = context.local.context
        if current is context.ROOT or current is None:
            return original(fun, *args)
        if compat.is_eager_primitive(fun):
            return context.ROOT.run(original, fun, *args)
        if _is_context_free(fun):
            try:
                return context.run_under(None, _CONTEXT_FREE, original, fun, *args)
            except context.NeedsContext:
                _needs_context.add(fun)
        traced = original(fun, *args)
        for layer in current.layers:
            layer.notice(traced[0].params["jaxpr"])
        return traced

    return trace


def _run_jit(original: Function) -> Function:
    def run(traced: Any, args: Any, fun: Any, *rest: Any) -> Any:
        handler, current = requests.local.handler, context.local.context
        if current is context.ROOT and handler is None:
            return original(traced, args, fun, *rest)
        if compat.EFFECT in traced.params["jaxpr"].effects:
            return compat.jit_result(traced, args)
        if current is None or not (compat.is_eager_primitive(fun) or _is_context_free(fun)):
            return original(traced, args, fun, *rest)
        return requests.with_handler(None, context.run_under, context.ROOT, None, original, traced, args, fun, *rest)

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
        return current.within(rules.Masked()).run(original, axis_data, args, dims, **params)

    return batch


def _linearize(original: Function) -> Function:
    def linearize(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        rules.note_linearized(compat.linearized_jaxpr(result))
        return result

    return linearize


def _backward_pass(original: Function) -> Function:
    def backward_pass(jaxpr: Any, *args: Any, **kwargs: Any) -> Any:
        return rules.backward_pass(jaxpr, lambda: original(jaxpr, *args, **kwargs))

    return backward_pass


def _make_jaxpr(original: Function) -> Function:
    def make_jaxpr(*args: Any, **kwargs: Any) -> Function:
        trace = original(*args, **kwargs)

        @functools.wraps(trace)
        def traced(*args: Any, **kwargs: Any) -> Any:
            result = trace(*args, **kwargs)
            jaxpr, *shapes = result if isinstance(result, tuple) else (result,)
            if requests.local.handler is None or compat.EFFECT not in jaxpr.effects:
                return result
            jaxpr = close_over_reads(jaxpr)
            return (jaxpr, *shapes) if shapes else jaxpr

        return traced

    return make_jaxpr


def _custom_root(original: Function) -> Function:
    def custom_root(f: Any, initial_guess: Any, solve: Any, tangent_solve: Any, *args: Any, **kwargs: Any) -> Any:
        if requests.local.handler is not None:
            f, solve, tangent_solve = (closing_over_reads(fun, "custom_root") for fun in (f, solve, tangent_solve))
        return original(f, initial_guess, solve, tangent_solve, *args, **kwargs)

    return custom_root


def _closure_convert(original: Function) -> Function:
    """Equinox takes a function without a closure to be constant. Lineax would give its slots a gradient of zero."""

    def convert(fn: Any, *args: Any, **kwargs: Any) -> Any:
        if requests.local.handler is not None and inspect.isfunction(fn) and fn.__closure__ is None:
            converted = original(lambda *args, **kwargs: fn(*args, **kwargs), *args, **kwargs)
            if compat.EFFECT in converted.jaxpr.effects:
                return converted
        return original(fn, *args, **kwargs)

    return convert
