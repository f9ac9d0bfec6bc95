"""The type of a slot or log entry, and the rules by which a value takes that type."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from interpreters import compat
from interpreters.compat import Aval
from interpreters.errors import EffectError, refusal
from interpreters.meshes import type_under

_NUMBERS = (bool, int, float, complex)
_LEAF = jax.tree.structure(0)
_KINDS = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)


@dataclasses.dataclass(frozen=True, slots=True)
class SlotType:
    """A pytree of array types. None is weak, so nothing depends on whether a slot began as a Python number."""

    tree: Any
    avals: tuple[Aval, ...]

    def __str__(self) -> str:
        texts = [_Text(f"{aval.dtype}[{','.join(map(str, aval.shape))}]") for aval in self.avals]
        if self.tree == _LEAF:
            return repr(texts[0])
        return f"{self.tree}".removeprefix("PyTreeDef(").removesuffix(")") + f" of {texts}"

    def map(self, change: Callable[[Aval], Aval]) -> "SlotType":
        return SlotType(self.tree, tuple(map(change, self.avals)))

    def layout(self) -> Any:
        """What two types must share to be the same to the user, whatever their shardings."""
        return self.tree, [(aval.shape, aval.dtype) for aval in self.avals]

    def here(self) -> Sequence[Aval]:
        """The leaves' types as the current `shard_map` or `auto_axes`, if any, sees them."""
        mesh = jax.sharding.get_abstract_mesh()
        return self.avals if mesh.empty else [type_under(mesh, aval) for aval in self.avals]

    def of_sums(self) -> "SlotType":
        """The type in which additions are summed."""
        return self.map(lambda aval: aval.update(dtype=jnp.dtype("float32")) if is_narrow_float(aval) else aval)


class _Text(str):
    __repr__ = str.__str__


def is_narrow_float(aval: Aval) -> bool:
    return jnp.issubdtype(aval.dtype, jnp.floating) and aval.dtype.itemsize < 4


def type_of(value: Any) -> SlotType | None:
    """None unless every leaf is an array, a number or a `ShapeDtypeStruct`."""
    try:
        leaves, tree = jax.tree.flatten(value)
        # The tree is not cached: static fields that compare equal, such as 2 and 2.0, can still differ.
        return SlotType(tree, _strong(*map(compat.abstract, leaves)))
    except (TypeError, ValueError, OverflowError):
        return None


@functools.lru_cache(maxsize=4096)
def _strong(*avals: Aval) -> tuple[Aval, ...]:
    if not all(isinstance(aval, compat.ShapedArray) for aval in avals):
        raise TypeError
    return tuple(aval.update(weak_type=False) for aval in avals)


def checked_type_of(value: Any, name: object) -> SlotType:
    found = type_of(value)
    if found is None:
        raise not_arrays(value, name)
    return found


def not_arrays(value: Any, name: object) -> EffectError:
    leaf = next(leaf for leaf in jax.tree.leaves(value) if type_of(leaf) is None)
    if isinstance(leaf, int):
        return _does_not_fit(leaf, jnp.result_type(int), name)
    kind = f"an array of dtype {leaf.dtype}" if isinstance(leaf, np.ndarray) else f"a {type(leaf).__name__}"
    return refusal(f"{name} can hold arrays, numbers and pytrees of them, but got {kind}. Keep that outside the state.")


def _does_not_fit(value: Any, dtype: Any, name: object) -> EffectError:
    return refusal(f"{value} does not fit the {dtype} of {name}. Use a wider dtype, or convert it yourself.")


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


