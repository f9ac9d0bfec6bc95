"""Updates that lanes can combine: add, max, min, and set at an index."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from _jax_effects import compat
from _jax_effects.compat import Aval, Values
from _jax_effects.core.errors import EffectError, refusal
from _jax_effects.core.lanes import Lanes, VmapLanes
from _jax_effects.core.requests import perform
from _jax_effects.core.tangents import Tangents
from _jax_effects.discharge.unknown_tangents import unknown_tangent
from effects._values.placement import replicated, sharded_like
from effects._values.value_types import SlotType

from .rows import OUTSIDE, Rows, Window
from .slot_requests import KeptTangents, NoOtherLanes, PerLane


@dataclasses.dataclass(frozen=True, repr=False)
class Update(PerLane):
    """Combines values into a slot. Each lane contributes its own, so it needs no value that is common to all.

    Without `windows`, the operands are one whole value for each leaf. With them, they are the positions and the values
    of each leaf's `Rows`.
    """

    windows: tuple[Window, ...] | None = None
    #: Whether the whole values are followed by the slot's new value. That is right if no lanes lie outside, and spares
    #: the pass over the whole slot. A `while_loop` cannot know, so it gives both, and XLA drops the one not used.
    has_result: bool = False
    #: The number of loop steps that the rows come from, in equal parts.
    steps: int = 1

    mutates = True
    #: The operation on two whole values, and on a leaf and rows.
    combine: ClassVar[Any]
    scatter: ClassVar[Any]
    #: Whether the order of such updates makes no difference.
    commutes: ClassVar[bool] = True
    #: What `describe` calls it.
    access: ClassVar[str] = "updated"

    @classmethod
    def neutral(cls, aval: Aval) -> Any:
        """The value that changes nothing."""
        return compat.zeros(aval)

    def check_type(self) -> None:
        """Raises if a slot of this type cannot be updated in this way."""

    def reduce(self, values: Any) -> Any:
        """Combines whole values along their leading axis."""
        return lax.reduce_sum(values, (0,))

    def operand_type(self) -> SlotType:
        """The type in which whole values are combined."""
        return self.type

    def rows(self, args: Values) -> list[Rows]:
        return [Rows(window, *args[2 * n : 2 * n + 2]) for n, window in enumerate(self.windows or ())]

    def of_rows(self, rows: Sequence[Rows]) -> tuple[Self, Values]:
        """This update for other rows, and its operands."""
        request = dataclasses.replace(self, windows=tuple(leaf.window for leaf in rows), has_result=False, steps=1)
        return request, [operand for leaf in rows for operand in leaf[1:]]

    def as_whole(self) -> Self:
        return dataclasses.replace(self, windows=None, has_result=False, steps=1)

    def applied_to(self, leaves: Values, args: Values) -> list[Any]:
        if self.windows is None:
            return list(map(self.combine, leaves, sharded_like(args[: len(leaves)], self.type)))
        return [
            self.prepare(rows).scatter(self.scatter, leaf) for rows, leaf in zip(self.rows(args), leaves, strict=True)
        ]

    def prepare(self, rows: Rows) -> Rows:
        return rows

    def nothing(self, avals: Sequence[Aval]) -> list[Any]:
        """Operands of the given types that change nothing."""
        if self.windows is None:
            return list(map(self.neutral, avals))
        return [compat.zeros(aval) if n % 2 else compat.zeros(aval) + OUTSIDE for n, aval in enumerate(avals)]

    def merged(self, stacked: Values, *, disjoint: bool = False) -> tuple[Self, Values]:
        """One update for those along the leading axis of `stacked`. If they are `disjoint`, no two share a position."""
        if self.windows is None:
            return self, [self.reduce(values) for values in stacked]
        rows = self.rows([lax.collapse(operand, 0, 2) for operand in replicated(stacked)])
        windows = (leaf.window if disjoint else dataclasses.replace(leaf.window, is_unique=False) for leaf in rows)
        return self.of_rows([leaf._replace(window=window) for leaf, window in zip(rows, windows, strict=True)])

    def batch(self, lanes: Lanes, args: Values) -> Values:
        request: Any = self.beyond(lanes)
        if self.must_be_common(lanes.name):
            return perform(request, *lanes.common(self, args))
        if self.windows is None:
            return perform(request.as_whole(), *(self.over_lanes(lanes, arg) for arg in args[: len(self.type.avals)]))
        request, args = request.merged([self._by_step(lanes.gather(arg)) for arg in args])
        return perform(request, *args)

    def _by_step(self, stacked: Any) -> Any:
        """Orders the rows of all lanes as a loop has stacked them, which spares XLA a transposed copy."""
        if self.steps <= 1:
            return stacked
        lanes, rows, *window = stacked.shape
        return stacked.reshape(lanes, self.steps, rows // self.steps, *window).swapaxes(0, 1).reshape(stacked.shape)

    def over_lanes(self, lanes: Lanes, value: Any) -> Any:
        if isinstance(lanes, VmapLanes) and not lanes.varies(value) and lanes.size != 0:
            return lanes.common(self, [value])[0]
        return self.reduce(lanes.gather(value))

    def differs(self) -> EffectError:
        return refusal(
            f"The update of {self} is declared shared=, but its value, its index or the condition that it is under "
            "differs along a shared axis. Apply lax.pmean to the value, or drop shared= to let every lane add its own."
        )

    def jvp(self, tangents: Tangents, args: Values) -> Values:
        primals, dots = tangents.split(args)
        perform(self, *primals)
        dots = dots[: len(self.type.avals)] if self.windows is None else dots[1::2]
        if any(dot is not None for dot in dots) or self.address in tangents.memory:
            kept = tangents.memory.setdefault(self.address, KeptTangents([None] * len(dots)))
            kept.pending.append(functools.partial(self._update_tangents, primals, dots))
        return ()

    def _update_tangents(self, primals: Values, dots: Values, tangents: Tangents, old: Values) -> Values:
        if not self.changes_tangents(dots):
            return old
        perform(NoOtherLanes(self.address, self.type, self.shared))
        rows = [self.prepare(leaf) for leaf in self.rows(primals)] or [None] * len(old)
        with tangents.arithmetic():
            leaves = zip(old, dots, rows, self.type.here(), strict=True)
            return [None if leaf[0] is leaf[1] is None else self.tangent(*leaf) for leaf in leaves]

    def changes_tangents(self, dots: Values) -> bool:
        return True

    def tangent(self, old: Any, dot: Any, rows: Rows | None, aval: Aval) -> Any:
        """The tangent of one leaf afterwards. `old` or `dot` may be None, which is zero."""
        old = compat.zeros(aval) if old is None else old
        if rows is None:
            return old if dot is None else old + dot.astype(aval.dtype)
        dot = jnp.zeros(rows.values.shape, aval.dtype) if dot is None else dot.astype(aval.dtype)
        return rows._replace(values=dot).scatter(self.scatter, old)

    def map_written(self, mark: Callable[[Any], Any]) -> None:
        if any(map(compat.is_inexact, self.type.avals)):
            nothing = [mark(compat.zeros(aval)) for aval in self.type.of_sums().here()]
            perform(Add(self.address, self.type, frozenset()), *nothing)


@dataclasses.dataclass(frozen=True, repr=False)
class Add(Update, name="add_state"):
    """Its values have the type of the slot's sums, which is at least float32."""

    combine, scatter, access = staticmethod(operator.add), staticmethod(lax.scatter_add), "added to"

    def check_type(self) -> None:
        if not all(jnp.issubdtype(aval.dtype, jnp.number) for aval in self.type.avals):
            raise refusal(f"{self} has type {self.type}, to which nothing can be added. Start it as a number.")

    def operand_type(self) -> SlotType:
        return self.type.of_sums()

    def over_lanes(self, lanes: Lanes, value: Any) -> Any:
        return lanes.total(value)

    def changes_tangents(self, dots: Values) -> bool:
        return any(dot is not None for dot in dots)


