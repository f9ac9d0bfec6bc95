"""Keeps Ctrl-C out of the moment between donating arrays and keeping their replacements."""

import importlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

# The wrappers in `signal` try to turn each handler into an enum, which takes a sixth of the time of a small step.
_signal: Any = importlib.import_module("_signal")


def run_whole(action: Callable[[Any], None], argument: Any, donated: Sequence[Any]) -> None:
    """Runs `action`. Ctrl-C acts at once while the `donated` arrays are intact, and otherwise after it."""
    handler = _signal.getsignal(_signal.SIGINT)
    if not callable(handler) or threading.get_ident() != threading.main_thread().ident:
        return action(argument)
    deferred, raised = [], []

    def interrupted(*delivery: Any) -> None:
        if any(array.is_deleted() for array in donated):
            return deferred.append(delivery)
        try:
            handler(*delivery)
        except BaseException as interrupt:
            raised.append(interrupt)
            raise

    try:
        _signal.signal(_signal.SIGINT, interrupted)
        action(argument)
    finally:
        _signal.signal(_signal.SIGINT, handler)
        if raised:  # inside a callback, JAX has turned it into an error of its own
            raise raised[0]
        if deferred:
            handler(*deferred[0])
