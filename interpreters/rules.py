"""Handlers for the Python of custom functions and their rules, which JAX runs under other traces, often later."""

import dataclasses
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import jax
from jax.custom_derivatives import SymbolicZero

from . import compat, context, requests, traces
from .channels import unsupported
from .compat import Jaxpr, Trace
from .errors import refusal
from .lanes import JACOBIAN_AXIS, VmapLanes
from .requests import Address, Handler, Request, Values, known, perform
from .tangents import forbid_derivative

T = TypeVar("T")


def anchored(request: Request) -> Request:
    """The request, tied to its address whichever scope its equation is later evaluated in."""
    return request.at(dataclasses.replace(request.address, path=None))


class Late(Handler):
    """Around a rule that JAX traces after the call of its function."""

    def answer(self, request: Request, args: Values) -> Values:
        return perform(anchored(request), *args) if request.matters_later else ()


class AtCallSite(Handler):
    """Around a function or rule that JAX runs during the call, beneath the differentiations that it handles itself.

    Requests are made at the call instead. Those differentiations cannot see into the function, so their tangents
    are taken off what is read, and what is written gets a derivative that is refused.
    """

    def __init__(self, call_site: Trace, arguments: Values) -> None:
        self.call_site, self.sources = call_site, list(arguments)
        #: What was read with a tangent that the function cannot pass on.
        self.perturbed: dict[Address, list[Any]] = {}

    def answer(self, request: Request, args: Values) -> Values:
        visible = {id(trace.tag) for trace in traces.differentiating(self.base)}
        hidden = {id(trace.tag) for trace in traces.differentiating(self.call_site)} - visible
        args = [_lower(request, arg, set()) for arg in args]
        with compat.under_trace(self.call_site):
            if hidden:
                args = [forbid_derivative(arg, self.sources, str(request)) for arg in args]
            results = perform(request, *args)
        lowered = [_lower(request, result, hidden) for result in results]
        if any(new is not old for new, old in zip(lowered, results, strict=True)):
            self.perturbed.setdefault(request.address, []).extend(results)
            self.sources.extend(results)
        return lowered


def _lower(request: Request, value: Any, tags: set[int]) -> Any:
    """`value` without the tangents of the differentiations in `tags`."""
    if isinstance(value, compat.PartialEvalTracer) and not tags:
        return known(request, value) if compat.runs_known_part_once(value._trace) else value
    if isinstance(value, compat.DIFFERENTIATING_TRACERS) and id(value._trace.tag) in tags:
        return _lower(request, value.primal, tags)
    if isinstance(value, compat.BatchTracer) and (inner := _lower(request, value.val, tags)) is not value.val:
        return compat.BatchTracer(value._trace, inner, value.batch_dim)
    return value


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Seen:
    """What a forward pass read and changed. It travels to the backward rule among the residuals."""

    answers: list[Values]
    read: tuple[Request, ...] = dataclasses.field(metadata={"static": True})
    changed: frozenset[Address] = dataclasses.field(metadata={"static": True})


class Recorder(Handler):
    """Around a forward rule."""

    def __init__(self) -> None:
        self.answers: dict[Request, Values] = {}
        self.changed: set[Address] = set()

    def answer(self, request: Request, args: Values) -> Values:
        results = perform(request, *args)
        if request.mutates:
            self.changed.add(request.address)
        elif request.remembered:
            self.answers.setdefault(request, list(results))
        return results

    def seen(self) -> Seen:
        kept = {request: values for request, values in self.answers.items() if request.address not in self.changed}
        return Seen(list(kept.values()), tuple(kept), frozenset(self.changed))


