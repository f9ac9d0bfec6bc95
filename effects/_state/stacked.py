"""Stacked state: slots with one value for each lane of a `vmap`, or each step of a `scan`."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax import lax

from _jax_effects import compat
from _jax_effects.compat import Aval, Values
from _jax_effects.constructs.scan import PerStepHandler
from _jax_effects.core import context, traces
from _jax_effects.core.errors import refusal
from _jax_effects.core.lanes import VmapLanes
from _jax_effects.core.requests import Address, Handler, Request, perform
from effects._names.patterns import check_pattern

from .declarations import Declare, Initializer
from .locating import ROOTED, StackedCall
from .rows import whole_leaf
from .slot_requests import Get, NoOtherLanes, SlotRequest
from .updates import SetAt, Update

P = ParamSpec("P")


T = TypeVar("T")
StateAxes = Mapping[Any, int | None]


def _checked(state_axes: Any) -> tuple[tuple[Any, int | None], ...]:
    if not isinstance(state_axes, Mapping) or not all(
        axis is None or isinstance(axis, int | np.integer) for axis in state_axes.values()
    ):
        raise refusal(f"state_axes must map patterns to an axis, or to None for shared slots. Got {state_axes!r}.")
    return tuple((check_pattern(pattern), axis) for pattern, axis in state_axes.items())


@dataclasses.dataclass(frozen=True, repr=False)
class StepNumber(Request, name="step_number"):
    """Asks an `fx.scan` which step this is."""

    is_read = True
    handled_by = "scan"

    def results(self) -> Sequence[Aval]:
        return [compat.scalar_type(np.int32, frozenset())]


class _Stack(StackedCall):
    """A call that also serves backward rules. They run after it has returned, so they index the stacked slots."""

    def position(self, answers: Mapping[Any, Any]) -> Any:
        """In a backward rule: the number of its lane or step, or None if that is unknown."""
        raise NotImplementedError

    def around_backward(self, rule: Callable[..., T], answers: Mapping[Any, Any]) -> Callable[..., T]:
        still_open = (item for item in context.items() if isinstance(item, StackedCall) and item.number == self.number)
        if any(item.cache_key("") == self.cache_key("") for item in still_open):
            return rule
        return functools.partial(_AtPosition(self, functools.partial(self.position, answers)).run, rule)


class _Steps(_Stack):
    def needed_by_backward(self) -> Sequence[Request]:
        return [StepNumber(Address(_Steps, "step", ((self.number, 0),)))]

    def position(self, answers: Mapping[Any, Any]) -> Any:
        return answers.get(self.needed_by_backward()[0].address, [None])[0]


class _Lanes(_Stack):
    def __init__(self, state_axes: Any, lanes: VmapLanes) -> None:
        super().__init__(state_axes, lanes.size, "lane")
        self.axis_name = lanes.name

    def cache_key(self, path: str) -> Hashable:
        return super().cache_key(path), self.axis_name

    def position(self, answers: Mapping[Any, Any]) -> Any:
        # JAX runs the backward rule under a vmap of the same name.
        batching = (trace for trace in traces.chain(compat.current_trace()) if isinstance(trace, compat.BatchTrace))
        found = [trace for trace in batching if VmapLanes(trace).name == self.axis_name]
        return _lane_number(found[0]) if len(found) == 1 else None


def _lane_number(trace: compat.Trace) -> Any:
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


class _PerLane(_Unstacking):
    """The handler of `fx.vmap`."""

    def position(self, request: Request) -> Any:
        return _lane_number(self.trace)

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
            initializer = _stacked_initializer(whole.initializer, self.stack.size, axes)
            return perform(dataclasses.replace(whole, initializer=initializer), *map(lanes.gather, args))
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


def _stacked_initializer(initializer: Initializer, size: int, axes: list[int]) -> Initializer:
    def make(key: Any, *operands: Any) -> Values:
        keys = None if key is None else jax.random.split(key, size)
        return jax.vmap(lambda *args: list(initializer.make(*args)), out_axes=axes, axis_size=size)(keys, *operands)

    return Initializer(make, initializer.random)


def vmap(
    f: Callable[P, T], in_axes: Any = 0, out_axes: Any = 0, *, state_axes: StateAxes, **options: Any
) -> Callable[P, T]:
    """Like `jax.vmap`, but chosen slots have one value for each lane, as in an ensemble.

    Args:
        f: The function to map.
        in_axes: As for `jax.vmap`.
        out_axes: As for `jax.vmap`.
        state_axes: Maps patterns to the axis along which the matching slots are stacked, or to None for slots that the
            lanes share. Patterns are relative to the scope of the call.
        **options: Other options of `jax.vmap`, such as `axis_size`.

    Returns:
        The mapped function.

    Raises:
        EffectError: If `f` touches a slot that no pattern matches, or one without a value for each lane.

    Example:
        >>> import jax, effects as fx
        >>> ensemble = fx.vmap(lambda: fx.param("w", jax.random.normal), axis_size=5, state_axes={"params/*": 0})
        >>> fx.with_state(ensemble).init(jax.random.key(0))["params/w"].shape
        (5,)
    """
    rules = _checked(state_axes)

    @traces.wraps(f)
    def lane(*args: P.args, **kwargs: P.kwargs) -> T:
        stack = _Lanes(rules, VmapLanes(compat.current_trace()))
        return context.current().within(stack).run(_PerLane(stack).run, f, *args, **kwargs)

    @traces.wraps(f)
    def mapped(*args: P.args, **kwargs: P.kwargs) -> T:
        # A backward rule finds its lane by the name of the axis.
        name = f"<fx.vmap {sum(isinstance(item, StackedCall) for item in context.items())}>"
        return jax.vmap(lane, in_axes, out_axes, name, **options)(*args, **kwargs)

    axis_name = options.pop("axis_name", None)
    return mapped if axis_name is None else jax.vmap(lane, in_axes, out_axes, axis_name, **options)


class _AtPosition(_Unstacking):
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
            initializer = _stacked_initializer(whole.initializer, self.stack.size, axes)
            for_each = (lax.broadcast(arg, (self.stack.size,)) for arg in args)
            return perform(dataclasses.replace(whole, initializer=initializer), *for_each)
        update = whole if isinstance(whole, Update) else SetAt(whole.address, whole.type, frozenset())
        update, args = _in_stack(update, axes, args, self.position(whole))
        return perform(update, *args)


class _PerStep(_AtPosition, PerStepHandler):
    """The handler of `fx.scan`. The rule for `scan` does its work, except under `disable_jit`, when it indexes each
    step itself.
    """

    def over_steps(self, fun: Callable[..., T], *args: Any) -> T:
        one_step = functools.partial(_PerLane(self.stack, self.reached).run, fun)
        return jax.vmap(one_step, axis_size=self.stack.size)(*args)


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
    """Like `lax.scan`, but chosen slots have one value for each step, as in a stack of layers.

    Args:
        f: The step, from a carry and one of `xs` to the next carry and an output.
        init: The first carry.
        xs: The values to scan over.
        length: The number of steps, if there are no `xs`.
        state_axes: Maps patterns to the axis along which the matching slots are stacked, or to None for slots that the
            steps share. Patterns are relative to the scope of the call.
        reverse: As for `lax.scan`.
        unroll: As for `lax.scan`.

    Returns:
        The last carry, and the stacked outputs.

    Raises:
        EffectError: If `f` touches a slot that no pattern matches, or one without a value for each step.

    Example:
        >>> import jax.numpy as jnp, effects as fx
        >>> layer = lambda x, _: (x * fx.get_state("w"), None)
        >>> stack = fx.with_state(lambda x: fx.scan(layer, x, length=2, state_axes={"w": 0})[0])
        >>> float(stack({"w": jnp.array([2.0, 3.0])}, 1.0)[0])
        6.0
    """
    lengths = [np.shape(leaf)[0] for leaf in jax.tree.leaves(xs) if np.ndim(leaf)]
    if length is None and not lengths:
        raise refusal("fx.scan needs length=, or xs with a leading axis, to know how many steps there are.")
    stack = _Steps(_checked(state_axes), lengths[0] if length is None else length, "step")
    step, body = [0], f
    if compat.jit_is_disabled():  # JAX makes a Python loop, so the rule for `scan` never sees it
        steps = iter(range(stack.size)[:: -1 if reverse else 1])

        def body(carry: Any, x: Any, /) -> tuple[Any, Any]:
            step[0] = next(steps)
            return f(carry, x)

    handler = _PerStep(stack, lambda: np.int32(step[0]))
    return context.current().within(stack).run(handler.run, lax.scan, body, init, xs, length, reverse, unroll)
