"""The same linear + BatchNorm + ReLU network, and its SGD step, in each library."""

import functools
import itertools

import equinox as eqx
import flax.linen as linen
import haiku as hk
import jax
import jax.numpy as jnp
from flax import nnx

import effects as fx

KEY, RATE, MOMENTUM = jax.random.key(0), 0.01, 0.99


def sgd(params, grads):
    return jax.tree.map(lambda param, grad: param - RATE * grad, params, grads)


def loss_of(y):
    return jnp.mean(y**2)


class Contender:
    """`widths` are those of the input and of each layer."""

    def __init__(self, widths, donate=False):
        self.widths, self.donate = widths, donate

    def init(self, x):
        raise NotImplementedError

    def apply(self, params, stats, x, training):
        """Gives the output and the new statistics."""
        raise NotImplementedError

    def step(self, state, x, training):
        params, stats = state
        if not training:
            return loss_of(self.apply(params, stats, x, False)[0]), None

        def loss(params):
            y, new_stats = self.apply(params, stats, x, True)
            return loss_of(y), new_stats

        (value, stats), grads = jax.value_and_grad(loss, has_aux=True)(params)
        return value, (sgd(params, grads), stats)

    def trace(self, state, x, training):
        jax.jit(functools.partial(self.step, training=training)).trace(state, x)

    def stepper(self, state, training, jit=jax.jit):
        """A function that takes one step and keeps the state."""
        step = functools.partial(self.step, training=training)
        return keeping(jit(step, donate_argnums=0) if self.donate and training else jit(step), state)


def keeping(step, state):
    def call(x):
        nonlocal state
        loss, new = step(state, x)
        state = state if new is None else new
        return loss

    return call


def layer_by_hand(params, stats, x, training):
    x = x @ params["w"] + params["b"]
    mean, var = stats["mean"], stats["var"]
    if training:
        mean = x.mean(0)
        var = jnp.square(x - mean).mean(0)
        stats = {name: MOMENTUM * stats[name] + (1 - MOMENTUM) * new for name, new in [("mean", mean), ("var", var)]}
    return jax.nn.relu((x - mean) * (jax.lax.rsqrt(var + 1e-5) * params["scale"]) + params["bias"]), stats


class ByHand(Contender):
    def init(self, x):
        params, stats = [], []
        for key, shape in zip(jax.random.split(KEY, len(self.widths)), itertools.pairwise(self.widths), strict=False):
            n, w = shape[1], jax.nn.initializers.lecun_normal()(key, shape)
            params.append({"w": w, "b": jnp.zeros(n), "scale": jnp.ones(n), "bias": jnp.zeros(n)})
            stats.append({"mean": jnp.zeros(n), "var": jnp.ones(n)})
        return params, stats

    def apply(self, params, stats, x, training):
        updated = []
        for layer in zip(params, stats, strict=True):
            x, new = layer_by_hand(*layer, x, training)
            updated.append(new)
        return x, updated


class Refs(ByHand):
    """`jax.Ref`s that the step closes over."""

    def init(self, x):
        return jax.tree.map(jax.new_ref, super().init(x))

    def closed(self, refs, training):
        def step(x):
            loss, new = self.step(jax.tree.map(lambda ref: ref[...], refs), x, training)
            if training:
                jax.tree.map(lambda ref, value: jax.ref.set(ref, ..., value), refs, new)
            return loss

        return step

    def trace(self, state, x, training):
        jax.jit(self.closed(state, training)).trace(x)

    def stepper(self, state, training, jit=jax.jit):
        return jit(self.closed(state, training))


class Haiku(Contender):
    def __init__(self, widths, donate=False):
        def network(x, training):
            for width in widths[1:]:
                x = jax.nn.relu(hk.BatchNorm(True, True, MOMENTUM)(hk.Linear(width)(x), training))
            return x

        super().__init__(widths, donate)
        self.network = network
        self.model = hk.without_apply_rng(hk.transform_with_state(network))

    def init(self, x):
        return self.model.init(KEY, x, True)

    def apply(self, params, stats, x, training):
        return self.model.apply(params, stats, x, training)


class LinenNetwork(linen.Module):
    widths: tuple

    @linen.compact
    def __call__(self, x, training):
        for width in self.widths[1:]:
            x = jax.nn.relu(
                linen.BatchNorm(not training, momentum=MOMENTUM, use_fast_variance=False)(linen.Dense(width)(x))
            )
        return x


class Linen(Contender):
    def init(self, x):
        variables = LinenNetwork(self.widths).init(KEY, x, True)
        return variables["params"], variables["batch_stats"]

    def apply(self, params, stats, x, training):
        variables = {"params": params, "batch_stats": stats}
        y, updated = LinenNetwork(self.widths).apply(variables, x, training, mutable="batch_stats")
        return y, updated["batch_stats"]


