"""Rows: the form that an indexed update has on its way to the slot.

Whatever the index, `leaf.at[index]` comes down to a scatter of some rows. Each row has a position in the leaf and a
window of values. So lanes and steps merge their updates by concatenating rows, and a row is switched off by giving it
a position outside the leaf. Nothing ever has the size of the slot, apart from the slot.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from _jax_effects import compat

#: A position from which no window can reach the leaf.
OUTSIDE = -(2**30)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Window:
    """How rows lie in one leaf. Their positions have the shape [rows, len(indexed)], and their values [rows, ...]."""

    #: The leaf's shape, perhaps with further axes of size 1.
    shape: tuple[int, ...]
    #: The axis of `shape` that each column of the positions is along.
    indexed: tuple[int, ...]
    #: The axes of `shape` that the values lack, in order.
    collapsed: tuple[int, ...]
    #: Whether it is known that no two rows have the same position.
    is_unique: bool = False

    def with_axis(self, axis: int, size: int) -> "Window":
        """The window in a leaf with one more axis, which a new first column of the positions indexes."""
        indexed, collapsed = ([old + (old >= axis) for old in axes] for axes in (self.indexed, self.collapsed))
        shape = (*self.shape[:axis], size, *self.shape[axis:])
        return Window(shape, (axis, *indexed), tuple(sorted([axis, *collapsed])), self.is_unique)


class Rows(NamedTuple):
    window: Window
    positions: Any
    values: Any

    def with_axis(self, axis: int, size: int, position: Any) -> "Rows":
        column = jnp.full((len(self.positions), 1), position, self.positions.dtype)
        return Rows(self.window.with_axis(axis, size), jnp.concatenate([column, self.positions], 1), self.values)

    def in_stack(self, stacked_shape: Sequence[int], axis: int, position: Any) -> "Rows":
        """The same rows, in the part of a stacked leaf that is at `position` along `axis`."""
        before, shape = math.prod(stacked_shape[:axis]), self.window.shape
        where = next((n for n in range(len(shape)) if math.prod(shape[:n]) == before), len(shape))
        return self.with_axis(where, stacked_shape[axis], position)

    def last_of_each_position(self) -> "Rows":
        """Switches off each row that a later one overwrites. XLA would let any of them win."""
        (window, positions, _), count = self, len(self.positions)
        if window.is_unique or count < 2:
            return self
        numbers, places = jnp.arange(count, dtype=positions.dtype), [window.shape[axis] for axis in window.indexed]
        if count * count <= 16 * math.prod(places):
            same = (positions[:, None] == positions[None]).all(2)
            is_last = ~(same & (numbers[:, None] < numbers[None])).any(1)
        else:
            options, index = {"mode": "drop", "wrap_negative_indices": False}, tuple(positions.T)
            latest = jnp.zeros(places, numbers.dtype).at[index].max(numbers, **options)
            is_last = latest.at[index].get(fill_value=-1, **options) == numbers
        positions = jnp.where(is_last[:, None], positions, OUTSIDE - numbers[:, None])
        return Rows(dataclasses.replace(window, is_unique=True), positions, self.values)

    def scatter(self, scatter: Callable[..., Any], leaf: Any) -> Any:
        """`leaf` updated by `scatter`, such as `lax.scatter_add`. Rows outside the leaf are dropped."""
        window = self.window
        if not (leaf.size and self.values.size):
            return leaf
        numbers = lax.ScatterDimensionNumbers(tuple(range(1, self.values.ndim)), window.collapsed, window.indexed)

        def update(leaf: Any, positions: Any, values: Any) -> Any:
            options = {"unique_indices": window.is_unique, "mode": "drop"}
            return scatter(leaf.reshape(window.shape), positions, values, numbers, **options).reshape(leaf.shape)

        # Explicit sharding cannot follow a scatter, so the compiler is left to place it.
        sharding = jax.typeof(leaf).sharding
        if not any(compat.partitions(sharding.spec)):
            return update(leaf, self.positions, self.values)
        placed: Any = jax.sharding.auto_axes(update, axes=sharding.mesh.explicit_axes, out_sharding=sharding)
        return placed(leaf, self.positions, self.values)


def whole_leaf(value: Any) -> Rows:
    """One row that covers all of a leaf. It has no position yet."""
    return Rows(Window(value.shape, (), (), is_unique=True), jnp.zeros((1, 0), np.int32), value[None])