class _Extreme(Update):
    """What `max_state` and `min_state` share."""

    starts_high: ClassVar[bool]

    @classmethod
    def _start(cls, dtype: Any) -> Any:
        if dtype == np.bool_:
            return np.bool_(cls.starts_high)
        is_float = jnp.issubdtype(dtype, jnp.floating)
        info = jnp.finfo(dtype) if is_float else jnp.iinfo(dtype)
        limits = (-np.inf, np.inf) if is_float and np.isinf(np.array(np.inf, dtype)) else (info.min, info.max)
        return np.array(limits[cls.starts_high], dtype)

    @classmethod
    def neutral(cls, aval: Aval) -> Any:
        return jnp.full_like(compat.zeros(aval), cls._start(aval.dtype))

    def check_type(self) -> None:
        ordered = jnp.bool_, jnp.integer, jnp.floating
        if not all(any(jnp.issubdtype(aval.dtype, kind) for kind in ordered) for aval in self.type.avals):
            raise refusal(f"{self} has type {self.type}, which has no order. Start it as a real number.")

    def reduce(self, values: Any) -> Any:
        return (jnp.min if self.starts_high else jnp.max)(values, 0, initial=self._start(values.dtype))

    def tangent(self, old: Any, dot: Any, rows: Rows | None, aval: Aval) -> Any:
        message = (
            f"A derivative would have to pass through {self.primitive.name} of {self}. If none is wanted, apply "
            "jax.lax.stop_gradient to the value or to what you read. Otherwise take the extreme yourself."
        )
        return unknown_tangent([tangent for tangent in (old, dot) if tangent is not None], aval, message)


@dataclasses.dataclass(frozen=True, repr=False)
class Max(_Extreme, name="max_state"):
    combine, scatter, starts_high = staticmethod(jnp.maximum), staticmethod(lax.scatter_max), False


@dataclasses.dataclass(frozen=True, repr=False)
class Min(_Extreme, name="min_state"):
    combine, scatter, starts_high = staticmethod(jnp.minimum), staticmethod(lax.scatter_min), True


@dataclasses.dataclass(frozen=True, repr=False)
class SetAt(Update, name="set_state_at"):
    """Overwrites rows. Of those with one position the last wins, so their order is kept on the way."""

    scatter, commutes, access = staticmethod(lax.scatter), False, "written"

    def prepare(self, rows: Rows) -> Rows:
        return rows.last_of_each_position()
