"""Why JAX is partially evaluating.

For `linearize` and `linear_transpose`, the known part is the program's one real run, so its effects happen. Other
partial evaluations only split a jaxpr, and must leave its effects where they are. The trace looks the same in both
cases, so the functions that start one set a flag here.
"""

import enum
from typing import Any

from _jax_effects import compat
from _jax_effects.compat import Function, Trace, Values

from .thread_value import ThreadValue


class Purpose(enum.Enum):
    """What the partial evaluation that starts next is for."""

    #: The next partial evaluation runs the program.
    RUN = enum.auto()
    #: It hoists constants out of a scan.
    HOIST = enum.auto()


purpose: ThreadValue[Purpose | None] = ThreadValue(None)


def new_trace(original: Function, trace: Trace, /, *args: Any) -> None:
    original(trace, *args)
    trace.runs_program = purpose.value is Purpose.RUN
    if trace.runs_program:
        purpose.value = None


def runs_program(trace: Trace) -> bool:
    return getattr(trace, "runs_program", False)


def would_drop_jvp_rule(trace: Trace, args: Values) -> bool:
    is_hoisting = purpose.value is Purpose.HOIST and isinstance(trace, compat.PartialEvalTrace)
    return is_hoisting and not compat.all_known(trace, args)
