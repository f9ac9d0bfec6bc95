"""x"""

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
    jaxprs, lengths = params["jaxprs"], params["const_lengths"]
    refuse_mutations(primitive.name, compat.bodies_in(params))
    starts = [sum(lengths[:index]) for index in range(len(lengths) + 1)]
    for body, begin, end in zip(jaxprs, starts, starts[1:], strict=False):
        if body is not None:
            hoist(body, [*args[begin:end]] + [None] * (len(args) - starts[-1]))

    def rebuild(discharge: Discharge, args: Values, given: Values, carries: Values) -> Any:
        reads, bodies, operands = jax.tree.leaves(given), [], []
        for body, begin, end in zip(jaxprs, starts, starts[1:], strict=False):

            def pure(given: Values, *inputs: Any, body: Jaxpr = body) -> Values:
                return discharge.run(as_function(body), inputs, given, carries)[0]

            bodies.append(body and traces.trace_call(pure, [given, *args[begin:end], *args[starts[-1] :]])[0])
            operands.append([*reads, *args[begin:end]] if body else [])
        changes = {"jaxprs": type(jaxprs)(*bodies), "const_lengths": type(lengths)(*map(len, operands))}
        consts = [value for group in operands for value in group]
        nothing_written = discharge.run(list, (), given, carries)[1:]
        return primitive.bind(*consts, *args[starts[-1] :], **params | changes), *nothing_written

    discharge = discharge_of(compat.bodies_in(params), ONCE)
    return bind_pure(discharge, args, rebuild, jaxprs[0], construct_key(primitive, params, jaxprs[0]))
