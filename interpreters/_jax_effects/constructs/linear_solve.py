"""The rule for `custom_linear_solve`, on which `cg` and `gmres` run."""

from typing import Any

import jax

from _jax_effects import compat
from _jax_effects.compat import Jaxpr, Params, Values
from _jax_effects.core import traces
from _jax_effects.discharge.equations import refuse_mutations
from _jax_effects.discharge.hoisting import hoist
from _jax_effects.discharge.rebuilding import ONCE, as_function, bind_pure, construct_key, discharge_of
from _jax_effects.discharge.rules import Discharge


def discharge_linear_solve(primitive: Any, args: Values, params: Params) -> Values:
    """JAX decides how often each of the four functions runs, so they may only read."""
    bodies = compat.bodies_in(params)
    refuse_mutations(primitive.name, bodies)
    functions, rhs = compat.linear_solve_parts(params, args)
    for body, consts in functions:
        if body is not None:
            hoist(body, consts + [None] * len(rhs))

    def rebuild(discharge: Discharge, args: Values, given: Values, carries: Values) -> Any:
        functions, rhs = compat.linear_solve_parts(params, args)

        def with_reads(body: Jaxpr, consts: list[Any]) -> tuple[Jaxpr, list[Any]]:
            def pure(given: Values, *inputs: Any) -> Values:
                return discharge.run(as_function(body), inputs, given, carries)[0]

            return traces.trace_call(pure, [given, *consts, *rhs])[0], jax.tree.leaves(given) + consts

        functions = [(None, []) if body is None else with_reads(body, consts) for body, consts in functions]
        nothing_written = discharge.run(list, (), given, carries)[1:]
        return compat.bind_linear_solve(primitive, params, functions, rhs), *nothing_written

    return bind_pure(discharge_of(bodies, ONCE), args, rebuild, bodies[0], construct_key(primitive, params, bodies[0]))
