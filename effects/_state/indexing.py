"""From an index that `.at[]` takes to rows. JAX itself interprets the index, so it has exactly JAX's meaning."""

import dataclasses
import functools
import itertools
import math
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from _jax_effects import compat
from _jax_effects.caching.sharing import context_free
from _jax_effects.compat import Aval
from _jax_effects.core import traces
from _jax_effects.discharge.dataflow import needed_for
from effects._values.placement import replicated

from .rows import OUTSIDE, Rows, Window


def rows_at(index: Any, leaf: Aval, value: Any, *, overwrites: bool) -> Rows:
    """The rows of `leaf.at[index]`, with `value` broadcast over them. Raises what JAX would for a bad index."""
    if isinstance(index, list):
        raise TypeError("A list is ambiguous. Use a tuple to index several axes, or an array for several places.")
    parts = (
        [np.asarray(part) if isinstance(part, list) else part for part in index] if type(index) is tuple else [index]
    )
    parts, structure = jax.tree.flatten(tuple(parts))
    arrays = [part if _is_position(part) else None for part in parts]
    static = tuple(None if _is_position(part) else _hashable(part) for part in parts)
    # A mask decides shapes, so it has to stay concrete, and it cannot be part of a cache key.
    find = _rows if any(isinstance(part, np.ndarray | jax.Array) for part in static) else _jitted_rows
    return find(structure, static, leaf.shape, overwrites, replicated(arrays), *replicated([value]))


def _is_position(part: Any) -> bool:
    return type(part) is int or (hasattr(part, "dtype") and jnp.issubdtype(part.dtype, jnp.integer))


class _Slice(NamedTuple):
    """A slice can be hashed only from Python 3.12 on."""

    start: Any
    stop: Any
    step: Any


def _hashable(part: Any) -> Any:
    if not isinstance(part, slice):
        return part
    return _Slice(*(operator.index(n) if hasattr(n, "dtype") else n for n in (part.start, part.stop, part.step)))


def _rows(structure: Any, static: Any, shape: tuple[int, ...], overwrites: bool, arrays: Any, value: Any) -> Rows:
    def assign(leaf: Any, arrays: Any, value: Any) -> Any:
        fixed = (slice(*part) if isinstance(part, _Slice) else part for part in static)
        index = jax.tree.unflatten(structure, [f if a is None else a for f, a in zip(fixed, arrays, strict=True)])
        return leaf.at[index].set(value)

    operands, tree, avals = traces.flat_types((value, arrays, value))
    jaxpr, _ = traces.trace_tree(assign, tree, (compat.ShapedArray(shape, value.dtype), *avals[1:]))
    eqn = next((eqn for eqn in jaxpr.eqns if eqn.primitive is lax.scatter_p), None)
    if eqn is None:  # the index selects nothing
        return Rows(Window(shape, (), ()), jnp.zeros((0, 0), np.int32), jnp.zeros((0, *shape), value.dtype))
    part, used = needed_for(jaxpr, eqn.invars[1:])
    positions, values = map(jnp.asarray, compat.evaluate(part, *itertools.compress(operands, used)))
    numbers, count = eqn.params["dimension_numbers"], math.prod(positions.shape[:-1])
    within = tuple(numbers.update_window_dims)
    values = values.transpose([axis for axis in range(values.ndim) if axis not in within] + list(within))
    indexed, collapsed = (
        tuple(map(int, axes)) for axes in (numbers.scatter_dims_to_operand_dims, numbers.inserted_window_dims)
    )
    rows = Rows(
        Window(eqn.invars[0].aval.shape, indexed, collapsed, is_unique=count == 1),
        positions.reshape(count, len(indexed)),
        values.reshape(count, *values.shape[values.ndim - len(within) :]),
    )
    if overwrites and any(
        child.num_leaves and not jax.tree_util.treedef_is_leaf(child) for child in structure.children()
    ):
        rows = functools.reduce(_one_row_per_position, set(indexed) - set(collapsed), rows)
    return rows if indexed else rows.with_axis(0, 1, 0)  # a row needs a position by which to switch it off


_jitted_rows = jax.jit(context_free(_rows), static_argnums=(0, 1, 2, 3), inline=True)


def _one_row_per_position(rows: Rows, axis: int) -> Rows:
    """Splits windows along `axis`. Those of `jax.ds` can overlap in part, and then only a part is overwritten."""
    window, positions, values = rows
    values = jnp.moveaxis(values, 1 + axis - sum(other < axis for other in window.collapsed), 1)
    size, column = values.shape[1], window.indexed.index(axis)
    start = positions[:, column, None]
    along = jnp.where(
        (start >= 0) & (start + size <= window.shape[axis]), start + jnp.arange(size, dtype=start.dtype)[None], OUTSIDE
    )
    window = dataclasses.replace(window, collapsed=tuple(sorted([axis, *window.collapsed])))
    return Rows(window, jnp.repeat(positions, size, 0).at[:, column].set(along.ravel()), lax.collapse(values, 0, 2))
