"""The rules for `custom_jvp` and `custom_vjp`.

JAX runs either the function or one of its rules, and so do we: Python without effects runs exactly as often as it would
without this library. There are two cases.

- JAX runs the function or a rule at once. Its requests are then made where the function was called.
- JAX traces the function now, and its rules later. We trace it first. If it has effects, it becomes a pure custom
  function with further arguments and results, and its rules are wrapped to match.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from _jax_effects import compat
from _jax_effects.compat import Eqn, Function, Jaxpr, Values
from _jax_effects.core import context, partial_eval, requests, traces
from _jax_effects.core.requests import is_request, request_of
from _jax_effects.core.traces import is_traced
from _jax_effects.discharge.dataflow import NONE, Labels, propagate
from _jax_effects.discharge.hoisting import hoist
from _jax_effects.discharge.rebuilding import discharge_of
from _jax_effects.discharge.rules import Discharge, DischargeContext, Runs
from _jax_effects.discharge.unknown_tangents import forbid_derivative, hidden_from_rule, zero_tangent

from .backward import Recorder, traced_before_it_runs
from .call import CustomCall, clone, like, positional
from .forward import AtCallSite


def _recorded(fwd: Function, *args: Any) -> Any:
    """Runs a forward rule, and adds what it read and changed to its residuals."""
    recorder = Recorder()
    pair = recorder.run(fwd, *args) if context.current().handles_requests else fwd(*args)
    # JAX reports a malformed result itself.
    return (pair[0], (pair[1], recorder.seen())) if isinstance(pair, tuple | list) and len(pair) == 2 else pair


def _after_reading(reads: Sequence[requests.Request], fun: Function, *args: Any) -> Any:
    for read in reads:
        requests.perform(read)
    return fun(*args)


def call_custom_derivative(jax_call: Function, custom: Any, args: Values, kwargs: dict[str, Any]) -> Any:
    is_jvp = hasattr(custom, "jvp")
    resolved = positional(custom, args, kwargs)
    if resolved is None or not (custom.jvp if is_jvp else (custom.fwd and custom.bwd) or compat.remat_rules(custom)):
        return jax_call(custom, *args, **kwargs)
    args = resolved
    call, fun, trace = CustomCall(custom.nondiff_argnums, args), custom.fun, compat.current_trace()
    if compat.remat_rules(custom):
        return jax_call(_without_effects(custom, call), *args)
    if not is_jvp and (fwd := compat.around_gradient_rule(custom.fwd, traced_before_it_runs)) is not custom.fwd:
        custom = clone(custom)
        custom.fwd = fwd
    static, dynamic = call.split(args)
    leaves = jax.tree.leaves(dynamic)
    handled = call.context.handles_requests
    staged = handled and (compat.always_stages(custom, leaves) or _is_staged(trace, leaves))
    needed = [] if is_jvp else call.needed_by_backward()
    if staged:
        static = jax.tree.map(_stop_tangent, static) if any(map(is_traced, jax.tree.leaves(static))) else static
        body, out_tree = traces.trace_call(
            lambda *values: _after_reading(needed, custom.fun, *call.merge(static, values)), dynamic
        )
        if compat.EFFECT in body.effects:
            return _call_with_effects(jax_call, custom, call, static, dynamic, body, out_tree)

        def fun(*args: Any) -> Any:
            return jax.tree.unflatten(out_tree, compat.evaluate(body, *jax.tree.leaves(call.split(args)[1])))

    wrapped = clone(custom)
    wrapped.fun = like(custom.fun, fun if staged else functools.partial(call.run, fun))
    if is_jvp:
        wrapped.jvp = like(custom.jvp, functools.partial(call.run, custom.jvp))
    else:
        wrapped.fwd = like(custom.fwd, functools.partial(call.run, _recorded, _after_reading, needed, custom.fwd))
        # With `optimize_remat`, JAX stages the forward rule, whose requests could then not be made at the call. The
        # option gains nothing for a call that is not staged, so it is turned off there.
        wrapped.optimize_remat &= staged or not handled
        wrapped.bwd = like(custom.bwd, functools.partial(_backward, call, custom.bwd))
    at_call = call.at_call = AtCallSite(trace, leaves)
    try:
        result = jax_call(wrapped, *args)
    finally:
        call.at_call = None
    if not at_call.perturbed:
        return result
    return _forbid_through_reads(
        result, at_call.perturbed, _reads_behind_results(custom.fun, call, static, dynamic), {}
    )


def _without_effects(custom: Any, call: CustomCall) -> Any:
    """For `defremat`, whose rules run in either pass as a policy decides. They see the scope and the clauses."""
    reason = "a custom_vjp function with defremat, or in one of its rules. Pass values in and out as usual."

    def guarded(fun: Any) -> Any:
        return like(fun, functools.partial(call.run_without_effects, reason, fun)) if callable(fun) else fun

    wrapped = clone(custom)
    wrapped.fun, wrapped.fwd, wrapped.bwd = map(guarded, (custom.fun, custom.fwd, custom.bwd))
    wrapped.remat_rules = tuple(map(guarded, compat.remat_rules(custom)))
    return wrapped


def _is_staged(trace: compat.Trace, arguments: Values) -> bool:
    """Whether JAX would trace the function now and its rules later, rather than run one of them at once."""
    if any(traces.has_tangent(argument, trace) for argument in arguments):
        return False
    if compat.folds_constants() and not any(map(is_traced, arguments)):
        return False
    return any(
        isinstance(link, compat.StagingTrace)
        or (isinstance(link, compat.PartialEvalTrace) and not partial_eval.runs_program(link))
        for link in traces.chain(trace)
    )


def _stop_tangent(leaf: Any) -> Any:
    return lax.stop_gradient(leaf) if is_traced(leaf) else leaf


def _backward(call: CustomCall, bwd: Function, *args: Any) -> Any:
    count = len(call.static_argnums)
    (residuals, seen), cotangents = args[count : count + 2]
    return call.run_backward(bwd, seen, cotangents, *args[:count], residuals, *args[count + 1 :])


def _reads_behind_results(fun: Function, call: CustomCall, static: Values, dynamic: Values) -> list[Labels] | None:
    try:
        return _reads_behind(traces.trace_call(lambda *values: fun(*call.merge(static, values)), dynamic)[0])
    except traces.NEEDS_VALUES:
        return None


def _reads_behind(body: Jaxpr) -> list[Labels]:
    """For each result of `body`, the addresses that it may depend on differentiably."""
    stored: dict[Any, Labels] = {}

    def rule(eqn: Eqn, operands: list[Labels]) -> Sequence[Labels] | None:
        if eqn.primitive.name == "stop_gradient":
            return [NONE]
        if not is_request(eqn) or (request := request_of(eqn.params)) is None:
            return None
        labels = stored[request.address] = stored.get(request.address, frozenset([request.address])).union(*operands)
        return [labels] * len(eqn.outvars)

    return propagate(body, [NONE] * len(body.in_avals), rule)


def _forbid_through_reads(
    result: Any, reads: dict[Any, list[Any]], behind: list[Labels] | None, lines: dict[Any, Any]
) -> Any:
    """Refuses the derivative of each result with respect to the reads that it depends on. `behind` is None if that is
    unknown.
    """
    leaves, tree = jax.tree.flatten(result)
    for index, labels in enumerate(behind or [frozenset(reads)] * len(leaves)):
        for address in (address for address in reads if address in labels):
            with compat.at_source(lines.get(address) or compat.current_source()):
                leaves[index] = forbid_derivative(leaves[index], reads[address], str(address))
    return jax.tree.unflatten(tree, leaves)


def _call_with_effects(
    jax_call: Function, custom: Any, call: CustomCall, static: Values, dynamic: Values, body: Jaxpr, out_tree: Any
) -> Any:
    """Discharges a custom function whose traced `body` has effects."""
    leaves = jax.tree.leaves(dynamic)
    hoist(body, leaves)
    discharge = discharge_of([body], DischargeContext(Runs.OR_RULE))
    inputs = discharge.enter()

    def purely(fun: Function, inputs: Any, *args: Any) -> tuple[Any, Any]:
        result, *effects = discharge.run(fun, args, *inputs)
        return result, effects

    def replay(*leaves: Any) -> Any:
        return jax.tree.unflatten(out_tree, compat.evaluate(body, *leaves))

    def pure(inputs: Any, dynamic: Values) -> Any:
        return call.run(purely, replay, inputs, *jax.tree.leaves(dynamic))

    def rule(fun: Function, inputs: Any, *args: Any) -> Any:
        return call.run(purely, fun, inputs, *args)

    pure_custom = clone(custom)
    pure_custom.fun, pure_custom.nondiff_argnums = _named_like(custom.fun, pure), ()
    define_rules = _define_jvp if isinstance(custom, jax.custom_jvp) else _define_vjp
    define_rules(pure_custom, custom, call, discharge, static, rule)
    result, effects = jax_call(pure_custom, hidden_from_rule(inputs, leaves), dynamic)

    effect_rules = list(discharge.rules.values())
    reads: dict[Any, list[Any]] = {}
    for discharge_rule, *values in zip(effect_rules, *inputs, strict=True):
        reads.setdefault(discharge_rule.request.address, []).extend(jax.tree.leaves(values))
    sources = leaves + jax.tree.leaves(inputs)
    for discharge_rule, *values in zip(effect_rules, *effects, strict=True):
        mark = functools.partial(forbid_derivative, sources=sources, names=str(discharge_rule.request))
        discharge_rule.leave(*jax.tree.map(mark, values))
    lines = {discharge_rule.request.address: discharge_rule.equations[0].source for discharge_rule in effect_rules}
    return _forbid_through_reads(result, reads, _reads_behind(body), lines)


def _named_like(fun: Function, replacement: Any) -> Function:
    replacement.__name__ = replacement.__qualname__ = getattr(fun, "__name__", "custom")
    return replacement


def _define_jvp(pure: Any, custom: Any, call: CustomCall, discharge: Discharge, static: Values, rule: Function) -> None:
    def zero(value: Any) -> Any:
        return zero_tangent(value) if custom.symbolic_zeros else compat.zeros(zero_tangent(value).aval)

    def jvp(primals: Any, tangents: Any) -> Any:
        (out, dot), effects = rule(custom.jvp, primals[0], *static, primals[1], tangents[1])
        return (out, effects), (dot, jax.tree.map(zero, effects))

    pure.jvp = _named_like(custom.jvp, jvp)


def _define_vjp(pure: Any, custom: Any, call: CustomCall, discharge: Discharge, static: Values, rule: Function) -> None:
    # The backward rule sees all that the function reads, even if the forward rule does not read it.
    reads = [rule.request for rule in discharge.rules.values() if rule.request.is_read and not rule.mutates]

    def fwd(inputs: Any, dynamic: Values) -> Any:
        if custom.symbolic_zeros:
            inputs = jax.tree.map(lambda primal: primal.value, inputs)
        (out, residuals), effects = rule(
            _recorded, inputs, _after_reading, reads, custom.fwd, *call.merge(static, dynamic)
        )
        return (out, effects), residuals

    def bwd(residuals: Any, cotangents: Any, *accumulators: Any) -> Any:
        return _backward(call, custom.bwd, *static, residuals, cotangents[0], *accumulators)

    pure.fwd = _named_like(custom.fwd, fwd)
    pure.bwd = _named_like(custom.bwd, compat.backward_rule_with_inputs(custom, bwd))
