"""Every private JAX name that the library uses, and every difference between JAX versions."""

import contextlib
import functools
import os
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.interpreters.partial_eval
import jax.numpy as jnp
from jax._src import (
    ad_checkpoint,
    ad_util,
    api,
    config,
    core,
    custom_derivatives,
    dispatch,
    dtypes,
    effects,
    hijax,
    named_sharding,
    pjit,
    shard_map,
    source_info_util,
    stages,
    util,
)
from jax._src import linear_util as lu
from jax._src import mesh as mesh_lib
from jax._src.api_util import resolve_kwargs as resolve_kwargs
from jax._src.interpreters import ad, batching, mlir
from jax._src.interpreters import partial_eval as pe
from jax._src.lax import lax as lax_internal
from jax._src.lax.control_flow import conditionals, loops
from jax._src.random.core import default_prng_impl
from jax._src.state.types import AbstractRef, AccumEffect, WriteEffect

# JAX changes these classes between versions, so they are left untyped.
Trace = Any
Jaxpr = Any
Eqn = Any
Aval = Any

_core: Any = core
_ClosedJaxpr: Any = _core.ClosedJaxpr if jax.__version_info__ < (0, 11) else core.Jaxpr
Primitive: Any = core.Primitive
Tracer: Any = core.Tracer
ShapedArray: Any = core.ShapedArray
Var: Any = core.Var
JAXPR_TYPES: tuple[Any, ...] = (core.Jaxpr, _ClosedJaxpr)
StagingTrace: Any = pe.DynamicJaxprTrace
PartialEvalTrace: Any = pe.JaxprTrace
PartialEvalTracer: Any = pe.JaxprTracer
BatchTrace: Any = batching.BatchTrace
BatchTracer: Any = batching.BatchTracer
DIFFERENTIATING_TRACES: tuple[Any, ...] = (ad.JVPTrace, ad.LinearizeTrace)
DIFFERENTIATING_TRACERS: tuple[Any, ...] = (ad.JVPTracer, ad.LinearizeTracer)
Zero: Any = ad_util.Zero
UNSPECIFIED = named_sharding.UNSPECIFIED

eval_trace: Trace = core.eval_trace
#: What `Primitive.bind` makes the current trace while a rule runs.
TRACE_DURING_BIND: Trace = eval_trace if jax.__version_info__ < (0, 11) else None
under_trace: Callable[[Trace], Any] = core.set_current_trace
eval_context = core.eval_context
is_top_level = core.trace_state_clean
is_concrete = core.is_concrete
abstract: Callable[[Any], Aval] = core.shaped_abstractify
mapped_aval: Callable[..., Aval] = core.mapped_aval
unmapped_aval: Callable[..., Aval] = core.unmapped_aval
source_here: Callable[[], Any] = source_info_util.current
cached_per_jaxpr: Callable[..., Any] = util.weakref_lru_cache
jit_p: Any = pjit.jit_p

# What hooks.py wraps, as (owner, attribute).
BIND = (core.Primitive, "bind_with_trace")
BIND_SHARD_MAP = (shard_map.ShardMapPrimitive, "bind_with_trace")
BIND_CUSTOM_JVP = (custom_derivatives.CustomJVPCallPrimitive, "bind_with_trace")
BIND_CUSTOM_VJP = (custom_derivatives.CustomVJPCallPrimitive, "bind_with_trace")
BIND_CALLS = [(_core.CallPrimitive, "bind_with_trace")] if jax.__version_info__ < (0, 11) else []
TRACE_JIT = (pjit, "_infer_params")
RUN_JIT = (pjit, "_run_python_pjit")
TRACE_BODIES = [(pe, "trace_to_jaxpr"), (ad_checkpoint, "_trace_to_jaxpr")]
LOWER = (stages.Traced, "lower")
COMPILE = (stages.Lowered, "compile")
COMPILE_PRIMITIVE = (dispatch, "xla_primitive_callable")
CALL_HIJAX = (vars(hijax).get("HiPrim") or vars(hijax)["VJPHiPrimitive"], "__call__")
INTERNAL_VMAP = (api, "vmap")
PARTIAL_EVAL = (jax.interpreters.partial_eval, "trace_to_jaxpr_nounits")  # where older versions of Flax find it
LINEARIZE = (ad, "linearize")
TRANSPOSE_RULE = (ad, "get_primitive_transpose")
BACKWARD_PASS = (ad, "backward_pass3")
MASKING_BATCHERS = (conditionals.cond_p, loops.while_p)
batching_rules: Any = batching.fancy_primitive_batchers

