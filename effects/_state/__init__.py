"""State: named slots that are read, written and added to.

A public call (`calls`) finds its slot from the name and the context (`locating`, `slots`) and makes a request
(`slot_requests`). The request leaves each construct around it by the discharge rule in `slot_rule`, and each `fx.vmap`
or `fx.scan` through `stacked`. It ends at the `handler` of the enclosing `with_state` (`stateful`), which holds the
values.

`.init` traces the same program with a table of slots that grows (`declarations`), and then evaluates only the initial
values (`initialization`).
"""

from . import rows_rule as rows_rule  # importing it registers the rules
