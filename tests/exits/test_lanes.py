import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

import effects as fx
from tests.helpers import XS, F, add, assert_same, draw, equations, get, make_mesh, put, refused, seeded, sharded

CAUGHT = {"stop": lambda value: 2 * value}
INPUTS = np.array([-1, 1.5, 2, 90], "f4")


def network(w, x):
    def layer(x, _):
        fx.throw("stop", x, when=x < 1)
        return jax.jit(jnp.multiply)(w, jnp.log(x)), None

    return lax.scan(layer, x, length=3)[0]


def by_hand(w, x):
    for _ in range(3):
        if x < 1:
            return 2 * x
        x = w * jnp.log(x)
    return x


def shards(f, **options):
    return sharded(lambda x: f(x[0])[None], **options)


def on_explicit_axis(f):
    def mapped(xs):
        return jax.sharding.reshard(jax.vmap(f)(jax.sharding.reshard(xs, jax.P("d"))), jax.P())

    return mapped


LANES = {
    "vmap": jax.vmap,
    "shard_map": shards,
    "unchecked shard_map": lambda f: shards(f, check_vma=False),
    "vmap in shard_map": lambda f: sharded(jax.vmap(f)),
}


@pytest.mark.parametrize("lanes", LANES)
def test_the_gradient_of_shared_weights_when_each_lane_leaves_alone(lanes):
    def total(w):
        return LANES[lanes](lambda x: fx.catch(network, CAUGHT)(w, x))(INPUTS).sum()

    want = jax.value_and_grad(lambda w: sum(by_hand(w, x) for x in INPUTS))(F(1.5))
    assert_same(jax.jit(jax.value_and_grad(total))(F(1.5)), want)


@pytest.mark.parametrize("lanes", LANES)
def test_the_earliest_throw_stops_all_lanes(lanes):
    def total(w):
        return fx.catch(lambda: LANES[lanes](lambda x: network(w, x))(INPUTS[::-1] + F(2.25)).sum(), CAUGHT)()

    # The last lane is the first to fall below 1, and one step later it would make a NaN.
    assert_same(jax.jit(jax.value_and_grad(total))(F(1.5)), jax.value_and_grad(by_hand)(F(1.5), F(1.25)))


def test_a_draw_after_a_throw_in_shards_under_a_vmap(run):
    def shard(x):
        fx.throw("stop", x, when=x < 0)
        return draw() + 0 * x

    ys, _ = run(jax.vmap(shards(fx.catch(shard, CAUGHT))), seeded(), np.stack([INPUTS, XS]))
    assert ys[0, 0] == -2 and len(np.unique(ys)) == 8


def test_lanes_along_an_explicit_axis():
    def both(w, xs):
        inside = on_explicit_axis(lambda x: fx.catch(network, CAUGHT)(w, x))
        outside = fx.catch(lambda xs: on_explicit_axis(lambda x: network(w, x))(xs).sum(), CAUGHT)
        return [inside(xs), outside(xs[::-1])]

    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        got = jax.device_get(jax.jit(both)(jnp.asarray(F(1.5)), jnp.asarray(INPUTS)))
    assert_same(got, [np.array([by_hand(F(1.5), x) for x in INPUTS]), F(-2)])


def test_one_jitted_function_under_lanes_inside_and_outside_the_catch():
    block = jax.jit(lambda x: network(F(1.5), x))
    rows = np.array([[90, 1.5], [2, 400]], "f4")
    f = jax.vmap(fx.catch(lambda xs: jax.vmap(block)(xs).sum(), CAUGHT))
    assert_same(f(rows), np.array([by_hand(F(1.5), F(x)) for x in (1.5, 2)]))
    assert_same(jax.vmap(fx.catch(block, CAUGHT))(rows[0]), np.array([by_hand(F(1.5), x) for x in rows[0]]))


def test_lanes_that_stop_together_may_write_a_common_value(run):
    def lane(x):
        def step(_, number):
            fx.throw("stop", x, when=number > x)
            put("last", number)
            return None, add("steps", 1)

        lax.scan(step, None, XS)
        return x

    f = fx.catch(lambda: jax.vmap(lane)(XS[::-1] + F(1)).sum(), CAUGHT)
    assert run(f, {"last": F(0), "steps": 0}) == (4, {"last": 2, "steps": 8})


