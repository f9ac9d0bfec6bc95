"""The adapter for Flax NNX."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from _jax_effects.core.errors import refusal
from _jax_effects.core.traces import is_traced

from .holding_arrays import layer_of
from .layer import Layer
from .module import (
    Arrays,
    Call,
    Entry,
    Module,
    Outcome,
    changed_structure,
    check_same_entries,
    each_sown,
    has_own_method,
    joined,
)


@dataclasses.dataclass(frozen=True)
class _Stream:
    """The key or the count of a random stream. It is no slot: each call starts it afresh."""

    is_key: bool
    shape: tuple[int, ...]

    def start(self, key: jax.Array, number: int) -> jax.Array:
        if not self.is_key:
            return jnp.zeros(self.shape, jnp.uint32)
        key = jax.random.fold_in(key, number)
        return jax.random.split(key, self.shape) if self.shape else key


@dataclasses.dataclass(frozen=True)
class _Nnx(Module):
    kind: type
    graph: Any
    #: The structure of the module's state, and what each of its leaves is.
    tree: Any
    leaves: tuple[Entry | _Stream, ...]

    def merge(self, arrays: Arrays, stream: Callable[[_Stream, int], Any]) -> Any:
        from flax import nnx

        values = [arrays[leaf] if isinstance(leaf, Entry) else stream(leaf, n) for n, leaf in enumerate(self.leaves)]
        return nnx.merge(self.graph, self.tree.unflatten(values))

    def apply(self, arrays: Arrays, key: jax.Array, call: Call) -> Outcome:
        from flax import nnx

        module = self.merge(arrays, lambda stream, number: stream.start(key, number))
        result = getattr(module, call.method)(*call.args, **call.kwargs)
        graph, sown, state = nnx.split(module, nnx.Intermediate, ...)
        if sown:
            nnx.pop(module, nnx.Intermediate)
            graph = nnx.graphdef(module)
        values, tree = jax.tree.flatten(state)
        if tree != self.tree or graph != self.graph:
            check_same_entries(arrays, _split(module)[1])
            raise changed_structure("it sets an attribute that is no Variable")
        after = {leaf: value for leaf, value in zip(self.leaves, values, strict=True) if isinstance(leaf, Entry)}
        variables = [(joined(*path), variable.get_value()) for path, variable in nnx.to_flat_state(sown)]
        return Outcome(result, after, [(path, one) for path, value in variables for one in each_sown(value)])

    def has_method(self, name: str) -> bool:
        return has_own_method(self.kind, name)

    def update_arguments(self, call: Call, after: Call) -> None:
        """As NNX's own transformations do, for an argument such as `rngs`."""
        from flax import nnx

        def update(old: Any, new: Any) -> None:
            if isinstance(old, nnx.Pytree):
                nnx.update(old, nnx.state(new))
            elif isinstance(old, nnx.Variable):
                old.set_value(new.get_value())

        try:
            jax.tree.map(update, call, after, is_leaf=lambda node: isinstance(node, nnx.Pytree | nnx.Variable))
        except ValueError:  # a container among the arguments has changed
            super().update_arguments(call, after)


def _split(module: Any) -> tuple[_Nnx, Arrays, Callable[[Arrays], Any]]:
    from flax import nnx

    if not isinstance(module, nnx.Module):
        raise refusal(f"from_nnx takes an nnx.Module, or a function from a key to one. Got {type(module).__name__}.")
    graph, sown, state = nnx.split(module, nnx.Intermediate, ...)
    if sown:  # left over from a call outside this library
        nnx.pop(module := nnx.clone(module), nnx.Intermediate)
        graph = nnx.graphdef(module)
    nodes = jax.tree.leaves_with_path(state, is_leaf=lambda node: isinstance(node, nnx.Variable))
    leaves = [
        _Stream(isinstance(node, nnx.RngKey), leaf.shape)
        if isinstance(node, nnx.RngState)
        else Entry(isinstance(node, nnx.Param), joined(*outer, *inner))
        for outer, node in nodes
        for inner, leaf in jax.tree.leaves_with_path(node)
    ]
    values, tree = jax.tree.flatten(state)
    arrays = {leaf: value for leaf, value in zip(leaves, values, strict=True) if isinstance(leaf, Entry)}
    streams = {n: value for n, value in enumerate(values) if isinstance(leaves[n], _Stream) and not is_traced(value)}
    adapted = _Nnx(type(module), graph, tree, tuple(leaves))

    def as_given(stream: _Stream, number: int) -> Any:
        return streams[number] if number in streams else stream.start(jax.random.key(0), number)

    return adapted, arrays, functools.partial(adapted.merge, stream=as_given)


def from_nnx(module: Any, *, name: str) -> Layer:
    """Keeps the variables of an unmodified Flax NNX module in slots, so that it works under JAX's own transformations.

    Its random streams draw from `next_key`, and each `nnx.Intermediate` that it sows is a log entry.

    Args:
        module: An `nnx.Module`, whose values `.init` copies. It is never changed. Or a function from a key to one:
            `.init` then draws the values, separately for each lane or step of a stack.
        name: The scope of its slots. Layers of one name share them.

    Returns:
        A `Layer`, which is called as the module is.

    Raises:
        EffectError: If `module` is neither of those, or if a call changes its structure.

    Example:
        >>> import jax, jax.numpy as jnp, effects as fx
        >>> from flax import nnx
        >>> norm = fx.from_nnx(nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0)), name="norm")
        >>> g, x = fx.with_state(norm), jnp.array([[2.0], [6.0]])
        >>> g(g.init(None, x), x)[1]["norm/mean"].tolist()
        [2.0]
    """
    return layer_of(name, module, _split)
