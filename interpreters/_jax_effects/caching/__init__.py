"""Which of JAX's cached traces may be reused, and when they must be dropped.

The context is in every cache key, which is safe but wasteful. `sharing` takes it out for functions that cannot see it.
`clauses` lets handlers share a key until a clause runs, and `operations_used` takes the handlers out for functions that
call none of their operations. `stand_ins` frees the traces that a dead handler leaves behind. `staleness` drops those
that have an old value of a `Store` in them. `patches/compilation.py` calls them all.
"""
