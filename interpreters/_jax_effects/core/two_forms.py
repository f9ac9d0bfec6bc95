"""A primitive for one pure computation that is run in one form and differentiated in another.

`custom_jvp` would not do. Under `vmap`, it assumes that the function and its rule put the lanes on the same axes.
"""

import operator
from typing import Any

import jax
import jax.numpy as jnp

from _jax_effects import compat
from _jax_effects.compat import Function, Jaxpr, Values

from . import traces


def in_two_forms(to_run: Function, to_differentiate: Function, *args: Any) -> Any:
    """Both functions must give the same results, and close over no traced values."""
    forms, trees = zip(*(traces.trace_call(form, args) for form in (to_run, to_differentiate)), strict=True)
    return jax.tree.unflatten(trees[0], _two_forms_p.bind(*jax.tree.leaves(args), forms=forms))


def _run(*args: Any, forms: tuple[Jaxpr, Jaxpr]) -> Values:
    return compat.evaluate(forms[0], *args)


def _batch(axis_data: Any, args: Values, dims: Any, *, forms: tuple[Jaxpr, Jaxpr]) -> Any:
    is_batched = [dim is not None for dim in dims]
    found = (compat.batch_jaxpr(form, axis_data, is_batched, False)[1] for form in forms)
    outputs = list(map(operator.or_, *found))
    batched = tuple(compat.batch_jaxpr(form, axis_data, is_batched, outputs)[0] for form in forms)
    args = [arg if dim in (None, 0) else jnp.moveaxis(arg, dim, 0) for arg, dim in zip(args, dims, strict=True)]
    return _two_forms_p.bind(*args, forms=batched), [0 if flag else None for flag in outputs]


_two_forms_p = compat.Primitive("two_forms")
_two_forms_p.multiple_results = True
_two_forms_p.def_impl(_run)
_two_forms_p.def_effectful_abstract_eval(lambda *_, forms: (forms[0].out_avals, forms[0].effects))
compat.lower_as(_two_forms_p, _run, multiple_results=True)
compat.batching_rules[_two_forms_p] = _batch
compat.transform_as(_two_forms_p, lambda forms: forms[1])
