"""`Store`: state that simply persists between compiled steps."""

import inspect
import itertools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import jax

from interpreters import compat, traces
from interpreters.errors import refusal

from .interrupts import Uninterrupted
from .lookup import Options, Slots
from .patterns import as_dict
from .slot_types import as_leaves, checked_type_of
from .state_handler import StateHandler

#: An array with more bytes than this is only copied before donation if something else really refers to it.
_LARGE = 1 << 20


class Store(MutableMapping[str, Any]):
    """A mutable mapping of slots, which the steps made by `jit` update in place.

    >>> import effects as fx
    >>> store = fx.Store({"n": 0})
    >>> step = store.jit(lambda: fx.add_state("n", 1))
    >>> step(), step(), int(store["n"])
    (None, None, 2)
    """

    def __init__(self, state: Mapping[str, Any] | None = None) -> None:
        self._lock = threading.RLock()
        self._slots: dict[str, Any] = {}
        self._types: dict[str, Any] = {}
        #: Changes with the names or types of the slots.
        self._layout = object()
        #: The slots whose arrays a user may hold, which therefore cannot be donated.
        self._lent: set[str] = set()
        #: The step that ran last. It keeps its slots in flat lists until something else needs them.
        self._resident: _Step | None = None
        self.update(as_dict({} if state is None else state))

    def jit(self, f: Callable[..., Any], **jit_options: Any) -> Callable[..., Any]:
        """Compiles `f`. Calling the result gives `f`'s result and updates the store. The options are `jax.jit`'s."""
        step = _Step(self, f, jit_options)

        @traces.wraps(f)
        def run(*args: Any, **kwargs: Any) -> Any:
            return step.run(args, kwargs)

        return run

    def _settled(self) -> dict[str, Any]:
        if self._resident is not None:
            self._slots.update(self._resident.written_slots())
            resident, self._resident = self._resident, None
            resident.release()
        return self._slots

    def __getitem__(self, name: str) -> Any:
        with self._lock:
            slot = self._settled()[name]
            self._lent.add(name)
            return jax.tree.map(lambda leaf: leaf, slot)

    def __setitem__(self, name: str, value: Any) -> None:
        (name,) = as_dict({name: value})
        kind = checked_type_of(value, f"'{name}'")
        if any(isinstance(leaf, compat.Tracer) for leaf in jax.tree.leaves(value)):
            raise refusal(f"A traced value cannot be stored as '{name}'. Inside a step, use set_state.")
        with jax.core.eval_context():
            slot = jax.tree.unflatten(kind.tree, as_leaves(value, kind, f"'{name}'"))
        with self._lock:
            slots = self._settled()
            self._lent.add(name)
            if self._types.get(name) != kind:
                self._layout = object()
            slots[name], self._types[name] = slot, kind

    def __delitem__(self, name: str) -> None:
        with self._lock:
            self._layout = object()
            del self._settled()[name], self._types[name]

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._slots))

    def __len__(self) -> int:
        return len(self._slots)

    def __contains__(self, name: object) -> bool:
        return name in self._slots

    def copy(self) -> dict[str, Any]:
        """All slots as of one moment, even while other threads take steps."""
        with self._lock:
            return {name: self[name] for name in self._slots}

    def items(self) -> Any:
        return self.copy().items()

    def values(self) -> Any:
        return self.copy().values()

    def __reduce__(self) -> Any:
        return Store, (self.copy(),)

    def __repr__(self) -> str:
        return "Store({" + ", ".join(f"{name!r}: {kind}" for name, kind in self._types.items()) + "})"
