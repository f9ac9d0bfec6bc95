import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import effects as fx
from tests.helpers import XS, F, add, assert_same, draw, equations, get, put, refused, scanned, seeded, tick

AXES = {"params/w": -1, "last": 0, "sum": 0, "n": None}


def layer(x, scale):
    y = jnp.sin(x * fx.param("w", np.ones(2, "f4")) + get("last", init=jnp.zeros(2, F))) * scale
    put("last", y)
    add("sum", y.sum())
    return tick(y), y[0]


def layers_by_hand(w, last, x, order):
    ys = [None] * 4
    for i in order:
        x = ys[i] = jnp.sin(x * w[:, i] + last[i]) * XS[i]
    return x.sum(), jnp.stack(ys)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, jax.disable_jit])
def test_a_stack_and_its_gradient(mode, reverse):
    w, last, x = np.arange(8, dtype="f4").reshape(2, 4) / 8, np.arange(8, dtype="f4").reshape(4, 2), XS[:2]
    state = {"params/net/w": w, "net/last": last, "net/sum": XS, "net/n": 0}
    stack = fx.scope("net")(lambda: fx.scan(layer, jnp.asarray(x), XS, state_axes=AXES, reverse=reverse)[0].sum())
    with mode():
        (y, grads), new = fx.with_state(fx.value_and_grad(stack))(state)
    (want, ys), slopes = jax.value_and_grad(layers_by_hand, has_aux=True)(w, last, x, range(4)[:: -1 if reverse else 1])
    assert_same((y, grads), (want, {"params/net/w": slopes}), rtol=1e-4)
    assert_same(new, state | {"net/last": ys, "net/sum": XS + ys.sum(1), "net/n": 4}, rtol=1e-4)
    assert jax.tree.map(np.shape, fx.with_state(stack).init(None)) == jax.tree.map(np.shape, state)


def test_a_stack_is_sliced_by_the_scan_itself_at_any_depth():
    def program(depth):
        g = fx.with_state(lambda x: fx.scan(layer, x, np.ones(depth, "f4"), state_axes=AXES))
        return [eqn.primitive.name for eqn in equations(jax.make_jaxpr(g)(g.init(None, XS[:2]), XS[:2]))]

    assert program(3) == program(300)
    assert not {"dynamic_slice", "dynamic_update_slice", "gather", "scatter"} & set(program(3))


def test_an_ensemble_of_stacks_from_one_seed(run):
    def block(x, _):
        return x + get("own", init=jax.random.uniform) + get("tied", init=jax.random.uniform) + get(
            "/all", init=1.0
        ), None

    def member():
        return fx.scan(block, 0.0, length=3, state_axes={"own": 0, "tied": None})[0]

    ensemble = fx.vmap(member, axis_size=2, state_axes={"*": 0})
    state = fx.with_state(ensemble).init(jax.random.key(0))
    assert jax.tree.map(np.shape, state) == {"own": (2, 3), "tied": (2,), "all": ()}
    assert len(set(state["own"].ravel().tolist())) == 6
    assert_same(run(ensemble, state)[0], state["own"].sum(1) + 3 * state["tied"] + 3)


def test_each_member_trains_its_own_parameters(run):
    def train(target):
        _, grads = fx.value_and_grad(lambda: (fx.param("w", 0.0) - target) ** 2)()
        fx.set_states({name: get(name) - 0.25 * grad for name, grad in grads.items()})
        return target

    assert_same(
        run(fx.vmap(scanned(train, 2), state_axes={"*": 0}), {"params/w": 0 * XS}, XS)[1], {"params/w": 0.75 * XS}
    )


def test_inits_from_each_lanes_or_steps_data():
    assert_same(
        fx.with_state(fx.vmap(lambda x: get("v", init=2 * x), state_axes={"v": 0})).init(None, XS), {"v": 2 * XS}
    )
    stack = lambda xs: fx.scan(lambda c, x: (c, get("v", init=2 * x)), (), xs, state_axes={"v": 0})
    assert_same(fx.with_state(stack).init(None, XS), {"v": 2 * XS})


def test_a_lane_reads_its_own_additions_and_shares_the_stream(run):
    def lane(x):
        scanned(lambda c: (add("s", c), get("s"))[1])(x)
        return draw()

    draws, state = run(fx.vmap(lane, state_axes={"*": 0}), seeded() | {"s": 0 * XS}, XS)
    assert_same(state["s"], 4 * XS)
    assert_same(draws, run(jax.vmap(lambda _: draw()), seeded(), XS)[0])


