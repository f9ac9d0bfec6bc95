import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from jax import lax

import effects as fx
from tests.helpers import F, assert_same, draw, get, put, refused, repeat, seeded, sharded


def distinct(*values):
    flat = np.concatenate([np.ravel(value) for value in values])
    return len(set(flat.tolist())) == len(flat)


def test_draws_are_uniform_and_uncorrelated_across_steps_lanes_and_seeds():
    g = fx.with_state(jax.vmap(lambda: repeat(draw, 40), axis_size=30))
    cube = np.stack([g(seeded(seed))[0] for seed in range(20)])
    assert scipy.stats.kstest(cube.ravel(), "uniform").pvalue > 0.01
    for axis in range(3):
        assert abs(np.corrcoef(cube.ravel(), np.roll(cube, 1, axis).ravel())[0, 1]) < 0.03


def test_nearby_seeds_do_not_share_a_stream():
    g = fx.with_state(lambda: jnp.stack([jax.random.bits(fx.next_key(), dtype="u4") for _ in range(8)]))
    assert distinct(*(g(seeded(seed))[0] for seed in range(8)))


def test_a_loop_test_and_body_both_draw(run):
    def f():
        def test(c):
            fx.log("u", draw())
            return c < 3

        lax.while_loop(test, lambda c: (fx.log("u", draw()), c + 1)[1], 0)
        fx.log("u", draw())

    (_, logs), _ = run(fx.with_logs(f, capacity=9), seeded())
    assert logs["u"].count == 8
    assert distinct(logs["u"].trim())


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_shared_along_one_axis(run, wrap):
    grid = run(jax.vmap(jax.vmap(wrap(lambda: draw("b")), axis_size=3, axis_name="b"), axis_size=2), seeded())[0]
    assert distinct(grid[:, 0])
    assert_same(grid, grid[:, :1] * np.ones((2, 3), "f4"))


def test_lanes_draw_the_same_keys_inside_and_outside():
    inside = fx.with_state(jax.vmap(draw, axis_size=4))(seeded())[0]
    outside = fx.with_state(lambda: draw()[None], axis_name="d")
    assert_same(jax.vmap(outside, None, (0, None), "d", 4)(seeded())[0][:, 0], inside)
    assert_same(sharded(outside, jax.P(), (jax.P("d"), jax.P()))(seeded())[0], inside)
    assert_same(fx.with_state(sharded(lambda: draw()[None], ()))(seeded())[0], inside)


def test_independent_copies_must_be_asked_for():
    with refused("'rng'", "axis_name"):
        sharded(fx.with_state(draw), jax.P(), jax.P())(seeded())
    copies = fx.with_state(lambda: repeat(draw, 2), axis_name=())
    assert_same(sharded(copies, jax.P(), jax.P())(seeded())[0], copies(seeded())[0])


def test_reseeding_inside_a_loop_persists(run):
    def f():
        repeat(lambda: (draw(), put("rng", jax.random.key(5))), 2)
        return draw()

    assert run(f, seeded())[0] == run(draw, seeded(5))[0]


def test_every_form_of_key_is_a_stream(run):
    f = lambda: (draw(), lax.cond(get("rng").ndim >= 0, draw, draw))
    assert run(f, seeded())[0] == run(f, {"rng": np.asarray(jax.random.PRNGKey(0))})[0]
    state = fx.with_state(f).init(jax.random.key(0, impl="rbg"))
    assert distinct(*run(f, state)[0])
    assert fx.with_state(f).init(jax.random.key(0))["rng"].dtype == np.uint32


@pytest.mark.parametrize(
    "state", [{}, {"rng": 0}, {"rng": np.zeros(3, "u4")}, {"rng": jax.random.split(jax.random.key(0))}]
)
def test_a_draw_needs_one_key(state):
    with refused("'rng'", "jax.random.key"):
        fx.with_state(draw)(state)


def test_a_model_that_draws_needs_a_key_for_init():
    with refused("'rng'", "key"):
        fx.with_state(draw).init(None)


def test_dropout(run):
    x = jnp.ones(20_000, jnp.bfloat16)
    y = run(lambda x: fx.nn.dropout(x, 0.75, training=True), seeded(), x)[0]
    assert (set(y.tolist()), y.dtype) == ({0, 4}, x.dtype)
    assert_same(y.astype(F).mean(), 1.0, atol=0.05)
    assert run(jax.value_and_grad(lambda x: fx.nn.dropout(x, 1.0, training=True)), seeded(), F(1))[0] == (0, 0)
    assert run(lambda x: fx.nn.dropout(x, 0.5, training=False), {}, F(1))[0] == 1
    with refused("rate", "1.5"):
        fx.nn.dropout(x, 1.5, training=True)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_no_key_made_from_a_stored_stream_is_a_drawn_one(impl):
    def f():
        lanes = jax.vmap(fx.next_key, axis_size=4)
        return jnp.concatenate([lanes(), repeat(lanes, 2).ravel()])

    drawn, made, state = [], [], {"rng": jax.random.key(0, impl=impl)}
    for _ in range(4):
        stream = state["rng"]
        made += [stream, *jax.random.split(stream, 8), *(jax.random.fold_in(stream, i) for i in range(8))]
        for g in fx.with_state(f), fx.with_state(lambda: [fx.next_key()]):
            keys, state = g(state)
            drawn += list(keys)
    drawn, made = ({tuple(jax.random.key_data(key).tolist()) for key in keys} for keys in (drawn, made))
    assert (len(drawn), drawn & made) == (52, set())


def from_stream(stream):
    return jax.random.key_data(fx.next_key(stream=stream))


def test_a_stream_is_independent_of_the_others(run):
    def f(others):
        return repeat(lambda: ([from_stream(name) for name in others], from_stream("a"))[1], 3)

    state = fx.with_state(lambda: f([None, "b"])).init(jax.random.key(0))
    assert set(state) == {"rng", "rng/a", "rng/b"}
    (alone, after), (among, _) = run(lambda: f([]), state), run(lambda: f([None, "b"]), state)
    assert alone.tolist() == among.tolist() and len(np.unique(alone, axis=0)) == 3
    assert after["rng/b"].tolist() == state["rng/b"].tolist()


def test_a_stream_is_never_scoped_or_stacked_and_layers_share_a_trace():
    traces = []
    layer = jax.jit(lambda: (traces.append(1), fx.nn.dropout(jnp.ones(64), 0.5, training=True, stream="drop"))[1])
    f, state = lambda: [fx.scope(name)(layer)() for name in "pq"], {"rng/drop": jax.random.key(0)}
    fx.with_state(f)(state)
    assert len(traces) == 1
    masks, _ = fx.with_state(fx.vmap(f, axis_size=2, state_axes={"*": 0}))(state)
    assert len(np.unique(np.concatenate(masks), axis=0)) == 4


@pytest.mark.parametrize("stream, words", [("a", ["'rng/a'", "jax.random.key"]), ("", ["stream="]), (0, ["stream="])])
def test_bad_streams(stream, words):
    with refused(*words):
        fx.with_state(lambda: from_stream(stream))(seeded())
