"""Abstract values: the types of arrays, keys and Refs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import (
    ad_util,
    array,
    core,
)
from jax._src.lax import lax as lax_internal
from jax._src.random.core import default_prng_impl
from jax._src.state.types import AbstractRef

from .aliases import Aval

ArrayImpl: Any = array.ArrayImpl
ShapedArray: Any = core.ShapedArray
Zero: Any = ad_util.Zero
abstract: Callable[[Any], Aval] = core.shaped_abstractify
mapped_aval: Callable[..., Aval] = core.mapped_aval
unmapped_aval: Callable[..., Aval] = core.unmapped_aval


def is_ref(aval: Aval) -> bool:
    return isinstance(aval, AbstractRef)


def is_key(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def is_inexact(aval: Aval) -> bool:
    return not is_ref(aval) and jnp.issubdtype(aval.dtype, jnp.inexact)


def varying_axes(aval: Aval) -> frozenset[Any]:
    return aval.mat.varying


def partitions(spec: Any) -> tuple[Any, ...]:
    """A `PartitionSpec`'s entry for each dimension, without its reduced and unreduced axes."""
    return spec._partitions


def scalar_type(dtype: Any, varying: frozenset[Any]) -> Aval:
    sharding = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P())
    return varying_along(core.ShapedArray((), jnp.dtype(dtype), sharding=sharding), varying)


def varying_along(aval: Aval, axes: frozenset[Any]) -> Aval:
    return aval.update(manual_axis_type=aval.mat.update(varying=axes))


def same_type(aval: Aval, value: Any) -> bool:
    return core.typematch(aval, jax.typeof(value))


def replicated_type(aval: Aval, mesh: Any) -> Aval:
    return core.ShapedArray(aval.shape, aval.dtype, sharding=jax.NamedSharding(mesh, jax.P()))


def raw_key_type() -> tuple[Any, tuple[int, ...]]:
    return jnp.dtype("uint32"), default_prng_impl().key_shape


def key_shape(key: Any) -> tuple[int, ...]:
    return key.dtype._impl.key_shape


def zeros(aval: Aval) -> Any:
    return jnp.zeros(aval.shape, aval.dtype) if is_key(aval) else ad_util.zeros_like_aval(aval)


def convert(value: Any, dtype: Any, *, weak: bool = False) -> Any:
    return lax_internal._convert_element_type(value, dtype, weak_type=weak)
