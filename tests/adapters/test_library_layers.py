"""Each library's own layers give the same output, state and gradients through an adapter as in that library."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import effects as fx
from tests.helpers import assert_same, import_nnx

pytestmark = pytest.mark.usefixtures("default_types")
KEY = jax.random.key(0)


class Twins(NamedTuple):
    """One module, in its own library and adapted."""

    params: Any
    state: Any
    #: (params, state, x) -> (y, state)
    apply: Callable
    layer: fx.Layer
    #: From what `layer.unwrap` gives to (params, state).
    parts: Callable


def in_nnx(make, call, x):
    nnx = import_nnx()
    module = make(nnx, nnx.Rngs(0))
    graph, params, streams, state = nnx.split(module, nnx.Param, nnx.RngState, ...)

    def apply(params, state, x):
        merged = nnx.merge(graph, params, streams, state, copy=True)
        return call(merged, x), parts(merged)[1]

    parts = lambda module: nnx.split(module, nnx.Param, nnx.RngState, ...)[1::2]
    return Twins(params, state, apply, fx.from_nnx(module, name="net"), parts)


def in_equinox(make, call, x):
    module = make()
    params, rest = eqx.partition(module, eqx.is_inexact_array)
    if not isinstance(module, eqx.nn.StatefulLayer):
        apply = lambda params, state, x: (call(eqx.combine(params, rest), x), state)
        parts = lambda module: (eqx.filter(module, eqx.is_inexact_array), ())
        return Twins(params, (), apply, fx.from_equinox(module, name="net"), parts)
    module, state = eqx.nn.make_with_state(make)()
    params, rest = eqx.partition(module, eqx.is_inexact_array)

    def apply(params, state, x):
        def stateful(x):
            return eqx.combine(params, rest)(x, state)

        return call(stateful, x, (0, None))

    parts = lambda pair: (eqx.filter(pair[0], eqx.is_inexact_array), pair[1])
    return Twins(params, state, apply, fx.from_equinox(module, name="net", state=state), parts)


def in_linen(make, call, x):
    module = make()
    # A decode cache is as long as the input of `init`.
    example = jnp.tile(x, (1, 4, 1)) if getattr(module, "decode", False) else x
    variables = call(lambda *args, **kwargs: module.init(KEY, *args, **kwargs), example)
    parts = lambda variables: (variables["params"], {k: v for k, v in variables.items() if k != "params"})

    def apply(params, state, x):
        return call(lambda *a, **k: module.apply({"params": params} | state, *a, **k, mutable=list(state)), x)

    return Twins(*parts(variables), apply, fx.from_linen(module, name="net", variables=variables), parts)


def in_haiku(f, call, x):
    transformed = hk.transform_with_state(f)
    params, state = transformed.init(KEY, x)
    apply = lambda params, state, x: transformed.apply(params, state, None, x)
    return Twins(params, state, apply, fx.from_haiku(f, name="net", params=params, state=state), lambda pair: pair)


def direct(module, x):
    return module(x)


def over_batch(module, x, out_axes=0):
    return jax.vmap(module, out_axes=out_axes, axis_name="batch")(x)


def with_options(**options):
    return lambda module, x: module(x, **options)


def as_tokens(module, x):
    return module((x > 0).astype("int32"))


def nnx_decoder(nnx, rngs):
    attention = nnx.MultiHeadAttention(2, 4, decode=True, rngs=rngs)
    attention.init_cache((2, 4, 4))
    return attention


def haiku_unrolled(core):
    return lambda x: hk.dynamic_unroll(cell := core(3), x, cell.initial_state(x.shape[1]))[0]


ROWS, SEQUENCES, STEP = (5, 4), (2, 3, 4), (2, 1, 4)
#: name: (the input's shape, what makes the module, how it is called)
NNX = {
    "batch norm": (ROWS, lambda nnx, r: nnx.BatchNorm(4, momentum=0.5, rngs=r), direct),
    "layer norm": (ROWS, lambda nnx, r: nnx.LayerNorm(4, rngs=r), direct),
    "rms norm": (ROWS, lambda nnx, r: nnx.RMSNorm(4, rngs=r), direct),
    "group norm": (SEQUENCES, lambda nnx, r: nnx.GroupNorm(4, 2, rngs=r), direct),
    "lstm": (SEQUENCES, lambda nnx, r: nnx.RNN(nnx.LSTMCell(4, 3, rngs=r)), direct),
    "gru": (SEQUENCES, lambda nnx, r: nnx.RNN(nnx.GRUCell(4, 3, rngs=r)), direct),
    "attention with a cache": (STEP, nnx_decoder, direct),
    "convolution": (SEQUENCES, lambda nnx, r: nnx.Conv(4, 3, 2, rngs=r), direct),
    "transposed convolution": (SEQUENCES, lambda nnx, r: nnx.ConvTranspose(4, 3, 2, rngs=r), direct),
    "embedding": (ROWS, lambda nnx, r: nnx.Embed(2, 3, rngs=r), as_tokens),
}
EQUINOX = {
    "batch norm": (ROWS, lambda: eqx.nn.BatchNorm(4, "batch", momentum=0.5, mode="ema"), over_batch),
    "debiased batch norm": (ROWS, lambda: eqx.nn.BatchNorm(4, "batch", momentum=0.5, mode="batch"), over_batch),
    "spectral norm": (ROWS, lambda: eqx.nn.SpectralNorm(eqx.nn.Linear(4, 3, key=KEY), "weight", key=KEY), over_batch),
    "weight norm": ((4,), lambda: eqx.nn.WeightNorm(eqx.nn.Linear(4, 3, key=KEY)), direct),
    "layer norm": ((4,), lambda: eqx.nn.LayerNorm(4), direct),
    "group norm": ((4, 3), lambda: eqx.nn.GroupNorm(2, 4), direct),
    "lstm": ((4,), lambda: eqx.nn.LSTMCell(4, 4, key=KEY), lambda cell, x: cell(x, (x, x))[0]),
    "gru": ((4,), lambda: eqx.nn.GRUCell(4, 4, key=KEY), lambda cell, x: cell(x, x)),
    "attention": (ROWS, lambda: eqx.nn.MultiheadAttention(2, 4, key=KEY), lambda module, x: module(x, x, x)),
    "convolution": (ROWS, lambda: eqx.nn.Conv1d(5, 3, 2, key=KEY), direct),
    "embedding": ((), lambda: eqx.nn.Embedding(2, 3, key=KEY), as_tokens),
}
LINEN = {
    "batch norm": (ROWS, lambda: nn.BatchNorm(False, momentum=0.5), direct),
    "spectral norm": (ROWS, lambda: nn.SpectralNorm(nn.Dense(3)), with_options(update_stats=True)),
    "weight norm": (ROWS, lambda: nn.WeightNorm(nn.Dense(3)), direct),
    "layer norm": (ROWS, nn.LayerNorm, direct),
    "group norm": (SEQUENCES, lambda: nn.GroupNorm(2), direct),
    "lstm": (SEQUENCES, lambda: nn.RNN(nn.OptimizedLSTMCell(3)), direct),
    "gru": (SEQUENCES, lambda: nn.Bidirectional(nn.RNN(nn.GRUCell(3)), nn.RNN(nn.GRUCell(3))), direct),
    "attention with a cache": (STEP, lambda: nn.MultiHeadDotProductAttention(2, decode=True), direct),
    "convolution": (SEQUENCES, lambda: nn.Conv(3, 2), direct),
    "embedding": (ROWS, lambda: nn.Embed(2, 3), as_tokens),
}
HAIKU = {
    "batch norm": (ROWS, lambda x: hk.BatchNorm(True, True, 0.5)(x, True), direct),
    "spectral norm": (ROWS, lambda x: hk.SpectralNorm()(hk.Linear(3)(x)), direct),
    "moving average": (ROWS, lambda x: hk.ExponentialMovingAverage(0.5)(hk.Linear(3)(x)), direct),
    "layer norm": (ROWS, lambda x: hk.LayerNorm(-1, True, True)(x), direct),
    "group norm": (SEQUENCES, lambda x: hk.GroupNorm(2)(x), direct),
    "lstm": (SEQUENCES, haiku_unrolled(hk.LSTM), direct),
    "gru": (SEQUENCES, haiku_unrolled(hk.GRU), direct),
    "attention": (SEQUENCES, lambda x: hk.MultiHeadAttention(2, 2, w_init=jnp.ones)(x, x, x), direct),
    "convolution": (SEQUENCES, lambda x: hk.Conv1D(3, 2)(x), direct),
    "embedding": (ROWS, lambda x: hk.Embed(2, 3)((x > 0).astype("int32")), direct),
}
LIBRARIES = {in_nnx: NNX, in_equinox: EQUINOX, in_linen: LINEN, in_haiku: HAIKU}


def per_lane(state):
    return jax.tree.map(lambda leaf: jnp.stack([leaf] * 2), state)


def scan_by_hand(apply, params, state, xs):
    return lax.scan(lambda state, x: apply(params, state, x)[::-1], state, xs)[::-1]


#: name: (a layer on two inputs, the same by hand)
CONSTRUCTS = {
    "bare": (lambda layer, xs: layer(xs[0]), lambda apply, params, state, xs: apply(params, state, xs[0])),
    "vmap": (
        lambda layer, xs: fx.vmap(layer, state_axes={"params/*": None, "*": 0})(xs),
        lambda apply, params, state, xs: jax.vmap(apply, (None, 0, 0))(params, per_lane(state), xs),
    ),
    "scan": (lambda layer, xs: lax.scan(lambda _, x: (None, layer(x)), None, xs)[1], scan_by_hand),
    "checkpoint": (
        lambda layer, xs: jax.checkpoint(layer)(xs[0]),
        lambda apply, params, state, xs: jax.checkpoint(apply)(params, state, xs[0]),
    ),
}


def cases():
    for twins, layers in LIBRARIES.items():
        for name, layer in layers.items():
            for construct in CONSTRUCTS:
                marks = [] if (name, construct) == ("batch norm", "scan") else [pytest.mark.sweep]
                yield pytest.param(twins, *layer, construct, id=f"{twins.__name__}-{name}-{construct}", marks=marks)


@pytest.mark.parametrize(("twins", "shape", "make", "call", "construct"), list(cases()))
def test_output_state_and_gradients(twins, shape, make, call, construct):
    xs = jnp.asarray(np.random.default_rng(0).normal(size=(2, *shape)), "float32")
    own, (ours, by_hand) = twins(make, call, xs[0]), CONSTRUCTS[construct]

    def with_loss(y, *aux):
        return jnp.sin(y).sum(), (y, *aux)

    loss = lambda: with_loss(ours(lambda x: call(own.layer, x), xs))
    g = fx.with_state(fx.value_and_grad(loss, has_aux=True))
    ((_, (y,)), grads), state = jax.jit(g)(g.init(KEY))
    reference = jax.grad(lambda params: with_loss(*by_hand(own.apply, params, own.state, xs)), has_aux=True)
    want_grads, (want_y, want_state) = jax.jit(reference)(own.params)
    got = y, own.parts(own.layer.unwrap(state)), own.parts(own.layer.unwrap(state | grads))[0]
    want = want_y, (own.params, want_state), want_grads
    assert_same(jax.tree.leaves(got), jax.tree.leaves(want), rtol=1e-4, atol=1e-5)


DROPOUTS = {
    "nnx": lambda: fx.from_nnx((nnx := import_nnx()).Dropout(0.5, rngs=nnx.Rngs(0)), name="drop"),
    "equinox": lambda: fx.from_equinox(eqx.nn.Dropout(0.5), name="drop"),
    "linen": lambda: fx.from_linen(nn.Dropout(0.5, deterministic=False), name="drop"),
    "linen, its own stream": lambda: fx.from_linen(nn.Dropout(0.5, (), False, "noise"), name="drop"),
    "haiku": lambda: fx.from_haiku(lambda x: hk.dropout(hk.next_rng_key(), 0.5, x), name="drop"),
}
TWICE = {
    "bare": lambda layer, xs: jnp.stack([layer(x) for x in xs]),
    "vmap": lambda layer, xs: jax.vmap(layer)(xs),
    "scan": lambda layer, xs: lax.map(layer, xs),
    "checkpoint": lambda layer, xs: jnp.stack([jax.checkpoint(layer)(x) for x in xs]),
}


@pytest.mark.parametrize("library", DROPOUTS)
@pytest.mark.parametrize("construct", [n if n == "vmap" else pytest.param(n, marks=pytest.mark.sweep) for n in TWICE])
def test_dropout_has_a_fresh_mask_each_time_and_its_gradient_has_the_same(library, construct):
    layer, ones = DROPOUTS[library](), jnp.ones((2, 64))
    g = fx.with_state(lambda: jax.grad(lambda xs: ((y := TWICE[construct](layer, xs)).sum(), y), has_aux=True)(ones))
    step = jax.jit(g)
    (gradient, first), state = step(g.init(KEY))
    (_, second), _ = step(state)
    assert_same(gradient, first)
    assert set(np.unique(first)) == {0, 2}
    assert len(np.unique(np.concatenate([first, second]), axis=0)) == 4
