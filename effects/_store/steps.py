"""Compiles a function for a `Store`, so that a call passes only the slots it touches and returns those it writes."""

import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import jax

from _jax_effects import compat
from _jax_effects.core.errors import refusal
from _jax_effects.core.markers import marker
from effects._state.handler import StateHandler
from effects._state.slots import Options, SlotTable
from effects._values.value_types import SlotType

#: The number of bytes above which it is worth some work to avoid copying an array.
LARGE = 1 << 20

#: Identifies one leaf of one slot.
Key = str
#: The names and types of a store's slots. A frozenset remembers its hash.
Layout = frozenset[tuple[str, SlotType]]


def keys_of(name: str, count: int) -> list[Key]:
    return [sys.intern(f"{index}:{name}") for index in range(count)]


class Plan(NamedTuple):
    """How to call a step for one layout of the store. `call(written, read, *args, **kwargs)` gives `(out, new
    written)`.
    """

    call: Any
    written: list[Key]
    read: list[Key]
    #: The slots that `written` belongs to.
    written_slots: frozenset[str]
    #: False if the step may fail as it runs, in which case the old arrays must survive.
    donates: bool
    #: Not empty from the tracing of `call` until its first run.
    untried: list[None]
    #: These pick the arrays to pass from all of a store's.
    get_written: Callable[[dict[Key, Any]], Sequence[Any]]
    get_read: Callable[[dict[Key, Any]], Sequence[Any]]


def _getter(keys: list[Key]) -> Callable[[dict[Key, Any]], Sequence[Any]]:
    return operator.itemgetter(*keys) if len(keys) > 1 else lambda arrays: tuple([arrays[key] for key in keys])


class Replan(Exception):
    """The step touches more slots than its plan passes, or can fail. The plan has been replaced: try again."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Touched:
    """The names of the slots that a trace has read and written."""

    read: frozenset[str]
    written: frozenset[str]


class Step:
    """A function and its plans. The first plan passes no slots, and is widened when a trace needs more."""

    def __init__(self, f: Callable[..., Any], options: dict[str, Any]) -> None:
        if not callable(f):
            raise refusal(f"store.jit takes a function. Got {type(f).__name__}.")
        self.f, self.options = f, _options_after_slots(f, options)
        self.plans: dict[tuple[Layout, bool], Plan] = {}
        self.traces: dict[Layout, Callable[..., Any]] = {}

    def plan_for(self, layout: Layout) -> Plan:
        # Under `debug_nans` any step can fail, and JAX needs the inputs again to find where.
        key = layout, compat.checks_special_values()
        if key not in self.plans:
            self._plan(key, _Touched(frozenset(), frozenset()), donates=not key[1])
        return self.plans[key]

    def _jit(self, fun: Any, options: dict[str, Any]) -> Any:
        fun.__name__ = fun.__qualname__ = getattr(self.f, "__name__", "step")
        return jax.jit(fun, **options)

    def _traced(self, types: dict[str, SlotType]) -> Callable[..., Any]:
        """Runs the Python of `f`. A new plan finds this trace cached, since it does not depend on the plan."""

        def traced(*args: Any, **kwargs: Any) -> Any:  # no named parameter, which a keyword of `f` could clash with
            handler = StateHandler(SlotTable(dict(types), Options()), args[0])
            out = handler.call(self.f, *args[2:], **kwargs)
            return out, handler.changes(), _Touched(frozenset(handler.read), frozenset(handler.changed))

        return self._jit(traced, {name: self.options[name] for name in ("static_argnums", "static_argnames")})

    def _plan(self, key: tuple[Layout, bool], touched: _Touched, donates: bool) -> None:
        types, untried = dict(key[0]), []
        traced = self.traces.get(key[0]) or self.traces.setdefault(key[0], self._traced(types))
        written, read = sorted(touched.written), sorted(touched.read - touched.written)

        def replan(touched: _Touched, donates: bool) -> NoReturn:
            self._plan(key, touched, donates)
            raise Replan

        def call(*args: Any, **kwargs: Any) -> Any:
            leaves = iter([*args[0], *args[1]])
            state = {name: [next(leaves) for _ in types[name].avals] for name in [*written, *read]}
            for name, kind in types.items():
                # The zeros are never computed: if the step touches them, this trace is abandoned.
                state[name] = jax.tree.unflatten(kind.tree, state.get(name) or map(compat.zeros, kind.avals))
            out, changes, found = traced(state, None, *args[2:], **kwargs)
            if not (found.written <= touched.written and found.read <= touched.read | touched.written):
                replan(_Touched(found.read | touched.read, found.written | touched.written), donates)
            arrays = list(map(_replacing, args[0], jax.tree.leaves([changes.get(n, state[n]) for n in written])))
            if donates and arrays:
                arrays[-1] = _if_callbacks_p.bind(arrays[-1], then=functools.partial(replan, touched, donates=False))
            untried.append(None)
            return out, arrays

        def keys(names: Iterable[str]) -> list[Key]:
            return [key for name in names for key in keys_of(name, len(types[name].avals))]

        options = self.options | {"donate_argnums": self.options["donate_argnums"] + [0] * donates}
        getters = _getter(keys(written)), _getter(keys(read))
        self.plans[key] = Plan(
            self._jit(call, options), keys(written), keys(read), touched.written, donates, untried, *getters
        )


def _on_lowering(lowering: Any, then: Callable[[], None]) -> None:
    if compat.has_host_callbacks(lowering):
        then()


# The last equation of a step. A Python callback can raise, and some appear only as the step is lowered, as in Lineax.
_if_callbacks_p = marker("if_callbacks", on_lowering=_on_lowering)


def _options_after_slots(f: Callable[..., Any], options: dict[str, Any]) -> dict[str, Any]:
    """The options of `jax.jit(f)`, for a function that takes two tuples of arrays first and returns one last."""
    moved = compat.resolved_argument_options(jax.jit(f, **options))
    for name in "static_argnums", "donate_argnums":
        moved[name] = [index + 2 if index >= 0 else index for index in moved[name]]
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
