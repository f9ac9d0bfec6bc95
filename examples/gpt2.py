"""The pretrained DistilGPT2 (a download of 350 MB), with scanned layers and a KV cache in state.

It decodes a batch in which each sequence leaves at its own stop token. Handlers then patch its activations and
fine-tune it with LoRA, and the model knows nothing of either.
"""

import functools

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import safetensors.numpy
from huggingface_hub import hf_hub_download
from jax import lax
from tokenizers import Tokenizer
from tqdm import tqdm

import effects as fx

NAME, HEAD_SIZE, LENGTH, RANK, STEPS = "distilbert/distilgpt2", 64, 32, 4, 20


# The model. Its weights are always loaded, so none has an initializer.


def dense(x, name):
    return x @ fx.param(f"{name}/weight") + fx.param(f"{name}/bias")


def layer_norm(x, name):
    return jax.nn.standardize(x, algorithm="stable") * fx.param(f"{name}/weight") + fx.param(f"{name}/bias")


def attention(x, position):
    q, k, v = jnp.unstack(dense(x, "attn/c_attn").reshape(len(x), 3, -1, HEAD_SIZE), axis=1)
    if position is None:
        mask = jnp.tri(len(x), dtype=bool)
    else:
        fx.get_state("cache", init=(jnp.zeros((LENGTH, *k.shape[1:])),) * 2)
        fx.set_state("cache", (k[0], v[0]), at=position)
        (k, v), mask = fx.get_state("cache"), jnp.arange(LENGTH)[None] <= position
    return dense(jax.nn.dot_product_attention(q, k, v, mask=mask[None]).reshape(x.shape), "attn/c_proj")


@fx.operation
def block(x, position):
    x += attention(layer_norm(x, "ln_1"), position)
    return x + dense(jax.nn.gelu(dense(layer_norm(x, "ln_2"), "mlp/c_fc")), "mlp/c_proj")


def gpt2(tokens, position=None):
    """The logits after each token. With a position there is one token, and the earlier ones are in the cache."""
    words, layers = fx.param("wte/weight"), len(fx.param("h/ln_1/bias"))
    x = words[tokens] + fx.param("wpe/weight")[jnp.arange(len(tokens)) if position is None else position]
    with fx.scope("h"):
        x, _ = fx.scan(lambda x, _: (block(x, position), None), x, length=layers, state_axes={"*": 0})
    return layer_norm(x, "ln_f") @ words.T


def as_slots(tensors):
    """From "transformer.h.3.ln_1.bias" to one row of the slot "params/h/ln_1/bias"."""
    slots = {}
    for name in sorted(tensors, key=lambda name: (len(name), name)):  # so that layer 10 comes after layer 9
        path = [part for part in name.split(".")[1:] if not part.isdigit()]
        if path[-2:] != ["attn", "bias"]:  # that one is the causal mask
            slots.setdefault("/".join(["params", *path]), []).append(tensors[name])
    return {name: jnp.asarray(np.stack(rows) if "/h/" in name else rows[0]) for name, rows in slots.items()}


# Decoding


def complete(text, prompt_length, stop):
    """Greedy decoding for one sequence. It gives the number of tokens, and leaves them in the slot "text"."""

    def step(token, position):
        is_free = position + 1 >= prompt_length
        token = jnp.where(is_free, gpt2(token[None], position)[0].argmax(), text[position + 1])
        fx.set_state("text", token, at=position + 1)
        fx.throw("stop", position + 2, when=is_free & (token == stop))
        return token, None

    lax.scan(step, fx.get_state("text", init=text)[0], jnp.arange(LENGTH - 1))
    return jnp.asarray(LENGTH)


def generate(state, prompts, stops, handler=lambda f: f):
    each = fx.catch(complete, {"stop": lambda length: length})
    g = fx.with_state(handler(fx.vmap(each, state_axes={"params/*": None, "*": 0})))
    texts = np.array([prompt + [0] * (LENGTH - len(prompt)) for prompt in prompts])
    args = texts, np.array([len(prompt) for prompt in prompts]), np.array(stops)
    lengths, state = g.jit()(g.init_from(state, new=("text", "h/cache"))(None, *args), *args)
    return [text[:length].tolist() for text, length in zip(state["text"], lengths, strict=True)]


