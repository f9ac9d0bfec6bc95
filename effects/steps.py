"""Compiles a function for a `Store`, so that a call passes only the slots it touches and returns those it writes."""

import dataclasses
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax

from interpreters import compat
from interpreters.errors import refusal

from .lookup import Options, Slots
from .slot_types import SlotType
from .state_handler import StateHandler

#: The number of bytes above which it is worth some work to avoid copying an array.
LARGE = 1 << 20

#: Identifies one leaf of one slot.
Key = str
#: The names and types of a store's slots. A frozenset remembers its hash.
Layout = frozenset[tuple[str, SlotType]]


def keys_of(name: str, kind: SlotType) -> list[Key]:
    return [sys.intern(f"{index}:{name}") for index in range(len(kind.avals))]


class Plan(NamedTuple):
    """`call(written, read, *args, **kwargs)` donates the arrays of `written`, and gives `(out, their successors)`."""

    call: Callable[..., Any]
    written: list[Key]
    #: These pick the arrays to pass from all of a store's.
    get_written: Callable[[dict[Key, Any]], Sequence[Any]]
    get_read: Callable[[dict[Key, Any]], Sequence[Any]]


def _getter(keys: list[Key]) -> Callable[[dict[Key, Any]], Sequence[Any]]:
    return operator.itemgetter(*keys) if len(keys) > 1 else lambda arrays: tuple([arrays[key] for key in keys])


class Replan(Exception):
    """Tracing has shown that a step touches more slots than its plan passes, and has replaced the plan."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Touched:
    read: frozenset[str]
    written: frozenset[str]


class Step:
    def __init__(self, f: Callable[..., Any], options: dict[str, Any]) -> None:
        if not callable(f):
            raise refusal(f"store.jit takes a function. Got {type(f).__name__}.")
        self.f, self.options = f, _options_after_slots(f, options)
        self.plans: dict[Layout, Plan] = {}

    def plan_for(self, layout: Layout) -> Plan:
        if layout not in self.plans:
            self.plans[layout] = self._plan(layout, self._traced(dict(layout)), _Touched(frozenset(), frozenset()))
        return self.plans[layout]

    def _jit(self, fun: Any, options: dict[str, Any]) -> Any:
        fun.__name__ = fun.__qualname__ = getattr(self.f, "__name__", "step")
        return jax.jit(fun, **options)

    def _traced(self, types: dict[str, SlotType]) -> Callable[..., Any]:
        """Runs the Python of `f`. A new plan finds this trace cached, since it does not depend on the plan."""

        def traced(state: dict[str, Any], _: None, /, *args: Any, **kwargs: Any) -> Any:
            handler = StateHandler(Slots(dict(types), Options()), state)
            out = handler.call(self.f, *args, **kwargs)
            return out, handler.changes(), _Touched(frozenset(handler.read), frozenset(handler.changed))

        return self._jit(traced, {name: self.options[name] for name in ("static_argnums", "static_argnames")})

    def _plan(self, layout: Layout, traced: Callable[..., Any], touched: _Touched) -> Plan:
        types = dict(layout)
        written, read = sorted(touched.written), sorted(touched.read - touched.written)

        def call(donated: Sequence[Any], kept: Sequence[Any], /, *args: Any, **kwargs: Any) -> Any:
            leaves = iter([*donated, *kept])
            state = {name: [next(leaves) for _ in types[name].avals] for name in [*written, *read]}
            for name, kind in types.items():
                # The zeros are never computed: if the step touches them, this trace is abandoned.
                state[name] = jax.tree.unflatten(kind.tree, state.get(name) or map(compat.zeros, kind.avals))
            out, changes, found = traced(state, None, *args, **kwargs)
            if not (found.written <= touched.written and found.read <= touched.read | touched.written):
                wider = _Touched(found.read | touched.read, found.written | touched.written)
                self.plans[layout] = self._plan(layout, traced, wider)
                raise Replan
            return out, list(map(_replacing, donated, jax.tree.leaves([changes.get(n, state[n]) for n in written])))

        def keys(names: Iterable[str]) -> list[Key]:
            return [key for name in names for key in keys_of(name, types[name])]

        return Plan(self._jit(call, self.options), keys(written), _getter(keys(written)), _getter(keys(read)))


def _options_after_slots(f: Callable[..., Any], options: dict[str, Any]) -> dict[str, Any]:
    """The options of `jax.jit(f)`, for a function that takes two tuples of arrays first and returns one last."""
    moved = compat.resolved_argument_options(jax.jit(f, **options))
    for name in "static_argnums", "donate_argnums":
        moved[name] = [index + 2 if index >= 0 else index for index in moved[name]]
    moved["donate_argnums"].append(0)
    if (shardings := options.get("in_shardings")) is not None:
        if not isinstance(shardings, tuple | list):
            raise refusal("store.jit needs in_shardings as a tuple, with one entry for each argument of the step.")
        moved["in_shardings"] = (None, None, *shardings)
    if (shardings := options.get("out_shardings")) is not None:
        moved["out_shardings"] = (shardings, None)
    return options | moved


def _replacing(old: Any, new: Any) -> Any:
    """`new`, seeming to use `old`. JAX would not donate an array that is overwritten without being read."""
    return jax.lax.select(True, new, old) if old.nbytes > LARGE else new
