"""A trace is shared between handlers exactly when no clause can have changed it."""

import concurrent.futures
import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import effects as fx
from _jax_effects.caching import sharing
from tests.helpers import XS, F, compilations, scanned, tick


@fx.operation
def factor():
    return F(1)


def times(n):
    return fx.handle({factor: lambda: F(n)})


def scaled(x):
    return x * factor()


@pytest.mark.parametrize("handled_first", [False, True])
@pytest.mark.parametrize("wrap", [lambda f: f, scanned, jax.checkpoint])
def test_a_function_that_calls_no_handled_operation_is_traced_and_compiled_once(wrap, handled_first):
    traced = []

    def body(x):
        traced.append(fx.log("x", x))
        return tick(jax.nn.relu(x))

    g, x = fx.with_state(jax.jit(wrap(body))), jnp.ones(3, F)
    (times(2)(g) if handled_first else g)({"n": 0}, x)
    with compilations() as compiled:
        results = [call({"n": 0}, x)[0] for call in (times(2)(g), times(3)(times(4)(g)), g)]
    assert (len(traced), compiled, [result.sum() for result in results]) == (1, [], [3, 3, 3])


def test_handlers_with_the_same_clause_share_a_trace():
    traced, clause = [], lambda: F(2)
    f = jax.jit(lambda x: (traced.append(1), scaled(x))[1])
    handlers = [fx.handle({factor: clause}) for _ in range(3)]
    assert ([handler(f)(F(1)) for handler in handlers], len(traced)) == ([2, 2, 2], 1)


def largest(a, b):
    return jnp.maximum(jnp.maximum(a, b), factor())


def in_callback(x):
    return jax.pure_callback(scaled, jax.ShapeDtypeStruct((), F), x)


def beneath_the_trace(x, one=jax.jit(factor)):
    with jax.core.eval_context():
        value = float(one())
    return x * value


#: Each calls `factor` in a way that lets JAX skip the Python of that call.
HIDDEN = {
    "jit": jax.jit(scaled),
    "cond": lambda x: lax.cond(x > 0, scaled, scaled, x),
    "checkpoint": jax.checkpoint(scaled),
    "closure_convert": lambda x: jax.closure_convert(scaled, x)[0](x),
    "reduce": lambda x: lax.reduce(jnp.stack([x, F(1)]), F(1), largest, (0,)),
    "apply": lambda x: x[None].at[0].apply(scaled)[0],
    "piecewise": lambda x: jnp.piecewise(x, [x > 0], [scaled, 0]),
    "callback": in_callback,
    "eval_context": beneath_the_trace,
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_cached_call_does_not_hide_an_operation(name):
    first, second, unshared = (jax.jit(lambda x: HIDDEN[name](x)) for _ in range(3))
    assert first(F(1)) == second(F(1)) == 1
    for n in 2, 3:
        assert times(n)(second)(F(1)) == times(n)(unshared)(F(1)) == n
    assert second(F(1)) == unshared(F(1)) == 1


def test_a_key_is_not_lent_again_after_a_rule_has_kept_its_handler():
    late = jax.custom_vjp(lambda x: x)
    late.defvjp(lambda x: (x, None), lambda _, g: (scaled(g),))
    f = jax.jit(late)
    for n in 2, 3:
        assert times(n)(f)(F(1)) == 1
    assert [times(n)(jax.grad(f))(F(1)) for n in (4, 5)] == [4, 5]


def test_open_handlers_of_one_operation_have_different_keys():
    f = jax.jit(scaled)
    with times(2):
        with times(3):
            assert f(F(1)) == 3
        assert f(F(1)) == 2
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: times(n)(f)(F(1)), range(8))) == list(range(8))


def test_a_shared_trace_still_knows_its_scope():
    f = jax.jit(lambda: len(fx.current_scope()))
    assert fx.scope("a")(f)() == 1
    with times(2):
        assert [fx.scope(name)(f)() for name in ("a", "bb")] == [1, 2]


def test_a_shared_trace_does_not_outlive_a_value_of_a_store():
    store = fx.Store({"w": F(1)})
    f = jax.jit(lambda: store["w"] + 0)
    for value in 2, 3:
        handled = times(value)(f)
        assert handled() == f() == value - 1
        store["w"] = F(value)
        assert handled() == value


def test_calls_under_a_handler_reach_the_fast_path(monkeypatch):
    uses, ignores, x = jax.jit(scaled), jax.jit(lambda x: x + 1), jnp.asarray(XS)
    slow_calls = []
    counted = functools.partial(lambda run, *args: (slow_calls.append(1), run(*args))[1], sharing.without_context)
    monkeypatch.setattr(sharing, "without_context", counted)
    with times(2):
        for _ in range(50):
            uses(x)
    for n in range(50):
        times(n)(ignores)(x)
    assert 0 < len(slow_calls) < 15
