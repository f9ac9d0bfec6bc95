"""The lanes of a `vmap` and the shards of a `shard_map`, behind one interface.

Lanes run in lockstep and share one state. So the requests that they all make at one call have to become a single
request outside them. A request's `batch` rule says how, using the methods of `Lanes`.
"""

from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from _jax_effects import compat

from . import context, traces
from .errors import EffectError
from .markers import marker
from .meshes import axis_names

#: The axis name given to the `vmap` inside `jacfwd`.
JACOBIAN_AXIS = "<jacfwd>"


class MayDiffer(Protocol):
    """A request, as far as lanes need to know it."""

    def differs(self) -> EffectError: ...


class Lanes:
    """One axis of lanes. Its methods take values from inside the lanes and give values for outside them."""

    name: Hashable
    size: Any
    #: The set of just `name` if this is an axis of a mesh, and otherwise empty.
    mesh_axes: frozenset[Hashable] = frozenset()

    def common(self, request: MayDiffer, values: Sequence[Any]) -> list[Any]:
        """The values, which must be the same in all lanes."""
        raise NotImplementedError

    def total(self, value: Any) -> Any:
        """The sum of the value over all lanes."""
        raise NotImplementedError

    def gather(self, value: Any) -> Any:
        """The value of each lane, along a new leading axis."""
        raise NotImplementedError

    def numbered(self, first: Any) -> Any:
        """For use inside the lanes: `first` plus the lane's index."""
        raise NotImplementedError


class VmapLanes(Lanes):
    """A `vmap` between the request and its handler."""

    def __init__(self, trace: compat.Trace) -> None:
        self.trace = trace
        self.name, self.size, self.sharded_over = compat.lanes_of(trace)

    def varies(self, value: Any) -> bool:
        return compat.split_lanes(self.trace, value)[1] is not None

    def common(self, request: MayDiffer, values: Sequence[Any]) -> list[Any]:
        if any(map(self.varies, values)):
            raise request.differs()
        return [compat.split_lanes(self.trace, value)[0] for value in values]

    def total(self, value: Any) -> Any:
        value, dim = compat.split_lanes(self.trace, value)
        return _sum_of_lanes(value, dim, self.size)

    def gather(self, value: Any, axis: int = 0) -> Any:
        return compat.lanes_to_axis(self.trace, value, axis)

    def scatter(self, value: Any, axis: int = 0) -> Any:
        """The inverse of `gather`."""
        return compat.BatchTracer(self.trace, value, axis)

    def numbered(self, first: Any) -> Any:
        indices = lax.iota(first.dtype, self.size)
        if self.sharded_over:
            indices = jax.sharding.reshard(indices, jax.P(self.sharded_over))
        return self.scatter(first + indices)


def checked_by_dataflow(axis: Hashable) -> context.Flag:
    """Set in the body of a `shard_map(check_vma=False)` that is staged, so that its `assert_common`s get checked."""
    return context.Flag(("checked by dataflow", axis))


class NeedsDataflow(EffectError):
    """Asks the enclosing `shard_map` to start again, and this time to stage its body and check it."""

    def __init__(self, axis: Hashable, request: MayDiffer) -> None:
        super().__init__(f"Nothing can check here that all shards give {request} the same value. Use check_vma=True.")
        self.axis = axis


assert_common_p, assume_common_p = marker("assert_common"), marker("assume_common")


class NamedLanes(Lanes):
    """A `vmap` or `shard_map` axis that is reached by its name, through collectives such as `psum`."""

    def __init__(self, name: Hashable) -> None:
        self.name, self.size = name, lax.axis_size(name)
        self.mesh_axes = frozenset([name]) & frozenset(jax.sharding.get_abstract_mesh().manual_axes)

    def varies(self, value: Any) -> bool:
        return self.name in compat.varying_axes(jax.typeof(value))

    def common(self, request: MayDiffer, values: Sequence[Any]) -> list[Any]:
        if not self.mesh_axes:
            return [_merge_p.bind(value, axis=self.name, common_for=request) for value in values]
        if any(map(self.varies, values)):
            raise request.differs()
        if compat.checks_vma():
            return list(values)
        if not checked_by_dataflow(self.name).is_set():
            raise NeedsDataflow(self.name, request)
        return [assert_common_p.bind(value, axis=self.name, common_for=request) for value in values]

    def assume_common(self, values: Sequence[Any]) -> Sequence[Any]:
        """Declares the incoming state equal in all shards. `pmap` gives each a copy, and has no way to say so."""
        return (
            [assume_common_p.bind(v, axis=self.name) for v in values]
            if checked_by_dataflow(self.name).is_set()
            else values
        )

    def total(self, value: Any) -> Any:
        return lax.psum(value, self.name) if self.mesh_axes else _merge_p.bind(value, axis=self.name, common_for=None)

    def gather(self, value: Any) -> Any:
        if not compat.checks_vma():
            return lax.all_gather(value, self.name)
        return lax.all_gather(traces.vary(value, self.mesh_axes), self.name, to="invarying")

    def numbered(self, first: Any) -> Any:
        return first + lax.axis_index(self.name).astype(first.dtype)


class CheckedShards(NamedLanes):
    """A mesh axis along which the operands are already known to be common, whatever their types say."""

    def common(self, request: MayDiffer, values: Sequence[Any]) -> list[Any]:
        return [self.gather(value)[0] if self.varies(value) else value for value in values]


def communicates_along(eqn: compat.Eqn) -> tuple[Hashable, ...]:
    """The names of the axes whose lanes all contribute to the result of an equation."""
    if eqn.primitive is _merge_p:
        return () if eqn.params["common_for"] else (eqn.params["axis"],)
    return () if eqn.primitive.name == "axis_index" else axis_names(compat.collective_axes(eqn)[0])


def _sum_of_lanes(value: Any, dim: int | None, size: Any) -> Any:
    return value * jnp.asarray(size).astype(value.dtype) if dim is None else lax.reduce_sum(value, (dim,))


def _batch_merge(axis_data: Any, values: Any, dims: Any, *, axis: Hashable, common_for: MayDiffer | None) -> Any:
    if axis_data.name != axis:
        return _merge_p.bind(*values, axis=axis, common_for=common_for), dims[0]
    if common_for is None:
        return _sum_of_lanes(values[0], dims[0], axis_data.size), None
    if dims[0] is not None:
        raise common_for.differs()
    return values[0], None


def _transpose_merge(cotangent: Any, _: Any, *, axis: Hashable, common_for: MayDiffer | None) -> list[Any]:
    return [cotangent if common_for else _merge_p.bind(cotangent, axis=axis, common_for=None)]


# Merges the lanes of a named `vmap` around a `with_state`: it sums a value, or checks that the lanes agree. It vanishes
# when that `vmap` is applied. `psum` would not do: with a `jit` in between, only the `vmap` can tell whether a value is
# batched, and inside a `shard_map`, `psum` cannot reach a `vmap`'s axis.
_merge_p = compat.Primitive("merge_lanes")
_merge_p.def_abstract_eval(lambda aval, **_: aval)
compat.register_linear(_merge_p, _transpose_merge)
compat.batching_rules[_merge_p] = _batch_merge
