"""JAX's configuration, and the axis names that are bound."""

import contextlib
from collections.abc import Iterator
from typing import Any

from jax._src import (
    config,
    core,
)
from jax._src import mesh as mesh_lib

from .aliases import Function


def axis_is_bound(name: Any) -> bool:
    return core.get_axis_env().axis_exists(name)


axis_env: Function = core.get_axis_env


@contextlib.contextmanager
def under_axis_env(env: Any) -> Iterator[None]:
    """Binds other axis names. In a `shard_map` it does nothing, since the types of values refer to its axes."""
    previous = axis_env()
    try:
        core.trace_ctx.set_axis_env(previous if mesh_lib.get_abstract_mesh().manual_axes else env)
        yield
    finally:
        core.trace_ctx.set_axis_env(previous)


def spmd_axes() -> Any:
    """The mesh axes over which an enclosing `vmap(spmd_axis_name=...)` spreads its lanes."""
    return core.get_axis_env().spmd_axis_names


def checks_vma() -> bool:
    return config._check_vma.value


def checks_special_values() -> bool:
    return config.debug_nans.value or config.debug_infs.value


def checks_leaks() -> bool:
    return config.check_tracer_leaks.value


def folds_constants() -> bool:
    return config.eager_constant_folding.value


def jit_is_disabled() -> bool:
    return config.disable_jit.value


@contextlib.contextmanager
def outside_shard_map(mesh: Any) -> Iterator[None]:
    with mesh_lib.use_abstract_mesh(mesh), config._check_vma(bool(mesh.manual_axes) and checks_vma()):
        yield
