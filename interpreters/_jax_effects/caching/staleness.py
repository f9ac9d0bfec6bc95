"""Drops the traces that have a mutable value baked in, once that value changes.

A value that is read while JAX traces becomes a constant of the trace, and JAX keeps traces. So each such `Reading`
remembers the functions that were being traced, and evicts them from JAX's caches when it expires.
"""

import copy
import weakref
from collections.abc import Iterable
from typing import Any, TypeVar

import jax

from _jax_effects import compat
from _jax_effects.compat import Function
from _jax_effects.core import traces
from _jax_effects.core.errors import refusal
from _jax_effects.core.thread_value import ThreadValue

T = TypeVar("T")


#: The functions being traced, outermost first. None stands for one whose trace JAX keeps out of our reach.
being_traced: ThreadValue[tuple[Function | None, ...]] = ThreadValue(())
#: For a traced function, and for each jaxpr and lowering made from it: the readings that it has baked in.
_readings: weakref.WeakKeyDictionary[Any, set["Reading"]] = weakref.WeakKeyDictionary()


class Reading:
    """One value of something mutable, as traced code has read it."""

    def __init__(self, what: str) -> None:
        self.what, self.is_stale = what, False
        self.functions: weakref.WeakSet[Function] = weakref.WeakSet()
        self.is_out_of_reach = False

    def bake_in(self) -> None:
        """Notes that all the functions being traced depend on this."""
        self.is_out_of_reach |= None in being_traced.value or _is_cached_elsewhere()
        for fun in filter(None, being_traced.value):
            self.functions.add(fun)
            _readings.setdefault(fun, set()).add(self)

    def expire(self) -> None:
        self.is_stale = True
        functions = list(self.functions)
        for fun in functions:
            _readings.pop(fun, None)
        if self.is_out_of_reach:
            jax.clear_caches()
        elif functions:
            compat.evict_traces(functions)


def is_tracing() -> bool:
    return bool(being_traced.value) or _is_cached_elsewhere()


def _is_cached_elsewhere() -> bool:
    return any(map(compat.may_be_cached_elsewhere, traces.ancestors(compat.current_trace())))


def note_body(fun: Function) -> None:
    """Sees each trace of a body, cached or not, so that the functions around it inherit its readings."""
    if _readings:
        _inherit(_readings.get(fun, ()))


def note_jit(fun: Function, jaxpr: compat.Jaxpr) -> None:
    """Sees each trace of a jitted function, cached or not."""
    if _readings and (readings := _readings.get(fun)):
        _readings.setdefault(jaxpr, set(readings))
        _inherit(readings)


def readings_of(fun: Function) -> frozenset[Reading]:
    return frozenset(_readings.get(fun, ()) if _readings else ())


def bake_in_if_fresh(readings: frozenset[Reading]) -> bool:
    """For a trace that was kept where `expire` does not evict it. Says whether it may still be used."""
    is_fresh = not any(reading.is_stale for reading in readings)
    if is_fresh:
        _inherit(readings)
    return is_fresh


def _inherit(readings: Iterable[Reading]) -> None:
    for reading in list(readings):
        reading.bake_in()
        if reading.is_stale:  # another thread has changed it meanwhile
            reading.expire()


def is_stale(jaxpr: compat.Jaxpr) -> bool:
    return bool(_readings) and any(reading.is_stale for reading in _readings.get(jaxpr, ()))


# What is compiled ahead of time cannot be traced again, so it refuses to run instead.


def lower(original: Function, traced: Any, /, **options: Any) -> Any:
    lowered = original(traced, **options)
    if readings := _readings.get(traced.jaxpr):
        _readings[lowered] = readings
    return lowered


def compile(original: Function, lowered: Any, /, *args: Any, **options: Any) -> Any:
    compiled = original(lowered, *args, **options)
    if readings := _readings.get(lowered):
        compat.redirect_calls(compiled, _while_fresh(copy.copy(compiled), readings))
    return compiled


def _while_fresh(compiled: Function, readings: set[Reading]) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        for reading in (reading for reading in readings if reading.is_stale):
            raise refusal(
                f"This function was compiled ahead of time with the value of {reading.what}, which has changed "
                "since. Pass the Store as an argument, or close over store.copy() to keep the old values."
            )
        return compiled(*args, **kwargs)

    return call
