"""Add, max, min and set from lanes, against NumPy's unbuffered updates."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import grad, jit, lax, vmap

import effects as fx
from tests.helpers import XS, F, add, assert_same, get, make_mesh, put, refused, sharded, tap, with_backward

KINDS = {"add": np.add.at, "max": np.maximum.at, "min": np.minimum.at, "set": np.ndarray.__setitem__}
kinds = pytest.mark.parametrize("kind", KINDS)
RANDOM = np.random.default_rng(7)
PLACES, VALUES = RANDOM.integers(-3, 3, (3, 4), "i4"), RANDOM.normal(size=(3, 4, 2)).astype("f4")


def update(kind):
    return getattr(fx, f"{kind}_state")


def each(f):
    return lambda *xs: lax.scan(lambda _, x: (None, f(*x)), None, xs)[1]


def counted(f):
    return lambda *xs: lax.while_loop(lambda i: i < 3, lambda i: (f(*(jnp.asarray(x)[i] for x in xs)), i + 1)[1], 0)


#: Each runs f(places[step, lane], values[step, lane]) for all steps and lanes.
LAYOUTS = {
    "scan(scan)": lambda f: each(each(f)),
    "scan(vmap(jit))": lambda f: each(vmap(jit(f))),
    "while(vmap)": lambda f: counted(vmap(f)),
    "vmap(vmap)": lambda f: vmap(vmap(f)),
    "scan(shard_map)": lambda f: each(sharded(vmap(f), out_specs=None)),
    "vmap(scan)": lambda f: vmap(each(f), 1),
    "vmap(while)": lambda f: vmap(counted(f), 1),
}


@kinds
@pytest.mark.parametrize("rows", [3, pytest.param(100, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_indexed_updates_under_a_condition(kind, layout, rows):
    def one(place, x):
        lax.cond(x[0] > -0.5, lambda: update(kind)("t", x, at=place), lambda: None)

    table, taken = np.full((rows, 2), 0.25, "f4"), VALUES[..., 0] > -0.5
    g = jit(fx.with_state(LAYOUTS[layout](one)))
    if kind == "set" and layout in ("vmap(scan)", "vmap(while)"):
        with refused("'t'", "other lanes"):
            g({"t": table}, PLACES, VALUES)
        return
    want = table.copy()
    KINDS[kind](want, PLACES[taken], VALUES[taken])
    assert_same(g({"t": table}, PLACES, VALUES)[1], {"t": want})


@kinds
@pytest.mark.parametrize(
    "at", [np.s_[::-2], np.s_[1, None, 1:], np.s_[..., np.array([2, 0])], np.eye(3, 4, dtype=bool), np.s_[3:], ()]
)
def test_an_index_means_what_it_does_in_numpy(kind, at):
    want = np.arange(12, dtype="f4").reshape(3, 4)
    values = 7 - want[at]
    _, new = fx.with_state(jit(lambda: update(kind)("t", values, at=at)))({"t": want.copy()})
    KINDS[kind](want, at, values)
    assert_same(new["t"], want)


@pytest.mark.parametrize("dtype", ["float32", "int8", "bool"])
def test_extremes_start_at_the_limits(run, dtype):
    f = vmap(lambda x: (fx.max_state("high", x), fx.min_state("low", x)))
    xs = -np.arange(6).reshape(3, 2).astype(dtype) if dtype != "bool" else np.array([[0, 1], [0, 1]], bool)
    assert_same(run(f, fx.with_state(f).init(None, xs), xs)[1], {"high": xs.max(0), "low": xs.min(0)})


@pytest.mark.parametrize("kind", ["add", "set"])
def test_gradient_through_rows(run, kind):
    places, table = np.array([2, 0, 1, 4], "i4"), jnp.ones(4, F)

    def loss(xs):
        vmap(jit(lambda place, x: update(kind)("t", x * x, at=place)))(places, xs)
        return jnp.sin(get("t")).sum()

    want = grad(lambda xs: jnp.sin(getattr(table.at[places], kind)(xs * xs)).sum())(XS)
    assert_same(run(grad(loss), {"t": table}, XS)[0], want)


@pytest.mark.parametrize("wrap", [jit, lambda f: with_backward(f, lambda g: g), grad])
def test_a_while_loop_under_lanes_is_not_taken_for_a_read(run, wrap):
    def f(x):
        add("t", x, at=0)
        vmap(counted(lambda place: add("t", 1, at=place)), 1)(PLACES)
        return x

    want = np.bincount(PLACES.ravel() % 50, minlength=50).astype("f4") + 2 * np.eye(50, dtype="f4")[0]
    assert_same(run(jit(wrap(f)), {"t": np.zeros(50, "f4")}, F(2))[1], {"t": want})


def test_a_per_lane_condition_along_an_explicit_axis():
    def one(x):
        lax.cond(
            x > 2, lambda: (add("sum", x), fx.min_state("low", x), add("t", x, at=1), fx.log("x", x))[0], lambda: None
        )

    with jax.set_mesh(make_mesh(jax.sharding.AxisType.Explicit)):
        g = jit(fx.with_logs(fx.with_state(vmap(one)), capacity=4))
        (_, new), logs = g({"sum": F(0), "low": F(9), "t": XS}, jax.device_put(XS, jax.P("d")))
    assert_same((new, logs["x"].trim()), ({"sum": 7.0, "low": 3.0, "t": XS + np.float32([0, 7, 0, 0])}, XS[2:]))


@kinds
def test_memory_does_not_grow_with_lanes(kind):
    table = jnp.zeros(2**16, F)
    f = vmap(jit(lambda place: lax.cond(place > 3, lambda: update(kind)("t", 1, at=place), lambda: None)))
    compiled = jit(fx.with_state(f)).lower({"t": table}, jnp.arange(256)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 2 * table.nbytes


@pytest.mark.parametrize(
    "f, words",
    [
        (lambda: add("t", 1, at=(0, 0)), ["at that index"]),
        (lambda: put("t", XS, at=slice(2)), ["at that index"]),
        (lambda: add("t", 1, at=[0, 1]), ["list", "array"]),
        (lambda: add("t", 1, at="row"), ["at that index"]),
        (lambda: fx.max_state("t", {"a": 1}, at=0), []),
        (lambda: vmap(lambda x: put("t", x * XS))(XS), ["max_state", "at="]),
        (lambda: grad(lambda x: (fx.max_state("t", x), get("t").sum())[1])(F(1)), ["derivative", "stop_gradient"]),
    ],
)
def test_refusals_name_the_slot(run, f, words):
    with refused("'t'", *words):
        run(f, {"t": XS})


def test_a_refused_update_changes_nothing(run):
    def f():
        with refused("'t'"):
            add("t", (F(1), np.ones(3, "f4")), at=0)

    assert_same(run(f, {"t": (XS, XS)})[1], {"t": (XS, XS)})


def test_init_gives_a_sum_the_dtype_of_a_sum():
    g = fx.with_state(vmap(lambda x: add("n", x)))
    ones = np.ones(300, "i1")
    assert_same(g(g.init(None, ones), ones)[1], {"n": jnp.sum(ones)})
    with refused("'n'", "init="):
        fx.with_state(lambda: add("n", 1, at=0)).init(None)


def in_lanes(f, **options):
    return fx.vmap(f, state_axes={"*": 0}, **options)


def in_steps(f, **options):
    return lambda xs: fx.scan(lambda c, x: (c, f(x)), (), xs, state_axes={"*": 0}, **options)[1]


def keep(g):
    put("last", g * get("factor", init=F(2)))
    add("sum", g, init=F(1))
    fx.max_state("rows", g, init=jnp.zeros(2, F), at=1)


STACKS = {
    "vmap": (in_lanes, (4,)),
    "named vmap": (lambda f: in_lanes(jit(f), axis_name="i"), (4,)),
    "scan": (in_steps, (4,)),
    "reverse scan(checkpoint)": (lambda f: in_steps(jax.checkpoint(f), reverse=True), (4,)),
    "jit(scan(jit))": (lambda f: jit(in_steps(jit(f))), (4,)),
    "vmap(vmap)": (lambda f: in_lanes(in_lanes(f)), (2, 3)),
    "vmap(scan)": (lambda f: in_lanes(in_steps(f)), (2, 3)),
    "scan(vmap)": (lambda f: in_steps(in_lanes(f)), (2, 3)),
    "scan(scan)": (lambda f: in_steps(in_steps(f)), (2, 3)),
}


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize(
    "where",
    ["outside", *(pytest.param(where, marks=pytest.mark.sweep) for where in ("inside", "outside, jit disabled"))],
)
def test_a_backward_rule_updates_its_own_part_of_a_stack(stack, where):
    (mapped, shape), square = STACKS[stack], lambda x: tap(keep)(x) ** 2
    xs = 1 + np.arange(np.prod(shape), dtype="f4").reshape(shape)
    g = fx.with_state(mapped(grad(square)) if where == "inside" else grad(lambda xs: mapped(square)(xs).sum()))
    state = g.init(None, xs)
    with jax.disable_jit("disabled" in where):
        slopes, new = g(state | {"factor": xs}, xs)
    want = {"factor": xs, "last": 2 * xs * xs, "sum": 1 + 2 * xs, "rows": np.stack([0 * xs, 2 * xs], -1)}
    assert_same((slopes, new), (2 * xs, want))


def test_a_backward_rule_sees_its_part_of_what_the_forward_pass_read(run):
    f = in_steps(with_backward(lambda x: x * get("w"), lambda g: g * get("w")))
    assert_same(run(grad(lambda xs: (f(xs).sum(), put("w", 0 * XS))[0]), {"w": XS}, XS)[0], XS)


def test_a_backward_rule_that_cannot_tell_its_lane_is_refused():
    f = in_lanes(vmap(tap(lambda g: add("sum", g)), axis_name="i"), axis_name="i")
    with refused("'sum'", "axis_name"):
        fx.with_state(grad(lambda xs: (f(xs) ** 2).sum()))({"sum": XS[:2]}, XS.reshape(2, 2))


@pytest.mark.rejected_with("jax_custom_jvp3")
def test_a_stack_does_not_disturb_custom_functions_without_effects(run, standard_promotion):
    from equinox import internal as eqxi

    inner = with_backward(jnp.sin, lambda g: 3 * g)
    outer = jax.custom_jvp(jnp.cos)
    outer.defjvp(lambda xs, dots: (inner(xs[0]), dots[0] * inner(xs[0])))

    def f(x, in_opaque_body=False):
        step = lambda c: (c[0] + 1, inner(c[1]))
        x = x[None].at[0].apply(with_backward(jnp.cos, lambda g: g))[0] if in_opaque_body else x
        return outer(eqxi.while_loop(lambda c: c[0] < 2, step, (0, x), kind="checkpointed", max_steps=4)[1])

    assert_same(run(grad(lambda xs: in_steps(f)(xs).sum()), {}, XS)[0], grad(lambda xs: lax.map(f, xs).sum())(XS))
    opaque = lambda x: f(x, True)
    assert_same([run(in_steps(opaque), {}, XS)[0], in_steps(opaque)(XS)], [lax.map(opaque, XS)] * 2)


@pytest.mark.parametrize("backward", [lambda g: (put("w", g), g)[1], lambda g: g * get("w")])
def test_a_summed_cotangent_cannot_be_matched_with_a_lanes_slot(backward):
    f = in_lanes(with_backward(lambda x: x, backward), in_axes=None, axis_size=4)
    with refused("'w'", "summed"):
        fx.with_state(grad(lambda x: f(x) @ XS))({"w": XS}, F(1))


def test_an_indexed_update_in_a_loop_in_a_branch_in_shards(run):
    def shard(x):
        def count():
            lax.while_loop(lambda i: i < 2, lambda i: (add("counts", 1, at=x[0].astype(int)), i + 1)[1], 0)

        lax.cond(get("on"), count, lambda: None)
        return x

    assert run(sharded(shard), {"counts": np.zeros(6, "i4"), "on": True}, XS)[1]["counts"].tolist() == [
        0,
        2,
        2,
        2,
        2,
        0,
    ]
