import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import effects as fx
from tests.helpers import assert_same, refused

KEY = jax.random.key(0)
IMAGES = np.random.default_rng(0).normal(2, 3, (4, 3, 5, 2)).astype("f4")


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("axis", [-1, 1])
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_has_flaxs_numbers_and_gradients(run, axis, dtype, training):
    x, size = IMAGES.astype(dtype), IMAGES.shape[axis]
    values = dict(
        zip(["scale", "bias", "mean", "var"], np.arange(1, 1 + 4 * size, dtype="f4").reshape(4, size), strict=True)
    )
    params, stats = fx.split(values, ("scale", "bias"))

    def loss(y):
        return jnp.sin(y).mean()

    def with_flax(params):
        layer = nn.BatchNorm(not training, axis, momentum=0.9, epsilon=0.1)
        y, updated = layer.apply({"params": params, "batch_stats": stats}, x, mutable="batch_stats")
        return loss(y), updated["batch_stats"]

    def named(params, stats):
        return {f"params/a/{k}": v for k, v in params.items()} | {f"a/{k}": v for k, v in stats.items()}

    with jax.numpy_dtype_promotion("standard"):
        (want, new_stats), grads = jax.value_and_grad(with_flax, has_aux=True)(params)
    f = fx.value_and_grad(
        lambda: loss(fx.nn.batch_norm(x, name="a", training=training, momentum=0.9, epsilon=0.1, axis=axis))
    )
    assert_same(
        run(f, named(params, stats)), ((want, named(grads, {})), named(params, new_stats)), rtol=1e-4, atol=1e-5
    )


def test_linear(run):
    f = lambda x: fx.nn.linear(x, 300, name="a")
    x = np.random.default_rng(0).normal(size=(2, 3, 100)).astype("f4")
    state = fx.with_state(f).init(KEY, x)
    assert_same((state["params/a/w"].std(), state["params/a/b"]), (0.1, np.zeros(300, "f4")), atol=0.003)
    state["params/a/b"] += 1
    assert_same(run(f, state, x)[0], x @ np.asarray(state["params/a/w"]) + 1, atol=1e-5)


@pytest.mark.parametrize(
    "f, words",
    [
        (lambda x: fx.nn.linear(fx.nn.linear(x, 3, name="a"), 3, name="a"), ["'params/a/w'"]),
        (lambda x: fx.nn.linear(x.sum(), 3, name="a"), ["'a'", "feature"]),
        (lambda x: fx.nn.linear(x, 3, name=""), ["non-empty"]),
        (lambda x: fx.nn.batch_norm(x, name="a", training=True, axis=4), ["'a'", "axis=4"]),
        (lambda x: fx.nn.batch_norm(x, name="a", training=x.sum() > 0), ["'a'", "static"]),
        (lambda x: fx.nn.batch_norm(x, name="a", training="no"), ["'a'", "bool"]),
    ],
)
def test_refusals(f, words):
    with refused(*words):
        fx.with_state(f).init(KEY, IMAGES)


def test_batch_norm_under_vmap_needs_its_axis_name():
    g = fx.with_state(jax.vmap(lambda x: fx.nn.batch_norm(x, name="a", training=True)))
    with refused("'a/mean'", "pmean"):
        g.init(KEY, IMAGES)


def normalised(x):
    wide = x.astype("c16" if np.iscomplexobj(x) else "f8")
    return ((wide - wide.mean(0)) / np.sqrt(wide.var(0) + 1e-5)).astype(x.dtype), wide.var(0).astype("f4")


@pytest.mark.parametrize("lanes", [False, True])
@pytest.mark.parametrize("x", [1e4 + IMAGES.reshape(-1, 2), IMAGES[0, 0] + 1j * IMAGES[1, 0]], ids=["far", "complex"])
def test_batch_norm_has_numpys_variance(run, x, lanes):
    f = lambda x: fx.nn.batch_norm(x, name="a", training=True, momentum=0.0, axis_name="i" if lanes else None)
    f = jax.vmap(f, axis_name="i") if lanes else f
    y, state = run(f, fx.with_state(f).init(None, x), x)
    assert_same((y, state["a/var"]), normalised(x), atol=2e-3)


def test_batch_norm_keeps_no_half_of_a_complex_mean():
    g = fx.with_state(lambda x: fx.nn.batch_norm(x, name="a", training=True))
    with refused("'a/mean'", "complex"):
        g(g.init(None, IMAGES), IMAGES * 1j)


def test_only_init_may_leave_out_the_axis_of_batch_norm():
    g = fx.with_state(lambda x: fx.nn.batch_norm(x, name="a", training=True, axis_name="batch"))
    state = g.init(None, IMAGES[0])
    with refused("'a'", "'batch'"):
        g(state, IMAGES[0])


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("x", [IMAGES, IMAGES.astype("i4"), IMAGES.astype("f8")], ids=lambda x: str(x.dtype))
def test_layers_under_disable_jit(training, x):
    def f(x):
        y = fx.nn.batch_norm(x, name="a", training=training) + fx.nn.linear(x, 2, name="b")
        return y, fx.nn.dropout(x, 0.5, training=True)

    state = fx.with_state(f).init(KEY, x)
    with jax.disable_jit():
        got = fx.with_state(f)(state, x)
    assert_same(got, fx.with_state(f)(state, x), atol=1e-5)
