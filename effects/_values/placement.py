"""Keeps a slot's sharding when it gets a new value."""

from collections.abc import Sequence
from typing import Any

import jax

from _jax_effects import compat
from _jax_effects.compat import Aval, Values
from _jax_effects.core.traces import is_traced

from .value_types import SlotType


def sharded_like(leaves: Sequence[Any], wanted: SlotType) -> list[Any]:
    """Gives each leaf the slot's sharding along Explicit axes."""

    return [_placed(leaf, aval) for leaf, aval in zip(leaves, wanted.here(), strict=True)]


def _placed(leaf: Any, aval: Aval) -> Any:
    have, want = jax.typeof(leaf).sharding, aval.sharding
    if have.spec == want.spec or (have.mesh.empty and _is_eager_without_mesh(leaf)):
        return leaf
    return jax.sharding.reshard(leaf, have.update(spec=want.spec) if want.mesh.empty else want)


def _is_eager_without_mesh(leaf: Any) -> bool:
    return not is_traced(leaf) and jax.sharding.get_abstract_mesh().empty


def _is_sharded(array: Any) -> bool:
    return isinstance(array, jax.Array) and any(compat.partitions(jax.typeof(array).sharding.spec))


def placed_like(leaves: Sequence[Any], original: Any) -> Sequence[Any]:
    """Puts new leaves on the devices of the old ones. This is for eager code without a mesh, where types do not say
    where an array is.
    """
    if not any(map(_is_eager_without_mesh, leaves)) or original is None:
        return leaves
    return [
        jax.device_put(new, old.sharding) if _is_sharded(old) and not is_traced(old) else new
        for new, old in zip(leaves, jax.tree.leaves(original), strict=True)
    ]


def replicated(leaves: Values) -> list[Any]:
    """Unshards values along Explicit axes. Rows are sliced and joined in ways that such a sharding cannot follow."""
    return [_placed(leaf, compat.ShapedArray(leaf.shape, leaf.dtype)) if _is_sharded(leaf) else leaf for leaf in leaves]
