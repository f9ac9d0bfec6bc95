"""Shares a function's trace between all handlers none of whose operations it calls, and with no handler at all.

Each jaxpr has a record of the operations that were called to trace it. It takes on the records of the functions that it
calls, also when JAX has cached them and their Python does not run.
"""

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

from _jax_effects import compat
from _jax_effects.compat import Function, Jaxpr
from _jax_effects.core import context
from _jax_effects.core.thread_value import ThreadValue

from . import staleness, stand_ins
from .clauses import open_handlers, without_clauses

#: In a record, it stands for all operations.
_ANY = "any operation"
_records: weakref.WeakKeyDictionary[Jaxpr, set[Hashable]] = weakref.WeakKeyDictionary()
#: What the innermost function being traced has called so far.
_called: ThreadValue[set[Hashable] | None] = ThreadValue(None)


def note(operation: Hashable) -> None:
    if (called := _called.value) is not None:
        called.add(operation)


def note_any() -> None:
    """For Python that may call operations out of our sight, such as a rule that JAX runs later."""
    note(_ANY)
    for handler in open_handlers():
        handler.claim_key()


class Recording:
    """A `with` block around a call that traces a function or finds it in a cache. Set `jaxpr` to the result."""

    jaxpr: Jaxpr = None

    def __enter__(self) -> "Recording":
        self._enclosing = _called.value
        self._own = _called.value = set()
        return self

    def __exit__(self, *_: object) -> None:
        _called.value, record = self._enclosing, self._own
        if self.jaxpr is not None:
            record |= _records.get(self.jaxpr, record)
            if record:
                _records[self.jaxpr] = record
        if self._enclosing is not None:
            self._enclosing |= record


class _Shared(NamedTuple):
    """A trace in which no clause ran, and what else it depends on."""

    traced: Any
    was_under_handler: bool
    depends_on_name: bool
    readings: frozenset[staleness.Reading]


@compat.cached_per_function
def _shared(fun: Function, *args: Any, **kwargs: Any) -> list[_Shared]:
    return []


def forget(fun: Function) -> None:
    _shared.evict_weakref(fun)


class SharedTrace:
    """The place where a function's trace for these arguments is kept, whatever the handlers around it."""

    def __init__(self, fun: Function, *args: Any, **kwargs: Any) -> None:
        self.handlers, path = open_handlers(), context.local.context.path
        self.entry = without_clauses().run(lambda: _shared(stand_ins.stand_in(fun), path, *args, **kwargs))

    def find(self) -> Any:
        """A trace that was made under other handlers and is right under these, or None."""
        for shared in self.entry:
            jaxpr, is_new_here = shared.traced[0], self.handlers or shared.was_under_handler
            if is_new_here and self._calls_no_clause(jaxpr) and not _may_hide_calls(jaxpr):
                if shared.depends_on_name:
                    context.local.context.depend_on_scope_name()
                if staleness.bake_in_if_fresh(shared.readings):
                    return shared.traced
        return None

    def offer(self, traced: Any, readings: frozenset[staleness.Reading]) -> None:
        is_known = any(shared.traced is traced for shared in self.entry)
        if not is_known and self._calls_no_clause(traced[0]):
            depends_on_name = context.local.context.token.depends_on_name
            self.entry[:] = [_Shared(traced, bool(self.handlers), depends_on_name, readings)]

    def _calls_no_clause(self, jaxpr: Jaxpr) -> bool:
        record = _records.get(jaxpr, set())
        return all(_ANY not in record and record.isdisjoint(handler.replaces) for handler in self.handlers)


@compat.cached_per_jaxpr
def _may_hide_calls(jaxpr: Jaxpr) -> bool:
    """Whether a body in `jaxpr` may have come from a cache that leaves no record, as those of `reduce` do."""
    bodies = ((eqn, body) for eqn in jaxpr.eqns for body in compat.bodies_in(eqn.params))
    return any(compat.has_own_cache(compat.name_of(eqn)) or _may_hide_calls(body) for eqn, body in bodies)
