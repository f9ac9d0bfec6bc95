"""An ensemble of a Flax NNX module from one seed. Each member has its own slope and sample; all share the intercept."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from flax import nnx
from jax import lax

import effects as fx

MEMBERS = 8
rng = np.random.default_rng(0)
x = rng.uniform(-1, 1, (12, 1))
y = 2 * x + 1 + rng.normal(0, 0.5, (12, 1))
samples = rng.integers(12, size=(MEMBERS, 12))

member = fx.from_nnx(lambda key: nnx.Linear(1, 1, rngs=nnx.Rngs(key)), name="line")
ensemble = fx.vmap(member, state_axes={"params/line/kernel": 0, "params/line/bias": None})


def step(_, __):
    loss, grads = fx.value_and_grad(lambda: jnp.mean((ensemble(x[samples]) - y[samples]) ** 2))()
    fx.set_states({name: value - 0.5 * grads[name] for name, value in fx.get_states("params/*").items()})
    return None, loss


initial = fx.with_state(ensemble).init(jax.random.key(0), x[samples])
_, state = fx.with_state(lambda: lax.scan(step, None, length=2000)).jit()(initial)
print("slopes:", state["params/line/kernel"].ravel(), "shared intercept:", state["params/line/bias"])

if __name__ == "__main__":
    grid = np.array([[-1.0], [1.0]])
    plt.plot(grid, fx.with_state(ensemble)(state, np.stack([grid] * MEMBERS))[0][..., 0].T, color="tab:blue", alpha=0.5)
    plt.scatter(x, y, color="black")
    plt.gca().set(xlabel="x", ylabel="y", title="Own slopes, one shared intercept")
    plt.savefig("ensemble.png")
    print("wrote ensemble.png")
