"""Programs with known answers, one for each thing that the library assumes of JAX. An untested JAX must pass them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import grad, lax, vmap

from _jax_effects.compat import Function
from _jax_effects.core.errors import EffectError

from ._first_use import self_checks
from ._names.scopes import scope
from ._state.calls import add_state, get_state, set_state
from ._state.stateful import with_state

REFUSED = "refused"


def _count(x: Any) -> Any:
    add_state("n", 1.0)
    return jnp.sin(x)


def _write(x: Any) -> Any:
    set_state("n", get_state("n") + 1)
    return x


def _scanned(f: Function) -> Function:
    return lambda x: lax.scan(lambda carry, _: (f(carry), None), x, length=3)[0]


def _looped(x: Any) -> Any:
    return lax.while_loop(lambda carry: carry[0] < 3, lambda carry: (carry[0] + 1, _count(carry[1])), (0, x))[1]


def _two_lanes(f: Function) -> Function:
    return lambda x: vmap(f)(jnp.stack([x, -x])).sum()


def _if_positive(f: Function) -> Function:
    return lambda x: lax.cond(x > 0, f, jnp.cos, x)


def _custom(fun: Function, forward: Function, backward: Function) -> Function:
    custom = jax.custom_vjp(lambda x: fun(x))
    custom.defvjp(lambda x: (forward(x), None), lambda _, cotangent: (backward(cotangent),))
    return custom


def _through_a_slot(x: Any) -> None:
    set_state("n", grad(lambda x: (set_state("n", 3 * x), jax.jit(lambda: get_state("n"))())[1])(x))


def _programs() -> dict[str, tuple[Function, float | str]]:
    shared, tap = jax.jit(_count), _custom(jnp.sin, jnp.sin, _count)
    mesh = jax.sharding.Mesh(jax.local_devices()[:1], ("shards",))
    return {
        "jit under two scopes": (lambda x: scope("a")(shared)(shared(x)), 1),
        "grad of scan of checkpoint": (grad(_scanned(jax.checkpoint(_write))), 3),
        "linearize of while_loop": (lambda x: jax.linearize(_looped, x)[0], 3),
        "vmap of cond": (_two_lanes(_if_positive(_count)), 1),
        "a write under a per-lane condition": (_two_lanes(_if_positive(_write)), REFUSED),
        "jacfwd": (lambda x: jax.jacfwd(_count)(jnp.stack([x, x])), 1),
        "a derivative through a slot": (_through_a_slot, 3),
        "custom_vjp": (grad(_scanned(_custom(_count, _count, _count))), 6),
        "a forward rule alone": (grad(_scanned(_custom(jnp.sin, _count, jnp.sin))), 3),
        "a backward rule under a per-lane condition": (grad(_two_lanes(_if_positive(tap))), REFUSED),
        "a backward rule shared by lanes": (grad(lambda w: _two_lanes(lambda x: x * tap(w))(1.0)), REFUSED),
        "shard_map": (jax.shard_map(_count, mesh=mesh, in_specs=jax.P(), out_specs=jax.P()), 1),
        "reduce": (lambda x: lax.reduce(x[None], x, lambda a, b: _count(a + b), (0,)), REFUSED),
    }


def first_failure() -> str | None:
    for name, (program, expected) in _programs().items():
        try:
            found = float(with_state(program)({"n": 0.0, "a/n": 0.0}, jnp.ones(()))[1]["n"])
        except EffectError:
            found = REFUSED
        except Exception as error:
            found = repr(error)
        if found != expected:
            return f"its internals have changed ({name} gave {found}, not {expected})"
    return None


self_checks.append(first_failure)
