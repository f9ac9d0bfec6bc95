"""Refuses a derivative that would have to pass through a slot inside a custom function.

The function's rule knows only about its arguments, so JAX would silently take such a derivative to be zero.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from _jax_effects import compat
from _jax_effects.caching.sharing import context_free
from _jax_effects.compat import Values
from _jax_effects.core.errors import refusal


def forbid_derivative(value: Any, sources: Sequence[Any], names: str) -> Any:
    """`value`, whose derivative with respect to `sources` is refused if anything uses it.

    The refusal waits for that use. So a statistic that is only stored needs no `stop_gradient`: JAX drops its
    derivative as dead code.
    """
    sources = [source for source in sources if _is_inexact(source)]
    return _forbid(names, value, sources) if sources and _is_inexact(value) else value


def _is_inexact(value: Any) -> bool:
    return compat.is_inexact(jax.typeof(value))


def _slot_inside_custom_function(names: str, value: Any, sources: list[Any]) -> Any:
    return value


_forbid = context_free(jax.custom_jvp(_slot_inside_custom_function, nondiff_argnums=(0,)))


def _forbid_jvp(names: str, primals: Any, tangents: Any) -> tuple[Any, Any]:
    (value, sources), (dot, source_dots) = primals, tangents
    live = [tangent for tangent in source_dots if not isinstance(tangent, SymbolicZero)]
    out = _forbid(names, value, sources)
    if not live:
        return out, dot
    return out, unknown_tangent(live, jax.typeof(out), _in_custom_function(names))


_forbid.defjvp(_forbid_jvp, symbolic_zeros=True)


def zero_tangent(value: Any) -> Any:
    return SymbolicZero(jax.typeof(value).to_tangent_aval())


def hidden_from_rule(values: Any, arguments: Sequence[Any]) -> Any:
    """Makes `values` constant for the differentiation that runs a custom rule, and for those inside it.

    That is the innermost one to perturb `arguments`. Those outside it differentiate the rule's code, and so still see
    `values`.
    """
    return _hide(values, arguments) if any(map(_is_inexact, jax.tree.leaves(values))) else values


def _constant_to_custom_rule(values: Any, arguments: Sequence[Any]) -> Any:
    return values


_hide = context_free(jax.custom_jvp(_constant_to_custom_rule))


def _hide_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    runs_rule = not all(isinstance(dot, SymbolicZero) for dot in tangents[1])
    return primals[0] if runs_rule else _hide(*primals), jax.tree.map(zero_tangent, primals[0])


_hide.defjvp(_hide_jvp, symbolic_zeros=True)


def _in_custom_function(names: str) -> str:
    return (
        f"A derivative would have to pass through {names} inside a custom_jvp or custom_vjp function, whose rule "
        "knows nothing of it. Read the slot outside the function, as fx.lift does, and pass it in (to a solver, among "
        "its args), or return the value and write it outside. If no derivative is wanted, apply jax.lax.stop_gradient "
        "to what you read."
    )


def unknown_tangent(sources: Values, primal: compat.Aval, message: str) -> Any:
    """A tangent that depends on the tangents `sources`, and that is refused with `message` if it is ever computed."""
    return _unknown_tangent_p.bind(*sources, aval=primal.to_tangent_aval(), message=message)


def _refuse(*_: Any, message: str, **__: Any) -> Any:
    raise refusal(message)


def _transpose(cotangent: Any, *operands: Any, message: str, aval: compat.Aval) -> list[None]:
    return [None] * len(operands) if type(cotangent) is compat.Zero else _refuse(message=message)


def _batch(axis: Any, operands: Any, dims: Any, **params: Any) -> tuple[Any, None]:
    # The result is declared unbatched, or JAX would batch the primal along with it.
    return _unknown_tangent_p.bind(*operands, **params), None


_unknown_tangent_p = compat.Primitive("unknown_tangent")
_unknown_tangent_p.def_impl(_refuse)
_unknown_tangent_p.def_abstract_eval(lambda *_, aval, message: aval)
compat.register_lowering(_unknown_tangent_p, _refuse)
compat.register_linear(_unknown_tangent_p, _transpose)
compat.batching_rules[_unknown_tangent_p] = _batch
