"""The rules for constructs that run one body once: `jit`, `checkpoint`, and calls that only annotate."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax

from _jax_effects import compat
from _jax_effects.compat import Jaxpr, Params, Values
from _jax_effects.core import traces
from _jax_effects.core.guards import Guard
from _jax_effects.discharge.hoisting import hoisted_in
from _jax_effects.discharge.rebuilding import (
    ONCE,
    as_function,
    bind_differentiated,
    bind_pure,
    construct_key,
    discharge_of,
)
from _jax_effects.discharge.rules import Discharge
from _jax_effects.exits.stretches import shards_left_by, with_throws_last


def discharge_call(
    primitive: Any, args: Values, params: Params, bind: Callable[[Jaxpr, Values, Params], Values]
) -> Values:
    """`bind` binds the construct with the pure body, which has further inputs and outputs after its own."""
    (body,) = compat.bodies_in(params)
    # Stopping other shards takes a collective. Inlined, that is left to a construct that knows if all shards get there.
    if hoisted_in(body) or (primitive is compat.jit_p and shards_left_by(body)):
        return compat.replay(body, *args)
    key, body = construct_key(primitive, params, body), with_throws_last(body)

    def rebuild(discharge: Discharge, *inputs: Values) -> Any:
        pure, out_tree = traces.trace_call(functools.partial(discharge.run, as_function(body)), inputs)
        return jax.tree.unflatten(out_tree, bind(pure, jax.tree.leaves(inputs), params))

    return bind_pure(discharge_of([body], ONCE), args, rebuild, body, key)


def inline_call(primitive: Any, args: Values, params: Params) -> Values:
    """A call that only annotates its body for the compiler."""
    (body,) = compat.bodies_in(params)
    return compat.evaluate(body, *args)


class _RuleHasEffects(BaseException):
    """Stops the differentiation of a `checkpoint` before the first request of a derivative rule in it is made."""


def inline_if_rules_have_effects(bind: Callable[[], Values], args: Values, params: Params) -> Values:
    """Differentiates a pure `checkpoint` under `jax_remat3`, which runs derivative rules in the backward pass.

    If one has an effect that its function lacks, the body is inlined, so that the effect happens once and in order.
    Only the saving of memory is lost.
    """
    # In forward mode JAX inlines it too, but it would give every slot a tangent, for which some are refused.
    if not isinstance(compat.current_trace(), compat.JVPTrace):
        with contextlib.suppress(_RuleHasEffects):
            return Guard(lambda _: True, lambda _: _RuleHasEffects()).run(bind)
    return bind_differentiated(functools.partial(inline_call, None, args, params), args)