def test_a_lane_that_has_left_prolongs_no_loop_over_its_own_state():
    def count():
        fx.throw("stop", F(0), when=get("limit") < 0)
        return lax.while_loop(lambda x: x != get("limit"), lambda x: x + 1, F(0))

    g = jax.jit(jax.vmap(fx.with_state(fx.catch(count, CAUGHT))))
    assert g({"limit": np.array([-1, 3], "f4")})[0].tolist() == [0, 3]
    assert g({"limit": np.array([-1, -1], "f4")})[0].tolist() == [0, 0]


def solve(rate):
    def field(t, y, _):
        fx.throw("stop", y, when=y > 2)
        return rate * y

    return diffrax.diffeqsolve(diffrax.ODETerm(field), diffrax.Euler(), F(0), F(1), F(1 / 8), F(1)).ys[0]


@pytest.mark.rejected_with("jax_custom_jvp3")
def test_the_first_lane_to_blow_up_stops_a_batch_of_solves_and_their_gradient(standard_promotion):
    f = fx.catch(lambda rates: jax.vmap(solve)(rates).sum(), CAUGHT)
    value, slopes = jax.grad(lambda rates: (jax.jit(f)(rates),) * 2, has_aux=True)(np.array([1.5, 4], "f4"))[::-1]
    assert_same((value, slopes), (F(2 * 1.5**2), np.array([0, 4 * 1.5 / 8], "f4")))


def test_a_solve_that_has_left_does_not_fail_the_check_for_too_many_steps(standard_promotion):
    got = jax.jit(jax.vmap(fx.catch(solve, CAUGHT)))(np.array([0.5, 4], "f4"))
    assert_same(got, np.array([(1 + 0.5 / 8) ** 8, 2 * 1.5**2], "f4"))


def then_mean(x):
    fx.throw("stop", x, when=x < 0)
    return x - lax.pmean(x, "d")


@pytest.mark.parametrize("lanes", [lambda f: jax.vmap(f, axis_name="d"), shards, LANES["unchecked shard_map"]])
def test_a_collective_needs_all_lanes(lanes):
    assert fx.catch(lambda xs: lanes(then_mean)(xs)[0], CAUGHT)(XS) == -1.5
    with refused("'d'", "lax.pmax"):
        jax.jit(lanes(fx.catch(then_mean, CAUGHT)))(XS)


@pytest.mark.parametrize("check_vma", [True, False])
def test_shards_in_different_branches_or_loops(check_vma):
    def branch(x):
        return lax.cond(x > 2, jax.jit(lambda: (fx.throw("stop", x), -x)[1]), lambda: x)

    def loop(x):
        return lax.while_loop(lambda x: x < 3, lambda x: (fx.throw("stop", x, when=x > 1), x + 1)[1], x)

    assert fx.catch(lambda: shards(branch, check_vma=check_vma)(XS).sum(), CAUGHT)() == 6
    with refused("'stop'", "only some of them run"):
        fx.catch(lambda: shards(loop, check_vma=check_vma)(XS).sum(), CAUGHT)()


def layers_until_large(w, x):
    def layer(x, _):
        fx.throw("stop", x.sum(), when=x[0] > 1)
        return jnp.sqrt(jnp.abs(x @ w)), None

    return lax.scan(layer, x, length=2)[0].sum()


def test_lanes_that_leave_on_their_own_share_one_copy_of_the_weights():
    each = jax.vmap(fx.catch(layers_until_large, {"stop": lambda x: x}), (None, 0))
    w, xs = jnp.ones((100, 100), F), jnp.ones((7, 100), F)
    for f in each, jax.grad(lambda *args: each(*args).sum()):
        sizes = [var.aval.size for eqn in equations(jax.make_jaxpr(f)(w, xs)) for var in eqn.outvars]
        assert max(sizes) < 7 * w.size


def test_a_nan_in_one_lane_stays_out_of_the_gradient_of_one_that_has_left():
    each = jax.vmap(jax.grad(fx.catch(layers_until_large, {"stop": lambda x: x}), (0, 1)), (None, 0))
    by_w, by_x = each(jnp.ones((100, 100), F), jnp.stack([jnp.zeros(100, F), jnp.full(100, 2, F)]))
    assert np.isnan(by_w[0]).all() and (by_w[1] == 0).all() and (by_x[1] == 1).all()
