"""Each feature through each way of calling it, beside the same step threaded by hand and called in the same way."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import effects as fx

from .contenders import keeping
from .timing import per_call, print_table

#: batch, width
SIZES = {"small": (4, 8), "large": (192, 640)}


def state_for(batch, width):
    weights = {"params/w": np.eye(width, dtype="f4"), "params/stack": np.full((6, width), 0.5, "f4")}
    others = {"mean": np.zeros(width, "f4"), "table": np.zeros((4 * batch, width), "f4"), "rng": np.uint32([0, 1])}
    return jax.tree.map(jnp.array, weights | others)


def loss(w, x):
    return jnp.tanh(x @ w).mean()


def rows_of(x):
    return 3 * jnp.arange(len(x))


def until_small(w, x):
    def step(x, _):
        fx.throw("small", x, when=x.max() < 0.7)
        return jnp.tanh(x @ w), None

    return lax.scan(step, x, length=50)[0]


def train(x):
    value, grads = fx.value_and_grad(lambda: loss(fx.param("w"), x), wrt="params/w")()
    fx.set_states({"params/w": fx.param("w") - 1e-3 * grads["params/w"]})
    return value


def train_by_hand(s, x):
    value, grads = jax.value_and_grad(loss)(s["params/w"], x)
    return value, {"params/w": s["params/w"] - 1e-3 * grads}


def lifted(x):
    apply, slots = fx.lift(model, x)
    return jax.grad(apply)(slots, x)["params/w"]


def model(x):
    return loss(fx.param("w"), x)


def dropout_by_hand(s, x):
    rng, key = jax.random.split(s["rng"])
    return jnp.where(jax.random.bernoulli(key, 0.5, x.shape), 2 * x, 0), {"rng": rng}


def layer(x, w):
    return jnp.tanh(x * w), None


def stacked_layer(x, _):
    return layer(x, fx.param("stack"))


def logging_layer(x, _):
    fx.log("mean", x.mean())
    return jnp.tanh(x), None


def awaited(f):
    """Gives a step a result, so that the timing can wait for it."""
    return lambda x: (f(x), x[0])[1]


doubled = fx.handle({fx.param: lambda name: 2 * fx.param(name)})
#: name: (with effects, by hand). By hand, a step gives its result and the slots that it changes.
FEATURES = {
    "get_state, set_state": (
        awaited(lambda x: fx.set_state("mean", 0.9 * fx.get_state("mean") + x.mean(0))),
        lambda s, x: (x[0], {"mean": 0.9 * s["mean"] + x.mean(0)}),
    ),
    "max_state in lanes": (
        awaited(jax.vmap(lambda x: fx.max_state("mean", x))),
        lambda s, x: (x[0], {"mean": jnp.maximum(s["mean"], x.max(0))}),
    ),
    "add_state(at=) in lanes": (
        awaited(lambda x: jax.vmap(lambda row, x: fx.add_state("table", x, at=row))(rows_of(x), x)),
        lambda s, x: (x[0], {"table": s["table"].at[rows_of(x)].add(x)}),
    ),
    "dropout": (lambda x: fx.nn.dropout(x, 0.5, training=True), dropout_by_hand),
    "log in a scan": (
        lambda x: fx.with_logs(lambda: lax.scan(logging_layer, x, length=6)[0])(),
        lambda s, x: (lax.scan(mean_and_tanh, x, length=6), {}),
    ),
    "fx.scan": (
        lambda x: fx.scan(stacked_layer, x, length=6, state_axes={"*": 0})[0],
        lambda s, x: (lax.scan(layer, x, s["params/stack"])[0], {}),
    ),
    "value_and_grad": (train, train_by_hand),
    "lift": (lifted, lambda s, x: (jax.grad(loss)(s["params/w"], x), {})),
    "a clause of param": (doubled(model), lambda s, x: (loss(2 * s["params/w"], x), {})),
    "throw in lanes": (
        lambda x: jax.vmap(fx.catch(until_small, {"small": lambda x: x}), (None, 0))(fx.param("w"), x),
        lambda s, x: (jax.vmap(while_large, (None, 0))(s["params/w"], x), {}),
    ),
}


def mean_and_tanh(x, _):
    return jnp.tanh(x), x.mean()


def while_large(w, x):
    return lax.while_loop(lambda x: x.max() >= 0.7, lambda x: jnp.tanh(x @ w), x)


def stepping_by_hand(step, state, x, **jit_options):
    """An expert passes the slots that change apart from the others, and gets back only those."""
    changed = {name: state.pop(name) for name in jax.eval_shape(step, state, x)[1]}
    split = lambda changed, x, fixed: step(changed | fixed, x)  # noqa: E731
    return keeping(functools.partial(jax.jit(split, **jit_options) if jit_options else split, fixed=state), changed)


def ratios(ours, by_hand, batch, width):
    x, g, fresh = jnp.ones((batch, width)), fx.with_state(ours), functools.partial(state_for, batch, width)
    jitted = stepping_by_hand(by_hand, fresh(), x, donate_argnums=())
    pairs = {
        "plain": (keeping(g, fresh()), stepping_by_hand(by_hand, fresh(), x)),
        "jax.jit": (keeping(jax.jit(g), fresh()), jitted),
        "g.jit": (keeping(g.jit(), fresh()), jitted),
        "Store": (fx.Store(fresh()).jit(ours), stepping_by_hand(by_hand, fresh(), x, donate_argnums=0)),
    }
    calls = {(way, n): functools.partial(step, x) for way, pair in pairs.items() for n, step in enumerate(pair)}
    times = per_call(calls, rounds=5, round_seconds=0.02)
    return {way: times[way, 0] / times[way, 1] for way in pairs}


def interfaces():
    for heading, size in SIZES.items():
        rows = {name: ratios(*pair, *size) for name, pair in FEATURES.items()}
        columns = {way: {name: row[way] for name, row in rows.items()} for way in rows["dropout"]}
        print_table(f"Batch {size[0]}, width {size[1]} ({heading})", columns, "times the step by hand", 1)
