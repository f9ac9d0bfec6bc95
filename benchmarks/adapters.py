"""Each library's network through its adapter, beside the same network in that library."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp

import effects as fx

from .contenders import (
    KEY,
    Effects,
    EffectsStore,
    Equinox,
    EquinoxNetwork,
    Haiku,
    Linen,
    LinenNetwork,
    Nnx,
    NnxNetwork,
    keeping,
    nnx,
)
from .networks import SIZES, built
from .timing import cold, per_call, print_table, side_by_side


class FilterJit(Equinox):
    """As Equinox's manual has it: the whole model goes through `filter_jit`."""

    def stepper(self, state, training):
        @eqx.filter_jit
        def step(state, x):
            loss, (params, stats) = self.step((eqx.filter(state[0], eqx.is_inexact_array), state[1]), x, training)
            return loss, (eqx.combine(params, self.static), stats)

        return keeping(step, (eqx.combine(state[0], self.static), state[1]))


def equinox_layer(widths):
    layer = fx.from_equinox(lambda key: EquinoxNetwork(widths, key), name="net")
    return lambda x, training: jax.vmap(functools.partial(layer, training=training), axis_name="batch")(x)


#: name: (the library on its own, a function from widths to a layer)
LIBRARIES = {
    "Flax NNX": (Nnx, lambda widths: fx.from_nnx(lambda key: NnxNetwork(widths, nnx.Rngs(key)), name="net")),
    "Equinox, filter_jit": (FilterJit, equinox_layer),
    "Flax Linen, donated": (
        functools.partial(Linen, donate=True),
        lambda widths: fx.from_linen(LinenNetwork(widths), name="net"),
    ),
    "Haiku, donated": (
        functools.partial(Haiku, donate=True),
        lambda widths: fx.from_haiku(Haiku(widths).network, name="net"),
    ),
}


class Whole(EffectsStore):
    """All of the network is one adapted module."""

    def __init__(self, widths, adapt):
        super().__init__(widths)
        self.network = adapt(widths)


class Repeated(Effects):
    """One adapted block is called in a scope for each layer."""

    def __init__(self, widths, adapt):
        super().__init__(widths)
        self.block = adapt(widths[:2])

    def layer(self, x, width, training):
        return self.block(x, training)


def ratios(own, adapt, size):
    widths, x = SIZES[size][0], built([], size)[1]
    models = {"own": own(widths), "whole": Whole(widths, adapt), "repeated": Repeated(widths, adapt)}
    states = {name: model.init(x) for name, model in models.items()}
    traces = {name: functools.partial(model.trace, states[name], x, True) for name, model in models.items()}
    tracing = side_by_side({name: functools.partial(cold, trace) for name, trace in traces.items()}, 3)
    inits = {"own": lambda: own(widths).init(x), "whole": lambda: Whole(widths, adapt).init(x)}
    init = side_by_side({name: functools.partial(cold, call) for name, call in inits.items()}, 3)
    step = per_call({name: functools.partial(models[name].stepper(states[name], True), x) for name in inits})
    return {
        "Store step": step["whole"] / step["own"],
        "tracing": tracing["whole"] / tracing["own"],
        "tracing, one block repeated": tracing["repeated"] / tracing["own"],
        ".init": init["whole"] / init["own"],
    }


def decoding(layers, width, length):
    """A step that reads many weights, and writes one row of each layer's cache."""
    state = {f"params/{n}/w": jax.random.normal(KEY, (width, width)) / width for n in range(layers)}
    state |= {f"{n}/cache": jnp.zeros((length, width)) for n in range(layers)}

    def ours(x):
        for n in range(layers):
            x = jnp.tanh(x @ fx.param(f"{n}/w", None))
            fx.set_state(f"{n}/cache", x, at=3)
        return x

    @jax.jit
    def by_hand(weights, caches, x):
        new = []
        for w, cache in zip(weights, caches, strict=True):
            x = jnp.tanh(x @ w)
            new.append(cache.at[3].set(x))
        return x, new

    g, x = fx.with_state(ours), jnp.ones(width)
    weights, caches = (list(part.values()) for part in fx.split(state, "params/*"))
    calls = {"g.jit()": functools.partial(g.jit(), state, x), "jax.jit(g)": functools.partial(jax.jit(g), state, x)}
    times = per_call(calls | {"by hand": functools.partial(by_hand, weights, caches, x)})
    return {name: times[name] / times["by hand"] for name in calls}


def adapters():
    for library, (own, adapt) in LIBRARIES.items():
        print_table(
            f"Adapted {library}", {size: ratios(own, adapt, size) for size in list(SIZES)[:3]}, "times its own", 1
        )


def compiled_steps():
    sizes = {"2 x 16": (2, 16, 8), "256 x 16": (256, 16, 8), "12 x 1,024": (12, 1024, 64)}
    columns = {name: decoding(*size) for name, size in sizes.items()}
    print_table("Decoding, layers x width", columns, "times a step by hand that returns only the caches", 1)


def resuming():
    """LoRA is added to 20 saved layers of 2,048 x 2,048."""
    x = jnp.ones(2048)
    model = fx.from_equinox(lambda key: eqx.nn.MLP(2048, 2048, 2048, 19, key=key), name="net")

    def with_lora(name, init, shape):
        weight = fx.param(name, init, shape)
        if len(shape) == 1:
            return weight
        down = fx.param(f"{name}/lora_down", jax.random.normal, (8, shape[1]))
        return weight + fx.param(f"{name}/lora_up", jax.nn.initializers.zeros, (shape[0], 8)) @ down

    g, saved = fx.with_state(fx.handle({fx.param: with_lora})(model)), fx.with_state(model).init(KEY, x)
    calls = {".init": lambda: g.init(KEY, x), "init_from": lambda: g.init_from(saved, new="*/lora_*")(KEY, x)}
    print_table("84M weights with LoRA", {"a repeated call": per_call(calls, rounds=3)}, "ms", 1e3)
