"""State: named slots that are read, written and updated.

A public call (`calls`) finds its slot from the name and the context (`locating`, `slots`, `state_types`) and makes a
request (`slot_requests`, `updates`). An update at an index travels as `rows`. The request leaves each construct around
it by a discharge rule (`slot_rule`, `rows_rule`), and each `fx.vmap` or `fx.scan` (`stacked`) through `unstacking`. It
ends at the `handler` of the enclosing `with_state` (`stateful`), which holds each value in a `cell`.

`.init` traces the same program (`init_trace`) with a table of slots that grows (`growing`, `declarations`) and may
start from `saved` ones, and then evaluates only the initial values (`initialization`). `arguments` runs a function with
other values in some slots. `compiled` is `g.jit`, which passes only the slots that a trace has `touched`.
"""

from . import rows_rule as rows_rule  # importing it registers the rules
