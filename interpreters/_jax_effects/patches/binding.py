"""Wrappers around the binding of primitives, which is where constructs are discharged."""

import functools
from typing import Any

import jax

from _jax_effects import compat
from _jax_effects.caching import sharing
from _jax_effects.compat import Function, Params
from _jax_effects.constructs.calls import inline_if_rules_have_effects
from _jax_effects.constructs.custom import limits
from _jax_effects.constructs.shard_map import bind_shard_map
from _jax_effects.constructs.table import bind_with_effects
from _jax_effects.core import partial_eval, traces
from _jax_effects.core.guards import beneath_transformations, no_mutations
from _jax_effects.core.requests import current_handler
from _jax_effects.core.traces import is_traced
from _jax_effects.discharge.dataflow import staged_equation
from _jax_effects.discharge.rebuilding import bind_differentiated


def primitive(original: Function, primitive: Any, trace: Any, args: Any, avals: Any, params: Params, /) -> Any:
    """Discharges a construct whose bodies have requests, and guards one whose rules may make some."""
    if params and compat.is_hijax_custom_function(params):
        return custom_primitive(original, primitive, trace, args, avals, params)
    if current_handler.value is None:
        return original(primitive, trace, args, avals, params)
    bodies, is_foreign = compat.bodies_in(params), compat.is_foreign(primitive)
    if not (bodies or is_foreign):
        return original(primitive, trace, args, avals, params)
    if any(compat.EFFECT in body.effects for body in bodies) or compat.EFFECT in compat.declared_effects(params):
        with compat.under_trace(trace):
            return bind_with_effects(primitive, args, params)
    if not bodies:
        guard = beneath_transformations(compat.construct_name(primitive, params), trace)
        return guard.run(original, primitive, trace, args, avals, params)
    if not traces.differentiating(trace):
        return original(primitive, trace, args, avals, params)
    call = functools.partial(_in_bind, original, primitive, trace, args, avals, params)
    with compat.under_trace(trace):
        if compat.is_recomputation(params):
            return no_mutations(limits.RECOMPUTED).run(call)
        if compat.is_hijax_checkpoint(params):
            return inline_if_rules_have_effects(call, args, params)
        return bind_differentiated(call, args)


def _in_bind(original: Function, *args: Any) -> Any:
    """Calls JAX's `bind_with_trace` under the trace that it expects."""
    with compat.under_trace(compat.TRACE_DURING_BIND):
        return original(*args)


def shard_map(original: Function, primitive: Any, trace: Any, args: Any, avals: Any, params: Params, /) -> Any:
    if current_handler.value is None and compat.shard_map_parts(params).check_vma:
        return original(primitive, trace, args, avals, params)

    def jax_bind(args: Any, params: Params) -> Any:
        trace = compat.current_trace()
        call = functools.partial(_in_bind, original, primitive, trace, args, list(map(jax.typeof, args)), params)
        is_watched = current_handler.value is not None and traces.differentiating(trace)
        return bind_differentiated(call, args) if is_watched else call()

    with compat.under_trace(trace):
        return bind_shard_map(jax_bind, args, params)


def custom_primitive(original: Function, primitive: Any, trace: Any, args: Any, avals: Any, params: Params, /) -> Any:
    """For the primitives of `custom_jvp` and `custom_vjp`: guards their rules under a mask, and keeps one that JAX
    would drop.
    """
    if limits.MASKED.is_set():
        params = compat.around_rules(params, limits.run_masked_rule)
    if current_handler.value and partial_eval.would_drop_jvp_rule(trace, args) and compat.is_classic_custom_jvp(params):
        with compat.under_trace(trace):
            eqn, operands = staged_equation(lambda *args: primitive.bind(*args, **params), args)
        avals = [var.aval for var in eqn.outvars]
        return compat.stage_unknown(trace, primitive, operands, avals, eqn.params, eqn.effects)
    return original(primitive, trace, args, avals, params)


def call_primitive(original: Function, /, primitive: Any, *args: Any) -> Any:
    reason = f"the body of '{primitive.name}', where it has no exact meaning. Use jax.jit."
    return no_mutations(reason).run(original, primitive, *args)


def custom_function(call: Function, original: Function, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For calls of custom functions. JAX's own, such as `relu`, have no effects, and skip `call`."""
    if sharing.is_marked(self):
        return original(self, *args, **kwargs)
    if not compat.is_array_library_rule(self):
        return call(original, self, args, kwargs)
    if current_handler.value and all(map(is_traced, args)) and not (kwargs or self.nondiff_argnums):
        return sharing.traced_once(original, self)(*args)
    return original(self, *args, **kwargs)