class Backward(Handler):
    """Around a backward rule."""

    def __init__(self, seen: Seen, cotangents: Any) -> None:
        self.answers = {request.address: values for request, values in zip(seen.read, seen.answers, strict=True)}
        self.changed = set(seen.changed)
        self.cotangents = [leaf for leaf in jax.tree.leaves(cotangents) if not isinstance(leaf, SymbolicZero)]

    def answer(self, request: Request, args: Values) -> Values:
        address = request.address
        if not request.matters_later:
            return ()
        if address.stacks:
            raise refusal(f"A backward rule cannot use the stacked slot {request}. Pass its value as a residual.")
        if request.remembered and address in self.changed:
            raise refusal(
                f"A backward rule reads {request}, which its own custom_vjp function has changed, so the value "
                "that the forward pass saw is gone. Pass that value (a random key, say) as a residual."
            )
        if request.remembered and address in self.answers:
            return self.answers[address]
        request.check_backward()
        if request.mutates:
            if not all(map(request.must_be_common, self._summed_axes())):
                raise refusal(
                    f"A backward rule has an effect on {request} in each lane of a vmap or shard_map, but the result "
                    "of its function is the same in all lanes, so JAX hands it their summed cotangent. Call the "
                    "function outside the lanes, or count once with add_state(..., shared=True)."
                )
            if address in self.answers:
                self.changed.add(address)
        return perform(anchored(request), *args)

    def _summed_axes(self) -> Iterable[Hashable]:
        if not self.cotangents:
            return
        tracers = [tracer for leaf in self.cotangents for tracer in traces.peel(leaf)]
        batched = {id(t._trace.tag) for t in tracers if isinstance(t, compat.BatchTracer) and t.batch_dim is not None}
        for trace in traces.chain(self.base):
            if trace is _local.backward_trace:
                break
            if isinstance(trace, compat.BatchTrace) and id(trace.tag) not in batched:
                yield from {VmapLanes(trace).name} - {JACOBIAN_AXIS}
        if compat.checks_vma():
            varying = [compat.varying_axes(jax.typeof(leaf)) for leaf in self.cotangents]
            yield from set(jax.sharding.get_abstract_mesh().manual_axes).difference(*varying)


class Masked(context.Layer):
    """Marks bodies that `vmap` runs in all lanes, only to discard the results in some."""

    def view(self, path: str) -> Hashable:
        return Masked


class NoMutations(Handler):
    """Around code in which a change could not be placed in the program's order."""

    watches = True

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def run(self, fun: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        # With no handler at all, the hooks stay off, and any request is refused anyway.
        return fun(*args, **kwargs) if requests.local.handler is None else super().run(fun, *args, **kwargs)

    def answer(self, request: Request, args: Values) -> Values:
        if request.mutates:
            raise refusal(f"The effect on {request} is in {self.reason}")
        return perform(request, *args)


class Opaque(Handler):
    """Around the rules of another library's primitive, which run beneath the transformations that they serve."""

    watches = True

    def __init__(self, primitive: str, trace: Trace) -> None:
        self.primitive, self.levels = primitive, (traces.level(trace), compat.eval_trace)

    def answer(self, request: Request, args: Values) -> Values:
        if not request.matters_later:
            return ()
        # A rule may trace a function to learn its shapes. If it keeps the equations, their lowering refuses.
        if traces.level(compat.current_trace()) in self.levels:
            raise unsupported(self.primitive, request)
        return perform(request, *args)


RECOMPUTED = (
    "a derivative rule that a higher derivative runs again for the recomputation of a jax.checkpoint. Give the "
    "custom function the same effect as its rule, for instance by calling the function from the rule."
)


def mask_rules(rules: Sequence[Any]) -> list[Any]:
    """Guards the flat rules of a custom function that is called in a `Masked` body."""
    reason = (
        "a derivative rule under a per-lane condition, and JAX runs that rule for the other lanes too. Call the "
        "custom function outside the cond or while_loop."
    )
    return [compat.around_rule(rule, _run_masked, reason) for rule in rules]


def _run_masked(call: Callable[[], T], reason: str) -> T:
    return NoMutations(reason).run(call)


class _Local(threading.local):
    #: The trace in which the innermost backward pass runs. Any `vmap` above it was part of the forward pass.
    backward_trace: Trace = None


_local = _Local()
_linearized_under: weakref.WeakKeyDictionary[Jaxpr, tuple[context.Layer, ...]] = weakref.WeakKeyDictionary()


def note_linearized(jaxpr: Jaxpr) -> None:
    _linearized_under[jaxpr] = (context.local.context or context.ROOT).layers


def backward_pass(jaxpr: Jaxpr, run: Callable[[], T]) -> T:
    """Runs a backward pass, which must not reach a handler that was not there for the forward pass."""
    layers = (context.local.context or context.ROOT).layers
    original = _linearized_under.get(jaxpr, layers)
    strangers = [layer for layer in layers if layer not in original and not layer.serves_later_rules]
    previous = _local.backward_trace
    try:
        _local.backward_trace = compat.current_trace()
        return _Strangers(strangers).run(run) if strangers else run()
    finally:
        _local.backward_trace = previous


class _Strangers(Handler):
    def __init__(self, layers: list[context.Layer]) -> None:
        self.owners = [layer.owner for layer in layers]

    def answer(self, request: Request, args: Values) -> Values:
        if request.address.owner in self.owners:
            raise refusal(
                f"A backward rule uses {request} after the with_state of its forward pass has returned. Take the "
                "whole gradient inside one with_state."
            )
        return perform(request, *args)
