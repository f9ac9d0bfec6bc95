"""The rule for each primitive whose bodies are jaxprs. Requests in the body of any other are refused."""

import functools
from collections.abc import Callable
from typing import Any

from _jax_effects import compat
from _jax_effects.compat import Params, Values
from _jax_effects.core.guards import unsupported
from _jax_effects.discharge.equations import first_request

from .calls import discharge_call, inline_call
from .cond import discharge_cond
from .linear_solve import discharge_linear_solve
from .scan import discharge_scan
from .while_loop import discharge_while


def bind_with_effects(primitive: Any, args: Values, params: Params) -> Values:
    name = compat.construct_name(primitive, params)
    if name not in RULES:
        raise unsupported(name, first_request(compat.bodies_in(params)))
    return RULES[name](primitive, args, params)


RULES: dict[str, Callable[[Any, Values, Params], Values]] = {
    "jit": functools.partial(discharge_call, bind=compat.bind_jit_with),
    "remat2": functools.partial(discharge_call, bind=compat.bind_checkpoint),
    "scan": discharge_scan,
    "while": discharge_while,
    "cond": discharge_cond,
    "custom_linear_solve": discharge_linear_solve,
    **dict.fromkeys(["eval_jaxpr", "composite", "xla_metadata_call", "compute_on", "fused_call"], inline_call),
}
