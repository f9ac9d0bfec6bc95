"""x"""

import functools
from typing import Any

import jax

from _jax_effects import compat
from _jax_effects.compat import Params, Values
from _jax_effects.discharge.hoisting import hoist_branches
from _jax_effects.discharge.rebuilding import cross, discharge, identify, runner
from _jax_effects.discharge.rules import Crossing, Passage, Runs


def discharge_cond(primitive: Any, args: Values, params: Params) -> Values:
    branches = params["branches"]
    hoist_branches(branches, args[1:])

    def rebuild(crossing: Crossing, args: Values, given: Values, carries: Values) -> Any:
        def branch(index: int) -> Any:
            return crossing.run(runner(branches[index]), args[1:], given, carries, index)

        return compat.switch(args[0], [functools.partial(branch, index) for index in range(len(branches))], params)

    passage = Passage(Runs.MAYBE, diverges=compat.varying_axes(jax.typeof(args[0])))
    return discharge(cross(branches, passage), args, rebuild, branches[0], identify(primitive, params, branches[0]))
