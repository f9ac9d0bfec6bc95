"""Keeps Ctrl-C out of the moment between donating arrays and storing their replacements."""

import importlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

# The wrappers in `signal` try to turn each handler into an enum, which would double the time of a small step.
_signal: Any = importlib.import_module("_signal")


def run_whole(action: Callable[[], None], donated: Sequence[Any]) -> None:
    """Runs `action`. Ctrl-C acts at once while the `donated` arrays are intact, and otherwise after it."""
    handler = _signal.getsignal(_signal.SIGINT)
    if not (donated and callable(handler) and threading.current_thread() is threading.main_thread()):
        return action()
    deferred = []

    def interrupted(*delivery: Any) -> None:
        if any(array.is_deleted() for array in donated):
            deferred.append(delivery)
        else:
            handler(*delivery)

    try:
        _signal.signal(_signal.SIGINT, interrupted)
        action()
    finally:
        donated = ()
        _signal.signal(_signal.SIGINT, handler)
        if deferred:
            handler(*deferred[0])