# Options that swap in implementations whose bodies are not ordinary jaxpr parameters.
_UNSUPPORTED_OPTIONS = [
    getattr(config, name) for name in ("remat3", "custom_vjp3", "custom_jvp3", "scan3") if hasattr(config, name)
]
_EVICTABLE_TRACES = (
    *("jit", "scan", "while_cond", "while_body", "fori_loop", "cond", "switch", "checkpoint / remat", "shard_map"),
    *("custom_jvp fun", "custom_vjp fun", "with_state"),
)
_LIBRARIES = ("diffrax", "equinox", "flax", "haiku", "jaxtyping", "lineax", "optax", "optimistix")
_ARRAY_MODULES = tuple(
    f"jax._src.{name}"
    for name in ("numpy", "nn", "random", "prng", "image", "lax", "scipy.special", "scipy.linalg", "scipy.stats")
)


class _Unhandled(effects.Effect):
    def __repr__(self) -> str:
        return "UnhandledEffect"


EFFECT = _Unhandled()
for _allowed in (
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
    effects.partial_eval_kept_effects,
    effects.lowerable_effects,
):
    _allowed.add_type(_Unhandled)

register_lowering: Callable[..., Any] = mlir.register_lowering
register_linear: Callable[..., Any] = ad.deflinear2


# Options and surroundings


def axis_is_bound(name: Any) -> bool:
    return core.get_axis_env().axis_exists(name)


def spmd_axes() -> Any:
    """The mesh axes over which an enclosing `vmap(spmd_axis_name=...)` spreads its lanes."""
    return core.get_axis_env().spmd_axis_names


def checks_vma() -> bool:
    return config._check_vma.value


def checks_special_values() -> bool:
    return config.debug_nans.value or config.debug_infs.value


def checks_leaks() -> bool:
    return config.check_tracer_leaks.value


def folds_constants() -> bool:
    return config.eager_constant_folding.value


def jit_is_disabled() -> bool:
    return config.disable_jit.value


def unsupported_options() -> list[str]:
    return [option.name for option in _UNSUPPORTED_OPTIONS if option.value]


@contextlib.contextmanager
def outside_shard_map(mesh: Any) -> Iterator[None]:
    with mesh_lib.use_abstract_mesh(mesh), config._check_vma(bool(mesh.manual_axes) and checks_vma()):
        yield


# Source lines


def hide_from_tracebacks(package_file: str) -> None:
    """Makes JAX attribute equations to the user's line rather than to this package."""
    source_info_util.register_exclusion(os.path.dirname(package_file) + os.sep)


def at_source(source: Any) -> Any:
    return source_info_util.user_context(source.traceback)


def user_line(source: Any) -> tuple[str, int] | None:
    """The innermost line outside JAX, and outside the libraries that run users' functions for them."""
    frames = source_info_util.user_frames(source.traceback)
    libraries = tuple(sys.modules[name].__path__[0] + os.sep for name in _LIBRARIES if sys.modules.get(name))
    frame = next((frame for frame in frames if not frame.file_name.startswith(libraries)), None)
    return frame and (frame.file_name, frame.start_line)


# Types and values


def is_ref(aval: Aval) -> bool:
    return isinstance(aval, AbstractRef)


def is_key(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def is_inexact(aval: Aval) -> bool:
    return not is_ref(aval) and jnp.issubdtype(aval.dtype, jnp.inexact)


def varying_axes(aval: Aval) -> frozenset[Any]:
    return aval.mat.varying


def partitions(spec: Any) -> tuple[Any, ...]:
    """A `PartitionSpec`'s entry for each dimension, without its reduced and unreduced axes."""
    return spec._partitions


def scalar_type(dtype: Any, varying: frozenset[Any]) -> Aval:
    sharding = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P())
    aval = core.ShapedArray((), jnp.dtype(dtype), sharding=sharding)
    return aval.update(manual_axis_type=aval.mat.update(varying=varying))


def replicated_type(aval: Aval, mesh: Any) -> Aval:
    return core.ShapedArray(aval.shape, aval.dtype, sharding=jax.NamedSharding(mesh, jax.P()))


def raw_key_type() -> tuple[Any, tuple[int, ...]]:
    return jnp.dtype("uint32"), default_prng_impl().key_shape


def key_shape(key: Any) -> tuple[int, ...]:
    return key.dtype._impl.key_shape


def zeros(aval: Aval) -> Any:
    return jnp.zeros(aval.shape, aval.dtype) if is_key(aval) else ad_util.zeros_like_aval(aval)


