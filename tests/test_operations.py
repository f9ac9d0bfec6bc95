import copy
import functools
import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import pytest

import effects as fx
from tests.helpers import XS, F, assert_same, compilations, refused, scanned, seeded, tick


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


class Layer:
    width = 3

    @fx.operation
    def apply(self, x):
        return self.width * x


def test_an_operation_is_a_function():
    layer = Layer()
    with fx.handle({Layer.apply: lambda self, x: self.apply(x) + 1}):
        assert layer.apply(2) == copy.deepcopy(layer).apply(2) == 7
    for op in factor, Layer.apply, fx.param, fx.nn.linear:
        assert pickle.loads(pickle.dumps(op)) is copy.deepcopy(op) is op
    assert b"effects._" not in pickle.dumps([fx.log, fx.nn.dropout])
    with refused("Layer.apply"):
        fx.handle({layer.apply: tick})
    with refused("no operation"):
        fx.handle({functools.wraps(factor)(lambda: 1): tick})


BUILT_IN = {
    fx.get_state: (("a",), {}),
    fx.set_state: (("a",), {"value": 2.0}),
    fx.add_state: (("a", 1.0), {"shared": True}),
    fx.max_state: (("a", 5.0), {}),
    fx.min_state: (("a", 4.0), {}),
    fx.param: (("w", 0.0), {}),
    fx.next_key: ((), {}),
    fx.log: (("x", 1), {}),
}


def test_each_built_in_effect_reaches_only_its_own_clause(run):
    seen = []

    def spy(op, *args, **kwargs):
        seen.append((op, fx.current_scope(), args, kwargs))
        return op(*args, **kwargs)

    @fx.handle({op: functools.partial(spy, op) for op in BUILT_IN})
    @fx.scope("s")
    def f():
        for op, (args, kwargs) in BUILT_IN.items():
            op(*args, **kwargs)

    assert run(f, seeded() | {"s/a": 0.0, "params/s/w": 1.0})[1]["s/a"] == 4
    assert seen == [(op, "s", *call) for op, call in BUILT_IN.items()]


def test_a_layer_calls_operations_as_a_user_would(run):
    key = jax.random.key(3)
    masked = fx.handle({fx.next_key: lambda: key})(lambda: fx.nn.dropout(XS, 0.5, training=True))
    assert_same(run(masked, {})[0], jnp.where(jax.random.bernoulli(key, 0.5, (4,)), 2 * XS, 0))
    ones = fx.handle({fx.param: lambda name, init, shape: jnp.ones(shape, F)})
    assert ones(fx.nn.linear)(XS, 1, name="a").tolist() == [11]
