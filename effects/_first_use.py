"""Runs the self-check before the first effect, if JAX is of a version that the library has not been tested on."""

import functools
import operator
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax

from _jax_effects import compat
from _jax_effects.core.errors import EffectError

_THREAD_NAME = "jax-effects self-check"
#: Each gives the reason for which it fails, or None. They are built on the effects, which is why they register here.
self_checks: list[Callable[[], str | None]] = []


def check_jax() -> None:
    if jax.__version_info__[:2] in compat.TESTED_VERSIONS or threading.current_thread().name.startswith(_THREAD_NAME):
        return
    if failure := _first_failure():
        raise EffectError(str(compat.unsupported_jax(failure)))


@functools.cache
def _first_failure() -> str | None:
    # Not at import, since it starts JAX's backend. A new thread is outside all of the caller's transformations.
    with ThreadPoolExecutor(1, _THREAD_NAME) as pool:
        return next(filter(None, pool.map(operator.call, self_checks)), None)
