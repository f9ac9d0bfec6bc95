"""Somewhere to keep a tensor between calls, like a PyTorch buffer."""

import jax.numpy as jnp

import effects as fx


def difference(frame):
    previous = fx.get_state("previous", init=jnp.zeros_like(frame))
    fx.set_state("previous", frame)
    return frame - previous


frames = jnp.array([[1.0, 1.0], [4.0, 0.0], [9.0, -1.0]])
store = fx.Store(fx.with_state(difference).init(None, frames[0]))
step = store.jit(difference)
differences = [step(frame).tolist() for frame in frames]
print(differences, "kept:", store["previous"])
