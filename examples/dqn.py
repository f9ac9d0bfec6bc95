"""A DQN in one `jit`. Its 64 environments under `vmap` append to one replay buffer, and log the episodes that end."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from jax import lax

import effects as fx

ENVS, ROWS, BATCH, HORIZON, DISCOUNT, EXPLORATION = 64, 16_384, 128, 50, 0.9, 0.1
MOVES = jnp.array([[0.1, 0], [-0.1, 0], [0, 0.1], [0, -0.1]])
optimiser = optax.adam(3e-3)


def q_values(position):
    return fx.nn.linear(jax.nn.relu(fx.nn.linear(position, 64, name="hidden")), len(MOVES), name="q")


def act(position, score):
    """One step of one environment. The task is to walk to the origin, and each step costs 1."""
    explore, random_move, restart = jax.random.split(fx.next_key(), 3)
    random_action = jax.random.randint(random_move, (), 0, len(MOVES))
    action = jnp.where(jax.random.bernoulli(explore, EXPLORATION), random_action, q_values(position).argmax())
    after, score = jnp.clip(position + MOVES[action], -1, 1), score - 1
    arrived = jnp.abs(after).max() < 0.2
    fx.set_state("replay", (position, action, after, arrived), at=(fx.get_state("size") + lax.axis_index("env")) % ROWS)
    fx.add_state("size", 1)

    def end_episode():
        fx.log("return", score)
        return jax.random.uniform(restart, (2,), minval=-1), jnp.zeros_like(score)

    return lax.cond(arrived | (score <= -HORIZON), end_episode, lambda: (after, score))


def loss(position, action, after, arrived):
    target = lax.stop_gradient(-1 + DISCOUNT * jnp.where(arrived, 0, q_values(after).max()))
    return (q_values(position)[action] - target) ** 2


def learn():
    rows = jax.random.randint(fx.next_key(), (BATCH,), 0, jnp.minimum(fx.get_state("size"), ROWS))
    batch = [column[rows] for column in fx.get_state("replay")]
    _, grads = fx.value_and_grad(lambda: jax.vmap(loss)(*batch).mean())()
    updates, moments = optimiser.update(grads, fx.get_state("optimiser"))
    fx.set_states(optax.apply_updates(fx.get_states("params/*"), updates) | {"optimiser": moments})


def train(steps):
    def step(envs, _):
        envs = jax.vmap(act, axis_name="env")(*envs)
        learn()
        return envs, None

    lax.scan(step, (jnp.ones((ENVS, 2)), jnp.zeros(ENVS)), length=steps)


params = fx.with_state(q_values).init(jax.random.key(0), jnp.zeros(2))
replay = jnp.zeros((ROWS, 2)), jnp.zeros(ROWS, int), jnp.zeros((ROWS, 2)), jnp.zeros(ROWS, bool)
initial = params | {"optimiser": optimiser.init(params), "replay": replay, "size": 0, "rng": jax.random.key(1)}
run = jax.jit(fx.with_state(fx.with_logs(train, capacity=32_768)), static_argnums=1)
(_, logs), state = run(initial, 2000)
returns = np.asarray(logs["return"].trim())
print(f"{len(returns)} episodes; mean return {returns[:100].mean():.1f} -> {returns[-500:].mean():.1f}")

if __name__ == "__main__":
    plt.plot(np.convolve(returns, np.ones(50) / 50, "valid"))
    plt.gca().set(xlabel="episode", ylabel="return, mean of 50", title="Learning to walk to the origin")
    plt.savefig("dqn.png")
    print("wrote dqn.png")
