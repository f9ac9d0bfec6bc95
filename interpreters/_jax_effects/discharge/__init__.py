"""How effects get into and out of a body.

JAX's transformations do not respect effects that they have never heard of. So a construct whose body has requests is
rebuilt as a pure one at the moment that it is bound. For a `scan` whose body counts in a slot:

    scan[ c -> n = get_state; set_state (n + 1); c ] c0

becomes

    n0 = get_state
    c1, n1 = scan[ c, n -> c, n + 1 ] c0 n0
    set_state n1

The requests are now one level further out, where a handler answers them or the next construct is discharged.

`equations` finds the requests. Each effect has a discharge rule (`rules`) that says what goes into and out of the body,
for any construct. Each construct's rule only has to pass those values along, and `rebuilding` binds the result.
"""
