"""Stacked state: slots with one value for each lane of a `vmap`, or each step of a `scan`."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax import lax

from _jax_effects import compat
from _jax_effects.core import context, traces
from _jax_effects.core.errors import refusal
from _jax_effects.core.lanes import VmapLanes
from _jax_effects.core.requests import Request
from effects._names.patterns import check_pattern

from .locating import StackedCall
from .unstacking import AtPosition, InLane, InStep, lane_number

P = ParamSpec("P")


T = TypeVar("T")
StateAxes = Mapping[Any, int | None]


def _checked(state_axes: Any) -> tuple[tuple[Any, int | None], ...]:
    if not isinstance(state_axes, Mapping) or not all(
        axis is None or isinstance(axis, int | np.integer) for axis in state_axes.values()
    ):
        raise refusal(f"state_axes must map patterns to an axis, or to None for shared slots. Got {state_axes!r}.")
    return tuple((check_pattern(pattern), axis) for pattern, axis in state_axes.items())


class _Stack(StackedCall):
    """A call that also serves backward rules. They run after it has returned, so they index the stacked slots."""

    def position(self, answers: Mapping[Any, Any]) -> Any:
        """In a backward rule: the number of its lane or step, or None if that is unknown."""
        raise NotImplementedError

    def around_backward(self, rule: Callable[..., T], answers: Mapping[Any, Any]) -> Callable[..., T]:
        still_open = (item for item in context.items() if isinstance(item, StackedCall) and item.number == self.number)
        if any(item.cache_key("") == self.cache_key("") for item in still_open):
            return rule
        return functools.partial(AtPosition(self, functools.partial(self.position, answers)).run, rule)


class _Steps(_Stack):
    def needed_by_backward(self) -> Sequence[Request]:
        return [self.step_number()]

    def position(self, answers: Mapping[Any, Any]) -> Any:
        return answers.get(self.step_number().address, [None])[0]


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
        return lane_number(found[0]) if len(found) == 1 else None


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
        return context.current().within(stack).run(InLane(stack).run, f, *args, **kwargs)

    @traces.wraps(f)
    def mapped(*args: P.args, **kwargs: P.kwargs) -> T:
        # A backward rule finds its lane by the name of the axis.
        name = f"<fx.vmap {sum(isinstance(item, StackedCall) for item in context.items())}>"
        return jax.vmap(lane, in_axes, out_axes, name, **options)(*args, **kwargs)

    axis_name = options.pop("axis_name", None)
    return mapped if axis_name is None else jax.vmap(lane, in_axes, out_axes, axis_name, **options)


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

    handler = InStep(stack, lambda: np.int32(step[0]))
    return context.current().within(stack).run(handler.run, lax.scan, body, init, xs, length, reverse, unroll)
