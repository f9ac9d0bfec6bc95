"""The private functions that `patches` wraps. A name in capitals is an (owner, attribute) pair. None needs no hook."""

from typing import Any

import jax
import jax.interpreters.partial_eval
from jax._src import (
    ad_checkpoint,
    api,
    core,
    custom_derivatives,
    dispatch,
    hijax,
    pjit,
    shard_map,
    stages,
)
from jax._src.interpreters import ad, batching
from jax._src.interpreters import partial_eval as pe
from jax._src.lax.control_flow import conditionals, loops

from .aliases import untyped_core

eval_context = core.eval_context

BIND = (core.Primitive, "bind_with_trace")
BIND_SHARD_MAP = (shard_map.ShardMapPrimitive, "bind_with_trace")
BIND_CUSTOM_JVP = (custom_derivatives.CustomJVPCallPrimitive, "bind_with_trace")
BIND_CUSTOM_VJP = (custom_derivatives.CustomVJPCallPrimitive, "bind_with_trace")
BIND_CALLS = (untyped_core.CallPrimitive, "bind_with_trace") if jax.__version_info__ < (0, 11) else None
TRACE_JIT = (pjit, "_infer_params")
RUN_JIT = (pjit, "_run_python_pjit")
TRACE_BODY = (pe, "trace_to_jaxpr")
TRACE_CHECKPOINT = (ad_checkpoint, "_trace_to_jaxpr")
LOWER = (stages.Traced, "lower")
COMPILE = (stages.Lowered, "compile")
COMPILE_PRIMITIVE = (dispatch, "xla_primitive_callable")
CALL_HIJAX = (vars(hijax).get("HiPrim") or vars(hijax)["VJPHiPrimitive"], "__call__")
BATCH_HIJAX_RULE = (hijax, "vmap_rule") if "vmap_rule" in vars(hijax) else None
INTERNAL_VMAP = (api, "vmap")
PARTIAL_EVAL = (jax.interpreters.partial_eval, "trace_to_jaxpr_nounits")  # where older versions of Flax find it
LINEARIZE = (ad, "linearize")
TRANSPOSE_RULE = (ad, "get_primitive_transpose")
BACKWARD_PASS = (ad, "backward_pass3")
BATCH_COND = (batching.fancy_primitive_batchers, conditionals.cond_p)
BATCH_WHILE = (batching.fancy_primitive_batchers, loops.while_p)


def cache_methods(cached: Any) -> dict[str, Any]:
    """What JAX expects to find on one of its cached functions, besides the call."""
    return {name: getattr(cached, name) for name in dir(cached) if name.startswith(("cache_", "evict_"))}


NEW_PARTIAL_EVAL = (pe.JaxprTrace, "__init__")
LINEARIZE_FROM_JVP = (ad, "linearize_from_jvp")
#: Before 0.12, JAX loses the rules of `custom_jvp` functions as it hoists constants out of a linearized scan.
LOSSY_HOISTING = (loops, "_scan_known_hoisting") if jax.__version_info__ < (0, 12) else None
linear_transpose = vars(api).get("_linear_transpose", api.linear_transpose)
clear_cache = pjit.jit_evict_fn
trace_without_running = pjit.jit_trace
#: The getter of `tracer.sharding`, whose error takes a pass over the whole trace to word, and is then discarded.
slow_getter = untyped_core.Tracer.sharding.fget if jax.__version_info__ < (0, 12) else None
