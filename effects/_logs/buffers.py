"""Appending blocks of entries to a buffer of fixed size."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .entries import MOST_COUNTED, Entries


def empty_buffer(like: Entries, rows: int, depth: int) -> Entries:
    """A buffer of `rows` zeros for entries of the type of `like`, which may be abstract."""
    values = [jnp.zeros((rows, *value.shape[1:]), value.dtype) for value in like.values]
    return Entries(values, jnp.zeros((rows, depth), np.int32), jnp.zeros((), np.int32))


def spare_rows(blocks: Sequence[Entries], kept: int, *, in_loop: bool = False) -> int:
    """The rows that a buffer needs after the `kept` ones, where a block that does not fit can be written harmlessly.

    Single and masked rows need none, which saves cutting the spare ones off at the end.
    """
    most = max((block.rows_per_write(in_loop=in_loop) for block in blocks if block.mask is None), default=1)
    return 0 if most <= 1 and kept else most


def append(buffer: Entries, block: Entries, kept: int, prefix: Sequence[Any], *, in_loop: bool = False) -> Entries:
    """Writes `block` after the entries in `buffer`, with the columns `prefix` before its times."""
    count = jnp.minimum(buffer.count, MOST_COUNTED - block.total()) + block.total()
    chunk = block.rows_per_write(in_loop=in_loop)
    if block.rows == 0:
        written = buffer
    elif block.mask is not None:
        written = _scattered(buffer, block, kept, prefix)
    elif chunk < block.rows:
        written = _copied_in_chunks(kept, chunk, buffer, block, [jnp.int32(column) for column in prefix])
    else:
        written = _copied(buffer, block, kept, prefix)
    return dataclasses.replace(written, count=count)


def _written(write: Callable[[Any, Any], Any], buffer: Entries, block: Entries, prefix: Sequence[Any]) -> Entries:
    time = write(buffer.time, block.times(prefix, buffer.depth))
    return Entries(list(map(write, buffer.values, block.values)), time, buffer.count)


def _scattered(buffer: Entries, block: Entries, kept: int, prefix: Sequence[Any]) -> Entries:
    places = jnp.minimum(buffer.count, kept) + jnp.cumsum(block.is_entry(), dtype=np.int32) - 1
    places = jnp.where(block.is_entry(), places, -1 - lax.iota(np.int32, block.rows))

    def write(old: Any, new: Any) -> jax.Array:
        return old.at[places].set(new, mode="drop", unique_indices=True, wrap_negative_indices=False)

    return _written(write, buffer, block, prefix)


def _copied(buffer: Entries, block: Entries, kept: int, prefix: Sequence[Any]) -> Entries:
    start = jnp.minimum(buffer.count, min(kept, buffer.rows - 1))

    def write(old: Any, new: Any) -> jax.Array:
        if buffer.rows == kept:
            last = lax.dynamic_slice_in_dim(old, start, 1, allow_negative_indices=False)
            new = lax.select(buffer.count < kept, new, last)
        return lax.dynamic_update_slice_in_dim(old, new, start, 0, allow_negative_indices=False)

    return _written(write, buffer, block, prefix)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _copied_in_chunks(kept: int, chunk: int, buffer: Entries, block: Entries, prefix: Sequence[Any]) -> Entries:
    """As `_copied`, but the time goes with the entries rather than the rows."""
    start = jnp.minimum(buffer.count, kept)
    needed = jnp.minimum(jnp.minimum(block.count, block.rows), kept - start)

    def copy_chunk(carry: tuple[Any, Entries]) -> tuple[Any, Entries]:
        first = jnp.minimum(carry[0], block.rows - chunk)
        take = functools.partial(lax.dynamic_slice_in_dim, start_index=first, slice_size=chunk)
        write = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start + first, axis=0)
        part = Entries(list(map(take, block.values)), take(block.time))
        return carry[0] + chunk, _written(write, carry[1], part, prefix)

    return lax.while_loop(lambda carry: carry[0] < needed, copy_chunk, (jnp.zeros_like(needed), buffer))[1]


@_copied_in_chunks.defjvp
def _copied_at_once(kept: int, chunk: int, primals: Any, tangents: Any) -> Any:
    # A while_loop cannot be transposed.
    def scatter(buffer: Entries, block: Entries, prefix: Sequence[Any]) -> Entries:
        return _scattered(buffer, block, kept, prefix)

    return jax.jvp(scatter, primals, tangents)
