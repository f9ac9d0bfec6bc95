"""Blocks of log entries, and how they are joined in program order."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

#: Where a count stops, rather than wrap around.
MOST_COUNTED = np.int32(2**31 - 1)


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
    #: How many entries there were, if that is not the number of rows. They come first; other rows are zeros.
    count: Any = None
    width: int = dataclasses.field(default=1, metadata={"static": True})

    @property
    def rows(self) -> int:
        return self.values[0].shape[0]

    @property
    def depth(self) -> int:
        return 1 if self.time is None else self.time.shape[-1]

    def total(self) -> Any:
        return _as_count(self.rows) if self.count is None else self.count

    def times(self, prefix: Sequence[Any], depth: int) -> jax.Array:
        """The rows' times after the columns `prefix`, padded to `depth` columns."""
        own = self.time
        if own is None:
            own = lax.div(lax.broadcasted_iota(np.int32, (self.rows, 1), 0), np.int32(max(self.width, 1)))
        columns = [jnp.full((self.rows, 1), position, np.int32) for position in prefix]
        padding = [(0, 0, 0), (0, depth - len(prefix) - self.depth, 0)]
        return lax.pad(jnp.concatenate([*columns, own], 1), np.int32(0), padding)

    def first(self, rows: int | None) -> "Entries":
        if rows is None or self.rows <= rows:
            return self
        return Entries([value[:rows] for value in self.values], self.times((), self.depth)[:rows], self.total())


def empty(like: Entries, rows: int, depth: int) -> Entries:
    """A buffer of `rows` zeros for entries of the type of `like`, which may be abstract."""
    values = [jnp.zeros((rows, *value.shape[1:]), value.dtype) for value in like.values]
    return Entries(values, jnp.zeros((rows, depth), np.int32), jnp.zeros((), np.int32))


def spare_rows(blocks: Sequence[Entries], kept: int) -> int:
    """The rows that a buffer needs after the `kept` ones, where a block that does not fit can be written harmlessly.

    Single rows need none, which saves cutting the spare ones off at the end.
    """
    most = max(block.rows for block in blocks)
    return 0 if most == 1 and kept else most


def _as_count(rows: int) -> Any:
    return np.int32(min(rows, int(MOST_COUNTED)))


def _total_count(counts: jax.Array) -> jax.Array:
    # The sum in floats is too coarse to use, but it tells whether the exact one has wrapped around.
    wrapped = counts.astype(np.float32).sum() > 1.5 * float(MOST_COUNTED)
    exact = jnp.minimum(counts.astype(np.uint32).sum(dtype=np.uint32), np.uint32(MOST_COUNTED))
    return jnp.where(wrapped, MOST_COUNTED, exact.astype(np.int32))


def append(buffer: Entries, block: Entries, kept: int, prefix: Sequence[Any]) -> Entries:
    """Writes `block` after the entries in `buffer`, with the columns `prefix` before its times."""
    count = jnp.minimum(buffer.count, MOST_COUNTED - block.total()) + block.total()
    if block.rows == 0:
        return dataclasses.replace(buffer, count=count)
    start = jnp.minimum(buffer.count, min(kept, buffer.rows - 1))

    def write(old: Any, new: Any) -> jax.Array:
        if buffer.rows == kept:
            last = lax.dynamic_slice_in_dim(old, start, 1, allow_negative_indices=False)
            new = lax.select(buffer.count < kept, new, last)
        return lax.dynamic_update_slice_in_dim(old, new, start, 0, allow_negative_indices=False)

    time = write(buffer.time, block.times(prefix, buffer.depth))
    return Entries(list(map(write, buffer.values, block.values)), time, count)


def join(blocks: Sequence[Entries], capacity: int | None) -> Entries:
    """The blocks one after the other."""
    if len(blocks) == 1:
        return blocks[0]
    depth = 1 + max(block.depth for block in blocks)
    if any(block.count is not None for block in blocks):
        kept = kept_rows(sum(block.rows for block in blocks), capacity)
        buffer = empty(blocks[0], kept + spare_rows(blocks, kept), depth)
        for index, block in enumerate(blocks):
            buffer = append(buffer, block, kept, [index])
        return buffer.first(kept)
    values = [jnp.concatenate(leaves) for leaves in zip(*(block.values for block in blocks), strict=True)]
    if all(block.time is None and block.width == blocks[0].width for block in blocks):
        return Entries(values, width=blocks[0].width).first(capacity)
    return Entries(values, jnp.concatenate([b.times([i], depth) for i, b in enumerate(blocks)])).first(capacity)


def kept_rows(rows: int, capacity: int | None) -> int:
    return rows if capacity is None else min(rows, capacity)


def _flat(stacked: Any) -> jax.Array:
    return stacked.reshape(stacked.shape[0] * stacked.shape[1], *stacked.shape[2:])


def of_steps(stacked: Entries, reverse: bool) -> Entries:
    """One block from a scan's stacked blocks, none of which has a `count`."""
    stacked = jax.tree.map(lambda leaf: leaf[::-1], stacked) if reverse else stacked
    values = list(map(_flat, stacked.values))
    if stacked.time is None:
        return Entries(values, width=stacked.width)
    steps = lax.broadcasted_iota(np.int32, (*stacked.time.shape[:2], 1), 0)
    return Entries(values, _flat(jnp.concatenate([steps, stacked.time], 2)))


def of_lanes(stacked: Entries, capacity: int | None) -> Entries:
    """One block from the stacked blocks of lanes that ran in lockstep."""
    lanes, rows = stacked.values[0].shape[:2]
    if stacked.time is None:
        calls, width = rows // max(stacked.width, 1), stacked.width

        def interleaved(value: Any) -> jax.Array:
            by_call = value.reshape(lanes, calls, width, *value.shape[2:]).swapaxes(0, 1)
            return by_call.reshape(lanes * rows, *value.shape[2:])

        return Entries(list(map(interleaved, stacked.values)), width=lanes * width).first(capacity)
    time = _flat(stacked.time)
    keys = [time[:, column] for column in range(stacked.depth)]
    count = None
    if stacked.count is not None:
        count = _total_count(stacked.count)
        keys.insert(0, _flat(lax.broadcasted_iota(np.int32, (lanes, rows), 1) >= stacked.count[:, None]))
    order = jnp.lexsort(keys[::-1])[: kept_rows(lanes * rows, capacity)]
    if count is None and len(order) < lanes * rows:
        count = _as_count(lanes * rows)
    return Entries([_flat(value)[order] for value in stacked.values], time[order], count)


def padded(block: Entries, capacity: int) -> list[jax.Array]:
    """The values in `capacity` rows, with zeros after the entries."""
    if block.rows == capacity:
        return block.values
    spare = empty(block, capacity - block.rows, block.depth).values
    return [jnp.concatenate(pair) for pair in zip(block.values, spare, strict=True)]
