"""Why JAX is partially evaluating.

For `linearize` and `linear_transpose`, the known part is the program's one real run, so its effects happen. Other
partial evaluations only split a jaxpr, and must leave its effects where they are. The trace looks the same in both
cases, so the functions that start one set a flag here.
"""

import enum
import threading
from typing import Any

from _jax_effects import compat
from _jax_effects.compat import Function, Trace, Values


class Purpose(enum.Enum):
    #: The next partial evaluation runs the program.
    RUN = enum.auto()
    #: It hoists constants out of a scan.
    HOIST = enum.auto()


class _Local(threading.local):
    purpose: Purpose | None = None


_local = _Local()


def with_purpose(purpose: Purpose, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    previous = _local.purpose
    try:
        _local.purpose = purpose
        return original(*args, **kwargs)
    finally:
        _local.purpose = previous


def new_trace(original: Function, trace: Trace, /, *args: Any) -> None:
    original(trace, *args)
    trace.runs_program = _local.purpose is Purpose.RUN
    if trace.runs_program:
        _local.purpose = None


def runs_program(trace: Trace) -> bool:
    return getattr(trace, "runs_program", False)


def would_drop_jvp_rule(trace: Trace, args: Values) -> bool:
    is_hoisting = _local.purpose is Purpose.HOIST and isinstance(trace, compat.PartialEvalTrace)
    return is_hoisting and not compat.all_known(trace, args)
