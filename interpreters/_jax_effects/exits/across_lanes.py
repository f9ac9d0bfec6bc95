"""Primitives that do nothing until a `vmap` is applied. A body is rewritten before it knows whether one will be."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from _jax_effects import compat
from _jax_effects.core import traces
from _jax_effects.core.markers import marker
from _jax_effects.core.meshes import axis_names, unsharded
from _jax_effects.core.varying import typed_like


def of_first(flags: jax.Array, stacked: jax.Array) -> jax.Array:
    """The row of `stacked` for the first flag that is set."""
    flags, stacked = (
        unsharded(x, axis_names(compat.partitions(jax.typeof(x).sharding.spec)[0])) for x in (flags, stacked)
    )
    return lax.dynamic_index_in_dim(stacked, jnp.argmax(flags), keepdims=False, allow_negative_indices=False)


def in_any_lane(flag: Any, inside: Hashable = None) -> Any:
    """Whether `flag` is set in any lane of the `vmap`s that have the tag `inside`, or of all `vmap`s."""
    return _any_lane_p.bind(flag, inside=inside)


def _batch_any(axis_data: Any, values: Any, dims: Any, *, inside: Hashable) -> Any:
    (flag,), (dim,) = values, dims
    if dim is not None and (inside is None or inside in compat.tags_of(axis_data)):
        flag, dim = flag.any(dim), None
    return in_any_lane(flag, inside), dim


_any_lane_p = marker("in_any_lane")
compat.batching_rules[_any_lane_p] = _batch_any


def true_in_some_lane(flag: Any) -> Any:
    """`flag`, which is known to be set in some lane. Without lanes, it compiles to the constant True."""
    return _true_p.bind(flag)


_true_p = marker("true_in_some_lane")
compat.batching_rules[_true_p] = lambda _, flags, dims: (_true_p.bind(*flags) if dims[0] is None else flags[0], dims[0])
compat.lower_as(_true_p, lambda flag: lax.full_like(flag, True), multiple_results=False)


def typed_as_common(flag: Any) -> Any:
    """For a flag that only masks the lanes of a `vmap`, so that it leaves the types in a `shard_map` as they are."""
    return typed_like(flag, compat.scalar_type(bool, frozenset()))


def from_running_lane(is_running: Any, value: Any) -> Any:
    """`value`, except that a lane that is not running gets that of one that is.

    Under `vmap`, every lane runs both branches of a `cond`. With such inputs, it prolongs no `while_loop` and fails no
    check, as that of a solver for too many steps.
    """
    return _from_running_p.bind(typed_as_common(is_running), value)


def _batch_from_running(axis_data: Any, values: Any, dims: Any) -> Any:
    (flags, value), (flag_dim, dim) = values, dims
    if flag_dim is not None and dim is not None and axis_data.size != 0:
        value, dim = jnp.moveaxis(value, dim, 0), 0
        mask = lax.expand_dims(flags, range(1, value.ndim))
        value = jnp.where(mask, value, lax.stop_gradient(of_first(flags, value))[None])
    return _from_running_p.bind(flags if flag_dim is None else flags.any(), value), dim


def _from_running_jvp(primals: Any, tangents: Any) -> Any:
    """A NaN in the running lane must not reach the derivative of one that borrows its values."""
    dot = tangents[1]
    if type(dot) is not compat.Zero:
        dot = lax.select(traces.vary(primals[0], compat.varying_axes(jax.typeof(dot))), dot, lax.full_like(dot, 0))
    return _from_running_p.bind(*primals), dot


_from_running_p = compat.Primitive("from_running_lane")
_from_running_p.def_impl(lambda _, value: value)
_from_running_p.def_abstract_eval(lambda _, aval: aval)
compat.register_lowering(_from_running_p, lambda lowering, _, value: [value])
compat.batching_rules[_from_running_p] = _batch_from_running
compat.jvp_rules[_from_running_p] = _from_running_jvp
