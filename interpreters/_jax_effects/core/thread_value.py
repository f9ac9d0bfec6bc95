"""A value that each thread has its own of, and that is set for the length of a call."""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")
V = TypeVar("V")


class ThreadValue(threading.local, Generic[V]):
    def __init__(self, default: V) -> None:
        self.value = default

    def run(self, value: V, fun: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        previous = self.value
        # Unlike a `finally`, this also holds if a KeyboardInterrupt lands while the value is being restored.
        try:
            self.value = value
            result = fun(*args, **kwargs)
            self.value = previous
            return result
        except BaseException:
            self.value = previous
            raise
