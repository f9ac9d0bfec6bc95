"""JAX's configuration, and the axis names that are bound."""

import contextlib
from collections.abc import Iterator
from typing import Any

from jax._src import (
    config,
    core,
)
from jax._src import mesh as mesh_lib

# Options that swap in implementations whose bodies are not ordinary jaxpr parameters.
_UNSUPPORTED_OPTIONS = [
    getattr(config, name) for name in ("remat3", "custom_vjp3", "custom_jvp3", "scan3") if hasattr(config, name)
]


def axis_is_bound(name: Any) -> bool:
    return core.get_axis_env().axis_exists(name)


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


def unsupported_options() -> list[str]:
    return [option.name for option in _UNSUPPORTED_OPTIONS if option.value]


@contextlib.contextmanager
def outside_shard_map(mesh: Any) -> Iterator[None]:
    with mesh_lib.use_abstract_mesh(mesh), config._check_vma(bool(mesh.manual_axes) and checks_vma()):
        yield
