"""Callbacks and hijax rules see the clauses and the scope of their call, and cannot reach state or logs."""

import jax
import jax.extend.core
import lineax as lx
import numpy as np
import pytest
from jax.experimental import hijax, io_callback
from jax.experimental.custom_partitioning import custom_partitioning

import effects as fx
from tests.helpers import XS, F, add, compilations, get, make_mesh, refused

SCALAR = jax.ShapeDtypeStruct((), F)
WRAPS = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


@fx.operation
def factor():
    return 1


def times(value):
    return fx.handle({factor: lambda: value})


CALLBACKS = {
    "pure": lambda f: jax.pure_callback(f, SCALAR),
    "io": lambda f: io_callback(f, SCALAR),
    "debug": jax.debug.callback,
}


@WRAPS
@pytest.mark.parametrize("kind", CALLBACKS)
def test_a_callback_sees_the_clauses_and_scope_of_its_call(kind, wrap):
    seen = []
    look = lambda: (seen.append((factor(), fx.current_scope())), np.float32(0))[1]
    block, five = wrap(lambda: CALLBACKS[kind](look)), times(5)
    jax.block_until_ready(wrap(lambda: [five(fx.scope(name)(block))() for name in "ab"] + [block()])())
    jax.effects_barrier()
    assert sorted(seen) == [(1, ""), (5, "a"), (5, "b")]


def test_an_eager_callback_is_compiled_once():
    read = lambda: np.float32(factor())
    f = times(5)(lambda: jax.pure_callback(read, SCALAR))
    f()
    with compilations() as compiled:
        result = f()
    assert (result, compiled) == (5, [])


@WRAPS
@pytest.mark.parametrize("effect", [lambda: add("n", 1), lambda: fx.log("n", 1)], ids=["state", "log"])
def test_a_callback_cannot_reach_state_or_logs(effect, wrap, failing_callbacks):
    g = fx.with_logs(fx.with_state(lambda: jax.pure_callback(lambda: (effect(), np.float32(0))[1], SCALAR)))
    with pytest.raises(Exception, match="Nothing handles"):
        jax.block_until_ready(wrap(g)({"n": 0}))


def scaling(by):
    class Scale(getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive):
        def __init__(self):
            self.in_avals, self.out_aval, self.params = (jax.typeof(F(0)),), jax.typeof(F(0)), {}
            super().__init__()

        def expand(self, x):
            return x * by("forward")

        def vjp_fwd(self, nonzero, x):
            return self(x), None

        def vjp_bwd_retval(self, _, g):
            return (g * by("backward"),)

    return Scale()


@WRAPS
def test_a_hijax_rule_sees_the_clauses_of_its_call(wrap):
    scale = scaling(lambda _: factor())
    assert jax.value_and_grad(wrap(lambda x: times(3)(scale)(times(5)(scale)(x))))(F(1)) == (15, 15)
    assert times(7)(jax.vjp(wrap(scale), F(1))[1])(F(1)) == (1,)


@pytest.mark.parametrize("which", ["forward", "backward"])
def test_a_hijax_rule_cannot_reach_state(run, which):
    scale = fx.scope("a")(scaling(lambda rule: get("w") if rule == which else 1))
    with refused("'a/w'"):
        run(jax.value_and_grad(scale), {"w": F(100), "a/w": F(1)}, F(1))


def test_a_transpose_rule_cannot_reach_state(run):
    primitive = jax.extend.core.Primitive("theirs")
    primitive.def_impl(lambda x: x)
    primitive.def_abstract_eval(lambda aval: aval)
    jax.interpreters.ad.deflinear2(primitive, lambda g, _: [g * get("w")])
    with refused("'w'", "transpose rule of 'theirs'"):
        run(jax.grad(fx.scope("a")(primitive.bind)), {"w": F(100), "a/w": F(1)}, F(1))


@WRAPS
def test_the_transpose_of_a_linear_call_sees_the_clauses_of_its_call(wrap):
    scale = lambda _, x: x * factor()
    assert jax.grad(wrap(times(5)(lambda x: jax.custom_derivatives.linear_call(scale, scale, (), x))))(F(1)) == 5


def test_a_partitioned_function_sees_the_clauses_of_its_call():
    scale = lambda x: x * factor()
    f = custom_partitioning(scale)
    f.def_partition(lambda mesh, xs, y: (mesh, scale, y.sharding, (xs[0].sharding,)), sharding_rule="i->i")
    x = jax.device_put(XS, jax.NamedSharding(make_mesh(), jax.P("d")))
    assert jax.jit(times(5)(f))(x).tolist() == [5, 10, 15, 20]


def scaled(x):
    return x * factor()


@pytest.mark.parametrize("closure_convert", [True, False])
def test_an_operator_of_lineax_sees_the_clauses_of_its_call(closure_convert, standard_promotion):
    def solve(b):
        operator = lx.FunctionLinearOperator(scaled, SCALAR, lx.positive_semidefinite_tag, closure_convert)
        return lx.linear_solve(operator, b, lx.CG(1e-6, 1e-6)).value

    assert jax.jit(times(4)(solve))(F(1)) == 0.25


def test_a_lowering_rule_cannot_call_an_operation_that_may_be_handled():
    primitive = jax.extend.core.Primitive("theirs")
    primitive.def_abstract_eval(lambda aval: aval)
    jax.interpreters.mlir.register_lowering(primitive, jax.interpreters.mlir.lower_fun(scaled, multiple_results=False))
    with refused("lowering rule"):
        jax.jit(times(5)(primitive.bind))(F(1))
