"""x"""

import dataclasses
from typing import Any

import jax
import numpy as np

from _jax_effects.core.errors import refusal
from _jax_effects.core.traces import is_traced

from .entries import MOST_COUNTED


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Log:
    """The entries of one name under `with_logs(capacity=...)`.

    `values` has `capacity` rows: the entries, then zeros. `count` is the number of entries, kept or not. It
    stops at 2**31 - 1.
    """

    values: Any
    count: jax.Array
    name: str = dataclasses.field(default="", metadata={"static": True})

    def trim(self) -> Any:
        """Just the entries. Raises if some did not fit."""
        if is_traced(self.count) or np.ndim(self.count):
            raise refusal(
                f"The log '{self.name}' is traced or batched, so it has no one length to trim to. Use .values and "
                ".count, or trim it outside jit and lane by lane."
            )
        count, capacity = int(self.count), len(jax.tree.leaves(self.values)[0])
        if count > capacity:
            got = f"at least {count}" if count == MOST_COUNTED else count
            raise refusal(f"The log '{self.name}' got {got} entries but has capacity={capacity}. Raise the capacity.")
        return jax.tree.map(lambda leaf: leaf[:count], self.values)
