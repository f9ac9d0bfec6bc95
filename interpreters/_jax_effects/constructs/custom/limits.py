"""Places where JAX runs a derivative rule more often than the program means, so that its effects must be refused."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import TypeVar

from _jax_effects.compat import Values
from _jax_effects.core import context
from _jax_effects.core.errors import refusal
from _jax_effects.core.guards import no_mutations, only_in_rule
from _jax_effects.core.lanes import JACOBIAN_AXIS
from _jax_effects.core.markers import marker
from _jax_effects.core.requests import Handler, Request, perform

T = TypeVar("T")


#: Set in bodies that `vmap` runs in all lanes, only to discard the results in some.
MASKED = context.Flag("masked")


@dataclasses.dataclass(frozen=True)
class RuleLimits(context.ContextItem):
    """Marks code whose derivative rules JAX will run more often than the program means."""

    construct: str
    #: Whether forward rules run in the backward pass, any number of times.
    recomputed: bool
    #: Whether rules may run for lanes that have finished, or that took another branch.
    unmasked: bool


class LimitedRule(Handler):
    """The handler around a rule that was defined under `limits`. It sees only the effects that the rule's function
    lacks.
    """

    def __init__(self, limits: RuleLimits, *, forward: bool) -> None:
        self.limits, self.forward = limits, forward

    def answer(self, request: Request, args: Values) -> Values:
        if self.forward and self.limits.recomputed and not request.is_assertion:
            raise only_in_rule(request)
        if self.limits.unmasked and request.mutates:
            message = (
                f"The effect on {request} is in a derivative rule in {self.limits.construct}, and under a vmap that "
                "rule may run for lanes that have finished or skip it. Call the custom function elsewhere, or use "
                "lax.map in place of vmap."
            )
            args = [_no_vmap_p.bind(arg, message=message) for arg in args]
        return perform(request, *args)


def _refuse_vmap(axis: Hashable, message: str) -> None:
    if axis != JACOBIAN_AXIS:
        raise refusal(message)


_no_vmap_p = marker("assert_no_vmap", on_vmap=_refuse_vmap)

RECOMPUTED = (
    "a derivative rule that a higher derivative runs again for the recomputation of a jax.checkpoint. Give the "
    "custom function the same effect as its rule, for instance by calling the function from the rule."
)
_UNDER_MASK = (
    "a derivative rule under a per-lane condition, and JAX runs that rule for the other lanes too. Call the custom "
    "function outside the cond or while_loop."
)


def run_masked_rule(rule: Callable[[], T]) -> T:
    return no_mutations(_UNDER_MASK).run(rule)
