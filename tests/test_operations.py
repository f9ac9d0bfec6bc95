import gc
import weakref

import jax
import jax.numpy as jnp
import pytest

import effects as fx
from tests.helpers import XS, F, assert_same, compilations, refused, scanned, tick


@fx.operation
def factor(base=1.0):
    return base


@fx.operation
def offset():
    return 10 * factor()


def test_nesting_forwarding_and_defaults():
    f = jax.jit(lambda: offset() + factor(base=2.0))
    assert f() == 12
    with fx.handle({factor: lambda base=1.0: 3 * factor(base)}):
        assert f() == 36  # a default body sees the caller's handlers
        with fx.handle({offset: lambda: offset() + 1}):
            assert f() == 37
    assert f() == 12


def test_a_clause_does_not_see_handlers_inside_its_own():
    with fx.handle({offset: lambda: factor()}), fx.handle({factor: lambda: 5.0}):
        assert (offset(), factor()) == (1, 5)


def test_a_handler_is_removed_after_an_exception():
    handler = fx.handle({factor: lambda: 1 / 0})
    with pytest.raises(ZeroDivisionError), handler, handler:
        jax.jit(scanned(lambda x: x * factor()))(1.0)
    assert factor() == 1


def test_a_clause_sees_the_callers_scope_and_state(run):
    @fx.handle({factor: tick})
    def f():
        return fx.with_state(fx.scope("a")(scanned(factor)))({"a/n": 0}, F(1))[1]

    assert run(f, {"n": 0}) == ({"a/n": 3}, {"n": 0})


def test_an_operation_inside_one_of_jaxs_own_jitted_functions():
    def piece(x):
        return x * factor()

    def f():
        return jnp.piecewise(XS, [XS > 2], [piece, 0.0])

    for value in 1.0, 2.0, 3.0:
        assert_same(fx.handle({factor: lambda value=value: value})(f)(), value * XS * (XS > 2))
    assert_same(f(), XS * (XS > 2))


def test_fresh_handlers_compile_nothing_and_are_not_kept_alive():
    def call():
        clause = lambda: F(2)
        with fx.handle({factor: clause}):
            assert jnp.sin(jnp.zeros(3, F) * factor()).sum() == 0
        return weakref.ref(clause)

    call()
    with compilations() as compiled:
        clauses = [call() for _ in range(3)]
    gc.collect()
    assert (compiled, [clause() for clause in clauses]) == ([], [None] * 3)


@pytest.mark.parametrize(
    "clauses, words",
    [({tick: tick}, ["'tick'", "operation"]), ({factor: 2.0}, ["'factor'", "function"]), ([], ["mapping"])],
)
def test_bad_clauses(clauses, words):
    with refused(*words):
        fx.handle(clauses)


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, lambda f: lambda x: jax.lax.cond(True, f, f, x)])
def test_a_long_lived_function_forgets_its_traces_under_a_clause_that_is_gone(wrap):
    f = wrap(lambda x: x * factor())

    def call():
        constant = jnp.ones(4, F)
        assert_same(fx.handle({factor: lambda: constant})(jax.make_jaxpr(f))(XS).out_avals[0].shape, (4,))
        return weakref.ref(constant)

    constants = [call() for _ in range(3)]
    gc.collect()
    assert [constant() for constant in constants] == [None] * 3


def test_clear_cache_reaches_traces_made_under_a_handler():
    values = [1.0]
    f = jax.jit(lambda: factor() * values[0])
    with fx.handle({factor: lambda: 2.0}):
        values[0] = 3 * float(f())
        assert f() == 2
        f.clear_cache()
        assert f() == 12
