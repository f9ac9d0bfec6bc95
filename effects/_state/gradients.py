"""Gradients with respect to slots."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from _jax_effects import compat
from _jax_effects.compat import Values
from _jax_effects.core import traces
from _jax_effects.core.errors import refusal
from _jax_effects.core.requests import Address, Request, perform
from _jax_effects.discharge.capture import SubstituteReads
from effects._names.patterns import Pattern, check_pattern

from .calls import matching_places
from .slot_requests import Get, Set
from .updates import Update

R = TypeVar("R")

P = ParamSpec("P")


class _Differentiated(SubstituteReads):
    """Answers reads with the values that carry tangents, until the function itself changes the slot.

    Writing those values to the slots would be simpler, but would turn each parameter into a carry of every loop.
    """

    def answer(self, request: Request, args: Values) -> Values:
        if self.handles(request):
            values = self.values.pop(request.address)
            if isinstance(request, Update):
                perform(Set(request.address, request.type), *values)
        return super().answer(request, args)

    def handles(self, request: Request) -> bool:
        return request.mutates and request.address in self.values


def value_and_grad(
    f: Callable[P, R], wrt: Pattern = "params/*", has_aux: bool = False
) -> Callable[P, tuple[R, dict[str, Any]]]:
    """Like `jax.value_and_grad`, but with respect to slots. For use inside `with_state`.

    Args:
        f: A function that gives a scalar. Its other effects happen once.
        wrt: A pattern for the full names of the slots to differentiate.
        has_aux: Whether `f` gives a pair of the scalar and other values.

    Returns:
        A function with the arguments of `f`, which gives `(value, gradients)`. The gradients are a dict like
        `get_states(wrt)`.

    Raises:
        EffectError: If no slot matches, or a matching one is not floating-point.

    Example:
        >>> import effects as fx
        >>> step = fx.with_state(fx.value_and_grad(lambda: fx.get_state("params/w") ** 2))
        >>> (value, gradients), _ = step({"params/w": 3.0})
        >>> float(value), float(gradients["params/w"])
        (9.0, 6.0)
    """
    check_pattern(wrt)

    @traces.wraps(f)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        places = matching_places(wrt, "value_and_grad")
        if not places:
            raise refusal(f"No slot matches {wrt!r}, so there is nothing to differentiate. Check wrt=.")
        slots = {}
        for name, place in places.items():
            kind = place.type()
            if not all(compat.is_inexact(aval) for aval in kind.avals):
                raise refusal(f"'{name}' has type {kind}, which has no gradient. Leave it out of wrt=.")
            slots[name] = jax.tree.unflatten(kind.tree, perform(Get(place.address, kind)))

        def loss(slots: dict[str, Any]) -> Any:
            values: dict[Address, Values] = {places[name].address: jax.tree.leaves(slots[name]) for name in slots}
            return _Differentiated(values).run(f, *args, **kwargs)

        return jax.value_and_grad(loss, has_aux=has_aux)(slots)

    return differentiated
