"""The public calls for logs."""

from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import numpy as np

from _jax_effects import compat
from _jax_effects.core import context, traces
from _jax_effects.core.errors import refusal
from _jax_effects.core.shared_axes import as_shared
from effects._first_use import check_jax
from effects._names.patterns import Pattern, check_pattern
from effects._names.scopes import check_name
from effects._operations import operation
from effects._values.conversion import as_leaves
from effects._values.placement import replicated
from effects._values.value_types import checked_type_of

from .collector import Collector
from .entries import Entries
from .joining import cut_to
from .log_requests import ANY_NAME, Logs, Record, locate_log

P = ParamSpec("P")
R = TypeVar("R")

_MOST_ENTRIES = 2**30  # rows are indexed by int32, and a buffer has up to twice its capacity


@operation
def log(name: str, value: Any, *, shared: Any = False) -> None:
    """Records a value, for the enclosing `with_logs`. With none around it, it does nothing.

    Args:
        name: The log's name, which scopes prefix unless it starts with "/".
        value: A pytree of arrays. Each lane and each loop step records its own.
        shared: True, an axis name or a tuple of names. The lanes along those axes give one entry.

    Raises:
        EffectError: If the value has no arrays, or another type than the log's earlier entries, or differs along a
            shared axis.

    Example:
        >>> import jax, jax.numpy as jnp, effects as fx
        >>> _, logs = fx.with_logs(jax.vmap(lambda x: fx.log("x", x)))(jnp.arange(3))
        >>> logs["x"].tolist()
        [0, 1, 2]
    """
    found = locate_log(check_name(name, "log"))
    if found is None:
        return
    address, capacity = found
    kind = checked_type_of(value, address)
    if not kind.avals:
        raise refusal(f"The value logged as {address} has no arrays in it. Log a number to count calls.")
    entry = kind.map(lambda aval: compat.ShapedArray(aval.shape, aval.dtype))
    block = Entries([leaf[None] for leaf in replicated(as_leaves(value, kind, address))])
    Record(address, entry, capacity, None, as_shared(shared)).of(cut_to(block, capacity))


def _checked_rows(rows: Any, pattern: Pattern) -> int:
    subject = "The capacity of with_logs" + ("" if pattern is ANY_NAME else f" for {pattern!r}")
    if isinstance(rows, bool) or not isinstance(rows, int | np.integer) or rows < 0:
        raise refusal(f"{subject} must be a whole number of entries, 0 or more. Got {rows!r}.")
    if rows > _MOST_ENTRIES:
        raise refusal(f"{subject} can be at most {_MOST_ENTRIES}. Got {rows}.")
    return int(rows)


def with_logs(
    f: Callable[P, R], *, capacity: int | Mapping[Any, int] | None = None, only: Pattern | None = None
) -> Callable[P, tuple[R, dict[str, Any]]]:
    """Makes a function also return what it logs.

    Args:
        f: A function that calls `log`.
        capacity: The most entries to keep for each name. It is needed if their number depends on data, as in a `cond`
            or a `while_loop`. It may map patterns to capacities: the first match counts, and other names have none.
        only: A pattern for the names to collect. Others go to the enclosing `with_logs`, if there is one.

    Returns:
        A function with the arguments of `f`, which gives `(out, logs)`. `logs[name]` has that name's entries stacked in
        program order, or is a `Log` if there is a capacity.

    Raises:
        EffectError: If a capacity is not a whole number from 0 to 2**30, or is needed and missing, or a pattern is bad.

    Example:
        >>> import jax, effects as fx
        >>> halve = lambda x: (fx.log("x", x), x // 2)[1]
        >>> _, logs = fx.with_logs(lambda: jax.lax.while_loop(lambda x: x > 1, halve, 9), capacity=8)()
        >>> logs["x"].trim().tolist()
        [9, 4, 2]
    """
    if not callable(f):
        raise refusal(f"with_logs takes a function. Got {type(f).__name__}.")
    by_pattern = capacity if isinstance(capacity, Mapping) else {} if capacity is None else {ANY_NAME: capacity}
    capacities = tuple((check_pattern(pattern), _checked_rows(rows, pattern)) for pattern, rows in by_pattern.items())
    only = None if only is None else check_pattern(only)

    @traces.wraps(f)
    def logged(*args: P.args, **kwargs: P.kwargs) -> tuple[R, dict[str, Any]]:
        check_jax()
        item = Logs(capacities, only)
        collector = Collector(item)
        out = context.current().within(item).run(collector.run, f, *args, **kwargs)
        return out, {name: collector.result(name) for name in collector.logs}

    return logged
