"""The rules for `custom_jvp`, `custom_vjp` and `custom_vmap`.

JAX runs either the function or one of its rules, and so do we: Python without effects runs exactly as often as it
would without this library. What JAX runs at once makes its requests at the call site. What JAX would stage is
staged here first, and if it has effects it becomes a pure custom function with further arguments and results.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from . import compat, context, requests, traces
from .channels import Crossing, Passage, Runs, first_request, sites_of, unsupported
from .compat import Eqn, Jaxpr
from .dataflow import NONE, Labels, propagate
from .discharge import cross
from .errors import refusal
from .hoisting import hoist
from .requests import Values, is_request, request_of
from .rules import AtCallSite, Backward, Late, NoMutations, Recorder, Seen
from .tangents import forbid_derivative, hidden_from_rule, zero_tangent

Function = Callable[..., Any]


class _Call:
    """One call of a custom function. Rules keep it, so once the call is over it holds no tracers of ours."""

    def __init__(self, static_argnums: Sequence[int], args: Values) -> None:
        self.context = context.current()
        # A jitted block keeps these rules, and with them this scope.
        self.context.pin()
        self.static_argnums = [index % len(args) for index in static_argnums]
        self.site: AtCallSite | None = None

    def split(self, args: Values) -> tuple[list[Any], tuple[Any, ...]]:
        dynamic = tuple(arg for index, arg in enumerate(args) if index not in self.static_argnums)
        return [args[index] for index in self.static_argnums], dynamic

    def merge(self, static: Values, dynamic: Values) -> list[Any]:
        args = list(dynamic)
        for index, arg in sorted(zip(self.static_argnums, static, strict=True), key=lambda pair: pair[0]):
            args.insert(index, arg)
        return args

    def run(self, fun: Function, *args: Any) -> Any:
        """Runs the function or a forward rule, whenever JAX chooses to."""
        site = self.site
        if not self.context.handles_requests:
            return self.context.run(fun, *args)
        if site and site.base is None and traces.level(compat.current_trace()) is traces.level(site.call_site):
            return site.run(fun, *args)
        context.current().pin()
        return self.context.run(Late().run, fun, *args)

    def run_backward(self, fun: Function, seen: Seen, cotangents: Any, *args: Any) -> Any:
        ambient = context.current()
        if ambient is self.context is context.ROOT:
            return fun(*args)
        ambient.pin()
        layers = [layer for layer in self.context.layers if not layer.serves_later_rules]
        layers += [layer for layer in ambient.layers if layer.serves_later_rules]
        restored = context.Context(self.context.path, tuple(layers), self.context)
        restored.pin()
        if not restored.handles_requests:
            return restored.run(fun, *args)
        return restored.run(Backward(seen, cotangents).run, fun, *args)


def _copy(custom: Any) -> Any:
    clone = object.__new__(type(custom))
    vars(clone).update(vars(custom))
    return clone


def _like(fun: Function, replacement: Function) -> Function:
    """`replacement` under the name and signature of `fun`, which appear in jaxprs and in JAX's errors."""
    return traces.wraps(fun)(lambda *args: replacement(*args))


def _recorded(fwd: Function, *args: Any) -> Any:
    recorder = Recorder()
    pair = recorder.run(fwd, *args) if context.current().handles_requests else fwd(*args)
    # JAX reports a malformed result itself.
    return (pair[0], (pair[1], recorder.seen())) if isinstance(pair, tuple | list) and len(pair) == 2 else pair


