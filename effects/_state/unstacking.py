"""The handlers that turn a request for one lane's or step's part of a stacked slot into one for the whole slot."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax

from _jax_effects import compat
from _jax_effects.compat import Values
from _jax_effects.constructs.scan import PerStepHandler
from _jax_effects.core.errors import refusal
from _jax_effects.core.lanes import VmapLanes
from _jax_effects.core.requests import Address, Handler, Request, perform

from .declarations import Declare, Initializer
from .locating import ROOTED, StackedCall, StepNumber
from .rows import whole_leaf
from .slot_requests import Get, NoOtherLanes, SlotRequest
from .updates import SetAt, Update

T = TypeVar("T")


def lane_number(trace: compat.Trace) -> Any:
    with compat.under_trace(compat.parent(trace)), compat.outside_lanes(trace):
        return VmapLanes(trace).numbered(np.int32(0))


class _Unstacking(Handler):
    """A handler that turns a request for one lane's or step's part of a slot into a request for the whole slot."""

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
        if not (isinstance(request, SlotRequest | StepNumber) and self.owns(request.address)):
            return perform(request, *args)
        if isinstance(request, StepNumber):
            return [self.position(request)]
        if isinstance(request, NoOtherLanes):
            return self.outside(lambda: perform(self.whole(request)[0]))
        whole, axis = self.whole(request)
        return self.answer_stacked(whole, [axis % aval.ndim for aval in whole.type.avals], args)

    def whole(self, request: SlotRequest) -> tuple[SlotRequest, int]:
        """The request for the stacked slot, and the axis of the stack."""
        *outer, (_, axis) = request.address.stacks
        address = dataclasses.replace(request.address, stacks=tuple(outer))
        stacked = self.stack.stacked(request.type, axis, address.name)
        return dataclasses.replace(request, address=address, type=stacked), axis

    def position(self, request: Request) -> Any:
        """The number of the lane or step that makes `request`."""
        raise NotImplementedError

    def outside(self, fun: Callable[[], T]) -> T:
        """Calls `fun` where the whole slot is visible."""
        return fun()

    def answer_stacked(self, whole: SlotRequest, axes: list[int], args: Values) -> Values:
        raise NotImplementedError


class InLane(_Unstacking):
    """The handler of `fx.vmap`."""

    def position(self, request: Request) -> Any:
        return lane_number(self.trace)

    def outside(self, fun: Callable[[], T]) -> T:
        with compat.under_trace(compat.parent(self.trace)), compat.outside_lanes(self.trace):
            return fun()

    def answer_stacked(self, whole: SlotRequest, axes: list[int], args: Values) -> Values:
        if isinstance(whole, Update) and whole.windows is not None:
            whole, args = _in_stack(whole, axes, args, self.position(whole))
        return self.outside(functools.partial(self._for_all_lanes, whole, axes, args))

    def _for_all_lanes(self, whole: SlotRequest, axes: list[int], args: Values) -> Values:
        lanes = VmapLanes(self.trace)
        if isinstance(whole, Declare):
            return perform(_for_whole_stack(whole, self.stack.size, axes), *map(lanes.gather, args))
        if isinstance(whole, Update) and whole.windows is not None:
            whole, args = whole.merged(list(map(lanes.gather, args)), disjoint=True)
            return perform(whole.beyond(lanes), *args)
        if isinstance(whole, Update):
            whole = whole.beyond(lanes)
        results = perform(whole, *map(lanes.gather, args, itertools.cycle(axes)))
        return list(map(lanes.scatter, results, axes))


def _in_stack(whole: Update, axes: list[int], args: Values, position: Any) -> tuple[Update, Values]:
    """An update of one lane's or step's part, as rows of the stacked slot."""
    rows = map(whole_leaf, args[: len(axes)]) if whole.windows is None else whole.rows(args)
    return whole.of_rows(
        [
            leaf.in_stack(aval.shape, axis, position)
            for leaf, aval, axis in zip(rows, whole.type.avals, axes, strict=True)
        ]
    )


def _for_whole_stack(declare: Declare, size: int, axes: list[int]) -> Declare:
    """The declaration whose initializer makes all parts of the slot, from stacked operands."""
    initializer = declare.initializer

    def make(key: Any, *operands: Any) -> Values:
        keys = None if key is None else jax.random.split(key, size)
        return jax.vmap(lambda *args: list(initializer.make(*args)), out_axes=axes, axis_size=size)(keys, *operands)

    return dataclasses.replace(declare, initializer=Initializer(make, initializer.random))


class AtPosition(_Unstacking):
    """Indexes the stacked slots itself, for code that runs for one step or lane outside its loop or `vmap`."""

    def __init__(self, stack: StackedCall, position: Callable[[], Any]) -> None:
        super().__init__(stack)
        self._position = position

    def position(self, request: Request) -> Any:
        if (position := self._position()) is None:
            raise refusal(
                f"A backward rule uses the stacked slot {request}, but cannot tell which {self.stack.unit} it is for. "
                "That happens if its function is called inside another rule, or if two vmaps have one axis_name."
            )
        return position

    def answer_stacked(self, whole: SlotRequest, axes: list[int], args: Values) -> Values:
        if isinstance(whole, Get):
            pairs = zip(perform(whole), axes, strict=True)
            return [lax.dynamic_index_in_dim(leaf, self.position(whole), axis, keepdims=False) for leaf, axis in pairs]
        if isinstance(whole, Declare):
            for_each = (lax.broadcast(arg, (self.stack.size,)) for arg in args)
            return perform(_for_whole_stack(whole, self.stack.size, axes), *for_each)
        update = whole if isinstance(whole, Update) else SetAt(whole.address, whole.type, frozenset())
        update, args = _in_stack(update, axes, args, self.position(whole))
        return perform(update, *args)


class InStep(AtPosition, PerStepHandler):
    """The handler of `fx.scan`. The rule for `scan` does its work, except under `disable_jit`, when it indexes each
    step itself.
    """

    def over_steps(self, fun: Callable[..., T], *args: Any) -> T:
        one_step = functools.partial(InLane(self.stack, self.reached).run, fun)
        return jax.vmap(one_step, axis_size=self.stack.size)(*args)
