import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import effects as fx
from tests.helpers import XS, F, add, assert_same, draw, get, make_mesh, put, refused, scanned, seeded, sharded, tick

checked = pytest.mark.parametrize("check_vma", [True, False])


@checked
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint, scanned])
def test_a_common_value_is_written_through_any_body(run, check_vma, wrap):
    f = sharded(wrap(lambda x: (put("m", lax.pmean(x[0], "d") + 0 * get("m")), x)[1]), check_vma=check_vma)
    assert run(f, {"m": F(0)}, XS)[1] == {"m": 2.5}


DIFFERING = {
    "index": lambda x: put("m", lax.axis_index("d").astype(F)),
    "permuted": lambda x: put("m", lax.ppermute(F(1), "d", [(0, 1)])),
    "scattered": lambda x: put("m", lax.psum_scatter(XS, "d")),
    "branch": lambda x: lax.cond(x[0] > 2, lambda: put("m", 1), lambda: None),
    "loop": lambda x: lax.while_loop(lambda c: c < 3, lambda c: (put("m", get("m") + 1), c + 1)[1], x[0]),
    "later step": lambda x: lax.scan(lambda c, _: (x[0], put("m", c)), 0 * lax.stop_gradient(x[0]), length=2),
    "drawn": lambda x: put("m", draw()),
}


@checked
@pytest.mark.parametrize("case", DIFFERING)
def test_a_value_that_differs_is_refused(run, check_vma, case):
    f = sharded(lambda x: (DIFFERING[case](x), x)[1], check_vma=check_vma)
    with refused("'m'", "pmean"):
        run(f, seeded() | {"m": F(0)}, XS)


def test_a_value_that_differs_is_refused_before_its_derivative_is_taken(run):
    f = sharded(jax.jit(jax.grad(lambda x: (put("m", x[0]), x[0] * get("m"))[1])))
    with refused("'m'", "pmean"):
        run(f, {"m": F(0)}, XS)


OUTSIDE = {
    "checked": lambda g: jax.jit(sharded(g, (P(), P("d")), (P("d"), P()))),
    "unchecked": lambda g: sharded(g, (P(), P("d")), (P("d"), P()), check_vma=False),
    "unchecked, of jit": lambda g: jax.jit(sharded(jax.jit(g), (P(), P("d")), (P("d"), P()), check_vma=False)),
    "pmap": lambda g: lambda state, x: jax.pmap(g, "d", in_axes=(None, 0), out_axes=(0, None))(state, x[:, None]),
}


@pytest.mark.parametrize("outside", OUTSIDE)
@pytest.mark.parametrize("case", DIFFERING)
def test_a_value_that_differs_is_refused_with_the_shards_outside(case, outside):
    f = OUTSIDE[outside](fx.with_state(lambda x: (DIFFERING[case](x), x)[1], axis_name="d"))
    for _ in range(2):
        with refused("'m'", "pmean"):
            f(seeded() | {"m": F(0)}, XS)


@pytest.mark.parametrize("outside", OUTSIDE)
def test_a_common_value_is_written_and_differentiated_with_the_shards_outside(outside):
    g = fx.with_state(lambda x: (put("m", get("m") * lax.pmean(x[0], "d")), x)[1], axis_name="d")
    assert jax.value_and_grad(lambda m: OUTSIDE[outside](g)({"m": m}, XS)[1]["m"])(F(2)) == (5, 2.5)


def test_pmap_takes_copies_of_the_state_to_be_equal_and_knows_its_common_arguments():
    g = fx.with_state(lambda x, rate: put("w", get("w") - rate * lax.pmean(x, "d")), axis_name="d")
    assert jax.pmap(g, "d", in_axes=(0, 0, None))({"w": np.ones(4, "f4")}, XS, F(2))[1]["w"].tolist() == [-4] * 4


def test_an_eager_shard_map_may_look_at_values_unless_it_has_effects():
    def body(effect, x):
        return effect(2 * x) if lax.psum(x.sum(), "d") > 0 else x

    assert_same(fx.with_state(sharded(lambda x: body(jnp.negative, x)))({}, XS)[0], -2 * XS)
    with refused("'n'", "lax.cond"):
        fx.with_state(sharded(lambda x: body(tick, x)))({"n": 0}, XS)


