"""State, random keys, logs and your own effects, under JAX's own transformations.

>>> import effects as fx
>>> count = fx.with_state(lambda: fx.add_state("calls", 1, init=0))
>>> _, state = count(count.init(None))
>>> int(state["calls"])
1
"""

from interpreters.errors import EffectError

from . import nn
from .describe import Description
from .entries import Log
from .gradients import value_and_grad
from .installation import install as _install
from .keys import next_key
from .logs import log, with_logs
from .operations import handle, operation
from .patterns import match, split
from .scopes import current_scope, scope
from .stacked import scan, vmap
from .state import add_state, get_state, get_states, param, set_state, set_states
from .stateful import Stateful, with_state
from .store import Store

__all__ = [
    "Description",
    "EffectError",
    "Log",
    "Stateful",
    "Store",
    "add_state",
    "current_scope",
    "get_state",
    "get_states",
    "handle",
    "log",
    "match",
    "next_key",
    "nn",
    "operation",
    "param",
    "scan",
    "scope",
    "set_state",
    "set_states",
    "split",
    "value_and_grad",
    "vmap",
    "with_logs",
    "with_state",
]

_install()
