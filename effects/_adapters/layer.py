"""`Layer`: calls a module with its arrays in slots."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from _jax_effects.core.errors import refusal
from effects._keys import next_key
from effects._logs.calls import log
from effects._names.nearest import nearest_names
from effects._names.patterns import as_dict
from effects._names.scopes import PARAMS, check_name, current_scope
from effects._operations import is_handled
from effects._state.calls import NO_INIT, get_state, param, set_state, set_states
from effects._state.growing import is_inside_init
from effects._state.locating import visible_names
from effects._values.conversion import as_leaves
from effects._values.value_types import checked_type_of

from .initial_values import created_values, place_of
from .module import Arrays, Call, Entry, Module, Shapes, shapes_of
from .tracing import PreparedCall, Program, program_of


class Layer:
    """Another library's module, whose parameters, state and keys live in slots. The `from_...` functions make one.

    Call it as you would the module, inside `with_state`. It is traced as under `jit`: arguments that are no arrays are
    static. A parameter is the slot `params/<scopes>/<name>/<path>`, and other state is `<scopes>/<name>/<path>`.

    Example:
        >>> import equinox as eqx, jax, jax.numpy as jnp, effects as fx
        >>> layer = fx.from_equinox(lambda key: eqx.nn.Linear(3, 2, key=key), name="net")
        >>> sorted(fx.with_state(layer).init(jax.random.key(0), jnp.ones(3)))
        ['params/net/bias', 'params/net/weight']
    """

    def __init__(
        self,
        name: str,
        module: Module,
        rebuild: Callable[[Arrays], Any],
        given: Arrays,
        shapes: Shapes | None,
        maker: Program | None = None,
    ) -> None:
        # `shapes` is None if the module finds its arrays as it is called. `maker` is for one given as a function.
        self._name, self._program, self._rebuild = check_name(name, "layer"), program_of(module), rebuild
        self._given = {entry: _own_copy(array) for entry, array in given.items()}
        self._shapes, self._maker = shapes, maker

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call("__call__", *args, **kwargs)

    def method(self, name: str) -> Callable[..., Any]:
        """Another of the module's methods, on the same slots.

        Args:
            name: The method's name.

        Returns:
            A function that is called as the method is.

        Raises:
            EffectError: If the module has no such method.

        Example:
            >>> import flax.linen as nn, jax, jax.numpy as jnp, effects as fx
            >>> attend = fx.with_state(fx.from_linen(nn.Embed(10, 4), name="words").method("attend"))
            >>> attend(attend.init(jax.random.key(0), jnp.ones(4)), jnp.ones(4))[0].shape
            (10,)
        """
        self._check_method(name)
        return functools.partial(self._call, name)

    def unwrap(self, state: Mapping[str, Any], scope: str = "") -> Any:
        """The library's own form of the module, with the values in a state.

        Args:
            state: Any mapping from names to slots.
            scope: The scopes that the layer is called in, joined by "/".

        Returns:
            An NNX or Equinox module (with its `State`, if it has one), Linen's `variables`, or Haiku's
            `(params, state)`.

        Raises:
            EffectError: If a slot is missing or mis-shaped, or if it is unknown which Linen variable a slot stands for.

        Example:
            >>> import flax.linen as nn, jax, jax.numpy as jnp, effects as fx
            >>> layer = fx.from_linen(nn.Dense(2), name="net")
            >>> state = fx.with_state(layer).init(jax.random.key(0), jnp.ones(3))
            >>> layer.unwrap(state)["params"]["kernel"].shape
            (3, 2)
        """
        slots, prefix = as_dict(state), self._prefix(scope)
        arrays = {}
        for entry in self._entries_in(slots, prefix) if self._shapes is None else self._shapes:
            slot = PARAMS * entry.is_param + prefix + entry.path
            if slot not in slots:
                raise _no_slot(slot, slots)
            kind = checked_type_of(slots[slot], f"'{slot}'")
            sizes: Any = iter(kind.avals[0].shape if jax.tree_util.treedef_is_leaf(kind.tree) and kind.avals else ())
            # A stacked slot has further axes.
            if self._shapes is not None and not all(size in sizes for size in self._shapes[entry]):
                raise refusal(f"'{slot}' has type {kind}, but the module needs the shape {self._shapes[entry]}.")
            arrays[entry] = jax.tree.unflatten(kind.tree, as_leaves(slots[slot], kind, f"'{slot}'"))
        return self._rebuild(arrays)

    def __repr__(self) -> str:
        return f"Layer(name={self._name!r})"

    def _prefix(self, scope: str) -> str:
        is_scoped = scope and not self._name.startswith("/")
        return (f"{check_name(scope, 'scope').strip('/')}/" if is_scoped else "") + self._name.removeprefix("/") + "/"

    def _entries_in(self, slots: Mapping[str, Any], prefix: str) -> list[Entry]:
        """The entries for all the slots under `prefix`."""
        known = {entry[:2]: entry for entry in [*self._program.known, *self._given]}
        entries = []
        for is_param, path in _paths_under(prefix, slots):
            entry = known.get((is_param, path)) or self._program.module.entry_for(is_param, path)
            if entry is None:
                raise refusal(
                    f"It is unknown which variable '{PARAMS * is_param}{prefix}{path}' stands for, since a name may "
                    "have a '/' in it. Call the layer first, if only under jax.eval_shape, or leave that slot out."
                )
            entries.append(entry)
        if not entries:
            raise _no_slot(f"{PARAMS}{prefix}*", slots)
        return entries

    def _check_method(self, name: Any) -> None:
        if not isinstance(name, str) or not self._program.module.has_method(name):
            raise refusal(f"The module of the layer '{self._name}' has no method {name!r}.")

    def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        self._check_method(method)
        prepared = self._prepare(Call(method, args, kwargs))
        result, changed, sown = prepared.run(next_key() if prepared.needs_key else None)
        for entry, value in changed.items():
            self._write(entry, value)
        for path, value in sown:
            log(f"{self._name}/{path}", value)
        return result

    def _prepare(self, call: Call) -> PreparedCall:
        """Reads the module's arrays, and traces the call."""
        is_initializing, shapes, inits = is_inside_init(), self._shapes, self._given
        if shapes is None and self._program.known and not is_initializing:
            # Finding the arrays takes a trace of its own. Mostly, they are those that the module has had before.
            with contextlib.suppress(Exception):
                return self._program.prepare(self._read(self._program.known, {}), call)
        maker = self._maker
        if shapes is None:
            shapes, maker = self._find_arrays(call)
        if is_initializing and maker:
            entries = [entry for entry in shapes if entry not in inits]
            inits = inits | created_values(maker, self._name, call if self._shapes is None else None, entries)
        return self._program.prepare(self._read(shapes, inits if is_initializing else {}), call)

    def _find_arrays(self, call: Call) -> tuple[Shapes, Program | None]:
        """The arrays that a call needs, and the program that can create them, if it can."""
        try:
            shapes, maker = shapes_of(self._program.trace_create(jax.random.key(0), call).outputs), self._program
        except Exception:  # Haiku's `init` fails in evaluation mode
            shapes, maker = self._program.module.entries_among(self._stored() | self._given, call), None
            if shapes is None:
                raise
        self._program.known = self._program.known | shapes
        return shapes, maker

    def _stored(self) -> Arrays:
        """The types of the slots under this layer's name, as far as their names tell what they stand for."""
        paths = _paths_under(self._prefix(current_scope()), visible_names()[0])
        entries = filter(None, (self._program.module.entry_for(*path) for path in paths))
        kinds = {entry: place_of(self._name, entry).type() for entry in entries}
        return {entry: jax.tree.unflatten(kind.tree, kind.here()) for entry, kind in kinds.items()}

    def _read(self, shapes: Shapes, inits: Arrays) -> Arrays:
        arrays = {}
        for entry, shape in shapes.items():
            name, init = f"{self._name}/{entry.path}", inits.get(entry, NO_INIT)
            arrays[entry] = value = param(name, init, shape) if entry.is_param else get_state(name, init)
            if getattr(value, "shape", None) != shape:
                found = checked_type_of(value, f"'{name}'")
                raise refusal(f"'{name}' has type {found}, but the module needs the shape {shape}.")
        return arrays

    def _write(self, entry: Entry, value: Any) -> None:
        name = f"{self._name}/{entry.path}"
        if not entry.is_param:
            return set_state(name, value)
        if is_handled(param):
            raise refusal(
                f"A module changes its parameter '{name}', but it got that from a clause of fx.param, so the change "
                "cannot be stored. Make it a variable that is no parameter."
            )
        set_states({PARAMS + self._prefix(current_scope()) + entry.path: value})


def _own_copy(array: Any) -> Any:
    return array.copy() if isinstance(array, np.ndarray) else array


def _paths_under(prefix: str, slots: Any) -> list[tuple[bool, str]]:
    starts = {True: PARAMS + prefix, False: prefix}
    return [
        (is_param, slot.removeprefix(start))
        for is_param, start in starts.items()
        for slot in slots
        if slot.startswith(start)
    ]


def _no_slot(slot: str, slots: Mapping[str, Any]) -> Exception:
    (nearest,) = nearest_names([slot], slots)
    hint = f"The nearest name is '{nearest}'. Check scope=." if nearest else "The state is empty."
    return refusal(f"The state has no slot '{slot}'. {hint}")
