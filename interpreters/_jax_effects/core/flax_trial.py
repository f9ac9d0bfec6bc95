"""Flax's trial trace of a scan body.

Before `nn.scan` or `nn.RNN` loops, Flax traces the body once to find the variables that all steps share, and runs
just their initializers. The body's changes are left to the real trace, so an initializer must not depend on them.
"""

import weakref
from collections.abc import Hashable

from _jax_effects import compat

from .errors import refusal


class Trial:
    """What is known about one trial trace."""

    def __init__(self) -> None:
        #: What the body changes.
        self.changed: set[Hashable] = set()

    def check(self, address: Hashable) -> None:
        if address in self.changed:
            raise refusal(
                f"An initializer inside Flax's nn.scan or nn.RNN uses {address}, which the loop also changes, as a "
                "draw of a key does. Flax runs it outside the loop. Use the key that the initializer is given."
            )


_trials: weakref.WeakKeyDictionary[compat.Trace, Trial] = weakref.WeakKeyDictionary()


def trial_of(trace: compat.Trace) -> Trial | None:
    return _trials.setdefault(trace, Trial()) if compat.is_flax_trial(trace) else None
