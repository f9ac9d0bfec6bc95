"""Leaving early: how a throw gets out of the bodies around it.

A throw is a request whose first operand says whether it happens. Before a construct is discharged, its body is
rewritten so that the throws come last, and all that followed one runs only if it did not happen (`stretches`):

    { x . throw 'negative' (x < 0) x; y = sqrt x; in y }

becomes

    { x . y = cond (x >= 0) { sqrt x } { 0 }; throw 'negative' (x < 0) x; in y }

The throw then leaves the construct like any other effect (`throws`), and the same happens in the next body, up to the
`catch`. `skipping` makes the conditions, `loops` stops a loop, and `across_lanes` has the primitives through which one
lane's throw affects the others.
"""
