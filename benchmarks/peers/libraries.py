"""Each function calls `f(effects, x)` under `jit`, and gives the result, the new state and the log."""

import functools

import jax
import jax.numpy as jnp

from .tasks import Effects


def with_effects(f, state, x, jit):
    import effects as fx

    s = Effects(fx.get_state, fx.set_state, fx.next_key, functools.partial(fx.log, "log"), fx.add_state)
    (out, logs), state = jit(fx.with_state(fx.with_logs(lambda x: f(s, x))))(state | {"rng": jax.random.key(0)}, x)
    return out, state, logs.get("log")


def with_refs(f, state, x, jit):
    from jax.experimental.random import stateful_rng

    refs = {"n": jax.new_ref(state["n"], kind="no_grad_no_remat"), "v": jax.new_ref(state["v"])}
    s = Effects(lambda name: refs[name][...], lambda name, x: jax.ref.set(refs[name], ..., x), stateful_rng(0).key)
    return jit(lambda x: f(s, x))(x), {name: ref[...] for name, ref in refs.items()}, None


def with_haiku(f, state, x, jit, check=False):
    import haiku as hk

    model = hk.transform_with_state(lambda x: f(Effects(hk.get_state, hk.set_state, hk.next_rng_key), x))
    with hk.config.context(check_jax_usage=check):
        out, state = jit(model.apply)({}, {"~": state}, jax.random.key(0), x)
    return out, state["~"], None


def with_linen(f, state, x, jit):
    import flax.linen as nn

    class Model(nn.Module):
        def __call__(self, x):
            get, put = (functools.partial(method, "state") for method in (self.get_variable, self.put_variable))
            return f(Effects(get, put, self.make_rng, lambda x: (self.sow("logs", "log", x), None)[1]), x)

    out, new = jit(lambda *args: Model().apply(*args, rngs=jax.random.key(0), mutable=True))({"state": state}, x)
    return out, new["state"], new.get("logs", {}).get("log")


def with_nnx(f, state, x, jit, **mode):
    from flax import nnx

    def call(slots, rngs, x):
        def put(name, value):
            slots[name][...] = jnp.asarray(value)

        def log(value):
            module.sow(nnx.Intermediate, "log", value)

        module = nnx.Module()
        out = f(Effects(lambda name: slots[name][...], put, rngs, log), x)
        return out, module.log.get_value() if hasattr(module, "log") else None

    with nnx.var_defaults(**mode or {"hijax": False}):
        slots, rngs = {name: nnx.Variable(value) for name, value in state.items()}, nnx.Rngs(0)
    out, logged = (nnx.jit if jit is jax.jit and not mode else jit)(call)(slots, rngs, x)
    return out, {name: slot[...] for name, slot in slots.items()}, logged


def with_equinox(f, state, x, jit):
    import equinox as eqx

    def call(state, x):
        def put(name, value):  # in place of the threading that Equinox asks for
            nonlocal state
            state = state.set(indices[name], jnp.float32(value))

        out = f(Effects(lambda name: state.get(indices[name]), put), x)
        return out, state

    indices, own = eqx.nn.make_with_state(lambda: {name: eqx.nn.StateIndex(value) for name, value in state.items()})()
    out, own = jit(call)(own, x)
    return out, {name: own.get(index) for name, index in indices.items()}, None


#: name: (how to run a task, what it has besides state)
LIBRARIES = {
    "jax-effects": (with_effects, ("key", "log")),
    "jax.Ref": (with_refs, ("key",)),
    "Flax NNX with Refs": (functools.partial(with_nnx, ref=True), ("key", "log")),
    "Flax NNX with hijax": (functools.partial(with_nnx, hijax=True), ("key", "log")),
    "Flax NNX": (with_nnx, ("key", "log")),
    "Flax Linen": (with_linen, ("key", "log")),
    "Haiku": (with_haiku, ("key",)),
    "Haiku with check_jax_usage": (functools.partial(with_haiku, check=True), ("key",)),
    "Equinox": (with_equinox, ()),
}
