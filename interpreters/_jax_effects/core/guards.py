"""Guards: handlers that refuse requests from code that JAX runs out of the program's order."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from _jax_effects import compat
from _jax_effects.compat import Trace, Values

from . import traces
from .errors import EffectError, refusal
from .requests import Handler, Request, current_handler, perform

T = TypeVar("T")


class Guard(Handler):
    """Refuses the requests for which `refuses` is true, with `error(request)`, and passes on the others."""

    sees_nested_traces = True

    def __init__(self, refuses: Callable[[Request], Any], error: Callable[[Request], BaseException]) -> None:
        self.refuses, self.error = refuses, error

    def run(self, fun: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        # With no handler around it, every request is refused anyway. A guard would only turn the patches on.
        return fun(*args, **kwargs) if current_handler.value is None else super().run(fun, *args, **kwargs)

    def answer(self, request: Request, args: Values) -> Values:
        if not self.refuses(request):
            return perform(request, *args)
        if request.is_assertion:
            return ()  # it was made when the code was first traced
        raise self.error(request)


def no_mutations(where: str) -> Guard:
    """For code in which a change would have no place in the program's order. `where` ends the error message."""
    return Guard(lambda request: request.mutates, functools.partial(_effect_in, where))


def no_effects(where: str) -> Guard:
    """For code that cannot be given what it reads, either."""
    return Guard(lambda _: True, functools.partial(_effect_in, where))


def beneath_transformations(construct: str, trace: Trace) -> Guard:
    """For code that the transformations around it do not see, such as the rules of another library's primitive."""
    levels = traces.level(trace), compat.eval_trace
    # It may trace a function just to learn its shapes. If it keeps the equations, their lowering is refused.
    return Guard(
        lambda request: request.is_assertion or traces.current_level() in levels,
        functools.partial(unsupported, construct),
    )


def _effect_in(where: str, request: Request) -> EffectError:
    return refusal(f"The effect on {request} is in {where}")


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