def call_custom_derivative(jax_call: Function, custom: Any, args: Values, kwargs: dict[str, Any]) -> Any:
    is_jvp = isinstance(custom, jax.custom_jvp)
    if not (custom.jvp if is_jvp else custom.fwd and custom.bwd):
        return jax_call(custom, *args, **kwargs)
    args = compat.resolve_kwargs(custom.fun, args, kwargs)
    call, fun, trace = _Call(custom.nondiff_argnums, args), custom.fun, compat.current_trace()
    static, dynamic = call.split(args)
    leaves = jax.tree.leaves(dynamic)
    handled = call.context.handles_requests
    staged = isinstance(traces.level(trace), compat.StagingTrace) and not any(map(traces.has_tangent, leaves))
    if handled and staged:
        static = jax.tree.map(_stop_tangent, static) if any(map(_has_tracers, static)) else static
        body, out_tree = _trace(lambda *values: custom.fun(*call.merge(static, values)), dynamic)
        if compat.EFFECT in body.effects:
            return _call_with_effects(jax_call, custom, call, static, dynamic, body, out_tree)

        def fun(*args: Any) -> Any:
            return jax.tree.unflatten(out_tree, compat.evaluate(body, *jax.tree.leaves(call.split(args)[1])))

    wrapped = _copy(custom)
    wrapped.fun = _like(custom.fun, fun if handled and staged else functools.partial(call.run, fun))
    if is_jvp:
        wrapped.jvp = _like(custom.jvp, functools.partial(call.run, custom.jvp))
    else:
        wrapped.fwd = _like(custom.fwd, functools.partial(call.run, _recorded, custom.fwd))
        # That option has JAX stage the rule, out of the call site's reach. It only pays where the call is staged.
        wrapped.optimize_remat &= staged or not handled
        wrapped.bwd = _like(custom.bwd, functools.partial(_backward, call, custom.bwd))
    site = call.site = AtCallSite(trace, leaves)
    try:
        result = jax_call(wrapped, *args)
    finally:
        call.site = None
    if not site.perturbed:
        return result
    return _forbid_through_reads(result, site.perturbed, _reads_behind_results(custom.fun, call, static, dynamic))


def _has_tracers(tree: Any) -> bool:
    return any(isinstance(leaf, compat.Tracer) for leaf in jax.tree.leaves(tree))


def _stop_tangent(leaf: Any) -> Any:
    return lax.stop_gradient(leaf) if isinstance(leaf, compat.Tracer) else leaf


def _trace(fun: Function, args: Values) -> tuple[Jaxpr, Any]:
    return traces.trace_tree(fun, *traces.flat_types(tuple(args))[1:])


def _backward(call: _Call, bwd: Function, *args: Any) -> Any:
    count = len(call.static_argnums)
    (residuals, seen), cotangents = args[count : count + 2]
    return call.run_backward(bwd, seen, cotangents, *args[:count], residuals, *args[count + 1 :])


def _reads_behind_results(fun: Function, call: _Call, static: Values, dynamic: Values) -> list[Labels] | None:
    try:
        return _reads_behind(_trace(lambda *values: fun(*call.merge(static, values)), dynamic)[0])
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError):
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


def _forbid_through_reads(result: Any, reads: dict[Any, Values], behind: list[Labels] | None) -> Any:
    leaves, tree = jax.tree.flatten(result)
    for index, labels in enumerate(behind or [frozenset(reads)] * len(leaves)):
        for address in (address for address in reads if address in labels):
            leaves[index] = forbid_derivative(leaves[index], reads[address], str(address))
    return jax.tree.unflatten(tree, leaves)


def _call_with_effects(
    jax_call: Function, custom: Any, call: _Call, static: Values, dynamic: Values, body: Jaxpr, out_tree: Any
) -> Any:
    leaves = jax.tree.leaves(dynamic)
    if not compat.is_plain_custom_function(custom):
        raise unsupported(type(custom).__name__, first_request({"body": body}))
    hoist(body, leaves)
    crossing = cross([body], Passage(Runs.OR_RULE))
    inputs = crossing.enter()

    def purely(fun: Function, inputs: Any, *args: Any) -> tuple[Any, Any]:
        result, *effects = crossing.run(fun, args, *inputs)
        return result, effects

    def replay(*leaves: Any) -> Any:
        return jax.tree.unflatten(out_tree, compat.evaluate(body, *leaves))

    def pure(inputs: Any, dynamic: Values) -> Any:
        return call.run(purely, replay, inputs, *jax.tree.leaves(dynamic))

    def rule(fun: Function, inputs: Any, *args: Any) -> Any:
        return call.run(purely, fun, inputs, *args)

    pure_custom = _copy(custom)
    pure_custom.fun, pure_custom.nondiff_argnums = _named_like(custom.fun, pure), ()
    define_rules = _define_jvp if isinstance(custom, jax.custom_jvp) else _define_vjp
    define_rules(pure_custom, custom, call, crossing, static, rule)
    result, effects = jax_call(pure_custom, hidden_from_rule(inputs, leaves), dynamic)

    channels = list(crossing.channels.values())
    reads: dict[Any, list[Any]] = {}
    for channel, *values in zip(channels, *inputs, strict=True):
        reads.setdefault(channel.request.address, []).extend(jax.tree.leaves(values))
    sources = leaves + jax.tree.leaves(inputs)
    for channel, *values in zip(channels, *effects, strict=True):
        mark = functools.partial(forbid_derivative, sources=sources, names=str(channel.request))
        channel.leave(*jax.tree.map(lambda value, mark=mark: mark(lax.stop_gradient(value)), values))
    return _forbid_through_reads(result, reads, _reads_behind(body))


