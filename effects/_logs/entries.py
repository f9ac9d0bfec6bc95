"""A block of log entries."""

import dataclasses
import math
from collections.abc import Sequence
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
        return as_count(self.rows) if self.count is None else self.count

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


def as_count(rows: int) -> Any:
    return np.int32(min(rows, int(MOST_COUNTED)))
