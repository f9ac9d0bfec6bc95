"""Compiles a function for a `Store`, so that a call passes only the slots it touches and returns those it writes."""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import jax

from _jax_effects import compat
from _jax_effects.core.errors import refusal
from _jax_effects.core.markers import marker
from effects._state.slots import Options
from effects._state.touched import NoSlots, Replan, Touched, getter, jit_named_like, replacing, traced_on_all_slots
from effects._values.value_types import SlotType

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


class Step:
    """A function and its plans. The first plan passes no slots, and is widened when a trace needs more."""

    def __init__(self, f: Callable[..., Any], options: dict[str, Any]) -> None:
        if not callable(f):
            raise refusal(f"store.jit takes a function. Got {type(f).__name__}.")
        self.f, self.options = f, _options_after_slots(f, options)
        self.plans: dict[tuple[Layout, bool], Plan] = {}
        self.traced = traced_on_all_slots(f, Options(), self.options)

    def plan_for(self, layout: Layout) -> Plan:
        # Under `debug_nans` any step can fail, and JAX needs the inputs again to find where.
        key = layout, compat.checks_special_values()
        if key not in self.plans:
            self._plan(key, Touched(), donates=not key[1])
        return self.plans[key]

    def _plan(self, key: tuple[Layout, bool], touched: Touched, donates: bool) -> None:
        types, untried = dict(key[0]), []
        written, read = sorted(touched.written), sorted(touched.read)

        def replan(touched: Touched, donates: bool) -> NoReturn:
            self._plan(key, touched, donates)
            raise Replan

        def call(*args: Any, **kwargs: Any) -> Any:
            leaves = iter([*args[0], *args[1]])
            state = {name: [next(leaves) for _ in types[name].avals] for name in [*written, *read]}
            for name, kind in types.items():
                state[name] = jax.tree.unflatten(kind.tree, state.get(name) or map(compat.zeros, kind.avals))
            out, changes, found = self.traced(state, NoSlots(), *args[2:], **kwargs)
            if found | touched != touched:
                replan(found | touched, donates)
            arrays = list(map(replacing, args[0], jax.tree.leaves([changes.get(n, state[n]) for n in written])))
            if donates and arrays:
                arrays[-1] = _if_callbacks_p.bind(arrays[-1], then=functools.partial(replan, touched, donates=False))
            untried.append(None)
            return out, arrays

        def keys(names: Iterable[str]) -> list[Key]:
            return [key for name in names for key in keys_of(name, len(types[name].avals))]

        options = self.options | {"donate_argnums": self.options["donate_argnums"] + [0] * donates}
        getters = getter(keys(written)), getter(keys(read))
        self.plans[key] = Plan(
            jit_named_like(self.f, call, options),
            keys(written),
            keys(read),
            touched.written,
            donates,
            untried,
            *getters,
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