def convert(value: Any, dtype: Any, *, weak: bool = False) -> Any:
    return lax_internal._convert_element_type(value, dtype, weak_type=weak)


# Traces and tracers


def current_trace() -> Trace:
    return core.trace_ctx.trace


def is_inside_bind() -> bool:
    """Where tracing is under way: whether a primitive's own rule is running, cut off from the traces around it."""
    return current_trace() in (None, eval_trace)


def parent(trace: Trace) -> Trace:
    return getattr(trace, "parent_trace", None)


def identity(trace: Trace) -> int:
    """The same for all the traces that JAX makes for one `grad` or `vmap`."""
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
    source = source_here()
    tracers = [trace.to_jaxpr_tracer(dtypes.canonicalize_value(arg), source) for arg in args]
    return trace.emit_eqn(tracers, avals, primitive, params, frozenset() if pure else {EFFECT}, source)


def stage_unknown(
    trace: Trace, primitive: Any, args: Sequence[Any], avals: Sequence[Aval], params: Any, found: Any = (EFFECT,)
) -> Any:
    """Defers an equation under partial evaluation, even if all its operands are known."""
    tracers = [trace.instantiate_const(trace.to_jaxpr_tracer(arg)) for arg in args]
    outs = [pe.JaxprTracer(trace, pe.PartialVal.unknown(aval), None) for aval in avals]
    recipe = pe.new_eqn_recipe(trace, tracers, outs, primitive, params, set(found), source_here())
    trace.effect_handles.append(pe.EffectHandle(tracers, recipe))
    for out in outs:
        out.recipe = recipe
    return outs


# Jaxprs


def trace_flat(fun: Callable[..., Sequence[Any]], avals: Sequence[Aval]) -> Jaxpr:
    debug = core.DebugInfo("with_state", getattr(fun, "__name__", "body"), None, None)
    jaxpr, _, consts = pe.trace_to_jaxpr_dynamic(lu.wrap_init(fun, debug_info=debug), avals)
    return _ClosedJaxpr(jaxpr, consts)


def closed(jaxpr: Jaxpr) -> Jaxpr:
    return jaxpr if isinstance(jaxpr, _ClosedJaxpr) else _ClosedJaxpr(jaxpr, ())


def without_constants(jaxpr: Jaxpr) -> Jaxpr:
    """`jaxpr` with its constants as its first inputs."""
    return _ClosedJaxpr(pe.convert_constvars_jaxpr(jaxpr.jaxpr), ())


def with_equations(
    jaxpr: Jaxpr, eqns: Sequence[Eqn], invars: Sequence[Any], outvars: Sequence[Any], consts: dict[Any, Any]
) -> Jaxpr:
    """A closed jaxpr made of parts of `jaxpr`."""
    debug = closed(jaxpr).jaxpr.debug_info.with_unknown_names()
    found = pe.make_jaxpr_effects(list(consts), invars, outvars, eqns)
    part = _core.Jaxpr(list(consts), invars, outvars, eqns, found, debug)
    return _ClosedJaxpr(part, list(consts.values()))


def evaluate(jaxpr: Jaxpr, *args: Any, keep_lines: bool = True) -> list[Any]:
    jaxpr = closed(jaxpr)
    return core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *args, propagate_source_info=keep_lines)


def writes_refs(jaxpr: Jaxpr) -> bool:
    return any(isinstance(effect, WriteEffect | AccumEffect) for effect in jaxpr.effects)


def linearized_jaxpr(result: Sequence[Any]) -> Jaxpr:
    return result[2]


# Primitives


def scan_operand_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "ft_in" in params:
        consts, carry, _ = params["ft_in"].unpack()
        return len(consts), len(carry)
    return params["num_consts"], params["num_carry"]


def switch(index: Any, branches: Sequence[Callable[..., Any]], params: dict[str, Any]) -> Any:
    """`lax.switch` on an index that is in range, keeping the platforms of `lax.platform_dependent`."""
    return conditionals._switch_internal(index, branches, (), branches_platforms=params.get("branches_platforms"))


def bind_checkpoint(jaxpr: Jaxpr, args: Sequence[Any], params: dict[str, Any]) -> Any:
    prevent_cse = params["prevent_cse"]
    if isinstance(prevent_cse, tuple):
        prevent_cse = (False,) * len(jaxpr.consts) + prevent_cse + (True,) * (len(args) - len(prevent_cse))
    body = without_constants(jaxpr).jaxpr
    return ad_checkpoint.remat_p.bind(*jaxpr.consts, *args, **{**params, "jaxpr": body, "prevent_cse": prevent_cse})


