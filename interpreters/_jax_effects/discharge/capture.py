"""Turns the reads in a jaxpr into constants, as if the function had closed over values from a Python dict.

Equinox, Lineax, Optimistix and Diffrax trace a function to turn its closure into arguments, and then hide the jaxpr in
primitives and custom rules of their own. As constants, the slots travel with the arguments, derivatives included.
"""

import dataclasses
import weakref

import jax

from _jax_effects import compat
from _jax_effects.compat import Jaxpr, Trace, Values
from _jax_effects.core import context, traces
from _jax_effects.core.errors import refusal
from _jax_effects.core.requests import Address, Handler, Request, listeners, perform

from .equations import equations_in
from .rules import AssertionRule, discharge_rules


def _open_handlers() -> list[context.ContextItem]:
    return [item for item in context.current().items if item.owner and not item.is_late_bound]


class _Snapshot:
    """Records that some addresses were read, and listens for any later change to them."""

    def __init__(self, addresses: set[Address]) -> None:
        self.addresses = addresses
        self.level = weakref.ref(traces.current_level())
        self.items = _open_handlers()
        self.changed: Address | None = None

    def __call__(self, mutation: Request) -> bool:
        if mutation.address in self.addresses:
            self.changed = mutation.address
        return self.changed is not None or self.level() is None


@dataclasses.dataclass(frozen=True)
class Unchanged(Request, name="assert_unchanged"):
    """First equation of a jaxpr whose reads became constants. Raises if those slots have since been written.

    It is checked in the trace where the reads were made. By then, any loop around the jaxpr's use has made its writes.
    """

    snapshot: _Snapshot

    is_assertion = True

    def staged(self, trace: Trace, args: Values) -> Values:
        level = self.snapshot.level()
        if level is trace:
            return self.check()
        # If the trace that made the reads has ended, they are part of its jaxpr, and are made afresh at each call.
        return super().staged(trace, args) if level and traces.encloses(level, trace) else ()

    def unanswered(self) -> Values:
        return self.check() if self.snapshot.level() is compat.current_trace() else ()

    def check(self) -> Values:
        items = _open_handlers()
        if items and (self.snapshot.changed or items != self.snapshot.items):
            raise refusal(
                f"A function that jax.make_jaxpr or closure_convert has closed over the value of "
                f"{self.snapshot.changed or self} is used after that slot has changed, or under another with_state. "
                "Trace it again, or pass the value as an argument."
            )
        return ()


discharge_rules.register(Unchanged, AssertionRule)


class SubstituteReads(Handler):
    """Answers the reads of some addresses with given values."""

    def __init__(self, values: dict[Address, Values]) -> None:
        self.values = values

    def answer(self, request: Request, args: Values) -> Values:
        if request.address not in self.values or not (request.is_read or request.hoisted):
            return perform(request, *args)
        return () if request.hoisted else self.values[request.address]


def close_over_reads(jaxpr: Jaxpr, *, guard: bool = True) -> Jaxpr:
    """`jaxpr` with constants for the addresses that it only reads. With `guard`, it refuses to run once they change."""
    equations = equations_in([jaxpr])
    changing = {equation.request.address for equation in equations if equation.request.mutates}
    reads = {equation.request.address: equation for equation in equations if equation.request.is_read}
    answers = {}
    for address in (address for address in reads if address not in changing):
        with compat.at_source(reads[address].source):
            answers[address] = perform(reads[address].request)
    if not answers:
        return jaxpr
    snapshot = _Snapshot(set(answers))
    listeners.all.add(snapshot)

    def body(*args: jax.Array) -> Values:
        if guard:
            check = Unchanged(dataclasses.replace(next(iter(answers)), path=None, stacks=()), snapshot)
            compat.stage(compat.current_trace(), check.primitive, (), (), {"request": check, "relative": None}, False)
        return SubstituteReads(answers).run(compat.evaluate, jaxpr, *args)

    return compat.trace_flat(body, jaxpr.in_avals)
