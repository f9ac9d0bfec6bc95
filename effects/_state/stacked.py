"""Stacked state: slots with one value for each lane of a `vmap`, or each step of a `scan`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from _jax_effects import compat
from _jax_effects.compat import Values
from _jax_effects.constructs.scan import PerStepHandler
from _jax_effects.core import context, traces
from _jax_effects.core.errors import refusal
from _jax_effects.core.lanes import VmapLanes
from _jax_effects.core.requests import Address, Handler, Request, perform
from effects._names.patterns import check_pattern

from .declarations import Declare, Initializer
from .locating import ROOTED, StackedCall
from .slot_requests import Add, Get, ReadsOwnSum, Set, SlotRequest

T = TypeVar("T")
StateAxes = Mapping[Any, int | None]


def _checked(state_axes: Any) -> tuple[tuple[Any, int | None], ...]:
    if not isinstance(state_axes, Mapping) or not all(
        axis is None or isinstance(axis, int | np.integer) for axis in state_axes.values()
    ):
        raise refusal(f"state_axes must map patterns to an axis, or to None for shared slots. Got {state_axes!r}.")
    return tuple((check_pattern(pattern), axis) for pattern, axis in state_axes.items())


class _Unstacking(Handler):
    """What `fx.vmap` and `fx.scan` share: telling their slots from the others."""

    def __init__(self, stack: StackedCall, reached: dict[Any, bool] | None = None) -> None:
        self.stack = stack
        #: For each slot, whether it has been reached stacked or by a name that starts with "/".
        self.reached = {} if reached is None else reached

    def owns(self, address: Address) -> bool:
        stacked = bool(address.stacks) and address.stacks[-1][0] == self.stack.number
        slot = address.owner, address.name
        if (stacked or address.spelling == ROOTED) and self.reached.setdefault(slot, stacked) != stacked:
            raise refusal(
                f"{address} is reached both as a stacked slot and by a name that starts with '/', which is always "
                "shared. Use one of the two names."
            )
        return stacked

    def answer(self, request: Request, args: Values) -> Values:
        if not (isinstance(request, SlotRequest) and self.owns(request.address)):
            return perform(request, *args)
        if isinstance(request, ReadsOwnSum):
            return self.outside(lambda: perform(self.whole(request)[0]))
        whole, axis = self.whole(request)
        return self.answer_stacked(whole, [axis % aval.ndim for aval in whole.type.avals], args)

    def whole(self, request: SlotRequest) -> tuple[SlotRequest, int]:
        *outer, (_, axis) = request.address.stacks
        address = dataclasses.replace(request.address, stacks=tuple(outer))
        stacked = self.stack.stacked(request.type, axis, address.name)
        return dataclasses.replace(request, address=address, type=stacked), axis

    def outside(self, fun: Callable[[], T]) -> T:
        return fun()

    def answer_stacked(self, whole: SlotRequest, axes: list[int], args: Values) -> Values:
        raise NotImplementedError


class _PerLane(_Unstacking):
    def outside(self, fun: Callable[[], T]) -> T:
        with compat.under_trace(compat.parent(self.trace)), compat.outside_lanes(self.trace):
            return fun()

    def answer_stacked(self, whole: SlotRequest, axes: list[int], args: Values) -> Values:
        return self.outside(functools.partial(self._for_all_lanes, whole, axes, args))

    def _for_all_lanes(self, whole: SlotRequest, axes: list[int], args: Values) -> Values:
        lanes = VmapLanes(self.trace)
        if isinstance(whole, Declare):
            initializer = _stacked_initializer(whole.initializer, self.stack.size, axes)
            return perform(dataclasses.replace(whole, initializer=initializer), *map(lanes.gather, args))
        if isinstance(whole, Add):
            whole = whole.beyond(lanes)
        results = perform(whole, *map(lanes.gather, args, axes))
        return list(map(lanes.scatter, results, axes))


def _stacked_initializer(initializer: Initializer, size: int, axes: list[int]) -> Initializer:
    def make(key: Any, *operands: Any) -> Values:
        keys = None if key is None else jax.random.split(key, size)
        return jax.vmap(lambda *args: list(initializer.make(*args)), out_axes=axes, axis_size=size)(keys, *operands)

    return Initializer(make, initializer.random)


def vmap(
    f: Callable[..., T], in_axes: Any = 0, out_axes: Any = 0, *, state_axes: StateAxes, **options: Any
) -> Callable[..., T]:
    """`jax.vmap`, where `state_axes={pattern: axis}` gives slots one value per lane, or None for a shared one.

    Patterns are relative to the scope of the call, and every slot that `f` touches must match one.
    """
    rules = _checked(state_axes)

    @traces.wraps(f)
    def lane(*args: Any, **kwargs: Any) -> T:
        stack = StackedCall(rules, VmapLanes(compat.current_trace()).size, "lane")
        return context.current().within(stack).run(_PerLane(stack).run, f, *args, **kwargs)

    return jax.vmap(lane, in_axes, out_axes, **options)


class _PerStep(_Unstacking, PerStepHandler):
    #: The step that is running, when `disable_jit` has made the scan a Python loop.
    step = 0

    def over_steps(self, fun: Callable[..., T], *args: Any) -> T:
        one_step = functools.partial(_PerLane(self.stack, self.reached).run, fun)
        return jax.vmap(one_step, axis_size=self.stack.size)(*args)

    def answer_stacked(self, whole: SlotRequest, axes: list[int], args: Values) -> Values:
        rows = [(slice(None),) * axis + (self.step,) for axis in axes]
        if isinstance(whole, Add):
            stacked = map(compat.zeros, whole.type.of_sums().here())
        else:
            stacked = perform(Get(whole.address, whole.type, isinstance(whole, Set)))
        if isinstance(whole, Get):
            return [value[row] for value, row in zip(stacked, rows, strict=True)]
        return perform(
            whole, *(jnp.asarray(old).at[row].set(new) for old, row, new in zip(stacked, rows, args, strict=True))
        )


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    *,
    state_axes: StateAxes,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """`lax.scan`, where the slots that `state_axes` gives an axis have one value per step: a stack of layers.

    Patterns are relative to the scope of the call, and every slot that `f` touches must match one.
    """
    lengths = [np.shape(leaf)[0] for leaf in jax.tree.leaves(xs) if np.ndim(leaf)]
    if length is None and not lengths:
        raise refusal("fx.scan needs length=, or xs with a leading axis, to know how many steps there are.")
    stack = StackedCall(_checked(state_axes), lengths[0] if length is None else length, "step")
    handler, body = _PerStep(stack), f
    if compat.jit_is_disabled():
        steps = iter(range(stack.size)[:: -1 if reverse else 1])

        def body(carry: Any, x: Any, /) -> tuple[Any, Any]:
            handler.step = next(steps)
            return f(carry, x)

    return context.current().within(stack).run(handler.run, lax.scan, body, init, xs, length, reverse, unroll)
