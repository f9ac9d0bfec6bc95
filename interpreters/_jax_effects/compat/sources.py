"""The line of the user's code that an equation came from."""

import os
import sys
from collections.abc import Callable
from typing import Any

from jax._src import (
    source_info_util,
)

current_source: Callable[[], Any] = source_info_util.current
_LIBRARIES = ("diffrax", "equinox", "flax", "haiku", "jaxtyping", "lineax", "optax", "optimistix")


def hide_from_tracebacks(package_file: str) -> None:
    """Makes JAX attribute equations to the user's line rather than to this package."""
    source_info_util.register_exclusion(os.path.dirname(package_file) + os.sep)


def at_source(source: Any) -> Any:
    return source_info_util.user_context(source.traceback)


def user_line(source: Any) -> tuple[str, int] | None:
    """The innermost line outside JAX, and outside the libraries that run users' functions for them."""
    frames = source_info_util.user_frames(source.traceback)
    libraries = tuple(sys.modules[name].__path__[0] + os.sep for name in _LIBRARIES if sys.modules.get(name))
    frame = next((frame for frame in frames if not frame.file_name.startswith(libraries)), None)
    return frame and (frame.file_name, frame.start_line)
