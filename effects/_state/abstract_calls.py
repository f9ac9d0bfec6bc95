"""Tracing a user's function on arguments of any kind, of which only the arrays become abstract."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from _jax_effects import compat
from _jax_effects.compat import Jaxpr
from _jax_effects.core import traces


def trace_on_arrays(
    run: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Jaxpr, Any, list[Any]]:
    """Traces `run` on abstract arrays, passing other arguments as they are. Also gives the arrays."""
    leaves, tree = jax.tree.flatten((args, kwargs))
    places = [index for index, leaf in enumerate(leaves) if is_array(leaf)]

    def call(*arrays: Any) -> Any:
        traced = dict(zip(places, arrays, strict=True))
        args, kwargs = jax.tree.unflatten(tree, [traced.get(index, leaf) for index, leaf in enumerate(leaves)])
        return run(*args, **kwargs)

    arrays = [leaves[index] for index in places]
    avals = tuple(map(compat.abstract, arrays))
    # Under `disable_jit`, JAX would skip untaken branches, and unroll loops.
    with jax.disable_jit(False):
        return *traces.trace_tree(call, jax.tree.structure((0,) * len(avals)), avals), arrays


def is_array(leaf: Any) -> bool:
    numeric = isinstance(leaf, np.ndarray) and (jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool)
    return numeric or isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)
