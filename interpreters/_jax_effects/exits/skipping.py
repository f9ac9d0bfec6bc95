"""Running code only if a flag is set."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import jax
from jax import lax

from _jax_effects import compat
from _jax_effects.compat import Eqn, Jaxpr, Values
from _jax_effects.core import traces
from _jax_effects.core.errors import EffectError, refusal
from _jax_effects.core.lanes import NamedLanes, communicates_along
from _jax_effects.core.varying import typed_like, with_varying_inputs
from _jax_effects.discharge.rebuilding import as_function, discharge_of, sealed
from _jax_effects.discharge.rules import DischargeContext, Runs

from .across_lanes import from_running_lane, in_any_lane, true_in_some_lane
from .throws import Masked

T = TypeVar("T")

#: The number of array elements up to which it is quicker to compute than to branch.
_CHEAP = 4096


def all_equations(jaxpr: Jaxpr) -> Iterator[Eqn]:
    for eqn in jaxpr.eqns:
        yield eqn
        for body in compat.bodies_in(eqn.params):
            yield from all_equations(body)


def _may_be_dropped(jaxpr: Jaxpr) -> bool:
    """Whether it leaves no trace to run `jaxpr` and drop its results. A user's derivative rule may have effects."""
    return not (compat.has_side_effects(jaxpr) or any(map(compat.may_run_python, all_equations(jaxpr))))


def _is_cheap(jaxpr: Jaxpr) -> bool:
    work = sum(math.prod(getattr(aval, "shape", ())) for aval in jaxpr.out_avals)
    for eqn in all_equations(jaxpr):
        if eqn.effects or eqn.primitive.name in ("while", "scan"):
            return False
        work += max((math.prod(getattr(var.aval, "shape", ())) for var in (*eqn.invars, *eqn.outvars)), default=0)
    return isinstance(work, int) and work <= _CHEAP


@dataclasses.dataclass(frozen=True)
class _Collective:
    name: str
    axis: Hashable

    def differs(self) -> EffectError:
        return refusal(
            f"A throw may stop some lanes along {self.axis!r} and not others, but a later {self.name} needs them all. "
            "Give all lanes one condition with lax.pmax, or put the catch outside the vmap or shard_map."
        )


def common_for_collectives(flag: Any, body: Jaxpr) -> Any:
    """`flag`, which has to be the same along each axis that `body` communicates along."""
    found = {axis: eqn for eqn in all_equations(body) for axis in communicates_along(eqn) if compat.axis_is_bound(axis)}
    for axis, eqn in found.items():
        with compat.at_source(eqn.source_info):
            (flag,) = NamedLanes(axis).common(_Collective(eqn.primitive.name, axis), [flag])
    return flag


def only_if(flag: Any, run: Callable[..., T], skip: Callable[..., T], *args: Any, in_loop: bool = False) -> T:
    """`lax.cond(flag, run, skip, *args)` for pure functions, where a lane that skips cannot hold up the others."""
    if not traces.is_traced(flag):
        return (run if flag else skip)(*args)
    axes = compat.varying_axes(jax.typeof(flag))
    jaxpr, out_tree = traces.trace_call(run, args)
    flag = common_for_collectives(flag, jaxpr)
    body, inputs = with_varying_inputs(axes, jaxpr, jax.tree.leaves(args))
    otherwise, its_inputs = with_varying_inputs(axes, traces.trace_call(skip, args)[0], jax.tree.leaves(args))
    may_be_dropped = _may_be_dropped(body)

    def skipped() -> Values:
        return compat.evaluate(otherwise, *its_inputs)

    def selected(flag: Any, inputs: Values) -> Values:
        pairs = zip(compat.evaluate(body, *inputs), skipped(), strict=True)
        return [new if new is old else lax.select(flag, new, old) for new, old in pairs]

    def in_some_lanes() -> Values:
        """A `cond` on a flag that differs between lanes would copy each shared input, such as a weight, for each."""
        running = true_in_some_lane(flag)
        real = [x if compat.is_ref(jax.typeof(x)) else from_running_lane(running, x) for x in inputs]
        if may_be_dropped:
            return selected(running, real)
        return lax.cond(running, lambda: compat.evaluate(body, *real), skipped)

    if in_loop and may_be_dropped and _is_cheap(body):
        outs = selected(flag, [_constant_unless(flag, value) for value in inputs])
    else:
        outs = lax.cond(in_any_lane(flag), in_some_lanes, skipped)
    return jax.tree.unflatten(out_tree, list(map(typed_like, outs, jaxpr.out_avals)))


def _constant_unless(flag: Any, value: Any) -> Any:
    """Keeps a NaN in code whose results are dropped from reaching the derivative with respect to `value`."""
    is_differentiable = traces.is_traced(value) and compat.is_inexact(jax.typeof(value))
    return lax.select(flag, value, lax.stop_gradient(value)) if is_differentiable else value


def run_if(flag: Any, body: Jaxpr, args: Values, otherwise: Values, *, in_loop: bool = False) -> Values:
    """Runs `body`, with its effects, as a branch. If `flag` is not set, it gives `otherwise`, with zeros for None."""
    discharge = discharge_of([body], DischargeContext(Runs.MAYBE, diverges=compat.varying_axes(jax.typeof(flag))))

    def defaults() -> Values:
        return [compat.zeros(aval) if x is None else x for x, aval in zip(otherwise, body.out_avals, strict=True)]

    def run(args: Values, given: Values, carries: Values) -> Any:
        return discharge.run(as_function(body), args, given, carries)

    def skip(_: Values, given: Values, carries: Values) -> Any:
        return discharge.run(defaults, (), given, carries, body=1)

    inputs = Masked(flag).run(discharge.enter)
    results, carries, outputs = sealed(discharge, only_if, flag, run, skip, list(args), *inputs, in_loop=in_loop)
    discharge.leave(carries, outputs)
    return results
