"""Effects inside libraries that know nothing of this one."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx
import pytest
from jax import lax
from jax.experimental import checkify, jet
from jax.experimental.ode import odeint

import effects as fx
from tests.helpers import XS, F, add, assert_same, get, put, refused, scanned, tick, with_backward

MATRIX = np.array([[4, 1], [1, 3]], "f4")
B = XS[:2]


pytestmark = pytest.mark.usefixtures("standard_promotion")


def test_equinox_filters(run):
    class Model(eqx.Module):
        weight: jax.Array
        activation: object

        def __call__(self, x):
            add("s", x)
            return tick(self.activation(self.weight * x) * get("scale"))

    loss = eqx.filter_jit(lambda model: eqx.filter_vmap(eqx.filter_checkpoint(model))(XS).sum())
    slope, state = run(
        lambda: eqx.filter_grad(loss)(Model(F(1), jnp.square)).weight, {"s": F(0), "n": 0, "scale": F(2)}
    )
    assert (slope, state) == (120, {"s": 10, "n": 1, "scale": 2})


class Cell(nn.RNNCellBase):
    @nn.compact
    def __call__(self, carry, x):
        put("last", carry.sum() + get("last", init=F(0)))
        return tick(nn.Dense(1, kernel_init=nn.initializers.ones)(x) + carry), carry * get("last")

    def initialize_carry(self, key, shape):
        return jnp.zeros((*shape[:-1], 1), F)

    num_feature_axes = 1


@pytest.mark.parametrize("wrap", [lambda cls: cls, nn.remat, nn.jit])
def test_flax_rnn(run, wrap):
    model, xs = nn.RNN(wrap(Cell)()), XS.reshape(1, 4, 1)
    g = fx.with_state(lambda: model.init(jax.random.key(0), xs))
    variables, _ = g(state := g.init(None))
    assert state == {"last": 0, "n": 0}
    ys, new = run(lambda: model.apply(variables, xs), state)
    assert (ys.ravel().tolist(), new) == ([0, 1, 12, 60], {"last": 10, "n": 4})


def test_constructs_and_custom_rules_in_flax_scan(run):
    class Step(nn.Module):
        def __call__(self, carry, x):
            return scanned(tick)(with_backward(lambda x: tick(x), lambda g: 2 * g)(carry)), fx.log("x", x)

    layer = nn.scan(Step, variable_broadcast="params", split_rngs={"params": False})()
    f = fx.with_logs(jax.grad(lambda carry: layer.apply({}, carry, XS)[0]))
    assert_same(run(f, {"n": 0}, F(0)), ((F(16), {"x": XS}), {"n": 16}))


@pytest.mark.rejected_with("jax_custom_vjp3")
def test_a_haiku_model_with_a_custom_vjp_is_unchanged(run):
    noisy = with_backward(lambda x: x * jax.random.uniform(hk.next_rng_key(), dtype=F), lambda g: 2 * g)
    model = hk.transform(lambda x: hk.dropout(hk.next_rng_key(), 0.5, noisy(hk.Linear(8)(x))).sum())
    params = model.init(jax.random.key(0), XS)
    f = lambda: jax.value_and_grad(model.apply)(params, jax.random.key(1), XS)
    assert_same(run(f, {})[0], f())


SOLVERS = {
    "cg": lambda matvec: jax.scipy.sparse.linalg.cg(matvec, B)[0],
    "gmres": lambda matvec: jax.scipy.sparse.linalg.gmres(matvec, B)[0],
    "lineax LU": lambda matvec: (
        lx.linear_solve(lx.FunctionLinearOperator(matvec, jax.ShapeDtypeStruct((2,), F)), B).value
    ),
    "lineax without closure conversion": lambda matvec: (
        lx.linear_solve(lx.FunctionLinearOperator(matvec, jax.ShapeDtypeStruct((2,), F), (), False), B).value
    ),
    "lineax CG": lambda matvec: (
        lx.linear_solve(
            lx.FunctionLinearOperator(matvec, jax.ShapeDtypeStruct((2,), F), lx.positive_semidefinite_tag),
            B,
            lx.CG(1e-6, 1e-6),
        ).value
    ),
    "newton": lambda matvec: optx.root_find(lambda y, _: matvec(y) - B, optx.Newton(1e-5, 1e-5), jnp.zeros(2, F)).value,
}


@pytest.mark.parametrize("solver", SOLVERS)
def test_solvers_read_state_and_differentiate_through_it(run, solver):
    def loss():
        return SOLVERS[solver](lambda x: fx.param("a", MATRIX) @ x).sum()

    want, slopes = jax.value_and_grad(lambda a: jnp.linalg.solve(a, B).sum())(MATRIX)
    assert_same(fx.with_state(loss).init(None), {"params/a": MATRIX})
    assert_same(
        run(fx.value_and_grad(loss), {"params/a": MATRIX})[0], (want, {"params/a": slopes}), rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize("solver", ["cg", "lineax CG"])
def test_a_linear_solver_may_not_change_state(run, solver):
    with refused("'n'"):
        run(lambda: SOLVERS[solver](lambda x: tick(MATRIX @ x)), {"n": 0})


def test_a_captured_read_is_not_used_after_a_write_or_in_another_call():
    def capture():
        return jax.extend.core.jaxpr_as_fun(jax.make_jaxpr(lambda: get("n"))())

    read, _ = fx.with_state(capture)({"n": 1})
    assert fx.with_state(lambda: tick(capture()()))({"n": 1}) == ([1], {"n": 2})
    for stale in read, lambda: tick(capture())():
        with refused("'n'", "make_jaxpr"):
            fx.with_state(stale)({"n": 5})


def test_odeint(run):
    def solve(y0):
        return odeint(lambda y, t: -get("params/rate") * y, y0, jnp.array([0, 1], F))[1]

    value, slope = run(jax.value_and_grad(solve), {"params/rate": F(0.5)}, F(2))[0]
    assert_same((value, slope), (F(2 * np.exp(-0.5)), F(np.exp(-0.5))), rtol=1e-4)
    for rate in F(0.5), F(1):
        slope = run(fx.value_and_grad(solve), {"params/rate": rate}, F(2))[0][1]
        assert_same(slope, {"params/rate": -2 * jnp.exp(-rate)}, rtol=1e-4)


def test_closure_convert_does_not_keep_an_old_value(run):
    def f(x):
        return x * get("w")

    def converted(x):
        fun, consts = jax.closure_convert(f, x)
        return fun(x, *consts)

    assert [run(converted, {"w": F(w)}, F(2))[0] for w in (3, 4)] == [6, 8]


def test_custom_root(run):
    def root(c):
        f = lambda x: x * get("a") - c
        return lax.custom_root(f, F(0), lambda f, x: x - f(x) / jax.grad(f)(x), lambda g, y: y / g(F(1)))

    assert run(jax.value_and_grad(root), {"a": F(4)}, F(2))[0] == (0.5, 0.25)
    assert run(fx.value_and_grad(root, wrt="a"), {"a": F(4)}, F(2))[0] == (0.5, {"a": -0.125})


def test_associative_scan(run):
    sizes = []
    lax.associative_scan(lambda a, b: (sizes.append(a.size), a + b)[1], XS)
    f = lambda xs: lax.associative_scan(lambda a, b: (add("n", a.size), a + b * get("one"))[1], xs)
    assert_same(run(f, {"n": 0, "one": F(1)}, XS), (XS.cumsum(), {"n": sum(sizes), "one": F(1)}))


@pytest.mark.parametrize("inside", [True, False])
def test_checkify(inside):
    f = scanned(lambda x: (checkify.check(get("n") < 2, "n is {n}", n=get("n")), tick(x))[1])
    if inside:
        (error, _), state = fx.with_state(checkify.checkify(f))({"n": 0}, F(1))
    else:
        error, (_, state) = checkify.checkify(fx.with_state(f))({"n": 0}, F(1))
    assert (error.get().startswith("n is 2"), state) == (True, {"n": 3})


def test_a_transformation_that_we_do_not_know_may_only_read(run):
    series = lambda f: lambda x: jet.jet(f, (x,), ((F(1),),))[1][0]
    assert run(series(lambda x: x * get("w")), {"w": F(3)}, F(1))[0] == 3
    with refused("'n'", "JetTrace"):
        run(series(tick), {"n": 0}, F(1))


def test_linear_transpose_runs_its_function_once(run):
    def f(x):
        transposed = jax.linear_transpose(lambda x: tick(x * get("w")), x)
        put("w", 100.0)
        return transposed(x), transposed(x)

    assert run(f, {"w": F(3), "n": 0}, F(1)) == (((3,), (3,)), {"w": 100, "n": 1})
    with refused("'w'", "linear"):
        run(lambda x: jax.linear_transpose(lambda x: (put("w", x), get("w"))[1], x)(x), {"w": F(0)}, F(1))


def test_export_with_a_symbolic_batch():
    g = jax.jit(fx.with_state(jax.vmap(scanned(lambda x: (add("s", x), x)[1]))))
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b"), F)
    exported = jax.export.export(g)({"s": F(0)}, batch)
    assert exported.call({"s": F(0)}, XS)[1] == {"s": 30}


def test_an_initializer_in_a_flax_scan_may_read_but_not_draw(run):
    def kernels(initializer):
        model = nn.RNN(nn.GRUCell(2, kernel_init=lambda _, shape, dtype: initializer(shape).astype(dtype)))
        return model.init(jax.random.key(1), jnp.ones((1, 3, 2), F))["params"]["cell"]["ir"]["kernel"]

    assert run(lambda: kernels(lambda shape: jnp.full(shape, get("w"))), {"w": F(3)})[0].tolist() == [[3, 3]] * 2
    with refused("'rng'", "initializer"):
        run(lambda: kernels(lambda shape: jax.random.normal(fx.next_key(), shape)), {"rng": jax.random.key(0)})