def test_plain_lanes_inside_stacked_ones(run):
    f = fx.vmap(jax.vmap(lambda x: add("s", x)), state_axes={"s": 0})
    assert_same(run(f, {"s": XS[:2]}, XS.reshape(2, 2))[1], {"s": np.array([4, 9], "f4")})


def in_lanes(f, axes):
    return fx.vmap(f, state_axes=axes)


def in_steps(f, axes):
    return lambda xs: fx.scan(lambda c, x: (c, f(x)), (), xs, state_axes=axes)[1]


@pytest.mark.parametrize("mapped", [in_lanes, in_steps])
@pytest.mark.parametrize(
    "f, axes, words",
    [
        (lambda x: get("v"), {"w": 0}, ["'v'", "state_axes"]),
        (lambda x: get("short"), {"*": 0}, ["'short'", "float32[2]", "4"]),
        (lambda x: get("v"), {"*": 1}, ["'v'", "axis 1"]),
        (lambda x: get("v") + get("/v")[0], {"*": 0}, ["'v'", "both"]),
        (lambda x: x, {"*": "rows"}, ["state_axes"]),
    ],
)
def test_refusals(mapped, f, axes, words):
    with refused(*words):
        fx.with_state(jax.grad(lambda xs: mapped(f, axes)(xs).sum()))({"v": XS, "short": XS[:2]}, XS)


def test_a_branch_of_one_lane_writes_only_that_lane(run):
    f = fx.vmap(lambda x: lax.cond(x > 2, lambda: put("v", x), lambda: None), state_axes={"v": 0})
    assert run(f, {"v": 0 * XS}, XS)[1]["v"].tolist() == [0, 0, 3, 4]


@pytest.mark.parametrize("outer", ["", "model/"])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_an_absolute_scope_is_shared_but_may_stack_its_own(outer, wrap):
    block = wrap(lambda x: x * fx.param("w", F(2)))

    def step(x, _):
        with fx.scope("/tied"):
            x = fx.scope("b")(block)(fx.scope("a")(block)(x))
            x = fx.scan(lambda x, _: (block(x), None), x, length=2, state_axes={"params/w": 0})[0]
        return block(x), None

    model = lambda x: fx.scan(step, x, length=3, state_axes={"params/*": 0})[0]
    g = fx.with_state(fx.scope(outer[:-1])(model) if outer else model)
    state = g.init(None, F(1))
    shapes = {"params/tied/a/w": (), "params/tied/b/w": (), "params/tied/w": (2,), f"params/{outer}w": (3,)}
    assert jax.tree.map(np.shape, state) == shapes
    assert g(state | {"params/tied/b/w": F(0.5)}, F(1))[0] == 8**3


def at_index(position, row):
    put("cache", row, at=position)
    return get("cache")


def twice(position, row):
    add("cache", row - get("cache")[position] - 1, at=position)
    add("cache", 1, at=position)
    return get("cache")


def as_whole(position, row):
    put("cache", cache := lax.dynamic_update_index_in_dim(get("cache"), row, position, 0))
    return cache


@pytest.mark.parametrize("remember", [at_index, twice, as_whole, jax.jit(at_index), jax.jit(as_whole)])
@pytest.mark.parametrize("axis, reverse", [(0, False), (1, True)])
def test_rows_of_a_stacked_cache_are_updated_in_place(remember, axis, reverse):
    def ours(x, position, cache):
        layer = lambda x, _: (jnp.sin(remember(position, x).sum(0)), None)
        stack = lambda: fx.scan(layer, x, length=3, state_axes={"cache": axis}, reverse=reverse)[0]
        y, state = fx.with_state(stack)({"cache": cache})
        return y, state["cache"]

    def unrolled(x, position, cache):
        cache = jnp.moveaxis(cache, axis, 0)
        for layer in range(3)[:: -1 if reverse else 1]:
            cache = cache.at[layer, position].set(x)
            x = jnp.sin(cache[layer].sum(0))
        return x, jnp.moveaxis(cache, 0, axis)

    def lanes_and_gradients(f):
        total = lambda *args: sum(jnp.cos(part).sum() for part in f(*args))
        both = jax.vmap(lambda *args: (f(*args), jax.grad(total, (0, 2))(*args)), (None, 0, None))
        return jax.jit(both)(XS, np.array([5, 63]), cache)

    cache = np.moveaxis(np.random.default_rng(0).normal(size=(3, 64, 4)).astype("f4") / 8, 0, axis)
    assert_same(lanes_and_gradients(ours), lanes_and_gradients(unrolled), rtol=1e-4, atol=1e-4)
    (scan,) = (eqn for eqn in jax.make_jaxpr(ours)(XS, 5, cache).eqns if eqn.primitive.name == "scan")
    assert max(var.aval.size for var in scan.outvars) == 3 * 4
