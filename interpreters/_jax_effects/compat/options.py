"""JAX's configuration, and the axis names that are bound."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
from jax._src import (
    config,
    core,
)
from jax._src import mesh as mesh_lib

from .aliases import Function
from .hijax import SEES_CUSTOM_CALLS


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


#: The options that could make a correct program fail, run differently or print, with the values that they start with.
_DEFAULTS = {
    **dict.fromkeys(["jax_enable_x64", "jax_disable_jit", "eager_constant_folding", "jax_scan3"], False),
    **dict.fromkeys(["jax_no_tracing", "jax_no_execution", "jax_thread_guard"], False),
    **dict.fromkeys(["jax_debug_nans", "jax_debug_infs", "jax_check_tracer_leaks", "jax_enable_checks"], False),
    **dict.fromkeys(["jax_log_compiles", "jax_explain_cache_misses", "jax_log_checkpoint_residuals"], False),
    **({} if SEES_CUSTOM_CALLS else {"jax_custom_jvp3": False, "jax_custom_vjp3": False}),
    "jax_numpy_dtype_promotion": "standard",
    "jax_numpy_rank_promotion": "allow",
    "jax_array_garbage_collection_guard": "allow",
}


@contextlib.contextmanager
def default_options() -> Iterator[None]:
    """Sets the user's options aside, in this thread."""
    options: Any = config.config._value_holders
    with contextlib.ExitStack() as stack, jax.transfer_guard("allow"):
        for name in _DEFAULTS.keys() & options.keys():
            stack.enter_context(options[name](_DEFAULTS[name]))
        yield
