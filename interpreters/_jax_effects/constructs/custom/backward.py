"""What a backward rule may do, and what it sees of its forward pass."""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import jax
from jax.custom_derivatives import SymbolicZero

from _jax_effects import compat
from _jax_effects.compat import Jaxpr, Trace, Values
from _jax_effects.core import context, traces
from _jax_effects.core.errors import EffectError, refusal
from _jax_effects.core.guards import Guard
from _jax_effects.core.lanes import JACOBIAN_AXIS, VmapLanes
from _jax_effects.core.requests import Address, Handler, Request, perform
from _jax_effects.core.thread_value import ThreadValue

from .forward import without_scope

T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class ForwardReads:
    """What a forward pass read and changed. It travels to the backward rule among the residuals."""

    answers: list[Values]
    read: tuple[Request, ...] = dataclasses.field(metadata={"static": True})
    changed: frozenset[Address] = dataclasses.field(metadata={"static": True})


class Recorder(Handler):
    """The handler around a forward rule. It notes what is read and changed."""

    def __init__(self) -> None:
        self.answers: dict[Request, Values] = {}
        self.changed: set[Address] = set()

    def answer(self, request: Request, args: Values) -> Values:
        results = perform(request, *args)
        if request.mutates:
            self.changed.add(request.address)
        elif request.is_read:
            self.answers.setdefault(request, list(results))
        return results

    def seen(self) -> ForwardReads:
        kept = {request: values for request, values in self.answers.items() if request.address not in self.changed}
        return ForwardReads(list(kept.values()), tuple(kept), frozenset(self.changed))


class Backward(Handler):
    """The handler around a backward rule. It answers reads from the forward pass, and refuses what has no meaning."""

    def __init__(self, seen: ForwardReads, cotangents: Any) -> None:
        self.answers = {request.address: values for request, values in zip(seen.read, seen.answers, strict=True)}
        self.changed = set(seen.changed)
        self.cotangents = [leaf for leaf in jax.tree.leaves(cotangents) if not isinstance(leaf, SymbolicZero)]

    def answer(self, request: Request, args: Values) -> Values:
        address = request.address
        request.check_in_custom_function()
        if request.is_assertion:
            return ()
        is_users_read = request.is_read and not getattr(request, "is_implicit", False)
        if is_users_read and address in self.changed:
            raise refusal(
                f"A backward rule reads {request}, which its own custom_vjp function has changed, so the value "
                "that the forward pass saw is gone. Pass that value (a random key, say) as a residual."
            )
        if is_users_read and address in self.answers:
            return self.answers[address]
        request.check_backward(touched=address in self.changed or address in self.answers)
        if address.stacks and any(True for _ in self._summed_axes()):
            raise _summed(request)
        if request.mutates:
            if not all(map(request.must_be_common, self._summed_axes())):
                raise _summed(request)
            if address in self.answers:
                self.changed.add(address)
        return perform(without_scope(request), *args)

    def _summed_axes(self) -> Iterable[Hashable]:
        """The lanes around the rule that all get the same cotangent, because JAX has already summed it over them."""
        if not self.cotangents:
            return
        tracers = [tracer for leaf in self.cotangents for tracer in traces.peel(leaf)]
        for trace in itertools.takewhile(lambda trace: trace is not _backward_trace.value, traces.chain(self.trace)):
            if isinstance(trace, compat.BatchTrace) and not any(map((lanes := VmapLanes(trace)).varies, tracers)):
                yield from {lanes.name} - {JACOBIAN_AXIS}
        if compat.checks_vma():
            varying = [compat.varying_axes(jax.typeof(leaf)) for leaf in self.cotangents]
            yield from set(jax.sharding.get_abstract_mesh().manual_axes).difference(*varying)


def _summed(request: Request) -> EffectError:
    return refusal(
        f"A backward rule has an effect on {request} in each lane of a vmap or shard_map, but the result of its "
        "function is the same in all lanes, so JAX hands it their summed cotangent. Call the function outside the "
        "lanes, or count once with add_state(..., shared=True)."
    )


#: A late-bound effect registers here. Each entry makes a context item under which its requests are staged, so that they
#: can find their handler when the rule runs.
placeholder_items: list[Callable[[], context.ContextItem]] = []


def traced_before_it_runs(rule: Callable[..., T]) -> Callable[..., T]:
    """For the rule of a `custom_gradient`, which JAX traces in the forward pass and replays in the backward one."""

    @traces.wraps(rule)
    def trace(*args: Any) -> T:
        current = context.current()
        items = [make() for make in placeholder_items]
        missing = [item for item in items if type(item) not in map(type, current.items)]
        # Any handler turns on the patches, which discharge the constructs in the rule.
        return current.within(*missing).run(Handler().run, rule, *args)

    return trace


#: The trace in which the innermost backward pass runs. Any `vmap` above it was part of the forward pass.
_backward_trace: ThreadValue[Trace] = ThreadValue(None)
_linearized_under: weakref.WeakKeyDictionary[Jaxpr, tuple[context.ContextItem, ...]] = weakref.WeakKeyDictionary()


def note_linearized(jaxpr: Jaxpr) -> None:
    """Remembers the context of a forward pass, for `backward_pass`."""
    _linearized_under[jaxpr] = context.items()


def backward_pass(jaxpr: Jaxpr, run: Callable[[], T]) -> T:
    """Runs a backward pass, which must not reach a handler that was not there for the forward pass."""
    items = context.items()
    original = _linearized_under.get(jaxpr, items)
    strangers = [item.owner for item in items if item not in original and not item.is_late_bound]
    if strangers:
        run = functools.partial(Guard(lambda request: request.address.owner in strangers, _outlived).run, run)
    return _backward_trace.run(compat.current_trace(), run)


def _outlived(request: Request) -> EffectError:
    return refusal(
        f"A backward rule uses {request} after the with_state of its forward pass has returned. Take the whole "
        "gradient inside one with_state."
    )
