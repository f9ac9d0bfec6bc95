"""An ensemble from one seed. Each member has its own slope and bootstrap sample; all share one intercept."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax import lax

import effects as fx

MEMBERS = 8
rng = np.random.default_rng(0)
x = rng.uniform(-1, 1, 12)
y = 2 * x + 1 + rng.normal(0, 0.5, 12)
samples = rng.integers(12, size=(MEMBERS, 12))


def member(x):
    return fx.param("slope", jax.random.normal) * x + fx.param("intercept", jax.random.normal)


ensemble = fx.vmap(member, state_axes={"params/slope": 0, "params/intercept": None})


def step(_, __):
    loss, grads = fx.value_and_grad(lambda: jnp.mean((ensemble(x[samples]) - y[samples]) ** 2))()
    fx.set_states({name: value - 0.5 * grads[name] for name, value in fx.get_states("params/*").items()})
    return None, loss


initial = fx.with_state(ensemble).init(jax.random.key(0), x[samples])
_, state = jax.jit(fx.with_state(lambda: lax.scan(step, None, length=2000)))(initial)
print("slopes:", state["params/slope"], "shared intercept:", state["params/intercept"])

if __name__ == "__main__":
    grid = np.linspace(-1, 1, 2)
    plt.plot(grid, fx.with_state(ensemble)(state, np.tile(grid, (MEMBERS, 1)))[0].T, color="tab:blue", alpha=0.5)
    plt.scatter(x, y, color="black")
    plt.gca().set(xlabel="x", ylabel="y", title="Own slopes, one shared intercept")
    plt.savefig("ensemble.png")
    print("wrote ensemble.png")