@pytest.mark.parametrize("effect, count", [(lambda: None, 0), (lambda: add("n", 1), 4)], ids=["pure", "with effects"])
def test_a_ref_is_written_once(effect, count):
    def f(x):
        ref = jax.new_ref(x)
        sharded(lambda ref: (effect(), ref.__setitem__(..., ref[...] + 1))[1], out_specs=None)(ref)
        return ref[...]

    y, state = jax.jit(fx.with_state(f))({"n": 0}, XS)
    assert (y.tolist(), state["n"]) == ([2, 3, 4, 5], count)


@checked
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_shards_that_hold_different_lanes_may_only_read(run, wrap, check_vma):
    def lanes(f):
        return jax.vmap(wrap(sharded(f, P(), P(), check_vma=check_vma)), spmd_axis_name="d")

    assert_same(run(lanes(lambda x: x * get("s")), {"s": F(2)}, XS)[0], 2 * XS)
    for effect in lambda x: add("s", x), lambda x: fx.log("s", x):
        with refused("'s'", "spmd_axis_name"):
            run(fx.with_logs(lanes(effect)), {"s": F(0)}, XS)


def every_effect(x):
    add("sum", x), put("v", get("v") * x), fx.log("x", x), tick()
    return fx.nn.dropout(x * get("v") + get("sum"), 0.5, training=True)


@pytest.mark.parametrize("outer", [lambda f: f, scanned], ids=["", "in scan"])
@pytest.mark.parametrize("inner", [lambda f: f, jax.jit], ids=["", "of jit"])
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_auto_axes_and_explicit_axes_change_no_value(kind, inner, outer):
    def program(f, state, x):
        return jax.jit(fx.with_state(fx.with_logs(jax.value_and_grad(lambda x: outer(f)(x).sum()))))(state, x)

    state = {"sum": XS, "v": XS / 4, "n": np.int32(0), "rng": np.zeros(2, "u4")}
    want = program(every_effect, state, XS / 4)
    with jax.set_mesh(make_mesh(kind)):
        if kind == AxisType.Explicit:
            f = jax.sharding.auto_axes(inner(every_effect), out_sharding=P("d"))
        else:
            f = jax.sharding.explicit_axes(inner(every_effect), in_sharding=(P("d"),))
        state = jax.device_put(state, {"sum": P("d"), "v": P("d"), "n": P(), "rng": P()})
        got = program(f, state, jax.device_put(XS / 4, P("d")))
    assert_same(got, want)
    assert jax.typeof(got[1]["v"]) == jax.typeof(state["v"])


def test_a_reduced_parameter_under_shard_map():
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        x, w = jax.device_put(XS, P("d")), jax.device_put(F(3), P(reduced={"d"}))
        loss = lambda x: jax.shard_map(lambda x: x * get("params/w"), out_specs=P("d"))(x).sum()
        (value, grads), _ = jax.jit(fx.with_state(fx.value_and_grad(loss)))({"params/w": w}, x)
        assert (value, jax.sharding.reshard(grads["params/w"], P())) == (30, 10)


@checked
def test_a_read_sees_the_additions_of_all_shards(run, check_vma):
    f = sharded(lambda x: (add("s", x[0]), x * get("s"))[1], check_vma=check_vma)
    assert_same(run(jax.grad(lambda x: f(x).sum()), {"s": F(1)}, XS), (np.full(4, 21, "f4"), {"s": F(11)}))


@checked
def test_each_shard_logs_a_common_value(check_vma):
    f = sharded(lambda x: (fx.log("one", F(1)), x)[1], check_vma=check_vma)
    assert fx.with_logs(f)(XS)[1]["one"].tolist() == [1] * 4


def test_pmap(run):
    f = jax.pmap(lambda x: (add("s", x), put("m", lax.pmean(x, "i")), fx.log("x", x), tick(draw()))[3], "i")
    (draws, logs), state = run(fx.with_logs(f), seeded() | {"s": F(0), "m": F(0), "n": 0}, XS)
    assert (state["s"], state["m"], state["n"], len(set(draws.tolist()))) == (10, 2.5, 1, 4)
    assert_same(logs["x"], XS)


@checked
def test_a_data_by_model_mesh_with_lanes_inside_and_outside(run, check_vma):
    def body(x):
        add("all", x)
        add("rows", 1, shared="model")
        fx.log("x", x)
        return draw("model")

    spec = P("data", "model")
    inner = jax.vmap(jax.vmap(body))
    f = jax.vmap(
        jax.shard_map(inner, mesh=make_mesh(data=2, model=2), in_specs=spec, out_specs=spec, check_vma=check_vma)
    )
    x = np.arange(16, dtype="f4").reshape(2, 4, 2)
    (draws, logs), state = run(fx.with_logs(f), seeded() | {"all": F(0), "rows": 0}, x)
    assert (state["all"], state["rows"], len(set(draws.ravel().tolist()))) == (120, 8, 8)
    assert_same(logs["x"], x.reshape(2, 2, 2, 2).swapaxes(2, 3).ravel())


