"""Names for the types that appear in signatures."""

from collections.abc import Callable, Sequence
from typing import Any

from jax._src import (
    core,
)

# JAX changes these classes between versions, so they are left untyped.
Trace = Any
Jaxpr = Any
Eqn = Any
Aval = Any

untyped_core: Any = core
Function = Callable[..., Any]
#: The operands or results of a primitive or a request.
Values = Sequence[Any]
Params = dict[str, Any]