# Activation patching. A clause runs inside the scan over the layers, so its slots have one value for each layer.


def recording(x, position):
    fx.set_state("clean", x)
    return block(x, position)


def patching(x, position):
    return block(jnp.where(fx.get_state("patched")[:, None], fx.get_state("clean"), x), position)


def patch_each(state, clean, corrupted, answers):
    """For each layer and position: how far the first answer leads the second, with that one clean activation."""
    record = fx.with_state(fx.handle({block: recording})(gpt2))
    _, state = record.jit()(record.init_from(state, new="h/clean")(None, clean), clean)
    places = state["h/clean"].shape[:2]

    @functools.partial(jax.vmap, in_axes=(None, 0))
    def lead(state, patched):
        logits, _ = fx.with_state(fx.handle({block: patching})(gpt2))(state | {"h/patched": patched}, corrupted)
        return logits[-1, answers[0]] - logits[-1, answers[1]]

    masks, lead = np.eye(np.prod(places), dtype=bool).reshape(*places, *places), jax.jit(lead)
    return np.stack([np.asarray(lead(state, row)) for row in tqdm(masks, "patching")])


# Fine-tuning


def low_rank(name):
    w = fx.param(name)
    if not name.startswith("attn/") or w.ndim < 2:
        return w
    down = fx.param(f"{name}_lora_down", jax.nn.initializers.lecun_normal(), (w.shape[0], RANK))
    return w + down @ fx.param(f"{name}_lora_up", jax.nn.initializers.zeros, (RANK, w.shape[1]))


with_lora, optimiser = fx.handle({fx.param: low_rank}), optax.adam(5e-3)


def train_step(tokens):
    def loss():
        return optax.softmax_cross_entropy_with_integer_labels(with_lora(gpt2)(tokens[:-1]), tokens[1:]).mean()

    value, grads = fx.value_and_grad(loss, wrt="params/*_lora_*")()
    params = fx.get_states("params/*_lora_*")
    updates, moments = optimiser.update(grads, fx.get_state("optimiser", init=lambda _: optimiser.init(params)))
    fx.set_states(optax.apply_updates(params, updates) | {"optimiser": moments})
    return value


def fine_tune(state, tokens):
    g = fx.with_state(train_step)
    step, state = g.jit(), g.init_from(state, new=("*_lora_*", "optimiser"))(jax.random.key(0), tokens)
    for _ in (progress := tqdm(range(STEPS), "fine-tuning")):
        loss, state = step(state, tokens)
        progress.set_postfix(loss=float(loss))
    return state


def load():
    tensors = safetensors.numpy.load_file(hf_hub_download(NAME, "model.safetensors"))
    return tensors, Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json")).compile()


def main():
    tensors, tokenizer = load()
    state, encode = as_slots(tensors), lambda text: list(tokenizer.encode(text).ids)

    prompts = ["The best thing about the ocean is", "Alan Turing was", "My favourite library"]
    prompts, stops = list(map(encode, prompts)), encode(",") + encode(".") + encode(".")
    print(*map(tokenizer.decode, generate(state, prompts, stops)), sep="\n")

    sentence = "When Mary and John went to the store, {} gave a drink to"
    clean, corrupted = (np.array(encode(sentence.format(name))) for name in ("John", "Mary"))
    plt.figure(figsize=(9, 4), layout="constrained")
    plt.colorbar(
        plt.imshow(patch_each(state, clean, corrupted, encode(" Mary John"))), label="Mary's logit less John's"
    )
    plt.xticks(range(len(clean)), [tokenizer.decode([token]) for token in clean], rotation=60)
    plt.gca().set(ylabel="layer", title="The second name is swapped, and one activation is put back")
    plt.savefig("gpt2.png")
    print("wrote gpt2.png")

    state = fine_tune(state, np.array(encode("My favourite library keeps its state in slots, under JAX's own scan.")))
    print("after fine-tuning:", tokenizer.decode(generate(state, prompts[-1:], stops[-1:], with_lora)[0]))


if __name__ == "__main__":
    main()
