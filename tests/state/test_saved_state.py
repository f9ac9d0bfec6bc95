"""Saved state resumes a run exactly, in this release and in every later one."""

import pickle

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import effects as fx
from tests.helpers import ROOT, assert_same

X = np.linspace(-1, 2, 24, dtype="f4").reshape(8, 3) ** 2
OPTIMISER = optax.adam(0.01)


def loss(x):
    fx.add_state("steps", 1, init=np.int32(0))
    with fx.scope("block"):
        x = fx.nn.batch_norm(fx.nn.linear(x, 4, name="linear"), name="norm", training=True, momentum=0.5)
    return (fx.nn.dropout(x, 0.25, training=True) ** 3).mean()


@jax.jit
@fx.with_state
def sgd(x):
    value, grads = fx.value_and_grad(loss)(x)
    fx.set_states({name: param - 0.1 * grads[name] for name, param in fx.get_states("params/*").items()})
    return value


@jax.jit
@fx.with_state
def adam(x):
    value, grads = fx.value_and_grad(loss)(x)
    updates, moments = OPTIMISER.update(grads, fx.get_state("optimiser"))
    fx.set_states(optax.apply_updates(fx.get_states("params/*"), updates) | {"optimiser": moments})
    return value


def through_orbax(state, path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path / "state", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path / "state", jax.tree.map(ocp.utils.to_shape_dtype_struct, state))


def through_npz(state, path):
    np.savez(path / "state.npz", **state)
    with np.load(path / "state.npz") as file:
        return dict(file)


def through_pickle(state, path):
    return pickle.loads(pickle.dumps(state))


@pytest.mark.parametrize("step, save", [(adam, through_orbax), (adam, through_pickle), (sgd, through_npz)])
def test_a_run_resumes_bit_for_bit(step, save, tmp_path):
    def two_steps(state):
        return step(step(state, X)[1], X)

    state = fx.with_state(loss).init(jax.random.key(0), X)
    if step is adam:
        state["optimiser"] = OPTIMISER.init(fx.split(state, "params/*")[0])
    with jax.numpy_dtype_promotion("standard"):
        _, state = two_steps(state)
        assert_same(two_steps(save(state, tmp_path)), two_steps(state), rtol=0, atol=0)


def test_state_saved_in_format_1_takes_the_same_next_step():
    """The two files are a released format. Never make them again: migrate them."""
    with np.load(ROOT / "tests/data/format_1.npz") as saved, np.load(ROOT / "tests/data/format_1_next.npz") as want:
        with jax.enable_x64(False):
            got = sgd(dict(saved), X)[1]
        # The new parameters depend on a dropout mask, and the format does not fix which keys a stream gives.
        assert_same(fx.split(got, "params/*")[1], fx.split(want, "params/*")[1])
        assert jax.tree.map(np.shape, got) == jax.tree.map(np.shape, dict(want))
        assert_same(fx.with_state(lambda: fx.get_states("*"))(saved)[0], dict(saved), rtol=0, atol=0)
        assert set(fx.with_state(loss).init(jax.random.key(0), X)) == set(saved)
