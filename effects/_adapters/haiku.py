"""The adapter for Haiku."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax

from _jax_effects.core.errors import refusal
from effects._values.value_types import LEAF

from .layer import Layer
from .module import Arrays, Call, Entry, Module, Outcome, Shapes, flattened, is_library_module, shapes_of, unflattened


def _arrays(params: Any, state: Any) -> Arrays:
    return flattened(params, is_param=True) | flattened(state, is_param=False)


def _params_and_state(arrays: Arrays) -> tuple[Any, Any]:
    return unflattened(arrays, is_param=True), unflattened(arrays, is_param=False)


@dataclasses.dataclass(frozen=True)
class _Haiku(Module):
    function: Callable[..., Any]

    starts_on_zeros = True

    def _transformed(self, call: Call) -> Any:
        import haiku as hk

        return hk.transform_with_state(lambda: self.function(*call.args, **call.kwargs))

    def create(self, key: jax.Array, call: Call) -> Arrays:
        return _arrays(*self._transformed(call).init(key))

    def apply(self, arrays: Arrays, key: jax.Array, call: Call) -> Outcome:
        params, state = _params_and_state(arrays)
        result, state = self._transformed(call).apply(params, state, key)
        return Outcome(result, _arrays(params, state))

    def has_method(self, name: str) -> bool:
        return name == "__call__"

    def entry_for(self, is_param: bool, path: str) -> Entry | None:
        module, _, name = path.rpartition("/")
        return Entry(is_param, path, ((module, name), LEAF, 0)) if module else None

    def entries_among(self, stored: Arrays, call: Call) -> Shapes | None:
        """All the stored state, and the parameters that the function asks for. A clause may have declared others."""
        import haiku as hk

        shapes: Shapes = {entry: shape for entry, shape in shapes_of(stored).items() if not entry.is_param}
        by_path = {entry.path: entry for entry in stored if entry.is_param}

        def note(next_getter: Any, value: Any, context: Any) -> Any:
            shapes[by_path[context.full_name]] = tuple(context.original_shape)
            return next_getter(value).astype(context.original_dtype)

        def noting() -> None:
            with hk.custom_getter(note):
                self.function(*call.args, **call.kwargs)

        try:
            apply = hk.transform_with_state(noting).apply
            jax.eval_shape(lambda arrays: apply(*_params_and_state(arrays), jax.random.key(0)), stored)
        except ValueError as error:
            raise refusal(
                f"The slots of a Haiku layer do not fit its function, and its init cannot make them: {error}"
            ) from error
        return shapes


def from_haiku(
    f: Callable[..., Any], *, name: str, params: Mapping[str, Any] | None = None, state: Mapping[str, Any] | None = None
) -> Layer:
    """Keeps the parameters and state of an unmodified Haiku function in slots. Its keys come from `next_key`.

    Args:
        f: A function that `hk.transform_with_state` would take.
        name: The scope of its slots. Layers of one name share them.
        params: The values for `.init` to copy. Without them, it runs Haiku's `init` on the arguments of the first call.
        state: Likewise. Without it, the state is that of Haiku's `init` on zeros.

    Returns:
        A `Layer`, which is called as `f` is.

    Raises:
        EffectError: If `f` is no function, or if a call changes its structure.

    Example:
        >>> import haiku as hk, jax, jax.numpy as jnp, effects as fx
        >>> g = fx.with_state(fx.from_haiku(lambda x: hk.Linear(2)(x), name="net"))
        >>> g.init(jax.random.key(0), jnp.ones(3))["params/net/linear/w"].shape
        (3, 2)
    """
    if not callable(f) or is_library_module(f):
        raise refusal(f"from_haiku takes a function that has not been transformed. Got {type(f).__name__}.")
    for argument, value in ("params", params), ("state", state):
        if not isinstance(value, Mapping | None) or not all(isinstance(v, Mapping) for v in (value or {}).values()):
            raise refusal(f"{argument}= must map the names of modules to mappings of arrays, as Haiku's init gives.")
    arrays = _arrays(params or {}, state or {})
    return Layer(name, _Haiku(f), _params_and_state, arrays, None if None in (params, state) else shapes_of(arrays))
