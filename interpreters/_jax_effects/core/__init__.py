"""Requests, handlers and the context: all that an effect needs when there is no control flow around it.

`requests.perform` sends a request outward. At a `vmap`, the lanes' requests are merged into one (`lanes`). At a `grad`,
tangents are kept back (`tangents`). The request ends at a `Handler`, or as an equation in a jaxpr.

Handlers hold arrays, and last for one call. What traced Python can see, such as the scope and the types of the slots,
is the `context`. It holds no arrays and is part of JAX's cache keys.
"""
