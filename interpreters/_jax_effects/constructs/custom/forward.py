"""Handlers for custom functions and their forward rules, which JAX runs under other traces, often later."""

import dataclasses
from typing import Any, TypeVar

from _jax_effects import compat
from _jax_effects.compat import Trace, Values
from _jax_effects.core import partial_eval, traces
from _jax_effects.core.requests import Address, Handler, Request, known, perform
from _jax_effects.discharge.unknown_tangents import forbid_derivative

T = TypeVar("T")


def without_scope(request: Request) -> Request:
    """The request, tied to its address whichever scope its equation is later evaluated in."""
    return request.at(dataclasses.replace(request.address, path=None))


class LateRule(Handler):
    """The handler around a rule that JAX traces after the call of its function has returned."""

    def answer(self, request: Request, args: Values) -> Values:
        request.check_in_custom_function()
        return perform(without_scope(request), *args) if not request.is_assertion else ()


class AtCallSite(Handler):
    """The handler around a function or rule that JAX runs during the call.

    JAX runs it beneath the differentiation that asked for the rule, so its requests are moved back to the call. That
    differentiation cannot see into the function. So its tangents are taken off what is read, and what is written gets a
    derivative that is refused.
    """

    def __init__(self, call_site: Trace, arguments: Values) -> None:
        self.call_site, self.sources = call_site, list(arguments)
        #: What was read with a tangent that the function cannot pass on.
        self.perturbed: dict[Address, list[Any]] = {}

    def answer(self, request: Request, args: Values) -> Values:
        request.check_in_custom_function()
        visible = {compat.identity(trace) for trace in traces.differentiating(self.trace)}
        hidden = {compat.identity(trace) for trace in traces.differentiating(self.call_site)} - visible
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
        return known(request, value) if partial_eval.runs_program(compat.trace_of(value)) else value
    if isinstance(value, compat.DIFFERENTIATING_TRACERS) and compat.identity(compat.trace_of(value)) in tags:
        return _lower(request, compat.unwrap(value), tags)
    if isinstance(value, compat.BatchTracer):
        inner, axis = compat.split_lanes(compat.trace_of(value), value)
        if (lowered := _lower(request, inner, tags)) is not inner:
            return compat.BatchTracer(compat.trace_of(value), lowered, axis)
    return value
