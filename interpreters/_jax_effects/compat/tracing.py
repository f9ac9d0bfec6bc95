"""Traces and tracers."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import (
    core,
    dtypes,
)
from jax._src.interpreters import ad, batching
from jax._src.interpreters import partial_eval as pe

from .aliases import Aval, Trace
from .avals import Zero
from .primitives import EFFECT
from .sources import current_source

Tracer: Any = core.Tracer
StagingTrace: Any = pe.DynamicJaxprTrace
PartialEvalTrace: Any = pe.JaxprTrace
PartialEvalTracer: Any = pe.JaxprTracer
JVPTrace: Any = ad.JVPTrace
BatchTrace: Any = batching.BatchTrace
BatchTracer: Any = batching.BatchTracer
DIFFERENTIATING_TRACES: tuple[Any, ...] = (ad.JVPTrace, ad.LinearizeTrace)
DIFFERENTIATING_TRACERS: tuple[Any, ...] = (ad.JVPTracer, ad.LinearizeTracer)

eval_trace: Trace = core.eval_trace
#: What `Primitive.bind` makes the current trace while a rule runs.
TRACE_DURING_BIND: Trace = eval_trace if jax.__version_info__ < (0, 11) else None
under_trace: Callable[[Trace], Any] = core.set_current_trace
is_top_level = core.trace_state_clean
is_concrete = core.is_concrete


def current_trace() -> Trace:
    return core.trace_ctx.trace


def is_inside_bind() -> bool:
    """Whether a primitive's own rule is running. JAX hides the enclosing traces from it."""
    return current_trace() in (None, eval_trace)


def parent(trace: Trace) -> Trace:
    return getattr(trace, "parent_trace", None)


def identity(trace: Trace) -> int:
    """Identifies one `grad` or `vmap`, for which JAX may make several trace objects."""
    return id(trace.tag)


def trace_of(tracer: Any) -> Trace:
    return tracer._trace


def unwrap(tracer: Any) -> Any:
    """The value inside a tracer of `vmap`, a differentiation or partial evaluation. None if there is none."""
    if isinstance(tracer, BatchTracer):
        return tracer.val
    if isinstance(tracer, PartialEvalTracer):
        return tracer.pval.get_known()
    return tracer.primal if isinstance(tracer, DIFFERENTIATING_TRACERS) else None


def split_tangent(trace: Trace, value: Any) -> tuple[Any, Any]:
    """The primal, and the tangent or None."""
    primal, tangent = trace.to_primal_tangent_pair(value)
    return primal, None if type(tangent) is Zero else tangent


def with_tangent(trace: Trace, primal: Any, tangent: Any) -> Any:
    return (ad.LinearizeTracer if isinstance(trace, ad.LinearizeTrace) else ad.JVPTracer)(trace, primal, tangent)


def tangent_trace(trace: Trace) -> Trace:
    return trace.tangent_trace if isinstance(trace, ad.LinearizeTrace) else trace.parent_trace


def lanes_of(trace: Trace) -> tuple[Any, Any, Any]:
    """The name and size of a `vmap`'s axis, and the Explicit mesh axes that it is sharded over."""
    return trace.axis_data.name, trace.axis_data.size, trace.axis_data.explicit_mesh_axis


@dataclasses.dataclass(frozen=True, repr=False)
class _TaggedAxis(batching.AxisData):
    """JAX passes this to batching rules, also those that it runs later, and has it in the keys of its caches."""

    tags: frozenset[Hashable]


def tags_of(axis_data: Any) -> frozenset[Hashable]:
    return getattr(axis_data, "tags", frozenset())


def tag_lanes(trace: Trace, tag: Hashable) -> None:
    """Adds a tag to a `vmap`, for all that it batches from now on."""
    fields = {field.name: getattr(trace.axis_data, field.name) for field in dataclasses.fields(batching.AxisData)}
    trace.axis_data = _TaggedAxis(**fields, tags=tags_of(trace.axis_data) | {tag})


def split_lanes(trace: Trace, value: Any) -> tuple[Any, int | None]:
    """The value in the parent trace, and its axis of lanes if it has one."""
    return trace.to_batch_info(value)


def lanes_to_axis(trace: Trace, value: Any, axis: int) -> Any:
    """One value per lane as an array of the parent trace, with the lanes along `axis`."""
    value, dim = trace.to_batch_info(value)
    if dim is None:
        return batching.broadcast(value, trace.axis_data.size, axis, trace.axis_data.explicit_mesh_axis)
    return jnp.moveaxis(value, dim, axis)


def outside_lanes(trace: Trace) -> Any:
    return core.remove_explicit_mesh_axis_names(trace.axis_data.explicit_mesh_axis)


def stage(trace: Trace, primitive: Any, args: Sequence[Any], avals: Sequence[Aval], params: Any, pure: bool) -> Any:
    """Appends an equation to a staging trace, bypassing constant folding."""
    source = current_source()
    tracers = [trace.to_jaxpr_tracer(dtypes.canonicalize_value(arg), source) for arg in args]
    return trace.emit_eqn(tracers, avals, primitive, params, frozenset() if pure else {EFFECT}, source)


def stage_unknown(
    trace: Trace, primitive: Any, args: Sequence[Any], avals: Sequence[Aval], params: Any, found: Any = (EFFECT,)
) -> Any:
    """Defers an equation under partial evaluation, even if all its operands are known."""
    tracers = [trace.instantiate_const(trace.to_jaxpr_tracer(arg)) for arg in args]
    outs = [pe.JaxprTracer(trace, pe.PartialVal.unknown(aval), None) for aval in avals]
    recipe = pe.new_eqn_recipe(trace, tracers, outs, primitive, params, set(found), current_source())
    trace.effect_handles.append(pe.EffectHandle(tracers, recipe))
    for out in outs:
        out.recipe = recipe
    return outs
