"""Handlers that refuse requests from code whose place in the program's order JAX has lost."""

from collections.abc import Callable
from typing import Any, TypeVar

from _jax_effects import compat
from _jax_effects.compat import Trace, Values

from . import requests, traces
from .errors import EffectError, refusal
from .requests import Handler, Request, perform

T = TypeVar("T")


class NoMutations(Handler):
    """Around code in which a change could not be placed in the program's order."""

    sees_nested_traces = True

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def run(self, fun: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        # With no handler at all, the hooks stay off, and any request is refused anyway.
        return fun(*args, **kwargs) if requests.local.handler is None else super().run(fun, *args, **kwargs)

    def answer(self, request: Request, args: Values) -> Values:
        if request.mutates:
            raise refusal(f"The effect on {request} is in {self.reason}")
        return perform(request, *args)


class NoEffects(NoMutations):
    """Around code that cannot be given what it reads, either."""

    def answer(self, request: Request, args: Values) -> Values:
        if request.matters_later:
            raise refusal(f"The effect on {request} is in {self.reason}")
        return ()


class Opaque(Handler):
    """Around code that runs beneath the enclosing transformations, such as the rules of another library's primitive."""

    sees_nested_traces = True

    def __init__(self, primitive: str, trace: Trace) -> None:
        self.primitive, self.levels = primitive, (traces.level(trace), compat.eval_trace)

    def answer(self, request: Request, args: Values) -> Values:
        if not request.matters_later:
            return ()
        # A rule may trace a function to learn its shapes. If it keeps the equations, their lowering refuses.
        if traces.level(compat.current_trace()) in self.levels:
            raise unsupported(self.primitive, request)
        return perform(request, *args)


def unsupported(construct: str, request: Request | None) -> EffectError:
    what = f"{request.primitive.name} of {request}" if request else "An effect"
    return refusal(
        f"{what} is inside the body of '{construct}', where it has no exact meaning. Move it out, and pass values in "
        "and out as usual."
    )


def only_in_rule(request: Request) -> EffectError:
    return refusal(
        f"A derivative rule has an effect on {request} that its custom_jvp or custom_vjp function lacks, and JAX "
        "runs the rule too late to put that effect in order. Give the function and its rule the same effects, for "
        "instance by calling the function from the rule. If they are a solver's, choose an adjoint that "
        "differentiates through its steps, such as RecursiveCheckpointAdjoint."
    )
