"""`Store`: state that simply persists between compiled steps."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, ParamSpec, TypeVar

import jax

from _jax_effects import compat
from _jax_effects.caching import staleness
from _jax_effects.core import traces
from _jax_effects.core.errors import refusal
from _jax_effects.core.traces import is_traced
from effects._names.patterns import as_dict
from effects._state.stateful import with_state
from effects._state.touched import LARGE, Replan
from effects._values.conversion import as_leaves
from effects._values.edits import Copies
from effects._values.tables import as_html
from effects._values.value_types import checked_type_of, type_of

from .owned_arrays import OwnedArrays
from .stages import StepStage, StoreStep
from .steps import Key, Layout, Plan, Step, keys_of

R = TypeVar("R")

P = ParamSpec("P")


#: No slot has this name, so it can stand for the set of names.
_NAMES = ""


class Store(MutableMapping[str, Any]):
    """A mutable mapping of slots, which the steps made by `jit` update in place. It is a pytree of its slots.

    Args:
        state: Any mapping from names to slots, such as the result of `.init`.

    Raises:
        EffectError: If a slot has anything but arrays and numbers in it.

    Example:
        >>> import effects as fx
        >>> store = fx.Store({"n": 0})
        >>> store["rate"] = 0.1
        >>> sorted(store)
        ['n', 'rate']
    """

    def __init__(self, state: Mapping[str, Any] | None = None) -> None:
        self._lock = threading.RLock()
        #: For each slot, its structure and the keys of its leaves. None for a value in `_unchecked`.
        self._slots: dict[str, tuple[Any, list[Key]] | None] = {}
        self._arrays = OwnedArrays()
        #: What `jax.tree.map` and the like have put in. It can be anything, and is kept as it is until a step runs.
        self._unchecked: dict[str, Any] = {}
        #: Equal for equal names and types, and None when they have changed.
        self._layout: Layout | None = None
        #: The containers that users have read, and the values that traced functions have.
        self._copies = Copies()
        self._readings: dict[str, staleness.Reading] = {}
        self._running = self._is_traced = False
        self.update(as_dict({} if state is None else state))

    def jit(self, f: Callable[P, R], **jit_options: Any) -> StoreStep[P, R]:
        """Compiles a function with effects into a step that updates this store.

        Args:
            f: A function that uses slots or draws keys.
            **jit_options: The options of `jax.jit(f)`.

        Returns:
            The step. It is called as `f` is and gives `f`'s result. It has `.lower`, as a jitted function does.

        Raises:
            EffectError: If the step is called while JAX is tracing, or uses this store other than through effects.

        Example:
            >>> import effects as fx
            >>> store = fx.Store({"n": 0})
            >>> step = store.jit(lambda: fx.add_state("n", 1))
            >>> step(), step(), int(store["n"])
            (None, None, 2)
        """
        step = Step(f, jit_options)

        @traces.wraps(f)
        def run(*args: Any, **kwargs: Any) -> Any:
            return self._with_plan(step, self._run, args, kwargs)

        def lower(*args: Any, **kwargs: Any) -> StepStage:
            return self._with_plan(step, functools.partial(self._lower, step), args, kwargs)

        vars(run)["lower"] = lower
        return run

    def run(self, f: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Calls a function with effects on this store, without `jit`. Values are concrete, so `if` and `print` work.

        Args:
            f: A function that uses slots or draws keys.
            *args: Its arguments.
            **kwargs: Its keyword arguments.

        Returns:
            The result of `f`. If it raises, the store is unchanged.

        Raises:
            EffectError: If it is called while JAX is tracing, or `f` uses this store other than through effects.

        Example:
            >>> import effects as fx
            >>> store = fx.Store({"n": 0})
            >>> store.run(fx.add_state, "n", 2), int(store["n"])
            (None, 2)
        """
        _check_not_tracing(f)
        with self._lock:
            self._open(self._copies.of)
            return self._run_in_python(f, args, kwargs)

    def _with_plan(self, step: Step, action: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Calls `action(plan, args, kwargs)` with the lock held, and again whenever it has replaced the plan."""
        _check_not_tracing(step.f)
        with self._lock:
            self._open(self._copies.of)
            if self._layout is None:
                self._layout = self._find_layout()
            if compat.jit_is_disabled() and action == self._run:
                return self._run_in_python(step.f, args, kwargs)
            try:
                self._running = True
                while True:
                    try:
                        return action(step.plan_for(self._layout), args, kwargs)
                    except Replan:
                        continue
            finally:
                self._running = False

    def _open(self, names: Iterable[str]) -> None:
        """Begins each use of these slots, with the lock held."""
        if self._running:
            raise refusal(
                "A Store is used inside one of its own steps, where its values would be stale and its changes lost. "
                "Use get_state and set_state there."
            )
        if self._arrays.finished:
            self._arrays.settle()
        if self._copies.of and (edited := self._copies.edited(names)):
            name = edited[0].name
            del self._copies.of[name]  # one refusal is enough: the store goes on without the edit
            raise edited[0].refusal(f"store[{name!r}] = value")

    def _find_layout(self) -> Layout:
        self.update(self._unchecked.copy())
        return frozenset((name, checked_type_of(self._peek(name), f"'{name}'")) for name in self._slots)

    def _run(self, plan: Plan, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._readings:
            self._expire(plan.written_slots.intersection(self._readings))
        out = self._arrays.run(plan, args, kwargs)
        if self._copies.of:
            self._copies.of = {name: old for name, old in self._copies.of.items() if name not in plan.written_slots}
        return out

    def _run_in_python(self, f: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        old = self.copy()
        try:
            self._running = True
            out, new = with_state(f)(old, *args, **kwargs)
        finally:
            self._running = False
        self.update({name: value for name, value in new.items() if value is not old[name]})
        return out

    def _lower(self, step: Step, plan: Plan, args: Any, kwargs: dict[str, Any]) -> StepStage:
        layout, arrays = self._layout, self._arrays.of

        def run(compiled: Any, _: Plan, args: Any, kwargs: dict[str, Any]) -> Any:
            if self._layout != layout:
                raise refusal("This step was lowered for other slots than the Store has now. Lower it again.")
            return self._run(plan._replace(call=compiled), args, kwargs)

        lowered = plan.call.lower(plan.get_written(arrays), plan.get_read(arrays), *args, **kwargs)
        return StepStage(
            lowered, lambda compiled, *call: self._with_plan(step, functools.partial(run, compiled), *call)
        )

    def _expire(self, names: Iterable[str]) -> None:
        for name in names:
            if reading := self._readings.pop(name, None):
                reading.expire()

    def _peek(self, name: str) -> Any:
        slot = self._slots[name]
        return jax.tree.unflatten(slot[0], map(self._arrays.of.get, slot[1])) if slot else self._unchecked[name]

    def _read(self, names: Iterable[str], *, watch: bool) -> dict[str, Any]:
        with self._lock:
            self._open(names)
            values = {}
            self._note_traced(names)
            for name in names:
                if (slot := self._slots[name]) is None:
                    values[name] = self._unchecked[name]
                else:
                    leaves = self._arrays.lend(slot[1])
                    values[name] = self._copies.read(name, slot[0], leaves) if watch else slot[0].unflatten(leaves)
            return values

    def _note_traced(self, names: Iterable[str]) -> None:
        """If JAX is tracing, makes the trace depend on these slots, or on their absence."""
        if not self._is_traced and staleness.is_tracing():
            with self._lock:
                for name in names:
                    what = "the names" if name == _NAMES else f"'{name}'"
                    self._readings.setdefault(name, staleness.Reading(f"{what} in a Store")).bake_in()

    def _names(self) -> list[str]:
        self._note_traced([_NAMES])
        return list(self._slots)

    def _read_all(self, *, watch: bool) -> dict[str, Any]:
        with self._lock:
            return self._read(self._names(), watch=watch)

    def __getitem__(self, name: str) -> Any:
        return self._read([name], watch=True)[name]

    def __setitem__(self, name: str, value: Any) -> None:
        name = str.__str__(*as_dict({name: value}))
        kind = checked_type_of(value, f"'{name}'")
        if any(is_traced(leaf) for leaf in jax.tree.leaves(value)) and not self._is_traced:
            raise refusal(f"A traced value cannot be stored as '{name}'. Inside a step, use set_state.")
        self._check_writable(name)
        with compat.under_trace(compat.eval_trace):
            leaves = [_as_array(leaf, name) for leaf in jax.tree.leaves(value)]
        keys = keys_of(name, len(leaves))
        with self._lock:
            self._open(())
            if self._layout is None or (name, kind) not in self._layout:
                self._forget(name)
            self._expire([name] if name in self._slots else [name, _NAMES])
            self._copies.written(name, value)
            self._arrays.put(keys, leaves)
            self._slots[name] = kind.tree, keys

    def __delitem__(self, name: str) -> None:
        self._check_writable(name)
        with self._lock:
            self._open(())
            self._forget(name)
            self._expire([name, _NAMES])
            self._copies.of.pop(name, None)
            del self._slots[name]

    def _check_writable(self, name: str) -> None:
        if self._is_traced:
            raise refusal(
                f"'{name}' is changed in a Store that JAX has rebuilt for a traced function, so the caller's Store "
                "would not see it. Return the new value, or make the function a step with store.jit."
            )

    def _forget(self, name: str) -> None:
        self._layout = None
        self._unchecked.pop(name, None)
        self._arrays.remove((self._slots.get(name) or (None, ()))[1])

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

    def __len__(self) -> int:
        self._note_traced([_NAMES])
        return len(self._slots)

    def __contains__(self, name: object) -> bool:
        self._note_traced([_NAMES])
        return name in self._slots

    def copy(self) -> dict[str, Any]:
        """All slots as of one moment, even while other threads take steps.

        Returns:
            A dict that is yours to edit. Later steps do not change its arrays.

        Raises:
            EffectError: If a slot has been lost, or an edit to one has not been written back.

        Example:
            >>> import effects as fx
            >>> store = fx.Store({"n": 0})
            >>> before, _ = store.copy(), store.jit(lambda: fx.add_state("n", 1))()
            >>> int(before["n"]), int(store["n"])
            (0, 1)
        """
        return self._read_all(watch=False)

    def items(self) -> Any:
        return self._read_all(watch=True).items()

    def values(self) -> Any:
        return self._read_all(watch=True).values()

    def __reduce__(self) -> Any:
        return Store, (self.copy(),)

    def _peek_all(self) -> dict[str, Any]:
        """For printing, which must not wait for a step or cause a copy."""
        with self._lock:
            return {name: self._peek(name) for name in self._slots}

    def __repr__(self) -> str:
        slots = (f"{name!r}: {type_of(value) or repr(value)}" for name, value in self._peek_all().items())
        return "Store({" + ", ".join(slots) + "})"

    def _repr_html_(self) -> str:
        def row(name: str, value: Any) -> list[str]:
            kind = type_of(value)
            return [name, kind.summary(), f"{kind.size():,}"] if kind else [name, type(value).__name__, ""]

        return as_html([["slot", "type", "size"], *itertools.starmap(row, self._peek_all().items())])


def _check_not_tracing(f: Callable[..., Any]) -> None:
    if not compat.is_top_level():
        raise refusal(
            f"The step '{getattr(f, '__name__', f)}' of a Store is called while JAX is tracing, so its update would "
            "not happen with each run. Call the plain function inside one step, or use with_state."
        )


def _as_array(leaf: Any, name: str) -> Any:
    if isinstance(leaf, jax.Array) and leaf.nbytes > LARGE:
        return leaf  # even if it is weakly typed, since converting would copy it
    return as_leaves(leaf, checked_type_of(leaf, f"'{name}'"), f"'{name}'")[0]


def _flatten(store: Store) -> tuple[list[Any], tuple[str, ...]]:
    slots = store.copy()
    names = tuple(sorted(slots))
    return [slots[name] for name in names], names


def _flatten_with_keys(store: Store) -> tuple[list[Any], tuple[str, ...]]:
    values, names = _flatten(store)
    return list(zip(map(jax.tree_util.DictKey, names), values, strict=True)), names


def _unflatten(names: tuple[str, ...], values: Iterable[Any]) -> Store:
    store = Store()
    store._unchecked, store._slots = dict(zip(names, values, strict=True)), dict.fromkeys(names)
    store._is_traced = not compat.is_top_level()
    return store


jax.tree_util.register_pytree_with_keys(Store, _flatten_with_keys, _unflatten, _flatten)
