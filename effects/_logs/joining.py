"""Joining the blocks of entries of several calls, steps or lanes, in program order."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .buffers import append, empty_buffer, spare_rows
from .entries import MOST_COUNTED, Entries, as_count


def _total_count(counts: jax.Array) -> jax.Array:
    # The sum in floats is too coarse to use, but it tells whether the exact one has wrapped around.
    wrapped = counts.astype(np.float32).sum() > 1.5 * float(MOST_COUNTED)
    exact = jnp.minimum(counts.astype(np.uint32).sum(dtype=np.uint32), np.uint32(MOST_COUNTED))
    return jnp.where(wrapped, MOST_COUNTED, exact.astype(np.int32))


def cut_to(block: Entries, capacity: int | None) -> Entries:
    """A block with the same first entries and total, and not many more rows than `capacity`."""
    if capacity is None or block.rows <= capacity:
        return block
    if block.mask is not None:
        return block if block.may_stay_masked(block.rows, capacity) else _packed([block], capacity)
    values = [value[:capacity] for value in block.values]
    return Entries(values, block.times((), block.depth)[:capacity], block.total())


def _packed(blocks: Sequence[Entries], capacity: int | None) -> Entries:
    """The entries of the blocks in one block with a `count`."""
    kept = kept_rows(sum(block.rows for block in blocks), capacity)
    buffer = empty_buffer(blocks[0], kept + spare_rows(blocks, kept), 1 + max(block.depth for block in blocks))
    for index, block in enumerate(blocks):
        buffer = append(buffer, block, kept, [index])
    return cut_to(buffer, kept)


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
        return cut_to(Entries(values, mask=mask, width=blocks[0].width), capacity)
    depth = 1 + max(block.depth for block in blocks)
    time = jnp.concatenate([block.times([index], depth) for index, block in enumerate(blocks)])
    return cut_to(Entries(values, time, mask=mask), capacity)


def kept_rows(rows: int, capacity: int | None) -> int:
    return rows if capacity is None else min(rows, capacity)


def _flat(stacked: Any) -> jax.Array:
    return lax.collapse(stacked, 0, 2)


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

        return cut_to(dataclasses.replace(jax.tree.map(interleaved, stacked), width=lanes * width), capacity)
    time, kept = _flat(stacked.time), kept_rows(lanes * rows, capacity)
    keys = [time[:, column] for column in range(stacked.depth)]
    count = as_count(lanes * rows) if kept < lanes * rows else None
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
    block = cut_to(block, capacity) if block.mask is None else _packed([block], capacity)

    def pad(value: jax.Array) -> jax.Array:
        if block.count is not None:
            value = lax.select(lax.broadcast_in_dim(block.is_entry(), value.shape, (0,)), value, jnp.zeros_like(value))
        spare = jnp.zeros((capacity - block.rows, *value.shape[1:]), value.dtype)
        return jnp.concatenate([value, spare]) if len(spare) else value

    return list(map(pad, block.values))
