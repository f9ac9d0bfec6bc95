"""Functions with custom rules: `custom_jvp`, `custom_vjp` and `custom_vmap`.

JAX may run such a rule long after the call, under other traces and other handlers. `call` keeps what the rule should
see. `forward` and `backward` have the handlers that it runs under, `limits` the places where its effects are refused,
and `derivatives` and `vmap` the wrappers that put these together.
"""
