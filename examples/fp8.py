"""A stack of layers in FP8. Each keeps scales for its inputs and its gradients, from the largest values last seen."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
from jax import lax

import effects as fx

LAYERS, WIDTH, RATE = 4, 32, 0.3
FORMATS = {"input": jnp.float8_e4m3fn, "gradient": jnp.float8_e5m2}


def rounded(x, kind):
    """`x` as FP8 would hold it, with the scale from the step before."""
    scale, most = fx.get_state(f"scale/{kind}", init=1.0), float(jnp.finfo(FORMATS[kind]).max)
    fx.max_state(f"largest/{kind}", jnp.abs(x).max(), init=0.0)
    return jnp.clip(x / scale, -most, most).astype(FORMATS[kind]).astype(x.dtype) * scale


@jax.custom_vjp
def round_gradient(x):
    return x


round_gradient.defvjp(lambda x: (x, None), lambda _, gradient: (rounded(gradient, "gradient"),))


def layer(x, _):
    x += lax.stop_gradient(rounded(x, "input") - x)  # the gradient goes straight through
    return jnp.tanh(round_gradient(x @ fx.param("w", jax.nn.initializers.lecun_normal(), (WIDTH, WIDTH)))), None


def loss(x, target):
    return jnp.mean((fx.scan(layer, x, length=LAYERS, state_axes={"*": 0})[0] - target) ** 2)


def step(x, target):
    value, grads = fx.value_and_grad(loss)(x, target)
    fx.set_state("params/w", fx.get_state("params/w") - RATE * grads["params/w"])
    for kind, dtype in FORMATS.items():
        fx.set_state(f"scale/{kind}", fx.get_state(f"largest/{kind}") / float(jnp.finfo(dtype).max))
        fx.set_state(f"largest/{kind}", jnp.zeros(LAYERS))
        fx.log(kind, fx.get_state(f"scale/{kind}"))
    return value


x = jax.random.normal(jax.random.key(0), (256, WIDTH))
target = jnp.tanh(x[:, ::-1]) / 2
initial = fx.with_state(jax.grad(loss)).init(jax.random.key(1), x, target)  # the backward pass declares slots too
train = fx.with_state(fx.with_logs(lambda steps: lax.map(lambda _: step(x, target), jnp.arange(steps))))
(losses, scales), state = jax.jit(train, static_argnums=1)(initial, 500)
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}; the gradients' scales are {state['scale/gradient']}")

if __name__ == "__main__":
    for panel, kind in zip(plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")[1], FORMATS, strict=True):
        panel.semilogy(scales[kind], label=[f"layer {n}" for n in range(LAYERS)])
        panel.set(xlabel="step", title=f"Scale of each layer's {kind}")
    plt.legend()
    plt.savefig("fp8.png")
    print("wrote fp8.png")
