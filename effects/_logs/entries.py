"""Blocks of log entries, and how they are joined in program order."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

#: Where a count stops, rather than wrap around.
MOST_COUNTED = np.int32(2**31 - 1)
_SMALL_BLOCK_BYTES = 32 * 1024
_CHUNK_BYTES = 64


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Entries:
    """A block of consecutive entries, along the leading axis of `values`.

    Lanes run in lockstep, so a `vmap` around the block has to interleave its lanes' rows call by call. For that it must
    know which rows came from one call. In the simple case, every call gave `width` rows. Otherwise each row has a
    `time`: its position in each of the loops and bodies around the call, outermost first. Sorting by time gives program
    order.
    """

    values: list[Any]
    time: Any = None
    #: How many entries there were, if that is not the number of rows. They come first. Other rows, and any
    #: beyond the log's capacity, hold anything.
    count: Any = None
    #: Instead of a `count`: which rows are entries. Rows keep their places, so lanes interleave them without sorting.
    mask: Any = None
    width: int = dataclasses.field(default=1, metadata={"static": True})

    @property
    def rows(self) -> int:
        return self.values[0].shape[0]

    @property
    def depth(self) -> int:
        return 1 if self.time is None else self.time.shape[-1]

    def total(self) -> Any:
        if self.mask is not None:
            return self.mask.sum(dtype=np.int32)
        return _as_count(self.rows) if self.count is None else self.count

    def is_entry(self) -> jax.Array:
        if self.mask is not None:
            return self.mask
        return jnp.ones(self.rows, bool) if self.count is None else lax.iota(np.int32, self.rows) < self.count

    @property
    def row_bytes(self) -> int:
        return sum(math.prod(value.shape[1:]) * value.dtype.itemsize for value in self.values)

    def rows_per_write(self, *, in_loop: bool) -> int:
        """How many rows go into a buffer at a time. An inner loop's block is mostly empty, so it goes in chunks."""
        chunk = max(1, _CHUNK_BYTES // max(self.row_bytes, 1))
        return chunk if in_loop and self.count is not None and self.rows > 8 * chunk else self.rows

    def may_stay_masked(self, rows: int, capacity: int | None) -> bool:
        """Whether that many masked rows of this type take little more room than a buffer would."""
        return rows <= 4 * (capacity or 0) or rows * self.row_bytes <= _SMALL_BLOCK_BYTES

    def times(self, prefix: Sequence[Any], depth: int) -> jax.Array:
        """The rows' times after the columns `prefix`, padded to `depth` columns."""
        own = self.time
        if own is None:
            own = lax.div(lax.broadcasted_iota(np.int32, (self.rows, 1), 0), np.int32(max(self.width, 1)))
        columns = [jnp.full((self.rows, 1), position, np.int32) for position in prefix]
        padding = [(0, 0, 0), (0, depth - len(prefix) - self.depth, 0)]
        return lax.pad(jnp.concatenate([*columns, own], 1), np.int32(0), padding)

    def first(self, capacity: int | None) -> "Entries":
        """A block with the same first entries and total, and not many more rows than `capacity`."""
        if capacity is None or self.rows <= capacity:
            return self
        if self.mask is not None:
            return self if self.may_stay_masked(self.rows, capacity) else _packed([self], capacity)
        values = [value[:capacity] for value in self.values]
        return Entries(values, self.times((), self.depth)[:capacity], self.total())


def empty(like: Entries, rows: int, depth: int) -> Entries:
    """A buffer of `rows` zeros for entries of the type of `like`, which may be abstract."""
    values = [jnp.zeros((rows, *value.shape[1:]), value.dtype) for value in like.values]
    return Entries(values, jnp.zeros((rows, depth), np.int32), jnp.zeros((), np.int32))


def spare_rows(blocks: Sequence[Entries], kept: int, *, in_loop: bool = False) -> int:
    """The rows that a buffer needs after the `kept` ones, where a block that does not fit can be written harmlessly.

    Single and masked rows need none, which saves cutting the spare ones off at the end.
    """
    most = max((block.rows_per_write(in_loop=in_loop) for block in blocks if block.mask is None), default=1)
    return 0 if most <= 1 and kept else most


def _as_count(rows: int) -> Any:
    return np.int32(min(rows, int(MOST_COUNTED)))


def _total_count(counts: jax.Array) -> jax.Array:
    # The sum in floats is too coarse to use, but it tells whether the exact one has wrapped around.
    wrapped = counts.astype(np.float32).sum() > 1.5 * float(MOST_COUNTED)
    exact = jnp.minimum(counts.astype(np.uint32).sum(dtype=np.uint32), np.uint32(MOST_COUNTED))
    return jnp.where(wrapped, MOST_COUNTED, exact.astype(np.int32))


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


def _packed(blocks: Sequence[Entries], capacity: int | None) -> Entries:
    """The entries of the blocks in one block with a `count`."""
    kept = kept_rows(sum(block.rows for block in blocks), capacity)
    buffer = empty(blocks[0], kept + spare_rows(blocks, kept), 1 + max(block.depth for block in blocks))
    for index, block in enumerate(blocks):
        buffer = append(buffer, block, kept, [index])
    return buffer.first(kept)


def join(blocks: Sequence[Entries], capacity: int | None) -> Entries:
    """The blocks one after the other."""
    if len(blocks) == 1:
        return blocks[0]
    if any(block.count is not None for block in blocks):
        return _packed(blocks, capacity)
    values = [jnp.concatenate(leaves) for leaves in zip(*(block.values for block in blocks), strict=True)]
    is_masked = any(block.mask is not None for block in blocks)
    mask = jnp.concatenate([block.is_entry() for block in blocks]) if is_masked else None
    if all(block.time is None and block.width == blocks[0].width for block in blocks):
        return Entries(values, mask=mask, width=blocks[0].width).first(capacity)
    depth = 1 + max(block.depth for block in blocks)
    time = jnp.concatenate([block.times([index], depth) for index, block in enumerate(blocks)])
    return Entries(values, time, mask=mask).first(capacity)


def kept_rows(rows: int, capacity: int | None) -> int:
    return rows if capacity is None else min(rows, capacity)


def _flat(stacked: Any) -> jax.Array:
    return stacked.reshape(stacked.shape[0] * stacked.shape[1], *stacked.shape[2:])


def of_steps(stacked: Entries, reverse: bool) -> Entries:
    """One block from a scan's stacked blocks, none of which has a `count`."""
    stacked = jax.tree.map(lambda leaf: leaf[::-1], stacked) if reverse else stacked
    flat = jax.tree.map(_flat, stacked)
    if stacked.time is None:
        return flat
    steps = lax.broadcasted_iota(np.int32, (*stacked.time.shape[:2], 1), 0)
    return dataclasses.replace(flat, time=_flat(jnp.concatenate([steps, stacked.time], 2)))


def of_lanes(stacked: Entries, capacity: int | None) -> Entries:
    """One block from the stacked blocks of lanes that ran in lockstep."""
    if stacked.count is not None:  # a buffer still has its spare rows
        values, time = jax.tree.map(lambda leaf: leaf[:, :capacity], (stacked.values, stacked.time))
        stacked = Entries(values, time, stacked.count)
    lanes, rows = stacked.values[0].shape[:2]
    if stacked.time is None:
        calls, width = rows // max(stacked.width, 1), stacked.width

        def interleaved(value: Any) -> jax.Array:
            by_call = value.reshape(lanes, calls, width, *value.shape[2:]).swapaxes(0, 1)
            return by_call.reshape(lanes * rows, *value.shape[2:])

        return dataclasses.replace(jax.tree.map(interleaved, stacked), width=lanes * width).first(capacity)
    time, kept = _flat(stacked.time), kept_rows(lanes * rows, capacity)
    keys = [time[:, column] for column in range(stacked.depth)]
    count = _as_count(lanes * rows) if kept < lanes * rows else None
    if stacked.mask is not None:
        count = stacked.mask.sum(dtype=np.int32)
        keys.insert(0, ~_flat(stacked.mask))
    elif stacked.count is not None:
        count = _total_count(stacked.count)
        keys.insert(0, _flat(lax.broadcasted_iota(np.int32, (lanes, rows), 1) >= stacked.count[:, None]))
    order = jnp.lexsort(keys[::-1])[:kept]
    return Entries([_flat(value)[order] for value in stacked.values], time[order], count)


def padded(block: Entries, capacity: int) -> list[jax.Array]:
    """The values in `capacity` rows, with zeros after the entries."""
    block = block.first(capacity) if block.mask is None else _packed([block], capacity)

    def pad(value: jax.Array) -> jax.Array:
        if block.count is not None:
            value = lax.select(lax.broadcast_in_dim(block.is_entry(), value.shape, (0,)), value, jnp.zeros_like(value))
        spare = jnp.zeros((capacity - block.rows, *value.shape[1:]), value.dtype)
        return jnp.concatenate([value, spare]) if len(spare) else value

    return list(map(pad, block.values))