def _converted(leaf: Any, aval: Aval, dtype: Any, name: object, adding: bool) -> Any:
    """`leaf` as a strong array of `dtype`, or None if a slot of type `aval` cannot take it."""
    if type(leaf) in _NUMBERS:
        shape, source, weak = (), np.dtype(type(leaf)), True
    elif isinstance(leaf, jax.ShapeDtypeStruct):
        raise refusal(f"{name} has only a shape, no value. Pass arrays, or call this under jax.eval_shape.")
    else:
        own = jax.typeof(leaf)
        shape, source, weak = own.shape, own.dtype, own.weak_type
    if shape != aval.shape and not (adding and shape == ()):
        return None
    if source != aval.dtype and not (
        0 <= _kind(source) <= _kind(aval.dtype) if weak else adding and _promotes(source, aval.dtype)
    ):
        return None
    if isinstance(leaf, compat.Tracer):
        if weak and _kind(source) == _kind(aval.dtype) == 1 and not np.can_cast(source, aval.dtype):
            raise refusal(
                f"A traced Python integer may not fit the {aval.dtype} of {name}. Convert it with .astype, or make "
                "it a static argument."
            )
    elif not isinstance(leaf, jax.Array) or source != aval.dtype:
        if getattr(leaf, "dtype", None) != aval.dtype and not _fits(leaf, aval.dtype):
            raise _does_not_fit(leaf if np.ndim(leaf) == 0 else "An array", aval.dtype, name)
        leaf, source, weak = jnp.asarray(np.asarray(leaf).astype(dtype)), dtype, False
    leaf = compat.convert(leaf, dtype) if weak or source != dtype else leaf
    return leaf if shape == aval.shape else jnp.broadcast_to(leaf, aval.shape)


def as_leaves(value: Any, wanted: SlotType, name: object, *, adding: bool = False) -> list[Any]:
    """The leaves of `value` in the slot's dtypes, or in those of its sums."""
    if isinstance(value, jax.Array) and wanted.tree == _LEAF and jax.typeof(value) == wanted.avals[0] and not adding:
        return [value]
    leaves, tree = jax.tree.flatten(value)
    if not all(type(leaf) in _NUMBERS or isinstance(leaf, jax.Array) for leaf in leaves):
        checked_type_of([leaf for leaf in leaves if type(leaf) not in _NUMBERS], name)
    if tree == wanted.tree:
        targets = wanted.of_sums().avals if adding else wanted.avals
        rows = zip(leaves, wanted.avals, targets, strict=True)
        converted = [_converted(leaf, aval, target.dtype, name, adding) for leaf, aval, target in rows]
        if all(leaf is not None for leaf in converted):
            return converted
    raise refusal(
        f"{name} has type {wanted}, but got {checked_type_of(value, name)}. Structure, shapes and dtypes stay fixed: "
        "convert the value, or start with the new type."
    )


def sharded_like(leaves: Sequence[Any], wanted: SlotType) -> list[Any]:
    """Gives each leaf the slot's sharding along Explicit axes."""

    def place(leaf: Any, aval: Aval) -> Any:
        have, want = jax.typeof(leaf).sharding, aval.sharding
        if have.spec == want.spec or (have.mesh.empty and _is_eager_without_mesh(leaf)):
            return leaf
        return jax.sharding.reshard(leaf, have.update(spec=want.spec) if want.mesh.empty else want)

    return [place(leaf, aval) for leaf, aval in zip(leaves, wanted.here(), strict=True)]


def _is_eager_without_mesh(leaf: Any) -> bool:
    return not isinstance(leaf, compat.Tracer) and jax.sharding.get_abstract_mesh().empty


def _is_sharded(array: jax.Array) -> bool:
    return any(compat.partitions(jax.typeof(array).sharding.spec))


def placed_like(leaves: Sequence[Any], original: Any) -> Sequence[Any]:
    """What `sharded_like` cannot do outside `jit` and `set_mesh`, where only the old arrays know their devices."""
    if not any(map(_is_eager_without_mesh, leaves)) or original is None:
        return leaves
    return [
        jax.device_put(new, old.sharding)
        if isinstance(old, jax.Array) and not isinstance(old, compat.Tracer) and _is_sharded(old)
        else new
        for new, old in zip(leaves, jax.tree.leaves(original), strict=True)
    ]


def as_weak_as(leaves: Sequence[Any], original: Any) -> list[Any]:
    """Restores the weak types that a slot came in with, so that feeding it back compiles nothing."""
    pairs = zip(leaves, jax.tree.leaves(original), strict=True)
    return [compat.convert(new, new.dtype, weak=True) if compat.abstract(old).weak_type else new for new, old in pairs]
