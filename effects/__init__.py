"""State, random keys, logs and your own effects, under JAX's own transformations.

Call `get_state`, `set_state`, `param`, `next_key` or `log` anywhere in a function, also inside `jit`, `scan`, `cond`,
`vmap` or `grad`. Then `with_state` makes it a pure function, with state in and state out:

>>> import effects as fx
>>> count = fx.with_state(lambda: fx.add_state("calls", 1, init=0))
>>> _, state = count(count.init(None))
>>> int(state["calls"])
1

A program means what it would with a Python dict for its state. Where it has no such meaning, it raises `EffectError`.
"""

import sys as _sys

from _jax_effects import compat as _compat
from _jax_effects.core.errors import EffectError
from _jax_effects.patches import installation as _installation

from . import _self_check as _self_check
from . import nn
from ._adapters.equinox import from_equinox
from ._adapters.haiku import from_haiku
from ._adapters.layer import Layer
from ._adapters.linen import from_linen
from ._adapters.nnx import from_nnx
from ._exits import catch, throw
from ._keys import next_key
from ._logs.bounded_log import Log
from ._logs.calls import log, with_logs
from ._names.patterns import match, split
from ._names.scopes import current_scope, scope
from ._operations import handle, operation
from ._state.arguments import lift, value_and_grad
from ._state.calls import add_state, get_state, get_states, max_state, min_state, param, set_state, set_states
from ._state.description import Description
from ._state.stacked import scan, vmap
from ._state.stateful import Stateful, with_state
from ._store.store import Store

__all__ = [
    "Description",
    "EffectError",
    "Layer",
    "Log",
    "Stateful",
    "Store",
    "add_state",
    "catch",
    "current_scope",
    "from_equinox",
    "from_haiku",
    "from_linen",
    "from_nnx",
    "get_state",
    "get_states",
    "handle",
    "lift",
    "log",
    "match",
    "max_state",
    "min_state",
    "next_key",
    "nn",
    "operation",
    "param",
    "scan",
    "scope",
    "set_state",
    "set_states",
    "split",
    "throw",
    "value_and_grad",
    "vmap",
    "with_logs",
    "with_state",
]


def __dir__() -> list[str]:
    return __all__


# Pickles and tracebacks name a class or function by its module, which should not be a private one that may move.
for _name in set(__all__) - {"nn"}:
    globals()[_name].__module__ = __name__
# Release 0.1.0 pickled a Log and a Store under these module names.
_sys.modules["effects.entries"] = _sys.modules["effects.store"] = _sys.modules[__name__]

_compat.hide_from_tracebacks(__file__)
_installation.install()
