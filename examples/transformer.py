"""A small transformer with scanned layers, dropout and a KV cache in state. It decodes in a `lax.while_loop`."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
from jax import lax

import effects as fx

VOCABULARY, WIDTH, HEADS, LAYERS, LENGTH = 16, 32, 4, 3, 12


def attention(x, position):
    """With a position, `x` is that one token, and the earlier ones come from the cache."""
    q, k, v = (fx.nn.linear(x, WIDTH, name=name).reshape(len(x), HEADS, -1) for name in "qkv")
    if position is None:
        mask = jnp.tri(len(x), dtype=bool)
    else:
        keys, values = fx.get_state("cache", init=(jnp.zeros((LENGTH, *k.shape[1:]), k.dtype),) * 2)
        k, v = keys.at[position].set(k[0]), values.at[position].set(v[0])
        fx.set_state("cache", (k, v))
        mask = jnp.arange(LENGTH)[None] <= position
    mixed = jax.nn.dot_product_attention(q, k, v, mask=mask[None])
    return fx.nn.linear(mixed.reshape(x.shape), WIDTH, name="out")


def transformer(tokens, training=False, position=None):
    def layer(x, _):
        x += fx.nn.dropout(attention(jax.nn.standardize(x), position), 0.1, training=training)
        hidden = jax.nn.gelu(fx.nn.linear(jax.nn.standardize(x), 4 * WIDTH, name="up"))
        return x + fx.nn.dropout(fx.nn.linear(hidden, WIDTH, name="down"), 0.1, training=training), None

    table = jax.nn.initializers.normal(1.0, jnp.float32)
    positions = jnp.arange(len(tokens)) if position is None else position[None]
    x = (
        fx.param("tokens", table, (VOCABULARY, WIDTH))[tokens]
        + fx.param("positions", table, (LENGTH, WIDTH))[positions]
    )
    with fx.scope("layers"):
        x, _ = fx.scan(layer, x, length=LAYERS, state_axes={"*": 0})
    return fx.nn.linear(jax.nn.standardize(x), VOCABULARY, name="logits")


def decode(first_token, count):
    def step(carry):
        position, token = carry
        logits = transformer(token[None], position=position)[0]
        fx.log("tokens", token)
        fx.log("logits", logits)
        return position + 1, jax.random.categorical(fx.next_key(), logits)

    lax.while_loop(lambda carry: carry[0] < count, step, (jnp.asarray(0), jnp.asarray(first_token, int)))


generate = fx.with_state(fx.with_logs(decode, capacity=LENGTH))
state = generate.init(jax.random.key(0), 0, LENGTH)
(_, logs), state = jax.jit(generate)(state, 0, LENGTH)
tokens, cached = logs["tokens"].trim(), logs["logits"].trim()
uncached, _ = fx.with_state(transformer)(state, tokens)
with_dropout, state = fx.with_state(transformer)(state, tokens, training=True)
print("tokens:", tokens)
print(f"largest change in a logit: {abs(cached - uncached).max():.1e} from the cache, ", end="")
print(f"{abs(with_dropout - uncached).max():.1e} from dropout")

if __name__ == "__main__":
    _, panels = plt.subplots(1, 3, figsize=(10, 3), layout="constrained")
    for panel, title, logits in zip(
        panels, ["cached", "uncached", "with dropout"], [cached, uncached, with_dropout], strict=True
    ):
        panel.imshow(logits)
        panel.set(title=f"logits, {title}", xlabel="token", ylabel="position")
    plt.savefig("transformer.png")
    print("wrote transformer.png")
