"""The machinery under `effects`. It knows JAX's constructs, and no particular effect.

A call such as `get_state` makes a request. The request travels outward through JAX's transformations until a handler
answers it, or until it meets the trace of a body, where it becomes an equation. When the construct around that body is
bound, it is discharged: rebuilt as a pure construct, with the requests before and after it.

Each package imports only from those above it:

    compat      JAX's private names, and the differences between its versions
    core        requests, handlers, the context, and what vmap and grad mean for them
    caching     which traces JAX may share, and when it must drop them
    discharge   how effects get into and out of a body
    exits       how a throw gets out of a body
    constructs  one rule for each construct
    patches     the wrappers that make JAX call those rules

docs/internals.md follows one program through all of this, and has a glossary.
"""
