"""`with_state`, which turns a function with effects into a pure one."""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, overload

import jax

from _jax_effects import compat
from _jax_effects.compat import Values
from _jax_effects.core.errors import refusal
from _jax_effects.core.requests import Handler, Request
from _jax_effects.discharge.equations import equations_in
from effects._names.patterns import Pattern, as_dict, check_pattern

from .description import Description, describe
from .handler import StateHandler
from .initialization import initialize, trace_on_arrays
from .slots import Options, SlotTable

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
State = dict[str, Any]


class _Keep(Handler):
    """Leaves requests in the jaxpr."""

    def answer(self, request: Request, args: Values) -> Values:
        return request.staged(self.trace, args)


class Stateful(Generic[P, R]):
    """What `with_state` gives: a pure function `g(state, /, *args, **kwargs) -> (out, new_state)`."""

    def __init__(self, f: Callable[P, R], options: Options) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f, self._options = f, options

    def __call__(self, state: Mapping[str, Any], /, *args: P.args, **kwargs: P.kwargs) -> tuple[R, State]:
        state = as_dict(state)
        handler = StateHandler(SlotTable.of(state, self._options), state)
        out = handler.call(self._f, *args, **kwargs)
        return out, state | handler.changes()

    def init(self, key: Any, /, *args: Any, **kwargs: Any) -> State:
        """The initial state. `key` may be None if nothing is random, and arrays may be `ShapeDtypeStruct`s."""
        return initialize(self._f, self._options, key, args, kwargs)

    def make_jaxpr(self, state: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        """The program before discharge, with its `get_state` and `set_state` equations."""
        return self._trace(SlotTable.of(as_dict(state), self._options), args, kwargs)

    def describe(self, state: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Description:
        """A table of the slots: type, size, access, and the line that first touches each. Computes nothing."""
        slots = SlotTable.of(as_dict(state), self._options)
        jaxpr = self._trace(slots, args, kwargs)
        return describe(slots, slots.run(equations_in, [jaxpr]))

    def _trace(self, slots: SlotTable, args: Any, kwargs: dict[str, Any]) -> compat.Jaxpr:
        def run(*args: Any, **kwargs: Any) -> list[Any]:
            out = _Keep().run(self._f, *args, **kwargs)
            return [leaf for leaf in jax.tree.leaves(out) if isinstance(leaf, jax.Array)]

        return slots.run(trace_on_arrays, run, args, kwargs)[0]

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> "Stateful[P, R]": ...
    @overload
    def __get__(
        self: "Stateful[Concatenate[Any, Q], R]", instance: object, owner: type | None = None
    ) -> "Stateful[Q, R]": ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None or not hasattr(self._f, "__get__"):
            return self
        return Stateful(self._f.__get__(instance, owner), self._options)

    @property
    def __signature__(self) -> inspect.Signature:
        """With the state first, so that `jit` maps `static_argnames` to the right positions."""
        try:
            signature = inspect.signature(self._f)
        except ValueError:
            signature = inspect.signature(lambda *args, **kwargs: None)
        name = "state"
        while name in signature.parameters:
            name += "_"
        first = inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY)
        return inspect.Signature([first, *signature.parameters.values()])


def with_state(f: Callable[P, R], *, only: Pattern | None = None, axis_name: Any = None) -> Stateful[P, R]:
    """Makes `f` a pure function of its state: `g(state, /, *args, **kwargs) -> (out, new_state)`.

    >>> import effects as fx
    >>> double = fx.with_state(lambda: fx.set_state("x", 2 * fx.get_state("x")))
    >>> int(double({"x": 3})[1]["x"])
    6

    With `only`, it handles the matching names and passes the others to an enclosing `with_state`. `axis_name` names
    the enclosing `vmap` or `shard_map` axes whose lanes share this state; `()` means independent copies.
    """
    if not callable(f):
        raise refusal(f"with_state takes a function. Got {type(f).__name__}.")
    names = axis_name if axis_name is None or isinstance(axis_name, tuple) else (axis_name,)
    if names is not None and not (all(isinstance(name, Hashable) for name in names) and len({*names}) == len(names)):
        raise refusal(f"axis_name takes a name or a tuple of different names. Got {axis_name!r}.")
    return Stateful(f, Options(None if only is None else check_pattern(only), names))
