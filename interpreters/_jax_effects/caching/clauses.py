"""The context item of one `handle`, and its part in JAX's cache keys.

A trace that has run a clause is only right for that clause. But most calls under a handler run none, and a key that
named the clauses would make each new handler miss every cache. So a handler borrows an anonymous key, and passes it on
to the next handler of the same operations. If one of its clauses does run, it claims the key for good.
"""

import collections
import functools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from _jax_effects.core import context


class _Key:
    """Compares by identity. It does not keep the clauses alive, as JAX's caches would then do."""

    watching: Sequence[Any] = ()


#: By the ids of the operations and clauses that have claimed it.
_claimed: weakref.WeakValueDictionary[frozenset[tuple[int, int]], _Key] = weakref.WeakValueDictionary()


@functools.lru_cache(maxsize=256)
def _spare_keys(operations: frozenset[Hashable]) -> collections.deque[_Key]:
    return collections.deque(maxlen=8)


def _allows_weak_references(target: object) -> bool:
    return bool(type(target).__weakrefoffset__)


class Clauses(context.ContextItem):
    """Maps operations to the functions that run in their place."""

    def __init__(self, clauses: Mapping[Hashable, Callable[..., Any]]) -> None:
        self.replaces, self.is_claimed = clauses, False
        self._ids = frozenset(zip(map(id, clauses), map(id, clauses.values()), strict=True))
        self._spare = _spare_keys(frozenset(clauses))
        try:
            self._key = self._spare.pop()
        except IndexError:
            self._key = _Key()

    def __del__(self) -> None:
        if not self.is_claimed:
            self._spare.append(self._key)

    def cache_key(self, path: str) -> Hashable:
        if not self.is_claimed and (key := _claimed.get(self._ids)):
            self.is_claimed, self._key = True, key
        return self._key

    def claim_key(self) -> None:
        """Records that what is being traced depends on these very clauses."""
        if self.is_claimed:
            return
        self.is_claimed = True

        def forget(_: object, ids: Any = self._ids, claimed: Any = _claimed) -> None:
            claimed.pop(ids, None)  # another object may get the id

        targets = *self.replaces, *self.replaces.values()
        self._key.watching = [weakref.ref(t, forget) if _allows_weak_references(t) else t for t in targets]
        _claimed.setdefault(self._ids, self._key)

    def lives_with(self) -> Sequence[Any]:
        return list(filter(_allows_weak_references, self.replaces.values()))


def open_handlers() -> list[Clauses]:
    return [item for item in context.items() if isinstance(item, Clauses)]


def without_clauses() -> context.Context:
    """The current context as it would be with no `handle` around it."""
    current = context.local.context
    items = tuple(item for item in current.items if not isinstance(item, Clauses))
    return current if len(items) == len(current.items) else context.Context(current.path, items, current)
