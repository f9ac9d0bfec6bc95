"""What importing the library does, and what waits for its first use."""

import functools
import importlib
import threading
from concurrent.futures import ThreadPoolExecutor

import jax

from interpreters import TESTED_VERSIONS, compat, hooks, unsupported_jax
from interpreters.errors import EffectError

_SELF_CHECK = "jax-effects self-check"


def install() -> None:
    compat.hide_from_tracebacks(__file__)
    compat.hide_from_tracebacks(hooks.__file__)
    hooks.install()


def prepare() -> None:
    if jax.__version_info__[:2] in TESTED_VERSIONS or threading.current_thread().name.startswith(_SELF_CHECK):
        return
    if failure := _self_check():
        raise EffectError(str(unsupported_jax(failure)))


@functools.cache
def _self_check() -> str | None:
    """Not at import, since it starts JAX's backend. A new thread is outside all of the caller's transformations."""
    with ThreadPoolExecutor(1, _SELF_CHECK) as pool:
        return pool.submit(importlib.import_module(".self_check", __package__).first_failure).result()
