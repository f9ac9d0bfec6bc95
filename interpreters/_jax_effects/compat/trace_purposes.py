"""x"""

import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax._src import (
    api,
    core,
    pjit,
)
from jax._src.interpreters import partial_eval as pe

from .aliases import Trace
from .tracing import StagingTrace

_EVICTABLE_TRACES = (
    *("jit", "scan", "while_cond", "while_body", "fori_loop", "cond", "switch", "checkpoint / remat", "shard_map"),
    *("custom_jvp fun", "custom_vjp fun", "with_state"),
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
