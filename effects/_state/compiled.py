"""`g.jit`: a jitted `with_state` function that passes in only the slots it touches, and gets back those it writes."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax

from _jax_effects import compat
from _jax_effects.core import context
from _jax_effects.core.errors import refusal
from _jax_effects.core.thread_value import ThreadValue
from effects._names.patterns import as_dict
from effects._values.value_types import type_of

from .slots import Options
from .touched import NoSlots, Replan, Touched, getter, jit_named_like, replacing, traced_on_all_slots

#: The whole state of the call under way. A plan needs it only when JAX traces.
_whole_state: ThreadValue[dict[str, Any]] = ThreadValue({})


class _Plan(NamedTuple):
    """`call(written, read, *args, **kwargs)` gives `(out, new written)`, or raises `Replan` as it is traced."""

    call: Any
    written: list[str]
    get_written: Callable[[Mapping[str, Any]], tuple[Any, ...]]
    get_read: Callable[[Mapping[str, Any]], tuple[Any, ...]]


class _Plans:
    """The plans for states with the same names. Choosing the wrong one costs time, but never gives a wrong result."""

    def __init__(self) -> None:
        self.by_slots: dict[Touched, _Plan] = {}
        self.by_signature: dict[Hashable, _Plan] = {}
        #: The plan, while all calls have had the same one. It spares them working out their signature.
        self.only: _Plan | None = None


class Compiled:
    """What `Stateful.jit` gives."""

    def __init__(
        self, pure: Callable[..., Any], f: Callable[..., Any], options: Options, jit_options: Mapping[str, Any]
    ) -> None:
        functools.update_wrapper(self, pure, updated=())
        self._pure, self._plans = pure, {}
        moved = compat.resolved_argument_options(jax.jit(pure, **jit_options))
        if 0 in moved["static_argnums"]:
            raise refusal("The state is argument 0 of g.jit, and cannot be static. The function's own start at 1.")
        self._static = [index - (index > 0) for index in moved["static_argnums"]], moved["static_argnames"]
        for name in "static_argnums", "donate_argnums":  # the state becomes two arguments, the written slots first
            moved[name] = [index + (index > 0) for index in moved[name]]
        self._jit_options = {**jit_options, **moved}
        self._traced = traced_on_all_slots(f, options, self._jit_options)

    def __call__(self, state: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        if compat.jit_is_disabled():
            return self._pure(state, *args, **kwargs)
        state = state.copy() if type(state) is dict else as_dict(state)
        plans = self._plans.get(tuple(state)) or self._plans.setdefault(tuple(as_dict(state)), _Plans())
        plan = plans.only or plans.by_signature.get(self._signature(args, kwargs)) or self._plan(None)
        enclosing = _whole_state.value
        try:
            _whole_state.value = state
            try:
                result = plan.call(plan.get_written(state), plan.get_read(state), *args, **kwargs)
            except Replan as needed:
                result, plan = None, self._adopt(plans, needed.args[0], self._signature(args, kwargs))
            # Not in the `except`, or an error in this call would be shown as a consequence of that one.
            out, written = result or plan.call(plan.get_written(state), plan.get_read(state), *args, **kwargs)
        finally:
            _whole_state.value = enclosing
        state.update(zip(plan.written, written, strict=True))
        return out, state

    def _signature(self, args: Any, kwargs: dict[str, Any]) -> Hashable:
        """What most often decides which slots are touched."""
        numbers, names = self._static
        static = [args[n] for n in numbers if -len(args) <= n < len(args)] + [kwargs.get(name) for name in names]
        leaves, tree = jax.tree.flatten((args, kwargs))
        return context.local.context.token, tree, *static, *(getattr(leaf, "shape", None) for leaf in leaves)

    def _adopt(self, plans: _Plans, touched: Touched, signature: Hashable) -> _Plan:
        plan = plans.by_slots.get(touched) or plans.by_slots.setdefault(touched, self._plan(touched))
        plans.by_signature[signature], plans.only = plan, plan if len(plans.by_slots) == 1 else None
        return plan

    def _plan(self, touched: Touched | None) -> _Plan:
        """With None, a plan whose only use is to find out the right one."""
        written, read = (sorted(names) for names in (touched.written, touched.read)) if touched else ([], [])

        def call(*args: Any, **kwargs: Any) -> Any:
            passed = dict(zip([*written, *read], [*args[0], *args[1]], strict=True))
            others = {name: value for name, value in _whole_state.value.items() if name not in passed}
            no_slots = {name: value for name, value in others.items() if type_of(value) is None}
            zeros = {name: jax.tree.map(_zeros_like, value) for name, value in others.items() if name not in no_slots}
            no_slots = NoSlots(tuple(no_slots), tuple(no_slots.values()))
            out, changes, found = self._traced(passed | zeros, no_slots, *args[2:], **kwargs)
            if found != touched:
                raise Replan(found)
            return out, tuple(jax.tree.map(replacing, passed[name], changes[name]) for name in written)

        options = self._jit_options | _shardings(self._jit_options, written, read)
        return _Plan(jit_named_like(self._pure, call, options), written, getter(written), getter(read))


def _zeros_like(leaf: Any) -> Any:
    return compat.zeros(compat.abstract(leaf))


def _shardings(options: Mapping[str, Any], written: list[str], read: list[str]) -> dict[str, Any]:
    """The shardings of `jax.jit(g)`, where those of the state may be a dict, for a plan's function."""

    def of(names: list[str], state: Any) -> Any:
        if isinstance(state, Mapping) and (missing := [name for name in names if name not in state]):
            raise refusal(
                f"The shardings for g.jit have no entry for '{missing[0]}'. fx.match makes one for each slot."
            )
        return tuple(state[name] for name in names) if isinstance(state, Mapping) else state

    changes = {}
    if isinstance(given := options.get("in_shardings"), tuple | list) and not isinstance(given, jax.P):
        changes["in_shardings"] = of(written, given[0]), of(read, given[0]), *given[1:]
    if isinstance(given := options.get("out_shardings"), tuple | list) and not isinstance(given, jax.P):
        changes["out_shardings"] = given[0], of(written, given[1])
    return changes
