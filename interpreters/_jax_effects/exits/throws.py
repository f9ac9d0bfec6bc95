"""The requests for leaving early, and the discharge rule of a throw."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from _jax_effects import compat
from _jax_effects.compat import Aval, Eqn, Jaxpr, Values
from _jax_effects.core import traces
from _jax_effects.core.errors import EffectError, refusal
from _jax_effects.core.lanes import Lanes, NamedLanes, VmapLanes
from _jax_effects.core.requests import Handler, Request, perform
from _jax_effects.discharge.equations import Equation
from _jax_effects.discharge.rules import BodyRun, DischargeContext, DischargeRule, Runs, discharge_rules

from .across_lanes import of_first, typed_as_common


@dataclasses.dataclass(frozen=True, repr=False)
class _ToCatch(Request):
    """A request to the `catch` that takes one name."""

    #: The mesh axes between the request and that `catch`. A throw in one of their shards stops them all.
    shards: frozenset[Hashable]

    handled_by = "catch"

    def __repr__(self) -> str:
        return str(self.address)

    def must_be_common(self, axis: Hashable) -> bool:
        return False

    def check_in_custom_function(self) -> None:
        raise refusal(
            f"The throw of {self} would have to leave a custom_jvp or custom_vjp function or rule, which JAX runs out "
            "of the program's order. Return the condition and throw outside, or put the catch inside. In a solver, "
            "choose an adjoint that differentiates through its steps, such as RecursiveCheckpointAdjoint."
        )


@dataclasses.dataclass(frozen=True, repr=False)
class Throw(_ToCatch, name="throw"):
    """Its operands are whether it happens, and then the leaves of the value."""

    tree: Any
    #: Its number among the throws at the end of a rewritten body. None while other equations may follow it.
    place: int | None = None

    mutates = True

    def batch(self, lanes: Lanes, args: Values) -> Values:
        """The lowest lane that throws gives the value."""
        if isinstance(lanes.size, int) and lanes.size == 0:
            return ()
        flags = lanes.gather(args[0])

        def merged(arg: Any) -> Any:
            is_common = isinstance(lanes, VmapLanes) and not lanes.varies(arg)
            return lanes.common(self, [arg])[0] if is_common else of_first(flags, lanes.gather(arg))

        return perform(dataclasses.replace(self, shards=self.shards - lanes.mesh_axes), *map(merged, args))


@dataclasses.dataclass(frozen=True, repr=False)
class IsRunning(_ToCatch, name="is_running"):
    """Asks whether this lane really runs the code, before a throw of it stops the others.

    A `vmap` also runs a body for the lanes that skip it. On its way out, the request tags each `vmap` that it passes as
    being inside the `catch`. JAX keeps that tag for whatever it batches later, such as a derivative rule.
    """

    def results(self) -> Sequence[Aval]:
        return [compat.scalar_type(jnp.bool_, frozenset())]

    def batch(self, lanes: Lanes, args: Values) -> Values:
        if isinstance(lanes, VmapLanes):
            compat.tag_lanes(lanes.trace, self.address)
        return perform(dataclasses.replace(self, shards=self.shards - lanes.mesh_axes))

    def differs(self) -> EffectError:
        return refusal(
            f"The throw of {self} has to stop all shards, but it is in a loop or branch that only some of them run, "
            "and more follows it there. Put the catch inside the shard_map, or give all shards one condition with "
            "lax.pmax."
        )


class Masked(Handler):
    """The handler around code that only the lanes with `flag` run."""

    def __init__(self, flag: Any) -> None:
        self.flag = flag

    def answer(self, request: Request, args: Values) -> Values:
        if not isinstance(request, IsRunning):
            return perform(request, *args)
        flag = self.flag
        for axis in request.shards:  # shards that skip the code would never join its collective
            (flag,) = NamedLanes(axis).common(request, [flag])
        return [lax.bitwise_and(perform(request)[0], typed_as_common(flag))]

    def handles(self, request: Request) -> bool:
        return isinstance(request, IsRunning)


def throw_of(eqn: Eqn) -> Throw | None:
    request = eqn.params.get("request")
    return request if isinstance(request, Throw) else None


@compat.cached_per_jaxpr
def throws_in(body: Jaxpr) -> list[Eqn]:
    """The throws for which `body` has yet to be rewritten."""
    return [eqn for eqn in body.eqns if (throw := throw_of(eqn)) and throw.place is None]


@discharge_rules.register(Throw)
class _ThrowRule(DischargeRule):
    """The operands leave the body, and the throw is made again. A loop carries them, and takes no step after it."""

    request: Throw

    def __init__(self, equations: Sequence[Equation], ctx: DischargeContext) -> None:
        super().__init__(equations, ctx)
        if self.request.place is None:  # only a custom function discharges a body that has not been rewritten
            with compat.at_source(equations[0].source):
                self.request.check_in_custom_function()
        self.is_loop = ctx.runs is Runs.REPEATEDLY

    def operands(self, args: Values | None) -> Values:
        return traces.vary(list(args or map(compat.zeros, self.equations[0].avals)), self.ctx.diverges)

    def enter(self) -> tuple[Any, Any]:
        return None, self.operands(None) if self.is_loop else None

    def start_run(self, given: Any, carry: Any, body: int) -> BodyRun:
        return _ThrowRun(self)

    def leave(self, carry: Any, output: Any) -> None:
        self.perform(self.equations[0], dataclasses.replace(self.request, place=None), *(carry or output))


class _ThrowRun(BodyRun):
    def __init__(self, rule: _ThrowRule) -> None:
        self.rule, self.args = rule, None

    def answer(self, request: Request, args: Values) -> Values:
        self.args = args
        return ()

    def close(self) -> tuple[Any, Any]:
        operands = self.rule.operands(self.args)
        return (operands, None) if self.rule.is_loop else (None, operands)
