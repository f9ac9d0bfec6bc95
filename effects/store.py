"""`Store`: state that simply persists between compiled steps."""

import collections
import functools
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import jax

from interpreters import compat, traces
from interpreters.errors import refusal

from .interrupts import run_whole
from .patterns import as_dict
from .slot_types import SlotType, as_leaves, checked_type_of
from .stateful import with_state
from .steps import LARGE, Key, Layout, Plan, Replan, Step, keys_of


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
        #: For each slot, its type and the keys of its leaves in `_arrays`.
        self._slots: dict[str, tuple[SlotType, list[Key]]] = {}
        self._arrays: dict[Key, Any] = {}
        #: Equal for equal names and types, and None when they have changed.
        self._layout: Layout | None = None
        #: The arrays that a user may hold, which therefore cannot be donated.
        self._lent: set[Key] = set()
        #: What the last plan's call gave, from the instant that it returns until its arrays are stored.
        self._finished: list[Any] = []
        self._last_plan: Plan
        self._running = False
        self.update(as_dict({} if state is None else state))

    def jit(self, f: Callable[..., Any], **jit_options: Any) -> Callable[..., Any]:
        """Compiles `f`. Calling the result gives `f`'s result and updates the store. The options are `jax.jit`'s."""
        step = Step(f, jit_options)

        @traces.wraps(f)
        def run(*args: Any, **kwargs: Any) -> Any:
            if not compat.is_top_level():
                raise refusal(
                    f"The step '{getattr(f, '__name__', f)}' of a Store is called while JAX is tracing, so its update "
                    "would not happen with each run. Call the plain function inside one step, or use with_state."
                )
            with self._lock:
                self._open()
                if compat.jit_is_disabled():
                    return self._run_in_python(f, args, kwargs)
                if self._layout is None:
                    self._layout = frozenset((name, kind) for name, (kind, _) in self._slots.items())
                try:
                    self._running = True
                    while True:
                        try:
                            return self._run(step.plan_for(self._layout), args, kwargs)
                        except Replan:
                            continue
                finally:
                    self._running = False

        return run

    def _open(self) -> None:
        """Begins each use of the arrays, with the lock held."""
        if self._running:
            raise refusal(
                "A Store is used inside one of its own steps, where its values would be stale and its changes lost. "
                "Use get_state and set_state there."
            )
        if self._finished:
            self._settle()

    def _run_in_python(self, f: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        state = self.copy()
        try:
            self._running = True
            out, state = with_state(f)(state, *args, **kwargs)
        finally:
            self._running = False
        self._arrays |= {
            key: leaf
            for name, (_, keys) in self._slots.items()
            for key, leaf in zip(keys, jax.tree.leaves(state[name]), strict=True)
        }
        return out

    def _run(self, plan: Plan, args: Any, kwargs: dict[str, Any]) -> Any:
        if not plan.written:
            return plan.call((), plan.get_read(self._arrays), *args, **kwargs)[0]
        if self._lent and not self._lent.isdisjoint(plan.written):
            self._take_back([key for key in plan.written if key in self._lent])
        donated = plan.get_written(self._arrays)
        call = functools.partial(plan.call, donated, plan.get_read(self._arrays), *args, **kwargs)
        self._last_plan = plan
        # No bytecode runs between the call and the append, so no signal handler can.
        run_whole(self._finished.extend, map(operator.call, (call,)), donated)
        return self._settle()

    def _settle(self) -> Any:
        """Stores the arrays of the finished step, and gives its result. It can be repeated after an interrupt."""
        out, arrays = self._finished[0]
        self._arrays.update(zip(self._last_plan.written, arrays, strict=False))
        self._finished.clear()
        return out

    def _take_back(self, keys: list[Key]) -> None:
        """Replaces arrays that a user may hold by copies."""
        large = [key for key in keys if self._arrays[key].nbytes > LARGE]
        ours = set(self._only_ours(large)) if large else ()
        shared = [key for key in keys if key not in ours]
        copies = jax.device_put([self._arrays[key] for key in shared], may_alias=False)
        self._arrays.update(zip(shared, copies, strict=True))
        self._lent.difference_update(keys)

    def _only_ours(self, keys: list[Key]) -> list[Key]:
        probe = {0: object()}
        keys = [key for key in keys if sys.getrefcount(self._arrays[key]) == sys.getrefcount(probe[0])]
        # Two array objects can share a buffer, as after `device_put`.
        shapes = {self._arrays[key].shape for key in keys}
        alike = (array for array in jax.live_arrays() if array.shape in shapes)
        users = collections.Counter(address for array in alike for address in _buffers(array))
        return [key for key in keys if all(users[address] <= 1 for address in _buffers(self._arrays[key]))]

    def __getitem__(self, name: str) -> Any:
        with self._lock:
            self._open()
            kind, keys = self._slots[name]
            self._lent.update(keys)
            return jax.tree.unflatten(kind.tree, [self._arrays[key] for key in keys])

    def __setitem__(self, name: str, value: Any) -> None:
        as_dict({name: value})
        kind = checked_type_of(value, f"'{name}'")
        if any(isinstance(leaf, compat.Tracer) for leaf in jax.tree.leaves(value)):
            raise refusal(f"A traced value cannot be stored as '{name}'. Inside a step, use set_state.")
        with compat.under_trace(compat.eval_trace):
            leaves = [_as_array(leaf, name) for leaf in jax.tree.leaves(value)]
        keys = keys_of(name, kind)
        with self._lock:
            self._open()
            if self._slots.get(name, (None,))[0] != kind:
                self._forget(name)
            self._lent.update(keys)
            self._arrays.update(zip(keys, leaves, strict=True))
            self._slots[name] = kind, keys

    def __delitem__(self, name: str) -> None:
        with self._lock:
            self._open()
            self._forget(name)
            del self._slots[name]

    def _forget(self, name: str) -> None:
        self._layout = None
        for key in self._slots.get(name, (None, ()))[1]:
            del self._arrays[key]
            self._lent.discard(key)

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
        return "Store({" + ", ".join(f"{name!r}: {kind}" for name, (kind, _) in self._slots.items()) + "})"


def _as_array(leaf: Any, name: str) -> Any:
    if isinstance(leaf, jax.Array) and leaf.nbytes > LARGE:
        return leaf  # even if it is weakly typed, since converting would copy it
    return as_leaves(leaf, checked_type_of(leaf, f"'{name}'"), f"'{name}'")[0]


def _buffers(array: jax.Array) -> list[int]:
    if len(array.sharding.device_set) == 1:
        return [array.unsafe_buffer_pointer()]
    return [shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards]
