"""Random keys.

The slot "rng", like each "rng/<name>", holds a stream: a counter that all lanes share. A draw advances it, and hashes
it together with the number of the lane. So it reads and writes that slot, and asks for the lane's number.
"""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from _jax_effects import compat
from _jax_effects.caching.sharing import context_free
from _jax_effects.compat import Aval, Values
from _jax_effects.core.errors import refusal
from _jax_effects.core.lanes import Lanes
from _jax_effects.core.requests import Address, perform
from _jax_effects.core.shared_axes import as_shared
from _jax_effects.discharge.equations import Equation
from _jax_effects.discharge.rules import BodyRun, DischargeContext, DischargeRule, Runs, discharge_rules

from ._names.scopes import RNG
from ._operations import operation
from ._state.declarations import declare, is_initializing
from ._state.locating import locate
from ._state.rows_rule import choose_rule
from ._state.slot_requests import AboutLanes, Get, Set
from ._state.slot_rule import SlotRule
from ._values.value_types import SlotType

# The golden ratio in 64 bits. So large a step keeps the streams of nearby seeds apart.
_STEP_HIGH, _STEP_LOW = np.uint32(0x9E3779B9), np.uint32(0x7F4A7C15)
# Flips bits of the stream before each draw. Otherwise `split` and `fold_in` of a stored stream would give drawn keys.
_DRAW_MASK = np.uint32(0xA54FF53A)


@operation
def next_key(*, shared: Any = False, stream: str | None = None) -> jax.Array:
    """A fresh random key: different at each call, loop step, `vmap` lane and shard.

    Args:
        shared: True, an axis name or a tuple of names. The lanes along those axes get the same key.
        stream: A name, to draw from the slot "rng/<stream>". Draws from one stream do not change those of another.

    Returns:
        A typed key, drawn from the slot "rng" or that of the stream. `.init` adds the slot.

    Raises:
        EffectError: Outside `with_state`, or if the slot is missing or is not one key.

    Example:
        >>> import jax, effects as fx
        >>> draw = fx.with_state(jax.vmap(lambda: jax.random.normal(fx.next_key()), axis_size=2))
        >>> (first, second), state = draw(draw.init(jax.random.key(0)))
        >>> bool(first != second)
        True
    """
    place = locate(f"/{RNG}" if stream is None else f"/{RNG}/{_checked_name(stream)}")
    if is_initializing(place):
        declare(place, _as_stream, any_type=True)
    address, kind = place.address, place.type()
    _check_stream(kind, address)
    (lane,) = perform(LaneNumber(address, kind, as_shared(shared), place.table.independent))
    advanced, key = _draw(*perform(Get(address, kind)), lane)
    perform(Advance(address, kind), advanced)
    return key


def _checked_name(stream: Any) -> str:
    if not isinstance(stream, str) or not stream or stream.startswith("/"):
        raise refusal(f"stream= takes a name, such as 'dropout' for the slot '{RNG}/dropout'. Got {stream!r}.")
    return stream


def _as_stream(key: jax.Array) -> jax.Array:
    is_default = key.dtype == jax.eval_shape(jax.random.key, 0).dtype
    return jax.random.key_data(key) if is_default else key


def _check_stream(kind: SlotType, address: Address) -> None:
    aval = kind.avals[0] if jax.tree_util.treedef_is_leaf(kind.tree) and kind.avals else None
    if aval is None or not (
        aval.shape == () if compat.is_key(aval) else (aval.dtype, aval.shape) == compat.raw_key_type()
    ):
        raise refusal(f"The slot {address} must hold one random key, such as jax.random.key(seed). It has type {kind}.")


def _typed(stream: Any) -> jax.Array:
    return stream if compat.is_key(stream) else jax.random.wrap_key_data(stream)


def _stored_like(stream: Any, key: jax.Array) -> jax.Array:
    return key if compat.is_key(stream) else jax.random.key_data(key)


@jax.jit
@context_free
def _draw(stream: Any, lane: Any) -> tuple[jax.Array, jax.Array]:
    """The advanced stream, and a key. Advancing is an addition, so a draw costs one hash, as a split by hand does."""
    key = _typed(stream)
    words = jax.random.key_data(key)
    carry = words[-1] > ~_STEP_LOW
    is_low = np.arange(words.shape[0]) == words.shape[0] - 1
    words = words + jnp.where(is_low, _STEP_LOW, _STEP_HIGH + carry.astype(jnp.uint32))
    advanced, source = (jax.random.wrap_key_data(w, impl=jax.random.key_impl(key)) for w in (words, words ^ _DRAW_MASK))
    return _stored_like(stream, advanced), jax.random.fold_in(source, lane)


@dataclasses.dataclass(frozen=True, repr=False)
class LaneNumber(AboutLanes, name="lane_number"):
    """Asks for the number of this lane among all the lanes around it. The outer axes vary slowest."""

    #: The mesh axes that it does not number: those it has passed, and those of independent copies of the state.
    constant_along: frozenset[Hashable]

    def results(self) -> Sequence[Aval]:
        mesh = jax.sharding.get_abstract_mesh()
        axes = frozenset(filter(self.varies_along, mesh.manual_axes)) if compat.checks_vma() else frozenset()
        return [compat.scalar_type(jnp.uint32, axes)]

    def group(self) -> Hashable:
        return self

    def without_lanes(self) -> Values:
        return [np.uint32(0)]

    def varies_along(self, axis: Hashable) -> bool:
        return not self.must_be_common(axis) and axis not in self.constant_along

    def batch(self, lanes: Lanes, args: Values) -> Values:
        (outer,) = perform(
            dataclasses.replace(self.beyond(lanes), constant_along=self.constant_along | lanes.mesh_axes)
        )
        if self.must_be_common(lanes.name):
            return [outer]
        return [lanes.numbered(outer * jnp.asarray(lanes.size).astype(jnp.uint32))]


@dataclasses.dataclass(frozen=True, repr=False)
class Advance(Set):
    """The write that a draw makes. Its value is free to choose, as long as later keys differ."""

    def check_backward(self, *, touched: bool) -> None:
        raise refusal(
            f"A backward rule draws a key from {self}. Draw it in the forward rule and pass it as a residual."
        )


discharge_rules.register(LaneNumber, DischargeRule)


@discharge_rules.register(Advance)
def _stream_rule(equations: Sequence[Equation], ctx: DischargeContext) -> DischargeRule:
    reseeds = any(equation.request.mutates and not isinstance(equation.request, Advance) for equation in equations)
    return choose_rule(equations, ctx) if ctx.once or reseeds else _Fork(equations, ctx)


class _Fork(SlotRule):
    """The rule for a loop or branch that only draws. It draws from a stream of its own, which is then thrown away.

    The slot advances once, beforehand. So its value does not depend on the branch or the number of steps, which may
    differ between lanes.
    """

    def initial(self) -> Values:
        (stream,) = super().initial()
        stream, key = _draw(stream, np.uint32(0))
        self.perform(self.writes[0], self.writes[0].request, stream)
        return [_stored_like(stream, key)]

    def start_run(self, given: Any, carry: Any, body: int) -> BodyRun:
        if self.ctx.runs is Runs.MAYBE:
            ((stream,), sums) = carry
            carry = [_stored_like(stream, jax.random.fold_in(_typed(stream), body))], sums
        return super().start_run(given, carry, body)

    def write(self, value: Values) -> None:
        pass
