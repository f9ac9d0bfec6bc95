"""Loops that take no step after a throw. Each carries a flag that says whether it goes on."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from _jax_effects import compat
from _jax_effects.compat import Function, Jaxpr, Values
from _jax_effects.core import traces
from _jax_effects.core.two_forms import in_two_forms

from .across_lanes import in_any_lane, true_in_some_lane
from .skipping import common_for_collectives, only_if
from .stretches import shards_that_stop_alone, until_throw
from .throws import Masked


def first_flag(*bodies: Jaxpr) -> Any:
    """True, in the type that the flag of a loop with these bodies has."""
    flag = compat.zeros(compat.scalar_type(bool, frozenset()))
    return traces.vary(lax.bitwise_not(flag), shards_that_stop_alone(*bodies))


def step_until_throw(step: Function, goes_on: Any, carry: Any, *args: Any) -> tuple[Any, Any]:
    """Runs `step(carry, *args)`, whose result starts with the next carry. Gives the next flag, and that result."""
    body, out_tree = traces.trace_call(step, (carry, *args))

    def run() -> tuple[Any, Any]:
        results, exits = until_throw(body, jax.tree.leaves((carry, args)), carry=jax.tree.leaves(carry))
        still = traces.vary(exits.goes_on(), compat.varying_axes(jax.typeof(goes_on)))
        exits.throw_last()
        return still, jax.tree.unflatten(out_tree, results)

    return Masked(common_for_collectives(goes_on, body)).run(run)


def while_until_throw(loop: Function, test: Function, body: Function, init: Any, flag: Any) -> Any:
    """`loop(test, body, init)`. The test moves into the body, and its verdict is carried in `flag`."""

    def advance(value: Any) -> tuple[Any, Any]:
        value = body(value)
        return value, test(value)

    def step(carry: Any) -> Any:
        still, (value, verdict) = step_until_throw(advance, carry[1], carry[0])
        return value, lax.bitwise_and(still, verdict)

    return loop(lambda carry: carry[1], step, (init, lax.bitwise_and(flag, test(init))))[0]


def skipping_steps(step: Function, skipped: Function) -> Function:
    """A pure scan's `step`, run only while the first leaf of the carry is set. Other steps give `skipped(x)`."""

    def skip(carry: Any, x: Any) -> Any:
        return carry, skipped(x)

    return lambda carry, x: only_if(jax.tree.leaves(carry)[0], step, skip, carry, x, in_loop=True)


def scan_while_set(
    skipped: Function, step: Function, init: Any, xs: Any, length: Any, reverse: bool, unroll: Any
) -> Any:
    """`lax.scan` over `skipping_steps`. It runs as a `while_loop`, and is differentiated as a scan."""
    x = jax.tree.map(lambda leaf: compat.mapped_aval(length, 0, jax.typeof(leaf)), xs)
    avals, tree = jax.tree.flatten((jax.tree.map(jax.typeof, init), x))
    traced, out_tree = traces.trace_tree(step, tree, tuple(avals))
    body = compat.without_constants(traced)

    def step_with(consts: Values) -> Function:
        def replay(*args: Any) -> Any:
            return jax.tree.unflatten(out_tree, compat.evaluate(body, *consts, *jax.tree.leaves(args)))

        return skipping_steps(replay, skipped)

    def as_scan(consts: Values, init: Any, xs: Any) -> Any:
        return compat.scan(_with_few_residuals(step_with(consts), body), init, xs, length, reverse, unroll)

    def as_while_loop(consts: Values, init: Any, xs: Any) -> Any:
        return _while_set(step_with(consts), init, xs, jax.vmap(skipped, axis_size=length)(xs), length, reverse)

    if (isinstance(length, int) and length == 0) or not compat.is_plain_body(body):
        return as_scan(traced.consts, init, xs)
    return in_two_forms(as_while_loop, as_scan, list(traced.consts), init, xs)


def _with_few_residuals(step: Function, body: Jaxpr) -> Function:
    """The derivative of a branch would save the loop's constants at each step, and a checkpoint does not."""
    return step if compat.has_side_effects(body) else jax.checkpoint(step, prevent_cse=False)


def _while_set(step: Function, init: Any, xs: Any, ys: Any, length: Any, reverse: bool) -> Any:
    """The loop ends for all lanes at once. Otherwise `vmap` would select between two copies of `ys` at each step."""

    def goes_on(state: Any) -> Any:
        return lax.bitwise_and(state[0] < jnp.asarray(length, np.int32), in_any_lane(jax.tree.leaves(state[1])[0]))

    def advance(state: Any) -> Any:
        count, carry, ys = state
        place = {"index": length - 1 - count if reverse else count, "axis": 0, "allow_negative_indices": False}
        (flag, *others), tree = jax.tree.flatten(carry)
        x = jax.tree.map(functools.partial(lax.dynamic_index_in_dim, keepdims=False, **place), xs)
        carry, y = step(jax.tree.unflatten(tree, [true_in_some_lane(flag), *others]), x)
        return count + 1, carry, jax.tree.map(functools.partial(lax.dynamic_update_index_in_dim, **place), ys, y)

    return lax.while_loop(goes_on, advance, (np.int32(0), init, ys))[1:]
