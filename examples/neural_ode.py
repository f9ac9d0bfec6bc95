"""Trains a neural ODE with dropout and a kinetic penalty through Diffrax, and counts each example's evaluations."""

import diffrax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax

import effects as fx

WIDTH, DROPOUT, PENALTY = 32, 0.1, 0.02
optimiser = optax.adam(0.02)


def velocity(t, y, mask):
    hidden = jnp.tanh(y @ fx.param("inner", jax.nn.initializers.normal(1.0), (2, WIDTH)))
    v = (mask * hidden) @ fx.param("outer", jax.nn.initializers.normal(0.1), (WIDTH, 2))
    fx.add_state("evaluations", 1)
    fx.add_state("kinetic", jnp.sum(v**2))
    return v


def flow(y0, training):
    # One mask for each solve: an adaptive solver cannot follow a field that changes at random between evaluations.
    mask = fx.nn.dropout(jnp.ones(WIDTH), DROPOUT, training=training)
    fx.set_state("evaluations", 0)
    fx.set_state("kinetic", 0.0)
    control = diffrax.PIDController(rtol=1e-3, atol=1e-3)
    term, solver = diffrax.ODETerm(velocity), diffrax.Heun()
    solution = diffrax.diffeqsolve(term, solver, 0, 1, 0.1, y0, mask, stepsize_controller=control, max_steps=256)
    return solution.ys[0], fx.get_state("kinetic") / fx.get_state("evaluations")


def loss(starts, targets, training=True):
    per_example = {"params/*": None, "evaluations": 0, "kinetic": 0}
    ends, kinetic = fx.vmap(lambda y0: flow(y0, training), state_axes=per_example)(starts)
    return jnp.mean((ends - targets) ** 2) + PENALTY * kinetic.mean()


def step(starts, targets):
    value, grads = fx.value_and_grad(loss)(starts, targets)
    updates, moments = optimiser.update(grads, fx.get_state("optimiser"))
    fx.set_states(optax.apply_updates(fx.get_states("params/*"), updates) | {"optimiser": moments})
    return value


# The task is to turn each point by a quarter of a circle.
starts = jax.random.normal(jax.random.key(0), (64, 2))
targets = jnp.stack([-starts[:, 1], starts[:, 0]], 1)
initial = fx.with_state(loss).init(jax.random.key(1), starts, targets)
store = fx.Store(initial | {"optimiser": optimiser.init(fx.split(initial, "params/*")[0])})
train = store.jit(step)
losses = [float(train(starts, targets)) for _ in range(100)]
counts = store["evaluations"]
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}; {counts.min()} to {counts.max()} evaluations for each example")

if __name__ == "__main__":
    plt.colorbar(plt.scatter(*starts.T, c=counts), label="evaluations of the vector field")
    plt.gca().set(aspect="equal", title="What each starting point costs the solver")
    plt.savefig("neural_ode.png")
    print("wrote neural_ode.png")