def _named_like(fun: Function, replacement: Any) -> Function:
    replacement.__name__ = replacement.__qualname__ = getattr(fun, "__name__", "custom")
    return replacement


def _define_jvp(pure: Any, custom: Any, call: _Call, crossing: Crossing, static: Values, rule: Function) -> None:
    def zero(value: Any) -> Any:
        return zero_tangent(value) if custom.symbolic_zeros else compat.zeros(zero_tangent(value).aval)

    def jvp(primals: Any, tangents: Any) -> Any:
        (out, dot), effects = rule(custom.jvp, primals[0], *static, primals[1], tangents[1])
        return (out, effects), (dot, jax.tree.map(zero, effects))

    pure.jvp = _named_like(custom.jvp, jvp)


def _define_vjp(pure: Any, custom: Any, call: _Call, crossing: Crossing, static: Values, rule: Function) -> None:
    def forward(*args: Any) -> Any:
        # The backward rule sees all that the function reads, even if the forward rule does not read it.
        for channel in crossing.channels.values():
            if channel.request.remembered and not any(site.request.mutates for site in channel.sites):
                requests.perform(channel.request)
        return custom.fwd(*args)

    def fwd(inputs: Any, dynamic: Values) -> Any:
        if custom.symbolic_zeros:
            inputs = jax.tree.map(lambda primal: primal.value, inputs)
        (out, residuals), effects = rule(_recorded, inputs, forward, *call.merge(static, dynamic))
        return (out, effects), residuals

    def bwd(residuals: Any, cotangents: Any) -> Any:
        results = _backward(call, custom.bwd, *static, residuals, cotangents[0])
        return None, tuple(results) if isinstance(results, list) else results

    pure.fwd, pure.bwd = _named_like(custom.fwd, fwd), _named_like(custom.bwd, bwd)


def call_custom_vmap(jax_call: Function, custom: Any, args: Values, kwargs: dict[str, Any]) -> Any:
    """The rule stands for all lanes at once, so the function may only read, and the rule only what it reads."""
    if not custom.vmap_rule:
        return jax_call(custom, *args, **kwargs)
    args = compat.resolve_kwargs(custom.fun, args, kwargs)
    call, wrapped = _Call((), args), _copy(custom)
    guard = "the rule of a custom_vmap function, which runs once for all lanes. Move it outside the function."

    def rule(*args: Any) -> Any:
        return call.run(NoMutations(guard).run, custom.vmap_rule, *args)

    wrapped.vmap_rule = _like(custom.vmap_rule, rule)
    if not call.context.handles_requests:
        return jax_call(wrapped, *args)
    body, out_tree = _trace(custom.fun, args)
    if any(site.request.mutates for site in sites_of([body])):
        raise unsupported("custom_vmap_call", first_request({"body": body}))
    hoist(body, jax.tree.leaves(args))
    crossing = cross([body], Passage(Runs.OR_RULE))
    given, carries = crossing.enter()

    def pure(given: Values, args: Values) -> Any:
        outs = crossing.run(functools.partial(compat.evaluate, body), jax.tree.leaves(args), given, carries)[0]
        return jax.tree.unflatten(out_tree, outs)

    def pure_rule(size: Any, batched: Any, given: Values, args: Values) -> Any:
        for channel, flags in zip(crossing.channels.values(), batched[0], strict=True):
            if any(jax.tree.leaves(flags)):
                raise refusal(
                    f"A custom_vmap function reads {channel.request}, which differs between lanes, and its rule "
                    "cannot know that. Read the slot outside the function and pass it in."
                )
        inner = functools.partial(NoMutations(guard).run, custom.vmap_rule)
        return call.run(crossing.run, inner, (size, list(batched[1]), *args), given, carries)[0]

    if not crossing.channels:
        wrapped.fun = _like(custom.fun, lambda *args: pure([], args))
        return jax_call(wrapped, *args)
    wrapped.fun, wrapped.vmap_rule = pure, pure_rule
    return jax_call(wrapped, given, tuple(args))
