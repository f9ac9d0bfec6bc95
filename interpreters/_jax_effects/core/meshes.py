"""The types that one value has under different views of a mesh, as inside `shard_map` or `auto_axes`."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax

from _jax_effects import compat
from _jax_effects.compat import Aval


def axis_names(part: Any) -> tuple[Hashable, ...]:
    """The names in one entry of a `PartitionSpec`, or in a collective's `axis_name`."""
    return () if part is None else tuple(part) if isinstance(part, tuple | list) else (part,)


def without_axes(spec: Any, axes: Sequence[Hashable]) -> Any:
    parts = (tuple(name for name in axis_names(part) if name not in axes) for part in compat.partitions(spec))
    reduced, unreduced = (names.difference(axes) for names in (spec.reduced, spec.unreduced))
    return jax.P(*(part or None for part in parts), reduced=reduced, unreduced=unreduced)


def type_under(mesh: Any, aval: Aval) -> Aval:
    """A type only shows a sharding along the axes that are Explicit where it is used."""
    if not mesh.manual_axes and (mesh.empty or aval.sharding.mesh.empty or aval.sharding.mesh == mesh):
        return aval
    spec = without_axes(aval.sharding.spec, (*mesh.manual_axes, *mesh.auto_axes))
    return aval.update(sharding=jax.NamedSharding(mesh, spec))


def differ_in_axis_types(mesh: Any, other: Any) -> bool:
    """Whether `auto_axes` or `explicit_axes` lies between two views of a mesh."""
    return mesh != other and mesh.axis_names == other.axis_names and mesh.manual_axes == other.manual_axes


def cast(values: Sequence[Any]) -> list[Any]:
    """Gives values from another view of the mesh the types that they have in the current one."""
    mesh = jax.sharding.get_abstract_mesh()
    return [
        value
        if (new := type_under(mesh, old := jax.typeof(value))) is old
        else jax.sharding.reshard(value, new.sharding)
        for value in values
    ]


def unsharded(value: Any, axes: Sequence[Hashable]) -> Any:
    """`value`, whole in each shard along `axes`."""
    sharding = jax.typeof(value).sharding
    spec = without_axes(sharding.spec, axes)
    return value if spec == sharding.spec else jax.sharding.reshard(value, sharding.update(spec=spec))
