"""`with_state`, which turns a function with effects into a pure one."""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, overload

import jax

from _jax_effects import compat
from _jax_effects.compat import Values
from _jax_effects.core import context
from _jax_effects.core.errors import refusal
from _jax_effects.core.requests import Handler, Request
from _jax_effects.discharge.equations import equations_in
from effects._names.patterns import Pattern, as_dict, check_pattern

from .abstract_calls import trace_on_arrays
from .compiled import Compiled
from .description import Description, describe
from .handler import StateHandler
from .initialization import initialize
from .slots import Options, SlotTable

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
State = dict[str, Any]


class _Keep(Handler):
    """A handler that leaves the requests in the jaxpr."""

    def answer(self, request: Request, args: Values) -> Values:
        return request.staged(self.trace, args)


class Stateful(Generic[P, R]):
    """What `with_state` gives: a pure function `g(state, /, *args, **kwargs) -> (out, new_state)`.

    `state` is any mapping from names to slots, and is never changed. `new_state` is a dict with the same names and
    types.

    Example:
        >>> import jax, effects as fx
        >>> g = fx.with_state(lambda x: x * fx.get_state("scale"))
        >>> float(jax.jit(g)({"scale": 2.0}, 3.0)[0])
        6.0
    """

    def __init__(self, f: Callable[P, R], options: Options) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f, self._options = f, options

    def __call__(self, state: Mapping[str, Any], /, *args: P.args, **kwargs: P.kwargs) -> tuple[R, State]:
        state = as_dict(state)
        handler = StateHandler(SlotTable.of(state, self._options), state)
        out = handler.call(self._f, *args, **kwargs)
        return out, state | handler.changes()

    def init(self, key: Any, /, *args: Any, **kwargs: Any) -> State:
        """Makes the initial state. It traces the function, and computes only the initial values.

        Args:
            key: A random key, or None if no initial value is random.
            *args: Arguments of the function. Arrays may be `jax.ShapeDtypeStruct`s.
            **kwargs: Its keyword arguments.

        Returns:
            A dict with each slot that the function touches.

        Raises:
            EffectError: If a slot is read before it has an `init`, or its `init` has no single value.

        Example:
            >>> import effects as fx
            >>> int(fx.with_state(lambda: fx.add_state("n", 1, init=5)).init(None)["n"])
            5
        """
        return initialize(self._f, self._options, {}, None, key, *args, **kwargs)

    def init_from(self, saved: Mapping[str, Any], *, new: Pattern = ()) -> Callable[..., State]:
        """Makes a state from saved slots, and computes only those that are missing.

        Args:
            saved: Any mapping from names to slots, such as an `.npz` file. Its arrays are not copied.
            new: A pattern for the slots that may be missing.

        Returns:
            A function with the arguments of `init`. It gives all entries of `saved`, and the new slots. Their `init`s
            see the saved values.

        Raises:
            EffectError: One that lists all other missing slots, and all whose structure, shape or dtype does not fit.

        Example:
            >>> import effects as fx
            >>> g = fx.with_state(lambda: fx.get_state("average", init=fx.param("w", 0.0)))
            >>> float(g.init_from({"params/w": 3.0}, new="average")(None)["average"])
            3.0
        """
        return functools.partial(initialize, self._f, self._options, as_dict(saved), check_pattern(new))

    def jit(self, **jit_options: Any) -> Callable[Concatenate[Mapping[str, Any], P], tuple[R, State]]:
        """Like `jax.jit(g)`, but it passes in only the slots that a call touches, and gets back only those it writes.

        Args:
            **jit_options: The options of `jax.jit(g)`. Donating the state donates only the slots that are written.

        Returns:
            A pure function that is called as `g` is. In its new state, the other slots are the very same objects.

        Raises:
            EffectError: If the state is made a static argument.

        Example:
            >>> import jax.numpy as jnp, effects as fx
            >>> state = {"n": 0, "table": jnp.ones(1000)}
            >>> _, new = fx.with_state(lambda: fx.add_state("n", 1)).jit()(state)
            >>> int(new["n"]), new["table"] is state["table"]
            (1, True)
        """
        return Compiled(self, self._f, self._options, jit_options)

    def make_jaxpr(self, state: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        """Traces the function, and leaves its effects in the jaxpr.

        Args:
            state: A state, of which only the types are used.
            *args: Arguments of the function.
            **kwargs: Its keyword arguments.

        Returns:
            The jaxpr, with its `get_state` and `set_state` equations.

        Example:
            >>> import effects as fx
            >>> fx.with_state(lambda: fx.get_state("n")).make_jaxpr({"n": 0}).eqns[0].primitive
            get_state
        """
        return self._trace(SlotTable.of(as_dict(state), self._options), args, kwargs)

    def describe(self, state: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Description:
        """Tabulates what the function does with each slot. It computes nothing.

        Args:
            state: A state, of which only the types are used.
            *args: Arguments of the function.
            **kwargs: Its keyword arguments.

        Returns:
            A `Description`: each slot's type, size and access, and the line that first touches it.

        Example:
            >>> import effects as fx
            >>> [row.access for row in fx.with_state(lambda: fx.add_state("n", 1)).describe({"n": 0, "m": 0}).rows]
            ['added to', 'unused']
        """
        slots = SlotTable.of(as_dict(state), self._options)
        jaxpr = self._trace(slots, args, kwargs)
        return describe(slots, context.current().within(slots).run(equations_in, [jaxpr]))

    def _trace(self, slots: SlotTable, args: Any, kwargs: dict[str, Any]) -> compat.Jaxpr:
        def run(*args: Any, **kwargs: Any) -> list[Any]:
            out = _Keep().run(self._f, *args, **kwargs)
            return [leaf for leaf in jax.tree.leaves(out) if isinstance(leaf, jax.Array)]

        with slots.copies:
            return context.current().within(slots).run(trace_on_arrays, run, args, kwargs)[0]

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
    """Makes a function with effects a pure function of its state.

    Args:
        f: A function that uses slots or draws keys.
        only: A pattern. Other names are passed to the enclosing `with_state`.
        axis_name: The names of the enclosing `vmap` or `shard_map` axes whose lanes share this state. `()` means that
            each shard has its own copy.

    Returns:
        A `Stateful`: `g(state, /, *args, **kwargs)` gives `(out, new_state)`, and `g.init` the first state.

    Raises:
        EffectError: If `f` is not callable, or an option is malformed.

    Example:
        >>> import effects as fx
        >>> double = fx.with_state(lambda: fx.set_state("x", 2 * fx.get_state("x")))
        >>> int(double({"x": 3})[1]["x"])
        6
    """
    if not callable(f):
        raise refusal(f"with_state takes a function. Got {type(f).__name__}.")
    names = axis_name if axis_name is None or isinstance(axis_name, tuple) else (axis_name,)
    if names is not None and not (all(isinstance(name, Hashable) for name in names) and len({*names}) == len(names)):
        raise refusal(f"axis_name takes a name or a tuple of different names. Got {axis_name!r}.")
    return Stateful(f, Options(None if only is None else check_pattern(only), names))
