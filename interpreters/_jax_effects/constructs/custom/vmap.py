"""The rule for `custom_vmap`."""

import functools
from typing import Any

import jax

from _jax_effects.compat import Function, Values
from _jax_effects.core import traces
from _jax_effects.core.errors import refusal
from _jax_effects.core.guards import no_mutations
from _jax_effects.discharge.equations import refuse_mutations
from _jax_effects.discharge.hoisting import hoist
from _jax_effects.discharge.rebuilding import as_function, discharge_of
from _jax_effects.discharge.rules import DischargeContext, Runs

from .call import CustomCall, clone, like, positional


def call_custom_vmap(jax_call: Function, custom: Any, args: Values, kwargs: dict[str, Any]) -> Any:
    """The rule runs once for all lanes. So the function may only read, and the rule may read only what the function
    does.
    """
    resolved = positional(custom, args, kwargs)
    if resolved is None or not custom.vmap_rule:
        return jax_call(custom, *args, **kwargs)
    args = resolved
    call, wrapped = CustomCall((), args), clone(custom)
    guard = "the rule of a custom_vmap function, which runs once for all lanes. Move it outside the function."

    def rule(*args: Any) -> Any:
        return call.run(no_mutations(guard).run, custom.vmap_rule, *args)

    wrapped.vmap_rule = like(custom.vmap_rule, rule)
    if not call.context.handles_requests:
        return jax_call(wrapped, *args)
    body, out_tree = traces.trace_call(custom.fun, args)
    refuse_mutations("custom_vmap", [body])
    hoist(body, jax.tree.leaves(args))
    discharge = discharge_of([body], DischargeContext(Runs.OR_RULE))
    given, carries = discharge.enter()

    def pure(given: Values, args: Values) -> Any:
        outs = discharge.run(as_function(body), jax.tree.leaves(args), given, carries)[0]
        return jax.tree.unflatten(out_tree, outs)

    def pure_rule(size: Any, batched: Any, given: Values, args: Values) -> Any:
        for discharge_rule, flags in zip(discharge.rules.values(), batched[0], strict=True):
            if any(jax.tree.leaves(flags)):
                raise refusal(
                    f"A custom_vmap function reads {discharge_rule.request}, which differs between lanes, and its rule "
                    "cannot know that. Read the slot outside the function and pass it in."
                )
        inner = functools.partial(no_mutations(guard).run, custom.vmap_rule)
        return call.run(discharge.run, inner, (size, list(batched[1]), *args), given, carries)[0]

    if not discharge.rules:
        wrapped.fun = like(custom.fun, lambda *args: pure([], args))
        return jax_call(wrapped, *args)
    wrapped.fun, wrapped.vmap_rule = pure, pure_rule
    return jax_call(wrapped, given, tuple(args))