def test_nested_shard_maps(run):
    mesh = make_mesh(data=2, model=2)
    inner = jax.shard_map(
        lambda x: (add("s", x.sum()), x * draw())[1],
        in_specs=P(None, "model"),
        out_specs=P(None, "model"),
        axis_names={"model"},
    )
    outer = jax.shard_map(inner, mesh=mesh, in_specs=P("data"), out_specs=P("data"), axis_names={"data"})
    y, state = run(jax.jit(outer), seeded() | {"s": F(0)}, np.ones((2, 2), "f4"))
    assert (state["s"], len(set(y.ravel().tolist()))) == (4, 4)


def test_shards_and_lanes_outside_share_one_state():
    g = fx.with_state(lambda x: (add("s", x), add("n", 1), draw())[2], axis_name=("d", "i"))
    f = sharded(jax.vmap(g, (None, 0), (0, None), axis_name="i"), (P(), P("d")), (P("d"), P()))
    draws, state = jax.jit(f)(seeded() | {"s": F(0), "n": 0}, np.arange(8, dtype="f4"))
    assert (state["s"], state["n"], len(set(draws.tolist()))) == (28, 8, 8)


@pytest.mark.parametrize("spec", [P(), P("d")])
def test_independent_copies(spec):
    g = fx.with_state(lambda x: scanned(lambda c: (add("s", c), c)[1])(x), axis_name=())
    state = {"s": jnp.zeros(4 if spec else 1, F)}
    assert_same(sharded(g, (spec, P("d")))(state, XS)[1]["s"], 3 * XS)


def test_per_shard_state_in_a_loop():
    g = fx.with_state(scanned(lambda x: (put("s", get("s") + x), x)[1]))
    assert_same(sharded(g)({"s": XS}, XS)[1]["s"], 4 * XS)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, scanned, lambda f: lambda x: lax.cond(True, f, lambda x: x, x)])
def test_a_write_takes_the_slots_explicit_sharding(run, wrap):
    def f(x):
        put("split", jnp.ones(4, F))
        add("split", 1)
        put("whole", x)
        fx.log("x", x)
        return x * get("split")

    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        state = {"split": jax.device_put(XS, P("d")), "whole": jax.device_put(XS, P())}
        (_, logs), new = run(fx.with_logs(wrap(f), capacity=3), state, state["split"])
    assert jax.tree.map(jax.typeof, new) == jax.tree.map(jax.typeof, state)
    assert_same((new["split"], logs["x"].values[0]), (2 * XS / XS, XS))


def test_explicit_sharding_without_a_mesh_context():
    state = {"w": jax.device_put(XS, jax.NamedSharding(make_mesh(AxisType.Explicit), P("d")))}
    g = fx.with_state(lambda: (get("w"), put("w", np.ones(4, "f4"))))
    for call in g, jax.jit(g):
        assert call(state)[1]["w"].sharding.is_equivalent_to(state["w"].sharding, 1)


def test_explicit_axes_under_shard_map_and_vmap(run):
    def body(x):
        add("s", x.sum())
        fx.log("x", x)
        return x * draw()

    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        x = jax.device_put(XS, P("d"))
        for f in jax.shard_map(body, out_specs=P("d")), jax.vmap(body):
            (y, logs), state = run(fx.with_logs(f), seeded() | {"s": x}, x)
            assert_same((state["s"], logs["x"].ravel()), (10 + XS, XS))
            assert (state["s"].sharding, len(set((y / x).tolist()))) == (x.sharding, 4)


def test_a_sharded_ensemble(run):
    member = lambda x: (put("w", get("w") + x), x)[1]
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        x = jax.device_put(XS, P("d"))
        new = run(fx.vmap(scanned(member), state_axes={"w": 0}), {"w": x}, x)[1]["w"]
    assert (new.tolist(), new.sharding) == ([4, 8, 12, 16], x.sharding)


def test_a_jitted_bodys_own_shardings_are_kept(run):
    sharding = jax.NamedSharding(make_mesh(), P("d"))
    y, state = run(jax.jit(lambda x: tick(x), in_shardings=sharding, out_shardings=sharding), {"n": 0}, XS)
    assert (y.sharding.is_equivalent_to(sharding, 1), state["n"]) == (True, 1)