def is_recomputation(params: dict[str, Any]) -> bool:
    """Whether these are the parameters of the copy of a `checkpoint` that the backward pass runs."""
    return params.get("differentiated") is True


def is_collective(eqn: Eqn) -> bool:
    return eqn.primitive.name in ("psum", "psum_invariant", "pmax", "pmin") or "axis_name" in eqn.params


@functools.cache
def is_foreign(primitive: Any) -> bool:
    """Whether a primitive is defined outside JAX, so that its rules may run any Python."""
    impl = getattr(primitive.impl, "func", primitive.impl)
    is_own = (getattr(impl, "__module__", None) or "").startswith(("jax.", "jaxlib", "interpreters."))
    return not is_own or primitive.name == "call_hi_primitive"


def declared_effects(params: dict[str, Any]) -> Any:
    """The effects of a `hijax` primitive, which keeps its bodies in a Python object."""
    return getattr(params.get("_prim"), "effects", ())


# jit


def jaxpr_of(traced: Any) -> Jaxpr:
    """The body in the parameters that `TRACE_JIT` gives and `RUN_JIT` takes."""
    return traced.params["jaxpr"]


def bind_jit(traced: Any, args: Sequence[Any]) -> Sequence[Any]:
    return jit_p.bind(*args, **traced.params)


def jit_result(traced: Any, args: Sequence[Any], outs: Sequence[Any]) -> tuple[Any, ...]:
    """What `RUN_JIT` returns, for a call that must stay off the C++ fast path."""
    tree = traced.out_tree
    return jax.tree.unflatten(tree, outs), outs, tree, args, jaxpr_of(traced), None, None, []


def resolved_argument_options(jitted: Any) -> dict[str, Any]:
    """A jitted function's static and donated arguments, each both by position and by name."""
    names = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")
    return {name: getattr(jitted._jit_info, name) for name in names}


def cache_methods(cached: Any) -> dict[str, Any]:
    """What JAX expects to find on one of its cached functions, besides the call."""
    return {name: getattr(cached, name) for name in dir(cached) if name.startswith(("cache_", "evict_"))}


def on_eviction(wrapper: Any, cached: Any, also: Callable[[Any], None]) -> None:
    """Has a jitted function's `clear_cache` call `also`, too."""
    wrapper.evict_weakref = lambda fun: (also(fun), cached.evict_weakref(fun))


def evict_traces(functions: Sequence[Any]) -> None:
    """Makes JAX trace these again. Other functions lose only their fast path, for one call."""
    for owner, name in TRACE_BODIES:
        for fun in functions:
            getattr(owner, name).evict_weakref(fun)
    pjit._infer_params_cached.cache_clear()
    pjit._cpp_pjit_cache_fun_only.clear()
    pjit._cpp_pjit_cache_explicit_attributes.clear()


def redirect_calls(compiled: Any, call: Callable[..., Any]) -> None:
    compiled._call = call


def has_host_callbacks(lowering: Any) -> bool:
    """Whether the part of the program that has been lowered so far calls back into Python."""
    return bool(lowering.module_context.host_callbacks)


def is_eager_primitive(fun: Any) -> bool:
    return getattr(fun, "_apply_primitive", False)


def is_array_library(fun: Any) -> bool:
    """Whether `fun` belongs to the parts of JAX that compute on arrays, as opposed to transforming functions."""
    module = getattr(fun, "__module__", None) or ""
    return module.startswith(_ARRAY_MODULES) and ".control_flow" not in module


# Custom functions


@lu.transformation2
def around_rule(rule: Callable[..., Any], run: Callable[..., Any], *args: Any) -> Any:
    """Called with a flat custom rule and `run`: the rule, with each call made by `run(call)`."""
    return run(functools.partial(rule, *args))


def is_plain_custom_function(custom: Any) -> bool:
    """False for the kinds of `custom_vjp` that JAX 0.12 adds, whose rules have other signatures."""
    return not any(getattr(custom, name, None) for name in ("with_logs", "with_accums", "remat_rules"))


def hides_its_rules(custom: Any) -> bool:
    """Whether a custom function becomes a `hijax` primitive, whose rules we cannot guard as it is batched."""
    return getattr(custom, "generic_batching", False)


#: The methods through which JAX runs a `hijax` primitive.
HIJAX_RULES = (
    *("expand", "staging", "batch", "batch_dim_rule", "dce", "remat"),
    *("jvp", "lin", "linearized", "transpose", "vjp_fwd", "vjp_bwd"),
)


