"""The rule for `shard_map`, and so for `pmap`."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from _jax_effects import compat
from _jax_effects.compat import Eqn, Function, Params, Values
from _jax_effects.core import context, traces
from _jax_effects.core.guards import no_effects
from _jax_effects.core.lanes import CheckedShards, NeedsDataflow, assert_common_p, assume_common_p, checked_by_dataflow
from _jax_effects.core.meshes import axis_names, unsharded
from _jax_effects.core.named_lanes import merging_lanes
from _jax_effects.core.requests import current_handler, is_request
from _jax_effects.discharge.dataflow import NONE, Labels, needed_for, propagate, staged_equation
from _jax_effects.discharge.equations import equations_in
from _jax_effects.discharge.hoisting import changed_by, depends_on_run, hoisted_in
from _jax_effects.discharge.rebuilding import ONCE, as_function, bind_pure, discharge_of
from _jax_effects.discharge.rules import Discharge, DischargeContext, Runs
from _jax_effects.exits.stretches import with_throws_last

_NEEDS_VALUES = (
    "an un-jitted shard_map whose Python needs the values of arrays, as for an if. Use lax.cond there, or move the "
    "effect outside."
)


def bind_shard_map(bind: Callable[[Values, Params], Any], args: Values, params: Params) -> Any:
    """`bind` is JAX's own. The body is still a Python function, so it is staged to see whether it has effects."""
    call = compat.shard_map_parts(params)
    # With no handler, only a `with_state` inside the body needs it staged, and asks by raising. Starting again would
    # repeat a write to a Ref, so a call with Refs is staged at once.
    if current_handler.value is None and not any(compat.is_ref(jax.typeof(arg)) for arg in args):
        try:
            return bind(args, dict(params))
        except NeedsDataflow as need:  # there is a `with_state` inside
            if need.axis not in call.axes:
                raise
    shapes = []

    def staged(*args: Any) -> Values:
        result = bind(args, dict(params))
        shapes.append(result.map(lambda _: None))
        return list(result)

    try:
        flags = [] if call.check_vma else map(checked_by_dataflow, call.axes)
        eqn, operands = context.current().within(*flags).run(staged_equation, staged, args)
    except traces.NEEDS_VALUES:
        if traces.is_staging():
            raise
        return no_effects(_NEEDS_VALUES).run(bind, args, dict(params))
    call, has_effects = compat.shard_map_parts(eqn.params), compat.EFFECT in eqn.effects
    if has_effects or not call.check_vma:
        _check_common(call)
    if not has_effects:
        # At the top level JAX runs each operation as a `shard_map` of its own, which must not be checked again.
        handler = None if compat.is_top_level() else current_handler.value
        results = None if call.body.is_high else compat.copy_equation(eqn, operands)
        if results is None:
            results = current_handler.run(handler, bind, operands, eqn.primitive.get_bind_params(eqn.params))
        return shapes[0].update(list(results))
    for hoisted in hoisted_in(call.body):
        _hoist(hoisted, operands, call)
    return shapes[0].update(_discharge(call, operands, ONCE))


def _hoist(eqn: Eqn, args: Values, call: compat.ShardMap) -> None:
    """Runs just the part of the body that one hoisted request needs."""
    part, used = needed_for(call.body, eqn.invars)
    if not changed_by([call.body]).isdisjoint(equation.request.address for equation in equations_in([part])):
        with compat.at_source(eqn.source_info):
            raise depends_on_run(eqn.params["request"])
    part = compat.with_equations(part, [*part.eqns, eqn], part.jaxpr.invars, [], {})
    call = call._replace(body=part, in_specs=list(itertools.compress(call.in_specs, used)), out_specs=[])
    _discharge(call, list(itertools.compress(args, used)), DischargeContext(Runs.ONCE, hoists=True))


def _discharge(call: compat.ShardMap, args: Values, ctx: DischargeContext) -> Values:
    """Merges the shards' requests inside the body, which makes them common to all shards, and discharges them."""
    body, in_specs, out_specs, mesh, check_vma, axes = call

    def merged(*args: Any) -> Values:
        # What follows a throw is common to all shards, since the throw stops them all.
        rewritten = context.current().within(*map(checked_by_dataflow, axes)).run(with_throws_last, body)
        return merging_lanes([CheckedShards(name) for name in axes], compat.evaluate)(rewritten, *args)

    def sharded(fun: Function, extra_in: Any, extra_out: Any) -> Function:
        specs = {"in_specs": (list(in_specs), *extra_in), "out_specs": (list(out_specs), *extra_out)}
        return jax.shard_map(fun, mesh=mesh, axis_names=frozenset(axes), check_vma=check_vma, **specs)

    # Merging changes the requests, such as the shapes of logs. So the merged body is traced before it is discharged.
    bodies = []

    def probe(args: Values) -> Any:
        bodies.append(compat.trace_flat(merged, [jax.typeof(arg) for arg in args]))
        return ([compat.zeros(aval) for aval in bodies[0].out_avals],)

    compat.trace_flat(lambda *args: sharded(probe, (), ())(list(args))[0], [jax.typeof(arg) for arg in args])
    (common,) = bodies

    def rebuild(discharge: Discharge, args: Values, *inputs: Values) -> Any:
        pure = functools.partial(discharge.run, as_function(common))
        call = sharded(pure, (jax.P(), jax.P()), (jax.P(), jax.P()))
        # Outside `jit`, a `shard_map` would compile each operation separately, which is slower.
        return (jax.jit(call) if eager else call)(args, *jax.tree.map(lambda x: unsharded(x, axes), inputs))

    eager = not traces.is_staging()
    return bind_pure(discharge_of([common], ctx), args, rebuild, common, None)


def _check_common(call: compat.ShardMap) -> None:
    """Refuses operands that differ between shards. JAX's types cannot tell under `check_vma=False`."""

    def differing(eqn: Eqn, operands: list[Labels], *, asserts: bool = True) -> Sequence[Labels] | None:
        mixed = NONE.union(*operands)
        if compat.is_recomputation(eqn.params):  # its forward pass was checked, and residuals all seem to differ
            return propagate(compat.bodies_in(eqn.params)[0], operands, functools.partial(differing, asserts=False))
        if is_request(eqn):
            request = eqn.params["request"]
            if any(request.must_be_common(axis) for axis in mixed if axis in call.axes):
                with compat.at_source(eqn.source_info):
                    raise request.differs()
            return [frozenset(filter(request.varies_along, call.axes))] * len(eqn.outvars)
        if eqn.primitive is assume_common_p:
            return [mixed - {eqn.params["axis"]}]
        if asserts and eqn.primitive is assert_common_p and eqn.params["axis"] in mixed:
            with compat.at_source(eqn.source_info):
                raise eqn.params["common_for"].differs()
        if eqn.primitive.name == "pvary":
            return operands
        names, is_common = compat.collective_axes(eqn)
        if names is None:
            return None
        return [mixed.difference(axis_names(names)) if is_common else mixed.union(axis_names(names))] * len(eqn.outvars)

    sharded_along = [NONE.union(*map(axis_names, compat.partitions(spec))) for spec in call.in_specs]
    propagate(call.body, sharded_along, differing)
