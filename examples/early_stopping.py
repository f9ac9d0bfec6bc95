"""Training in one jitted `scan` that stops when it has converged, with a live progress bar fed by a `log` clause."""

import jax
import jax.numpy as jnp
import optax
from jax import lax
from tqdm import tqdm

import effects as fx

MOST_STEPS, TOLERANCE = 100_000, 2e-3
xs = jnp.linspace(-2, 2, 64)[:, None]
optimiser = optax.adam(1e-2)


def loss():
    return jnp.mean((fx.nn.linear(jnp.tanh(fx.nn.linear(xs, 32, name="hidden")), 1, name="out") - jnp.sin(2 * xs)) ** 2)


def train():
    """It knows nothing of progress bars."""

    def step(_, number):
        value, grads = fx.value_and_grad(loss)()
        fx.log("progress", (number, value))
        fx.throw("converged", number, when=value < TOLERANCE)
        updates, moments = optimiser.update(grads, fx.get_state("optimiser"))
        fx.set_states(optax.apply_updates(fx.get_states("params/*"), updates) | {"optimiser": moments})
        return None, None

    lax.scan(step, None, jnp.arange(MOST_STEPS))
    return jnp.asarray(MOST_STEPS)


def show(number, value):
    bar.set_postfix(loss=f"{value:.5f}", refresh=False)
    bar.update(int(number) - bar.n)


def to_progress_bar(name, entry):
    lax.cond(entry[0] % 20 == 0, lambda: jax.debug.callback(show, *entry, ordered=True), lambda: None)


params = fx.with_state(loss).init(jax.random.key(0))
run = jax.jit(fx.with_state(fx.handle({fx.log: to_progress_bar})(fx.catch(train, {"converged": lambda steps: steps}))))
with tqdm(total=MOST_STEPS) as bar:
    steps, state = run(params | {"optimiser": optimiser.init(params)})
    jax.effects_barrier()
print(f"stopped after {steps} of {MOST_STEPS} steps, with a loss of {fx.with_state(loss)(state)[0]:.5f}")
