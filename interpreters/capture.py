"""Makes `jax.make_jaxpr` close over what it only reads, as it would over values in a Python dict.

Equinox, Lineax, Optimistix and Diffrax turn a function's closure into arguments that way, and then hide its jaxpr
in primitives and custom rules of their own. As constants, the slots travel with the arguments, derivatives included.
"""

import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import jax

from . import compat, context, requests, traces
from .channels import Afterwards, channel_for, refuse_mutations, sites_of
from .compat import Jaxpr, Trace
from .errors import refusal
from .hoisting import hoist
from .requests import Address, Handler, Request, Values, perform

Function = Callable[..., Any]


def _open_layers() -> list[context.Layer]:
    return [layer for layer in context.current().layers if layer.owner and not layer.serves_later_rules]


class _Snapshot:
    """The moment at which some addresses were read. It learns of any later change to them."""

    def __init__(self, addresses: set[Address]) -> None:
        self.addresses = addresses
        self.level = weakref.ref(traces.level(compat.current_trace()))
        self.layers = _open_layers()
        self.changed: Address | None = None

    def __call__(self, mutation: Request) -> bool:
        if mutation.address in self.addresses:
            self.changed = mutation.address
        return self.changed is not None or self.level() is None


@dataclasses.dataclass(frozen=True)
class Unchanged(Request, name="assert_unchanged"):
    """Opens a captured jaxpr. It travels back to where the capture was made, after any loop that may write."""

    snapshot: _Snapshot

    matters_later = False

    def staged(self, trace: Trace, args: Values) -> Values:
        level = self.snapshot.level()
        if level is trace:
            return self.check()
        # If the capturing trace is over, its jaxpr reads afresh on every call.
        return super().staged(trace, args) if level and traces.encloses(level, trace) else ()

    def unanswered(self) -> Values:
        return self.check() if self.snapshot.level() is compat.current_trace() else ()

    def check(self) -> Values:
        layers = _open_layers()
        if layers and (self.snapshot.changed or layers != self.snapshot.layers):
            raise refusal(
                f"A function that jax.make_jaxpr has closed over the value of {self.snapshot.changed or self} is used "
                "after that slot has changed, or under another with_state. Trace it again, or pass the value as an "
                "argument."
            )
        return ()


channel_for.register(Unchanged, Afterwards.of)


class _Captured(Handler):
    def __init__(self, answers: dict[Address, Values]) -> None:
        self.answers = answers

    def answer(self, request: Request, args: Values) -> Values:
        if request.address not in self.answers or not (request.remembered or request.hoisted):
            return perform(request, *args)
        return () if request.hoisted else self.answers[request.address]


def close_over_reads(jaxpr: Jaxpr, *, guard: bool = True) -> Jaxpr:
    sites = sites_of([jaxpr])
    changing = {site.request.address for site in sites if site.request.mutates}
    reads = {site.request.address: site for site in sites if site.request.remembered}
    answers = {}
    for address in (address for address in reads if address not in changing):
        with compat.at_source(reads[address].source):
            answers[address] = perform(reads[address].request)
    if not answers:
        return jaxpr
    snapshot = _Snapshot(set(answers))
    requests.local.listeners.add(snapshot)

    def body(*args: jax.Array) -> Values:
        if guard:
            check = Unchanged(dataclasses.replace(next(iter(answers)), path=None, stacks=()), snapshot)
            compat.stage(compat.current_trace(), check.primitive, (), (), {"request": check, "relative": None}, False)
        return _Captured(answers).run(compat.evaluate, jaxpr, *args)

    return compat.trace_flat(body, jaxpr.in_avals)


def _capturing(fun: Function) -> Function:
    """For a function of `custom_root`, which JAX runs as often as it likes. Its last argument is the data."""
    site = compat.current_trace()

    @traces.wraps(fun)
    def closed(*args: Any) -> Any:
        jaxpr, out_tree = traces.trace_call(functools.partial(fun, *args[:-1]), args[-1:])
        refuse_mutations("custom_root", [jaxpr])
        with compat.under_trace(site):
            hoist(jaxpr, [None] * len(jaxpr.in_avals))
            jaxpr = close_over_reads(jaxpr, guard=False)
        return jax.tree.unflatten(out_tree, compat.evaluate(jaxpr, *jax.tree.leaves(args[-1])))

    return closed


# The wrappers that hooks.py installs. Each takes the function that it replaces.


def make_jaxpr(original: Function) -> Function:
    def capturing(*args: Any, **kwargs: Any) -> Function:
        trace = original(*args, **kwargs)

        @functools.wraps(trace)
        def traced(*args: Any, **kwargs: Any) -> Any:
            result = trace(*args, **kwargs)
            jaxpr, *shapes = result if isinstance(result, tuple) else (result,)
            if requests.local.handler is None or compat.EFFECT not in jaxpr.effects:
                return result
            jaxpr = close_over_reads(jaxpr)
            return (jaxpr, *shapes) if shapes else jaxpr

        return traced

    return capturing


def custom_root(original: Function) -> Function:
    def capturing(f: Any, initial_guess: Any, solve: Any, tangent_solve: Any, *args: Any, **kwargs: Any) -> Any:
        if requests.local.handler is not None:
            f, solve, tangent_solve = (_capturing(fun) for fun in (f, solve, tangent_solve))
        return original(f, initial_guess, solve, tangent_solve, *args, **kwargs)

    return capturing


def _may_use_context() -> bool:
    return requests.local.handler is not None or any(layer.replaces_calls for layer in context.layers())


def _uses_context(converted: Any) -> bool:
    """Whether Python that has been closure-converted could mean something else when it is run later."""
    return any(layer.replaces_calls for layer in context.layers()) or compat.EFFECT in converted.jaxpr.effects


def equinox_closure_convert(original: Function) -> Function:
    """Equinox does not trace a function without a closure. Lineax would give its slots a gradient of zero."""

    def convert(fn: Any, *args: Any, **kwargs: Any) -> Any:
        if _may_use_context() and inspect.isfunction(fn) and fn.__closure__ is None:
            converted = original(lambda *args, **kwargs: fn(*args, **kwargs), *args, **kwargs)
            if _uses_context(converted):
                return converted
        return original(fn, *args, **kwargs)

    return convert


def lineax_operator(original: Function) -> Function:
    """`closure_convert=False` says that a function has no closure. Its slots must become arguments all the same."""

    def __init__(*args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        if _may_use_context() and not call.arguments.get("closure_convert", True):
            original(**call.arguments | {"closure_convert": True})
            converted = call.arguments["self"].fn
            if hasattr(converted, "jaxpr") and _uses_context(converted):
                return
        original(*args, **kwargs)

    return __init__