class NnxNetwork(nnx.Module):
    def __init__(self, widths, rngs):
        self.linears = nnx.List(nnx.Linear(m, n, rngs=rngs) for m, n in itertools.pairwise(widths))
        self.norms = nnx.List(
            nnx.BatchNorm(n, momentum=MOMENTUM, use_fast_variance=False, rngs=rngs) for n in widths[1:]
        )

    def __call__(self, x, training):
        for linear, norm in zip(self.linears, self.norms, strict=True):
            x = jax.nn.relu(norm(linear(x), use_running_average=not training))
        return x


class Nnx(Contender):
    """With `cached_partial`, its fastest way to keep state implicitly."""

    def init(self, x):
        return NnxNetwork(self.widths, nnx.Rngs(0))

    def jitted(self, training):
        def step(model, x):
            if not training:
                return loss_of(model(x, False))
            loss, grads = nnx.value_and_grad(lambda model: loss_of(model(x, True)))(model)
            nnx.update(model, sgd(nnx.state(model, nnx.Param), grads))
            return loss

        return nnx.jit(step)

    def trace(self, state, x, training):
        self.jitted(training).trace(state, x)

    def stepper(self, state, training, jit=None):
        return nnx.cached_partial(self.jitted(training), state)


class EquinoxNetwork(eqx.Module):
    linears: list
    norms: list

    def __init__(self, widths, key=KEY):
        shapes = zip(jax.random.split(key, len(widths)), itertools.pairwise(widths), strict=False)
        self.linears = [eqx.nn.Linear(*shape, key=key) for key, shape in shapes]
        self.norms = [eqx.nn.BatchNorm(n, "batch", momentum=MOMENTUM, mode="ema") for n in widths[1:]]

    def __call__(self, x, training, state):
        for linear, norm in zip(self.linears, self.norms, strict=True):
            x, state = norm(linear(x), state, inference=not training)
            x = jax.nn.relu(x)
        return x, state


class Equinox(Contender):
    def init(self, x):
        model, stats = eqx.nn.make_with_state(EquinoxNetwork)(self.widths)
        params, self.static = eqx.partition(model, eqx.is_inexact_array)
        return params, stats

    def apply(self, params, stats, x, training):
        model = eqx.combine(params, self.static)
        return jax.vmap(lambda x: model(x, training, stats), out_axes=(0, None), axis_name="batch")(x)


class Effects(Contender):
    """`jax.jit(fx.with_state(step))` on `fx.nn` layers."""

    def layer(self, x, width, training):
        x = fx.nn.linear(x, width, name="linear")
        return jax.nn.relu(fx.nn.batch_norm(x, name="norm", training=training, momentum=MOMENTUM))

    def network(self, x, training):
        for index, width in enumerate(self.widths[1:]):
            with fx.scope(f"layer{index}"):
                x = self.layer(x, width, training)
        return x

    def init(self, x):
        return fx.with_state(self.network).init(KEY, x, True)

    def effectful_step(self, x, training):
        if not training:
            return loss_of(self.network(x, False))
        loss, grads = fx.value_and_grad(lambda: loss_of(self.network(x, True)))()
        fx.set_states(sgd(fx.get_states("params/*"), grads))
        return loss

    def step(self, state, x, training):
        loss, state = fx.with_state(self.effectful_step)(state, x, training)
        return loss, state if training else None


class EffectsStore(Effects):
    def stepper(self, state, training, jit=None):
        return fx.Store(state).jit(lambda x: self.effectful_step(x, training))


class EffectsOwnBlock(Effects):
    """A user's own jitted block, with no `fx.nn`, called under one scope per layer."""

    def layer(self, x, width, training):
        return own_block(x, width, training)


@functools.partial(jax.jit, static_argnums=(1, 2))
def own_block(x, width, training):
    zeros, ones = jax.nn.initializers.zeros, jax.nn.initializers.ones
    params = {"w": fx.param("w", jax.nn.initializers.lecun_normal(), (x.shape[1], width))}
    params |= {name: fx.param(name, init, (width,)) for name, init in [("b", zeros), ("scale", ones), ("bias", zeros)]}
    stats = {"mean": fx.get_state("mean", init=jnp.zeros(width)), "var": fx.get_state("var", init=jnp.ones(width))}
    y, stats = layer_by_hand(params, stats, x, training)
    if training:
        fx.set_state("mean", stats["mean"])
        fx.set_state("var", stats["var"])
    return y


OURS = {"Store": EffectsStore, "with_state": Effects, "own jitted block": EffectsOwnBlock}
BY_HAND = {"by hand": ByHand, "by hand, donated": functools.partial(ByHand, donate=True)}
PEERS = {
    "Haiku": Haiku,
    "Flax Linen, donated": functools.partial(Linen, donate=True),
    "Flax NNX": Nnx,
    "Equinox": Equinox,
    "jax.Ref": Refs,
}
