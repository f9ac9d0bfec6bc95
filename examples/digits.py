"""Trains a BatchNorm network on scikit-learn's digits. No state is threaded by hand.

The model is written for one example and mapped with `jax.vmap`; the steps run in a plain `lax.scan`.
With --data-parallel, `jax.shard_map` spreads each batch over 4 CPU devices.
"""

import argparse

import jax
import numpy as np
import optax
from jax import lax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import effects as fx

STEPS_PER_REPORT, REPORTS, BATCH = 100, 6, 64
optimiser = optax.adam(optax.cosine_decay_schedule(1e-2, STEPS_PER_REPORT * REPORTS))


def network(pixels, training, lanes=None):
    x = pixels / 16
    for layer in range(2):
        with fx.scope(f"layer{layer}"):
            x = fx.nn.linear(x, 128, name="linear")
            x = jax.nn.relu(fx.nn.batch_norm(x, name="norm", training=training, momentum=0.9, axis_name=lanes))
    return fx.nn.linear(x, 10, name="logits")


def losses(images, labels, lanes=("batch",)):
    logits = jax.vmap(lambda pixels: network(pixels, True, lanes), axis_name="batch")(images)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def parallel_losses(images, labels):
    mesh = jax.make_mesh((4,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    # JAX's check of varying axes does not allow a pmean over a vmap's axis inside a shard_map.
    sharded = jax.shard_map(mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"), check_vma=False)
    return sharded(lambda images, labels: losses(images, labels, ("data", "batch")))(images, labels)


def train(batches, losses):
    def step(_, batch):
        loss, grads = fx.value_and_grad(lambda: losses(*batch).mean())()
        params = fx.get_states("params/*")
        updates, moments = optimiser.update(grads, fx.get_state("optimiser", init=lambda _: optimiser.init(params)))
        fx.set_state("optimiser", moments)
        fx.set_states(optax.apply_updates(params, updates))
        return None, loss

    return lax.scan(step, None, batches)[1].mean()


def accuracy(images, labels):
    return (jax.vmap(lambda pixels: network(pixels, False))(images).argmax(-1) == labels).mean()


def main(data_parallel=False, reports=REPORTS):
    images, labels = load_digits(return_X_y=True)
    split = train_test_split(images.astype("float32"), labels, test_size=0.2, random_state=0, stratify=labels)
    images, test_images, labels, test_labels = split
    rows = np.random.default_rng(0).integers(len(images), size=(REPORTS, STEPS_PER_REPORT, BATCH))

    training = fx.with_state(train)
    state = training.init(jax.random.key(0), (images[rows[0]], labels[rows[0]]), losses)  # model and optimiser
    train_some, evaluate = training.jit(static_argnames="losses"), fx.with_state(accuracy).jit()
    for report, picked in enumerate(rows[:reports], 1):
        loss, state = train_some(state, (images[picked], labels[picked]), parallel_losses if data_parallel else losses)
        score, _ = evaluate(state, test_images, test_labels)
        print(f"step {report * STEPS_PER_REPORT}  loss {loss:.4f}  held-out accuracy {float(score):.1%}", flush=True)
    print("running variance of the first layer:", np.asarray(state["layer0/norm/var"][:4]).round(3))
    return state, score


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-parallel", action="store_true", help="train under shard_map on 4 CPU devices")
    options = parser.parse_args()
    if options.data_parallel:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 4)
    main(options.data_parallel)
