"""The norm of the gradient at each layer of a scanned stack, logged from the backward pass."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt

import effects as fx

LAYERS = 20


@jax.custom_vjp
def watch(x):
    return x


def log_norm(_, gradient):
    fx.log("gradient norm", jnp.linalg.norm(gradient))
    return (gradient,)


watch.defvjp(lambda x: (x, None), log_norm)


def loss(x):
    def layer(x, _):
        return watch(jax.nn.relu(fx.nn.linear(x, 32, name="linear"))), None

    return fx.scan(layer, x, length=LAYERS, state_axes={"params/*": 0})[0].sum()


x = jax.random.normal(jax.random.key(0), (8, 32), "float32")
state = fx.with_state(loss).init(jax.random.key(1), x)
(_, logs), _ = jax.jit(fx.with_state(fx.with_logs(fx.value_and_grad(loss))))(state, x)
norms = logs["gradient norm"][::-1]  # the backward pass meets the last layer first
print("gradient norms, from the first layer to the last:", norms)

if __name__ == "__main__":
    plt.semilogy(range(1, LAYERS + 1), norms, "o-")
    plt.gca().set(xlabel="layer", ylabel="gradient norm", title="A gradient that vanishes with depth")
    plt.savefig("gradient_norms.png")
    print("wrote gradient_norms.png")
