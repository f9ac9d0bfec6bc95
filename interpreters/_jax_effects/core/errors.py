"""The one exception that the library raises, and how it points at the user's code."""

import linecache

from _jax_effects import compat


class EffectError(Exception):
    """A program has no exact meaning, or its input is wrong. No state has changed when this is raised.

    The message names the slot, shows your line and gives a fix.

    Example:
        >>> import effects as fx
        >>> try:
        ...     fx.with_state(lambda: fx.get_state("cuont"))({"count": 0})
        ... except fx.EffectError as error:
        ...     "The nearest name is 'count'" in str(error)
        True
    """


def refusal(message: str) -> EffectError:
    """An `EffectError` that ends with the user's line: the one being run, or the one being replayed."""
    place = compat.user_line(compat.current_source())
    if place is None:
        return EffectError(message)
    return EffectError(f'{message}\n  File "{place[0]}", line {place[1]}\n    {linecache.getline(*place).strip()}')
