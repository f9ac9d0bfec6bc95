"""Logs: values that leave loops, branches and backward passes without being returned.

`log` (`calls`) makes a `Record` request (`log_requests`) whose operands are a block of `entries`. Blocks are joined as
they leave lanes and constructs (`log_rule`), always in program order (`joining`). Where their number depends on data,
they fill `buffers`, which nested loops reuse (`scratch`). The `collector` of the enclosing `with_logs` joins the last
ones into its result.
"""

from . import log_rule as log_rule  # importing it registers the rule
