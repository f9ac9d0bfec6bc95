"""A slot's value while requests for it are answered."""

import functools

from _jax_effects.compat import Values
from _jax_effects.core.shared_axes import Shared
from effects._values.placement import sharded_like
from effects._values.value_types import is_narrow_float

from .updates import Add, Update

#: The kind of an update, and the axes that it is shared along.
Group = tuple[type[Update], Shared]


def group_of(update: Update) -> Group:
    return type(update), update.shared


class Cell:
    """A slot's value, and the totals of the updates that have not been applied to it. All are of one kind."""

    def __init__(self, value: Values | None, totals: dict[Group, Values]) -> None:
        self.value, self.totals = value, totals

    def read(self) -> Values:
        assert self.value is not None
        if not self.totals:
            return self.value
        combine = next(iter(self.totals))[0].combine
        totals = [functools.reduce(combine, leaves) for leaves in zip(*self.totals.values(), strict=True)]
        pairs = zip(self.value, totals, strict=True)
        return [combine(old.astype(total.dtype), total).astype(old.dtype) for old, total in pairs]

    def write(self, value: Values) -> None:
        self.value, self.totals = value, {}

    def accumulate(self, update: Update, args: Values) -> None:
        """Combines an update with the totals, and leaves the value alone."""
        old = self.totals.get(group_of(update))
        if old is None and update.windows is None:
            self.totals[group_of(update)] = sharded_like(args[: len(update.type.avals)], update.type)
        else:
            old = old or list(map(update.neutral, update.operand_type().here()))
            self.totals[group_of(update)] = update.applied_to(old, args)

    def update(self, update: Update, args: Values) -> None:
        """Applies an update. Additions to a float16 or the like wait in float32 for the next read."""
        if update.has_result:
            self.write(args[len(update.type.avals) :])
        elif is_widened(update):
            self.accumulate(update, args)
        else:
            self.write(update.applied_to(self.read(), args))


def is_widened(update: Update) -> bool:
    return isinstance(update, Add) and any(map(is_narrow_float, update.type.avals))
