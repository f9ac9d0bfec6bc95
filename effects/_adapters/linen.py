"""The adapter for Flax Linen."""

import dataclasses
import functools
import re
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from _jax_effects.core.errors import refusal
from effects._values.value_types import LEAF

from .layer import Layer
from .module import (
    Arrays,
    Call,
    Entry,
    Module,
    Outcome,
    each_sown,
    flattened,
    has_own_method,
    joined,
    shapes_of,
    unflattened,
    values_in,
)
from .tracing import TraceAgain

_SOWN = ("intermediates", "losses")
#: Collections that a call would fill, although they are no state.
_NOT_KEPT = (*_SOWN, "perturbations")


def _arrays(variables: Mapping[str, Any]) -> Arrays:
    others = {name: value for name, value in variables.items() if name not in ("params", *_NOT_KEPT)}
    return flattened(variables.get("params", {}), is_param=True) | flattened(others, is_param=False)


def _variables(arrays: Arrays) -> dict[str, Any]:
    params = unflattened(arrays, is_param=True)
    return ({"params": params} if params else {}) | unflattened(arrays, is_param=False)


@dataclasses.dataclass(frozen=True)
class _Linen(Module):
    module: Any
    #: The streams that it has asked for. Each needs a key of its own: Flax would fall back on that of "params", which
    #: its lifted transformations do not split as they do the others.
    streams: set[str] = dataclasses.field(default_factory=lambda: {"dropout"}, compare=False)

    def _run(self, run: Callable[..., Any], key: jax.Array, call: Call, *streams: str) -> Any:
        from flax import errors

        keys = {
            name: jax.random.fold_in(key, np.uint32(zlib.crc32(name.encode()))) for name in {*self.streams, *streams}
        }
        try:
            return run(rngs=keys, method=lambda module: getattr(module, call.method)(*call.args, **call.kwargs))
        except errors.InvalidRngError as error:
            needed = re.search('needs PRNG for "(.*?)"', str(error))
            if needed is None or needed[1] in keys:
                raise
            self.streams.add(needed[1])
            raise TraceAgain from error

    def create(self, key: jax.Array, call: Call) -> Arrays:
        from flax.core import DenyList

        return _arrays(self._run(functools.partial(self.module.init, mutable=DenyList(_NOT_KEPT)), key, call, "params"))

    def apply(self, arrays: Arrays, key: jax.Array, call: Call) -> Outcome:
        from flax.core import DenyList

        variables = _variables(arrays)
        run = functools.partial(self.module.apply, variables, mutable=DenyList(("params", "perturbations")))
        result, after = self._run(run, key, call)
        found = values_in({name: after[name] for name in _SOWN if name in after})
        sown = [(joined(*keys), one) for keys, value in found for one in each_sown(value)]
        return Outcome(
            result, {entry: array for entry, array in arrays.items() if entry.is_param} | _arrays(after), sown
        )

    def has_method(self, name: str) -> bool:
        return has_own_method(type(self.module), name)

    def entry_for(self, is_param: bool, path: str) -> Entry | None:
        keys = (path,) if is_param else tuple(path.split("/"))
        is_certain = path.count("/") == (0 if is_param else 1)
        return Entry(is_param, path, (keys, LEAF, 0)) if is_certain else None

    def check_initial(self, entry: Entry, slot: str) -> None:
        if entry.path.startswith("cache/") and entry.path.endswith("/cached_key"):
            raise refusal(
                f"The decode cache '{slot}' would be only as long as the first call's input. Pass from_linen the "
                "variables of module.init on a sequence of the full length."
            )


def from_linen(module: Any, *, name: str, variables: Mapping[str, Any] | None = None) -> Layer:
    """Keeps the variables of an unmodified Flax Linen module in slots, so that no `apply` or lifting is needed.

    Its random streams draw from `next_key`. Each value that it sows into `intermediates` or `losses` is a log entry.

    Args:
        module: A `flax.linen.Module`.
        name: The scope of its slots. Layers of one name share them.
        variables: The values for `.init` to copy. Without them, it runs the module's `init` on the arguments of the
            first call. A decode cache needs them.

    Returns:
        A `Layer`, which is called as the module is.

    Raises:
        EffectError: If `module` is no Linen module, or if a call changes its structure.

    Example:
        >>> import flax.linen as nn, jax.numpy as jnp, effects as fx
        >>> norm = fx.from_linen(nn.BatchNorm(use_running_average=False, momentum=0.5), name="norm")
        >>> g, x = fx.with_state(norm), jnp.array([[2.0], [6.0]])
        >>> g(g.init(None, x), x)[1]["norm/batch_stats/mean"].tolist()
        [2.0]
    """
    import flax.linen

    if not isinstance(module, flax.linen.Module):
        raise refusal(f"from_linen takes a flax.linen.Module. Got {type(module).__name__}.")
    if variables is None:
        return Layer(name, _Linen(module), _variables, {}, None)
    if not isinstance(variables, Mapping) or not all(isinstance(value, Mapping) for value in variables.values()):
        raise refusal("variables= must be a mapping of collections, such as {'params': ...}, as module.init gives.")
    return Layer(name, _Linen(module), _variables, arrays := _arrays(variables), shapes_of(arrays))
