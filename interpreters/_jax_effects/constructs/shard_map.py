"""The rule for `shard_map`, and so for `pmap`."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from _jax_effects import compat
from _jax_effects.compat import Eqn, Jaxpr, Values
from _jax_effects.core import context, requests, traces
from _jax_effects.core.guards import NoEffects
from _jax_effects.core.lanes import CheckedByDataflow, CheckedShards, NeedsDataflow, assert_common_p, assume_common_p
from _jax_effects.core.meshes import axis_names, without_axes
from _jax_effects.core.named_lanes import merging_lanes
from _jax_effects.core.requests import is_request
from _jax_effects.discharge.dataflow import NONE, Labels, needed_for, propagate, staged_equation
from _jax_effects.discharge.equations import equations_in
from _jax_effects.discharge.hoisting import changed_by, depends_on_run, hoisted_in
from _jax_effects.discharge.rebuilding import ONCE, as_function, bind_pure, discharge_of
from _jax_effects.discharge.rules import Discharge, DischargeContext, Runs

_MAKE_COMMON = {"psum", "psum_invariant", "pmax", "pmin", "all_gather", "all_gather_invariant"}
_NEEDS_VALUES = (
    "an un-jitted shard_map whose Python needs the values of arrays, as for an if. Use lax.cond there, or move the "
    "effect outside."
)


def bind_shard_map(bind: Callable[[Values, dict[str, Any]], Any], args: Values, params: dict[str, Any]) -> Any:
    """`bind` is JAX's own. The body is a Python function, so it is staged to see whether it has effects."""
    axes = [name for name in params["mesh"].axis_names if name in params["newly_manual_axes"]]
    # With no handler, staging is only needed if the first try says so. That try must not write to a Ref.
    if requests.local.handler is None and not any(compat.is_ref(jax.typeof(arg)) for arg in args):
        try:
            return bind(args, dict(params))
        except NeedsDataflow as need:  # there is a `with_state` inside
            if need.axis not in axes:
                raise
    shapes = []

    def staged(*args: Any) -> Values:
        result = bind(args, dict(params))
        shapes.append(result.map(lambda _: None))
        return list(result)

    try:
        if params["check_vma"]:
            eqn, operands = staged_equation(staged, args)
        else:
            eqn, operands = context.current().within(CheckedByDataflow(tuple(axes))).run(staged_equation, staged, args)
    except traces.NEEDS_VALUES:
        if isinstance(traces.level(compat.current_trace()), compat.StagingTrace):
            raise
        return NoEffects(_NEEDS_VALUES).run(bind, args, dict(params))
    if compat.EFFECT in eqn.effects or not params["check_vma"]:
        _check_common(eqn.params["jaxpr"], eqn.params["in_specs"], axes)
    if compat.EFFECT in eqn.effects:
        return shapes[0].update(_with_effects(operands, eqn.params, axes))
    return shapes[0].update(list(bind(operands, eqn.primitive.get_bind_params(eqn.params))))


def _with_effects(args: Values, params: dict[str, Any], axes: list[Hashable]) -> Values:
    body = params["jaxpr"]
    for eqn in hoisted_in(body):
        _hoist(eqn, args, params, axes)
    return _discharge(body, args, params, axes, ONCE)


def _hoist(eqn: Eqn, args: Values, params: dict[str, Any], axes: list[Hashable]) -> None:
    """Runs just the part of the body that one hoisted request needs."""
    body = params["jaxpr"]
    part, used = needed_for(body, eqn.invars)
    if not changed_by([body]).isdisjoint(equation.request.address for equation in equations_in([part])):
        with compat.at_source(eqn.source_info):
            raise depends_on_run(eqn.params["request"])
    part = compat.with_equations(part, [*part.eqns, eqn], part.jaxpr.invars, [], {})
    inputs = [(arg, spec) for arg, spec, needed in zip(args, params["in_specs"], used, strict=True) if needed]
    params = params | {"in_specs": [spec for _, spec in inputs], "out_specs": []}
    _discharge(part, [arg for arg, _ in inputs], params, axes, DischargeContext(Runs.ONCE, hoists=True))


def _discharge(
    body: Jaxpr, args: Values, params: dict[str, Any], axes: list[Hashable], ctx: DischargeContext
) -> Values:
    def merged(*args: Any) -> Values:
        return merging_lanes([CheckedShards(name) for name in axes], compat.evaluate)(body, *args)

    def sharded(fun: Callable[..., Any], extra_in: Any, extra_out: Any) -> Callable[..., Any]:
        return jax.shard_map(
            fun,
            mesh=params["mesh"],
            in_specs=(list(params["in_specs"]), *extra_in),
            out_specs=(list(params["out_specs"]), *extra_out),
            axis_names=frozenset(axes),
            check_vma=params["check_vma"],
        )

    # Merging changes the requests (their shared axes, the shapes of logs), so the channels are planned after it.
    bodies = []

    def probe(args: Values) -> Any:
        bodies.append(compat.trace_flat(merged, [jax.typeof(arg) for arg in args]))
        return ([compat.zeros(aval) for aval in bodies[0].out_avals],)

    compat.trace_flat(lambda *args: sharded(probe, (), ())(list(args))[0], [jax.typeof(arg) for arg in args])
    (common,) = bodies

    def rebuild(discharge: Discharge, args: Values, *inputs: Values) -> Any:
        pure = functools.partial(discharge.run, as_function(common))
        call = sharded(pure, (jax.P(), jax.P()), (jax.P(), jax.P()))
        # One program compiles faster than eager shard_map's operation by operation.
        return (jax.jit(call) if eager else call)(args, *jax.tree.map(lambda x: _unshard(x, axes), inputs))

    eager = not isinstance(traces.level(compat.current_trace()), compat.StagingTrace)
    return bind_pure(discharge_of([common], ctx), args, rebuild, common, None)


def _unshard(value: Any, axes: list[Hashable]) -> Any:
    sharding = jax.typeof(value).sharding
    spec = without_axes(sharding.spec, axes)
    return value if spec == sharding.spec else jax.sharding.reshard(value, sharding.update(spec=spec))


def _check_common(body: Jaxpr, in_specs: Sequence[Any], axes: list[Hashable]) -> None:
    """Refuses operands that differ between shards. JAX's types cannot tell under `check_vma=False`."""

    def differing(eqn: Eqn, operands: list[Labels]) -> Sequence[Labels] | None:
        mixed = NONE.union(*operands)
        if is_request(eqn):
            request = eqn.params["request"]
            if any(request.must_be_common(axis) for axis in mixed if axis in axes):
                with compat.at_source(eqn.source_info):
                    raise request.differs()
            return [frozenset(filter(request.varies_along, axes))] * len(eqn.outvars)
        if eqn.primitive is assume_common_p:
            return [mixed - {eqn.params["axis"]}]
        if eqn.primitive is assert_common_p and eqn.params["axis"] in mixed:
            with compat.at_source(eqn.source_info):
                raise eqn.params["common_for"].differs()
        if eqn.primitive.name == "pvary":
            return operands
        if not compat.is_collective(eqn):
            return None
        named = frozenset(axis_names(eqn.params.get("axis_name", eqn.params.get("axes"))))
        common = eqn.primitive.name in _MAKE_COMMON and eqn.params.get("axis_index_groups") is None
        return [mixed - named if common else mixed | named] * len(eqn.outvars)

    propagate(
        body,
        [frozenset(name for part in compat.partitions(spec) for name in axis_names(part)) for spec in in_specs],
        differing,
    )
