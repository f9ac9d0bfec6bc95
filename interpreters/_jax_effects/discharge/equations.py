"""Finds the requests that are staged in a construct's bodies."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from _jax_effects import compat
from _jax_effects.compat import Aval, Jaxpr
from _jax_effects.core.guards import unsupported
from _jax_effects.core.requests import Request, is_request, request_of


class Equation(NamedTuple):
    """A staged request: its operands' types, the user's line, and which of the construct's bodies has it."""

    request: Request
    avals: tuple[Aval, ...]
    source: Any
    body: int


@compat.cached_per_jaxpr
def _staged_requests(jaxpr: Jaxpr) -> list[tuple[Any, tuple[Aval, ...], Any]]:
    found = []
    for eqn in jaxpr.eqns:
        if is_request(eqn):
            found.append((eqn.params, tuple(var.aval for var in eqn.invars), eqn.source_info))
        elif compat.EFFECT in eqn.effects:
            with compat.at_source(eqn.source_info):
                raise unsupported(compat.name_of(eqn), first_request(compat.bodies_in(eqn.params)))
    return found


def first_request(bodies: Sequence[Jaxpr]) -> Request | None:
    """The request to name in a refusal: one that mutates, if there is one."""
    eqns = [eqn for body in bodies for eqn in body.eqns if compat.EFFECT in eqn.effects]
    requests = [
        eqn.params["request"] if is_request(eqn) else first_request(compat.bodies_in(eqn.params)) for eqn in eqns
    ]
    return max(requests, key=lambda request: bool(request and request.mutates), default=None)


def refuse_mutations(construct: str, bodies: Sequence[Jaxpr]) -> None:
    request = first_request(bodies)
    if request and request.mutates:
        raise unsupported(construct, request)


def equations_in(bodies: Sequence[Jaxpr]) -> list[Equation]:
    """The bodies' requests in program order, addressed as seen from the current scope."""
    return [
        Equation(request, avals, source, index)
        for index, body in enumerate(bodies)
        for params, avals, source in _staged_requests(body)
        if (request := request_of(params)) is not None
    ]
