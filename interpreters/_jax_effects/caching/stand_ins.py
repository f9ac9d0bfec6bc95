"""Makes JAX forget traces that can never be used again.

JAX keeps a function's traces as long as the function lives. But one made under a handler's clause is useless once
that clause is gone, so it is cached under a stand-in for the function that dies with the clause.
"""

import weakref
from typing import Any

from _jax_effects import compat
from _jax_effects.compat import Function
from _jax_effects.core import context, traces

from .clauses import open_handlers


class _StandIns:
    """The stand-ins for one set of clauses. They are forgotten when any of those clauses is freed."""

    def __init__(self, key: tuple[int, ...], lives_with: list[Any]) -> None:
        self.of: weakref.WeakKeyDictionary[Function, Function] = weakref.WeakKeyDictionary()
        self.calls: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.watching = [weakref.ref(keeper, lambda _, table=_tables: table.pop(key, None)) for keeper in lives_with]


_LASTING_CALLS = 8
_tables: dict[tuple[int, ...], _StandIns] = {}


def _held() -> tuple[context.OpenBlock, ...]:
    return context.local.context.held


def _current() -> _StandIns | None:
    lives_with = [keeper for item in context.items() for keeper in item.lives_with()]
    if any(block.is_suspended() or block.is_abandoned for block in _held()):
        lives_with.append(_held)  # any lasting object: code outside a suspended block must not find the block's traces
    if not lives_with:
        return None
    key = tuple(map(id, lives_with))
    return _tables.get(key) or _tables.setdefault(key, _StandIns(key, lives_with))


def stand_in(fun: Function) -> Function:
    """What to give JAX's caches in place of `fun`."""
    table = _current()
    if table is None or hasattr(fun, "_stands_in"):
        return fun
    if fun not in table.of:
        target: Any = weakref.ref(fun)
        call: Any = traces.wraps(fun)(lambda *args, **kwargs: target()(*args, **kwargs))
        call._stands_in = target
        del call.__wrapped__
        table.of[fun] = call
    return table.of[fun]


def behind(fun: Function) -> Function:
    """The function that `fun` stands in for, or else `fun` itself."""
    return vars(fun)["_stands_in"]() if hasattr(fun, "_stands_in") else fun


def forget(fun: Function) -> None:
    for table in list(_tables.values()):
        table.of.pop(fun, None)


def has_lasted(jaxpr: Any) -> bool:
    """Whether a jitted call may enter JAX's C++ cache.

    That cache would keep the executable after the clause is gone, so only a call that keeps being made is let in.
    """
    if _held():
        return False  # that cache would also answer the calls made while the generator is suspended
    table = _current() if any(handler.is_claimed for handler in open_handlers()) else None
    if table is None:
        return True
    table.calls[jaxpr] = table.calls.get(jaxpr, 0) + 1
    if table.calls[jaxpr] == _LASTING_CALLS:
        compat.reset_fast_path()  # it remembers the calls that were not let in
    return table.calls[jaxpr] > _LASTING_CALLS
