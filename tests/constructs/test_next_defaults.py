"""The implementations that JAX means to make its defaults. CI also runs all other tests with the first three on."""

import itertools

import jax
import jax.numpy as jnp
import pytest
from jax import checkpoint, grad, jit, lax, vmap

import effects as fx
from tests.helpers import XS, F, add, assert_same, equations, get, refused, scanned, switched_on, tap, tick

OPTIONS = "jax_remat3", "jax_custom_vjp3", "jax_custom_jvp3"
new_in_0_12 = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="new in JAX 0.12")


def custom(f, define="defvjp", backward=lambda _, g: (add("back", g), (3 * g,))[1], **options):
    wrapped = jax.custom_vjp(f)
    getattr(wrapped, define)(lambda x: (wrapped(x), None), backward, **options)
    return wrapped


@new_in_0_12
@pytest.mark.parametrize("options", [c for n in range(4) for c in itertools.combinations(OPTIONS, n)], ids=str)
def test_alone_and_together(run, options):
    slope = jax.custom_jvp(lambda x: tick(x, "m"))
    slope.defjvp(lambda xs, ts: (slope(*xs), get("w") * ts[0]))
    with switched_on(*options):
        f = scanned(checkpoint(lambda x: slope(custom(lambda x: tick(x))(tick(x, "k")))), 2)
        out, state = run(grad(f), {"k": 0, "m": 0, "n": 0, "w": F(5), "back": F(0)}, F(1))
    assert (out, state) == (15**2, {"k": 2, "m": 2, "n": 2, "w": 5, "back": 5 + 75})


def test_a_checkpoint_with_effects_is_still_a_checkpoint():
    with switched_on("jax_remat3"):
        g = fx.with_state(grad(checkpoint(lambda x: jnp.sin(jnp.sin(tick(x))))))
        names = [eqn.primitive.name for eqn in equations(jax.make_jaxpr(g)({"n": 0}, F(1)))]
        assert g({"n": 0}, F(1))[1] == {"n": 1} and "optimization_barrier" in names


def test_forward_mode_through_a_checkpoint_gives_a_constant_no_tangent(run):
    f = lambda x: checkpoint(lambda x: (fx.min_state("low", 2.0), x)[1])(x) * get("low")
    with switched_on("jax_remat3"):
        assert run(lambda x: jax.jvp(f, (x,), (x,)), {"low": F(5)}, F(1)) == ((2, 2), {"low": 2})


@new_in_0_12
def test_a_rule_in_a_checkpoint_reads_in_the_forward_pass(run):
    f = jax.custom_jvp(lambda x: x)
    f.defjvp(lambda xs, ts: (xs[0], get("w") * ts[0]))
    with switched_on(*OPTIONS):
        assert run(grad(lambda x: (checkpoint(f)(x), fx.set_state("w", 7))[0]), {"w": F(5)}, F(1))[0] == 5


@new_in_0_12
def test_a_scan_of_hijax_primitives_still_stops_early():
    def step(x):
        fx.throw("large", x, when=x > 5)
        return jax.nn.relu(2 * x)

    with switched_on(*OPTIONS):
        f = jit(fx.catch(scanned(step, 100), {"large": lambda x: x}))
        assert "two_forms" in str(jax.make_jaxpr(f)(F(1)))
        assert (f(F(1)), grad(f)(F(1))) == (8, 8)


def test_only_a_scan3_with_effects_in_it_is_refused(run):
    with switched_on("jax_scan3"):
        assert_same(run(lambda xs: tick(lax.map(jnp.negative, xs)), {"n": 0}, jnp.asarray(XS)), (-XS, {"n": 1}))
        with refused("'n'", "jax_scan3"):
            run(scanned(tick), {"n": 0}, F(1))


@pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="supported from JAX 0.12")
def test_on_older_versions_only_a_custom_vjp3_with_effects_is_refused(run):
    with switched_on("jax_custom_vjp3"):
        assert run(grad(lambda x: tick(tap(lambda g: None)(x))), {"n": 0}, F(1)) == (1, {"n": 1})
        for f in custom(lambda x: tick(x)), tap(tick):
            with refused("'n'", "jax_custom_vjp3"):
                run(grad(lambda xs, f=f: vmap(f)(xs).sum()), {"n": 0}, XS)


@new_in_0_12
@pytest.mark.parametrize("wrap", [lambda f: f, jit])
def test_defvjp_with_logs(run, wrap):
    f = custom(lambda x: tick(x), "defvjp_with_logs", lambda _, g: (add("back", g), ((3 * g,), {"seen": g}))[1])
    got = run(grad(lambda x: 2 * wrap(f)(x), with_logs=True), {"n": 0, "back": F(0)}, F(1))
    assert_same(got, ((F(6), {"seen": F(2)}), {"n": 1, "back": F(2)}))


@new_in_0_12
@pytest.mark.parametrize("wrap", [lambda f: f, jit])
def test_defvjp_with_accums(run, wrap):
    f = custom(lambda x: tick(x), "defvjp_with_accums", lambda _, g, total: (add("back", g), total.accum(3 * g))[1])
    assert run(grad(lambda x: 2 * wrap(f)(x)), {"n": 0, "back": F(0)}, F(1)) == (6, {"n": 1, "back": 2})


@new_in_0_12
@pytest.mark.parametrize("place", range(4), ids=["function", "fwd", "rem", "bwd"])
def test_defremat_sees_clauses_but_refuses_state(run, place):
    factor = fx.operation(lambda: 1.0)

    def gradient(effect):
        at = lambda here: effect() if here == place else 1.0
        f = jax.custom_vjp(lambda x: x * at(0))
        f.defremat(lambda x: (x, at(1)), lambda a, x: (x, a * at(2)), lambda a, g: (g * a * at(3),))
        return grad(checkpoint(lambda x: f(x) + f(lax.stop_gradient(x)) * 0))

    with switched_on(*OPTIONS), fx.handle({factor: lambda: 4.0}):
        assert gradient(factor)(F(1)) == (4 if place else 1)
        with refused("'w'", "defremat"):
            run(gradient(lambda: get("w")), {"w": F(2)}, F(1))


@new_in_0_12
def test_a_rule_with_generic_batching_has_no_effects_in_lanes_that_skip_it(run):
    f = custom(lambda x: x, generic_batching=True)
    branch = lambda x: lax.cond(x > 3, f, jnp.sin, x)
    assert run(grad(branch), {"back": F(0)}, F(4))[1] == {"back": 1}
    assert run(grad(lambda xs: vmap(jit(f))(xs).sum()), {"back": F(0)}, XS)[1] == {"back": 4}
    with refused("'back'", "per-lane condition"):
        run(grad(lambda xs: vmap(branch)(xs).sum()), {"back": F(0)}, XS)
