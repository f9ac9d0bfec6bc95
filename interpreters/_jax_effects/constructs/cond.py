"""The rule for `cond` and `switch`."""

import functools
from typing import Any

import jax

from _jax_effects import compat
from _jax_effects.compat import Params, Values
from _jax_effects.discharge.hoisting import hoist_branches
from _jax_effects.discharge.rebuilding import as_function, bind_pure, construct_key, discharge_of
from _jax_effects.discharge.rules import Discharge, DischargeContext, Runs


def discharge_cond(primitive: Any, args: Values, params: Params) -> Values:
    branches = compat.bodies_in(params)
    hoist_branches(branches, args[1:])

    def rebuild(discharge: Discharge, args: Values, given: Values, carries: Values) -> Any:
        def branch(index: int) -> Any:
            return discharge.run(as_function(branches[index]), args[1:], given, carries, index)

        return compat.switch(args[0], [functools.partial(branch, index) for index in range(len(branches))], params)

    ctx = DischargeContext(Runs.MAYBE, diverges=compat.varying_axes(jax.typeof(args[0])))
    return bind_pure(
        discharge_of(branches, ctx), args, rebuild, branches[0], construct_key(primitive, params, branches[0])
    )