def around_gradient_rule(fwd: Any, wrap: Callable[[Any], Any]) -> Any:
    """If `fwd` is the forward rule of a `jax.custom_gradient`, a copy that applies `wrap` to the user's rule."""
    code = getattr(fwd, "__code__", None)
    if code is None or code.co_qualname != "custom_gradient.<locals>.fwd":
        return fwd
    cells = dict(zip(code.co_freevars, fwd.__closure__, strict=True))
    fun = cells["fun"].cell_contents

    def with_wrapped_rule(*args: Any, **kwargs: Any) -> Any:
        result, rule = fun(*args, **kwargs)
        return result, wrap(rule)

    cells["fun"] = types.CellType(with_wrapped_rule)
    return types.FunctionType(code, fwd.__globals__, closure=tuple(cells.values()))


def is_array_library_rule(custom: Any) -> bool:
    """Whether a custom function is JAX's own, such as `relu`, and not a user's that borrows its name."""
    code = getattr(custom.fun, "__code__", None) or getattr(getattr(custom.fun, "_fun", None), "__code__", None)
    rule = getattr(getattr(custom, "jvp", None) or getattr(custom, "bwd", None), "__code__", None)
    codes = [code, rule]
    return is_array_library(custom.fun) and all(c and c.co_filename.startswith(jax.__path__[0] + os.sep) for c in codes)


# What only the Python stack, or a label, can tell


def is_flax_trial(trace: Trace) -> bool:
    """Whether this is Flax's trial trace of a scan body, whose live equations it then evaluates."""
    return _traced_for(trace) == "flax scan"


def flax_trial_by_staging(fun: Any, inputs: Sequence[Any]) -> Any:
    """What `PARTIAL_EVAL` gives Flax for its trial, found by staging. None if `fun` is not that trial."""
    if fun.debug_info.traced_for != "flax scan":
        return None
    jaxpr, _, consts = pe.trace_to_jaxpr_dynamic(fun.with_unknown_names(), [value.get_aval() for value in inputs])
    live, used = pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    if any(used):
        return None, [pe.PartialVal.unknown(var.aval) for var in live.outvars], None
    return None, list(map(pe.PartialVal.known, core.eval_jaxpr(live, consts))), None


def may_be_cached_elsewhere(trace: Trace) -> bool:
    """Whether JAX may keep this trace where `evict_traces` cannot reach, as `closure_convert` and `reduce` do."""
    return isinstance(trace, StagingTrace) and _traced_for(trace) not in _EVICTABLE_TRACES


def is_lowering_rule(trace: Trace) -> bool:
    return _traced_for(trace) == "lower_fun"


def _traced_for(trace: Trace) -> str | None:
    return getattr(trace.frame.debug_info, "traced_for", None) if isinstance(trace, StagingTrace) else None


def runs_known_part_once(trace: Trace) -> bool:
    """Whether a partial evaluation is the program's one real run, not a trial or a loop-hoisting pass."""
    if "runs_once" not in vars(trace):
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        makers = [
            (frame.f_code.co_name, caller.f_code.co_name)
            for frame, caller in _with_real_callers(frames)
            if frame.f_code.co_name.startswith(("linearize_from_jvp", "trace_to_jaxpr_nounits"))
            and frame.f_locals.get("trace") is trace
        ]
        trace.runs_once = any(
            maker == "linearize_from_jvp" or caller.endswith("linear_transpose") for maker, caller in makers
        )
    return trace.runs_once


def _with_real_callers(frames: list[Any]) -> Iterator[tuple[Any, Any]]:
    frames = [frame for frame in frames if frame.f_code.co_name != "wrapper"]  # the profiler's annotation
    return zip(frames, frames[1:], strict=False)


def drops_jvp_rule(trace: Trace, args: Sequence[Any]) -> bool:
    """Before 0.12, JAX loses the rules of `custom_jvp` functions as it hoists constants out of a linearized scan."""
    if jax.__version_info__ >= (0, 12) or not isinstance(trace, pe.JaxprTrace):
        return False
    names = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
    passes = (name for name in names if name in ("_scan_known_hoisting", "linearize_from_jvp"))
    return next(passes, None) == "_scan_known_hoisting" and not all(trace.to_jaxpr_tracer(x).is_known() for x in args)


def is_jacfwd_frame(frame: Any) -> bool:
    return frame.f_globals is vars(api) and frame.f_code.co_qualname.startswith("jacfwd.")


def is_traced_only() -> bool:
    """Whether the innermost `jit` on the Python stack is only being traced, as by `eval_shape` and `make_jaxpr`."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(frame for frame in frames if frame.f_globals is vars(pjit)).f_code.co_name == "jit_trace"
