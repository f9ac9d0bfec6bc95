"""The type of a slot or of a log's entries."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from _jax_effects import compat
from _jax_effects.compat import Aval
from _jax_effects.core.errors import EffectError, refusal
from _jax_effects.core.meshes import type_under

LEAF = jax.tree.structure(0)
_LONGEST_IN_TABLE = 48


@dataclasses.dataclass(frozen=True, slots=True)
class SlotType:
    """A pytree of array types. None of them is weak, so it does not matter if a slot began as a Python number."""

    tree: Any
    avals: tuple[Aval, ...]

    def __str__(self) -> str:
        texts = [_Text(f"{aval.dtype}[{','.join(map(str, aval.shape))}]") for aval in self.avals]
        if self.tree == LEAF:
            return repr(texts[0])
        return f"{self.tree}".removeprefix("PyTreeDef(").removesuffix(")") + f" of {texts}"

    def summary(self) -> str:
        """Short enough for a table, also for the state of an optimiser."""
        if len(text := str(self)) <= _LONGEST_IN_TABLE or (root := self.tree.node_data()) is None:
            return text
        return f"{root[0].__name__} of {len(self.avals):,} array{'s' * (len(self.avals) != 1)}"

    def size(self) -> int:
        return sum(math.prod(aval.shape) for aval in self.avals)

    def map(self, change: Callable[[Aval], Aval]) -> "SlotType":
        return SlotType(self.tree, tuple(map(change, self.avals)))

    def layout(self) -> Any:
        """What two types must share to be the same to the user, whatever their shardings."""
        return self.tree, [(aval.shape, aval.dtype) for aval in self.avals]

    def here(self) -> Sequence[Aval]:
        """The leaves' types as the current `shard_map` or `auto_axes`, if any, sees them."""
        mesh = jax.sharding.get_abstract_mesh()
        return self.avals if mesh.empty else [type_under(mesh, aval) for aval in self.avals]

    def of_sums(self) -> "SlotType":
        """The type in which additions are summed."""
        return self.map(lambda aval: aval.update(dtype=jnp.dtype("float32")) if is_narrow_float(aval) else aval)


class _Text(str):
    """A string that prints without quotes inside a list."""

    __repr__ = str.__str__


def is_narrow_float(aval: Aval) -> bool:
    return jnp.issubdtype(aval.dtype, jnp.floating) and aval.dtype.itemsize < 4


def type_of(value: Any) -> SlotType | None:
    """None unless every leaf is an array, a number or a `ShapeDtypeStruct`."""
    try:
        if type(value) is compat.ArrayImpl:
            return _of_array(compat.abstract(value))
        leaves, tree = jax.tree.flatten(value)
        # The tree is not cached: static fields that compare equal, such as 2 and 2.0, can still differ.
        return SlotType(tree, _strong(*map(compat.abstract, leaves)))
    except (TypeError, ValueError, OverflowError):
        return None


@functools.lru_cache(maxsize=4096)
def _of_array(aval: Aval) -> SlotType:
    return SlotType(LEAF, _strong(aval))


@functools.lru_cache(maxsize=4096)
def _strong(*avals: Aval) -> tuple[Aval, ...]:
    if not all(isinstance(aval, compat.ShapedArray) for aval in avals):
        raise TypeError
    return tuple(aval.update(weak_type=False) for aval in avals)


def checked_type_of(value: Any, name: object) -> SlotType:
    found = type_of(value)
    if found is None:
        raise not_arrays(value, name)
    return found


def not_arrays(value: Any, name: object) -> EffectError:
    leaf = next(leaf for leaf in jax.tree.leaves(value) if type_of(leaf) is None)
    if isinstance(leaf, int):
        return does_not_fit(leaf, jnp.result_type(int), name)
    kind = f"an array of dtype {leaf.dtype}" if isinstance(leaf, np.ndarray) else f"a {type(leaf).__name__}"
    return refusal(f"{name} can hold arrays, numbers and pytrees of them, but got {kind}. Keep that outside the state.")


def does_not_fit(value: Any, dtype: Any, name: object) -> EffectError:
    return refusal(f"{value} does not fit the {dtype} of {name}. Use a wider dtype, or convert it yourself.")
