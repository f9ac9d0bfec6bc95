"""The rule for `cond` and `switch`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from _jax_effects import compat
from _jax_effects.compat import Jaxpr, Params, Values
from _jax_effects.discharge.hoisting import hoist_branches
from _jax_effects.discharge.rebuilding import as_function, bind_pure, construct_key, discharge_of
from _jax_effects.discharge.rules import Discharge, DischargeContext, Runs
from _jax_effects.exits.skipping import run_if
from _jax_effects.exits.stretches import could_be_noticed_after_throw, with_throws_last
from _jax_effects.exits.throws import throws_in


def discharge_cond(primitive: Any, args: Values, params: Params) -> Values:
    branches = compat.bodies_in(params)
    if any(map(throws_in, branches)):
        return _one_after_another(args[0], branches, args[1:])
    hoist_branches(branches, args[1:])

    def rebuild(discharge: Discharge, args: Values, given: Values, carries: Values) -> Any:
        def branch(index: int) -> Any:
            return discharge.run(as_function(branches[index]), args[1:], given, carries, index)

        return compat.switch(args[0], [functools.partial(branch, index) for index in range(len(branches))], params)

    ctx = DischargeContext(Runs.MAYBE, diverges=compat.varying_axes(jax.typeof(args[0])))
    return bind_pure(
        discharge_of(branches, ctx), args, rebuild, branches[0], construct_key(primitive, params, branches[0])
    )


def _one_after_another(index: Any, branches: Sequence[Jaxpr], operands: Values) -> Values:
    """A branch with a throw in it. Lanes take the branches in order, so the throw has to stop the later ones."""
    results = [None] * len(branches[0].out_avals)
    is_common = compat.checks_vma() and not compat.varying_axes(jax.typeof(index))
    for number, branch in enumerate(branches):
        # Shards that may differ in the branch can stop each other only after it.
        body = with_throws_last(branch, stop_other_shards=is_common or could_be_noticed_after_throw(branch))
        results = run_if(index == number, body, operands, results)
    return results
