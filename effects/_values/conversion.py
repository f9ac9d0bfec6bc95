"""The rules by which a value takes the type of a slot."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from _jax_effects import compat
from _jax_effects.compat import Aval
from _jax_effects.core.errors import refusal
from _jax_effects.core.traces import is_traced

from .value_types import LEAF, SlotType, checked_type_of, does_not_fit

_NUMBERS = (bool, int, float, complex)
_KINDS = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)


def _kind(dtype: Any) -> int:
    return next((rank for rank, kind in enumerate(_KINDS) if jnp.issubdtype(dtype, kind)), -1)


def _fits(value: Any, dtype: Any) -> bool:
    array = np.asarray(value)
    if array.size == 0 or array.dtype == bool:
        return True
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min <= int(array.min()) and int(array.max()) <= jnp.iinfo(dtype).max
    with np.errstate(over="ignore", invalid="ignore"):
        wide = array.astype(float) if array.dtype == object else array
        return bool(np.all(np.isfinite(wide.astype(dtype)) | ~np.isfinite(wide)))


def _promotes(source: Any, target: Any) -> bool:
    with jax.numpy_dtype_promotion("standard"):
        try:
            return jnp.promote_types(source, target) == target
        except ValueError:
            return False


def _converted(leaf: Any, aval: Aval, dtype: Any, name: object, combines: bool) -> Any:
    """`leaf` as a strong array of `dtype`, or None if a slot of type `aval` cannot take it."""
    if type(leaf) in _NUMBERS:
        shape, source, weak = (), np.dtype(type(leaf)), True
    elif isinstance(leaf, jax.ShapeDtypeStruct):
        raise refusal(f"{name} has only a shape, no value. Pass arrays, or call this under jax.eval_shape.")
    else:
        own = jax.typeof(leaf)
        shape, source, weak = own.shape, own.dtype, own.weak_type
    if shape != aval.shape and not (combines and shape == ()):
        return None
    if source != aval.dtype and not (
        0 <= _kind(source) <= _kind(aval.dtype) if weak else combines and _promotes(source, aval.dtype)
    ):
        return None
    if is_traced(leaf):
        if weak and _kind(source) == _kind(aval.dtype) == 1 and not np.can_cast(source, aval.dtype):
            raise refusal(
                f"A traced Python integer may not fit the {aval.dtype} of {name}. Convert it with .astype, or make "
                "it a static argument."
            )
    elif not isinstance(leaf, jax.Array) or source != aval.dtype:
        if getattr(leaf, "dtype", None) != aval.dtype and not _fits(leaf, aval.dtype):
            raise does_not_fit(leaf if np.ndim(leaf) == 0 else "An array", aval.dtype, name)
        leaf, source, weak = jnp.asarray(np.asarray(leaf).astype(dtype)), dtype, False
    leaf = compat.convert(leaf, dtype) if weak or source != dtype else leaf
    return leaf if shape == aval.shape else jnp.broadcast_to(leaf, aval.shape)


def as_leaves(value: Any, wanted: SlotType, name: object, *, combined_as: SlotType | None = None) -> list[Any]:
    """The leaves of `value` in the slot's dtypes.

    A value that is to be combined with the slot gets the dtypes of `combined_as`. It may also be a scalar, or of a
    narrower dtype than the slot's.
    """
    combines = combined_as is not None
    if isinstance(value, jax.Array) and wanted.tree == LEAF and jax.typeof(value) == wanted.avals[0] and not combines:
        return [value]
    leaves, tree = jax.tree.flatten(value)
    if not all(type(leaf) in _NUMBERS or isinstance(leaf, jax.Array) for leaf in leaves):
        checked_type_of([leaf for leaf in leaves if type(leaf) not in _NUMBERS], name)
    if tree == wanted.tree:
        targets = (combined_as or wanted).avals
        rows = zip(leaves, wanted.avals, targets, strict=True)
        converted = [_converted(leaf, aval, target.dtype, name, combines) for leaf, aval, target in rows]
        if all(leaf is not None for leaf in converted):
            return converted
    raise refusal(
        f"{name} has type {wanted}, but got {checked_type_of(value, name)}. Structure, shapes and dtypes stay fixed: "
        "convert the value, or start with the new type."
    )


def as_weak_as(leaves: Sequence[Any], original: Any) -> list[Any]:
    """Restores the weak types that a slot came in with, so that feeding it back compiles nothing."""
    pairs = zip(leaves, jax.tree.leaves(original), strict=True)
    return [compat.convert(new, new.dtype, weak=True) if compat.abstract(old).weak_type else new for new, old in pairs]
