"""What a trace is for, as far as its label in JAX tells."""

import functools
from collections.abc import Sequence
from typing import Any

from jax._src import (
    api,
    core,
)
from jax._src.interpreters import partial_eval as pe

from .aliases import Trace, Values
from .constructs import CALL_PRIMITIVES
from .tracing import StagingTrace

_EVICTABLE_TRACES = (
    *("jit", "scan", "while_cond", "while_body", "fori_loop", "cond", "switch", "checkpoint / remat", "shard_map"),
    *("custom_jvp fun", "custom_vjp fun", "remat3", "with_state"),
)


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


def is_jacfwd_pushforward(fun: Any) -> bool:
    """Whether `fun` is what `jacfwd` maps over the basis of its tangents."""
    return isinstance(fun, functools.partial) and fun.func is api._jvp


def all_known(trace: Trace, args: Values) -> bool:
    return all(trace.to_jaxpr_tracer(arg).is_known() for arg in args)


def has_own_cache(name: str) -> bool:
    """Whether a primitive's bodies may be a user's functions that were not traced through `TRACE_BODY`."""
    is_arithmetic = name.startswith(("scatter-", "scatter_"))
    return not is_arithmetic and name not in (*CALL_PRIMITIVES, "scan", "while", "cond", "custom_linear_solve")
