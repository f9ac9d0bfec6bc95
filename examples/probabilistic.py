"""A probabilistic language as one operation and three handlers, over a time series in a plain `lax.scan`."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
from jax import lax

import effects as fx

STEPS = 50


@fx.operation
def sample(name, mean, scale, observed=None):
    """A normal random variable. With no handler, it takes its observed value, or else its mean."""
    return mean if observed is None else observed


def draw(name, mean, scale, observed=None):
    return mean + scale * jax.random.normal(fx.next_key()) if observed is None else observed


def score(name, mean, scale, observed=None):
    value = sample(name, mean, scale, observed)
    fx.add_state("log density", jax.scipy.stats.norm.logpdf(value, mean, scale))
    return value


def conditioned(data):
    """The k-th sample of a name observes `data[name][k]`."""

    def observe(name, mean, scale, observed=None):
        if name in data:
            seen = fx.get_state(f"seen/{name}", init=0)
            fx.set_state(f"seen/{name}", seen + 1)
            observed = jnp.asarray(data[name])[seen]
        return sample(name, mean, scale, observed)

    return fx.handle({sample: observe})


def model(persistence):
    def step(level, _):
        level = sample("level", persistence * level, 0.3)
        return level, {"level": level, "reading": sample("reading", level, 0.5)}

    return lax.scan(step, jnp.zeros(()), length=STEPS)[1]


def log_density(persistence, data):
    g = fx.with_state(fx.handle({sample: score})(conditioned(data)(model)))
    return g(g.init(None, persistence), persistence)[1]["log density"]


data, _ = fx.with_state(fx.handle({sample: draw})(model))({"rng": jax.random.key(0)}, 0.9)
candidates = jnp.linspace(0.5, 1.1, 61)
densities = jax.vmap(log_density, (0, None))(candidates, data)
print(f"drawn with persistence 0.9; the density peaks at {candidates[densities.argmax()]:.2f}")

if __name__ == "__main__":
    _, (left, right) = plt.subplots(1, 2, figsize=(10, 3), layout="constrained")
    left.plot(data["level"], label="level")
    left.plot(data["reading"], ".", label="reading")
    left.set(xlabel="step")
    left.legend()
    right.plot(candidates, densities)
    right.set(xlabel="persistence", ylabel="log density")
    plt.savefig("probabilistic.png")
    print("wrote probabilistic.png")
