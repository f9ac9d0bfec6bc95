"""Runs the self-check of a version of JAX, Equinox or Lineax that the library has not been tested on, once."""

import functools
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax

from _jax_effects import compat
from _jax_effects.core.errors import EffectError, refusal
from _jax_effects.core.requests import Request, vetoes
from _jax_effects.patches.installation import on_import

_THREAD_NAME = "jax-effects self-check"
#: For each library, the modules in whose functions an effect depends on our hooks.
_WRAPPED_MODULES = {"equinox": ("equinox.internal", "equinox._ad", "lineax"), "lineax": ("lineax",)}
#: For each library: gives the reason for which it fails, or None. The checks are built on the effects, which is why
#: they register here.
self_checks: dict[str, Callable[[], str | None]] = {}


def check_jax() -> None:
    """To be called before the first effect."""
    if not compat.is_tested("jax", jax.__version__) and not _is_checking() and (failure := _first_failure("jax")):
        raise EffectError(str(compat.unsupported_jax(failure)))


def _check_callers(library: str, request: Request) -> None:
    """Waits for an effect inside the library, so that a failure refuses nothing else."""
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    if _is_checking() or not any(name.startswith(_WRAPPED_MODULES[library]) for name in callers):
        return
    if failure := _first_failure(library):
        raise refusal(
            f"The effect on {request} is inside a function of {library}, and jax-effects does not work with its "
            f"version {_version_of(library)}: {failure}. Install {compat.tested_versions(library)}."
        )
    vetoes.pop(library, None)


def _version_of(library: str) -> str:
    return getattr(sys.modules[library], "__version__", "")


def _watch_if_untested(library: str) -> None:
    if not compat.is_tested(library, _version_of(library)):
        vetoes[library] = functools.partial(_check_callers, library)


def _is_checking() -> bool:
    return threading.current_thread().name.startswith(_THREAD_NAME)


@functools.cache
def _first_failure(library: str) -> str | None:
    # Not at import, since it starts JAX's backend. A new thread is outside all of the caller's transformations.
    with ThreadPoolExecutor(1, _THREAD_NAME) as pool:
        return pool.submit(self_checks[library]).result()


on_import.append(_watch_if_untested)
