"""`Log`: the entries of one name, when their number depends on data."""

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
    """The entries of one name under `with_logs(capacity=...)`. It is a pytree.

    Attributes:
        values: The entries, stacked and then padded with zeros to `capacity` rows.
        count: The number of entries, also those that did not fit. It stops at 2**31 - 1.
        name: The name that they were logged under.

    Example:
        >>> import effects as fx
        >>> logged = fx.with_logs(lambda: fx.log("x", 7), capacity=3)()[1]["x"]
        >>> logged.values.tolist(), int(logged.count)
        ([7, 0, 0], 1)
    """

    values: Any
    count: jax.Array
    name: str = dataclasses.field(default="", metadata={"static": True})

    def trim(self) -> Any:
        """Just the entries, without the padding.

        Returns:
            `values`, cut to `count` rows.

        Raises:
            EffectError: If some entries did not fit, or if the log is traced or batched.

        Example:
            >>> import effects as fx
            >>> fx.with_logs(lambda: fx.log("x", 7), capacity=3)()[1]["x"].trim().tolist()
            [7]
        """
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
