"""Each example runs, and agrees with a reference that does not use the library."""

import json
import runpy
import socket
from concurrent.futures import ThreadPoolExecutor

import diffrax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
import scipy

import effects as fx
from tests.helpers import ROOT, assert_same, import_nnx, python

EXAMPLES = ROOT / "examples"


@pytest.fixture
def example(tmp_path, monkeypatch, optimised, default_types):
    """Runs an example as a user would, with JAX's default types, and gives its variables."""
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")

    def run(name, run_name="__main__"):
        variables = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name=run_name)
        assert ("plt" in variables) == (tmp_path / f"{name}.png").exists()
        plt.close("all")
        return variables

    return run


def test_every_example_has_a_test():
    assert {f"test_{path.stem}" for path in EXAMPLES.glob("*.py")} <= {*globals(), "test_gpt2"}  # that has a file


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:Module globals is missing")  # Python 3.15, about a file that `runpy` has run
def test_digits(example):
    main = example("digits", "library")["main"]
    assert main()[1] >= 0.97
    one, four = (fx.split(main(parallel, reports=1)[0], "layer*/var")[0] for parallel in (False, True))
    assert_same(four, one, rtol=0.02)
    assert "step 600" in python(EXAMPLES / "digits.py", "--data-parallel")


def test_batch_norm_under_vmap(example):
    found = example("batch_norm_under_vmap")
    linear = jax.device_get(found["module"].layers[0])
    hidden = np.asarray(found["batch"]) @ linear.weight.T + linear.bias
    assert_same((found["mean"], found["variance"]), (hidden.mean(0), hidden.var(0)))


def test_shapes_without_computing(example):
    import_nnx()
    assert example("shapes_without_computing")["output"].shape == (10**9, 40_000)


def test_mapped_in_chunks(example):
    found = example("mapped_in_chunks")
    want = found["module"].apply(found["mlp"].unwrap(found["state"]), found["xs"])
    assert_same(found["logits"], want, atol=1e-5)
    assert_same(found["state"]["times chosen"], np.bincount(want.argmax(1)))


def test_buffer_between_calls(example):
    found = example("buffer_between_calls")
    assert found["differences"] == np.diff(found["frames"], axis=0, prepend=0).tolist()


def test_ensemble(example):
    import_nnx()
    found = example("ensemble")
    x, y = found["x"][found["samples"], 0], found["y"][found["samples"]]
    design = np.column_stack([scipy.linalg.block_diag(*x).T, np.ones(x.size)])
    fitted = np.append(found["state"]["params/line/kernel"], found["state"]["params/line/bias"])
    assert_same(fitted, np.linalg.lstsq(design, y.ravel())[0], rtol=1e-3)
    assert len(np.unique(found["initial"]["params/line/kernel"])) == len(x)


@pytest.mark.sweep
def test_transformer(example):
    found = example("transformer")
    params, tokens = jax.device_get(found["state"]), np.asarray(found["tokens"])

    def linear(x, name, layer=...):
        return x @ params[f"params/{name}/w"][layer] + params[f"params/{name}/b"][layer]

    def standard(x):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)

    x = params["params/tokens"][tokens] + params["params/positions"]
    for layer in range(found["LAYERS"]):
        q, k, v = (linear(standard(x), f"layers/{name}", layer).reshape(len(x), found["HEADS"], -1) for name in "qkv")
        scores = np.where(np.tri(len(x)), np.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[-1]), -np.inf)
        x = x + linear(
            np.einsum("hqk,khd->qhd", scipy.special.softmax(scores, -1), v).reshape(x.shape), "layers/out", layer
        )
        x = x + linear(np.asarray(jax.nn.gelu(linear(standard(x), "layers/up", layer))), "layers/down", layer)
    want = linear(standard(x), "logits")
    assert_same((found["cached"], found["uncached"]), (want, want), atol=1e-4)
    assert np.abs(found["with_dropout"] - want).max() > 0.1


def test_probabilistic(example):
    found = example("probabilistic")
    level, reading = (np.asarray(found["data"][name]) for name in ("level", "reading"))
    means = np.outer(found["candidates"], np.pad(level[:-1], (1, 0)))
    want = scipy.stats.norm.logpdf(level, means, 0.3).sum(1) + scipy.stats.norm.logpdf(reading, level, 0.5).sum()
    assert_same(found["densities"], want)


def test_inside_a_solver(example):
    found, times = example("inside_a_solver"), []

    def field(t, y, _):
        jax.debug.callback(times.append, t, ordered=True)
        return jnp.array([y[1], 4.0 * (1 - y[0] ** 2) * y[1] - y[0]])

    jax.block_until_ready(found["solve"](field))
    jax.effects_barrier()
    assert found["state"]["evaluations"] == len(times)
    assert_same(found["visited"]["t"], np.array(times), rtol=1e-2)


def heun_by_hand(field, y, controller):
    """Diffrax's adaptive Heun method as a masked scan, with the count and the kinetic sum in its carry."""
    order = 2
    t1, state = controller.init(None, 0.0, 1.0, y, 0.1, None, None, order)

    def attempt(carry, _):
        t0, t1, y, state, count, kinetic = carry
        first = field(y)
        second = field(y + (t1 - t0) * first)
        new, error = y + (t1 - t0) * (first + second) / 2, (t1 - t0) * (first - second) / 2
        keep, start, end, _, state, _ = controller.adapt_step_size(t0, t1, y, new, None, error, order, state)
        costs = count + 2, kinetic + jnp.sum(first**2 + second**2)
        advanced = start, jnp.minimum(end, 1.0), jnp.where(keep, new, y), state, *costs
        return jax.tree.map(lambda a, b: jnp.where(t0 < 1, a, b), advanced, carry), None

    _, _, y, _, count, kinetic = jax.lax.scan(attempt, (0.0, t1, y, state, 0, 0.0), length=40)[0]
    return y, count, kinetic


@pytest.mark.sweep
def test_neural_ode(example):
    found = example("neural_ode")
    starts, targets, state = found["starts"], found["targets"], found["store"].copy()
    assert found["losses"][-1] < found["losses"][0] / 5
    (value, grads), new = jax.jit(fx.with_state(fx.value_and_grad(found["loss"])))(state, starts, targets)
    draw_mask = lambda _: fx.nn.dropout(jnp.ones(found["WIDTH"]), found["DROPOUT"], training=True)
    masks, _ = fx.with_state(jax.vmap(draw_mask))(state, starts)

    def by_hand(params):
        def solve(y0, mask):
            field = lambda y: (mask * jnp.tanh(y @ params["params/inner"])) @ params["params/outer"]
            return heun_by_hand(field, y0, diffrax.PIDController(rtol=1e-3, atol=1e-3))

        ends, counts, kinetic = jax.vmap(solve)(starts, masks)
        return jnp.mean((ends - targets) ** 2) + found["PENALTY"] * jnp.mean(kinetic / counts), counts

    (want, counts), slopes = jax.jit(jax.value_and_grad(by_hand, has_aux=True))(fx.split(state, "params/*")[0])
    assert new["evaluations"].tolist() == counts.tolist() and len(set(counts.tolist())) > 3
    assert_same((value, grads), (want, slopes), rtol=1e-3, atol=1e-5)


@pytest.mark.sweep
def test_dqn(example):
    found, steps = example("dqn"), 60
    assert found["returns"][:100].mean() < -25 and found["returns"][-500:].mean() > -12
    envs, rows, moves, optimiser = (found[name] for name in ("ENVS", "ROWS", "MOVES", "optimiser"))
    draws = lambda _: (jax.vmap(fx.next_key, axis_size=envs)(), fx.next_key())
    keys, _ = fx.with_state(lambda: jax.lax.map(draws, jnp.arange(steps)))(found["initial"])

    def q(p, x):
        return jax.nn.relu(x @ p["params/hidden/w"] + p["params/hidden/b"]) @ p["params/q/w"] + p["params/q/b"]

    def loss(p, position, action, after, arrived):
        target = jax.lax.stop_gradient(-1 + found["DISCOUNT"] * ~arrived * q(p, after).max(1))
        return jnp.mean((q(p, position)[jnp.arange(len(action)), action] - target) ** 2)

    @jax.vmap
    def chance(key):
        a, b, c = jax.random.split(key, 3)
        explores, start = jax.random.bernoulli(a, found["EXPLORATION"]), jax.random.uniform(c, (2,), minval=-1)
        return explores, jax.random.randint(b, (), 0, 4), start

    def step(carry, keys):
        p, moments, replay, size, position, score = carry
        explores, random_action, start = chance(keys[0])
        action = jnp.where(explores, random_action, q(p, position).argmax(1))
        after, score = jnp.clip(position + moves[action], -1, 1), score - 1
        arrived = jnp.abs(after).max(1) < 0.2
        places, size = (size + jnp.arange(envs)) % rows, size + envs
        replay = jax.tree.map(lambda old, new: old.at[places].set(new), replay, (position, action, after, arrived))
        batch = jax.random.randint(keys[1], (found["BATCH"],), 0, jnp.minimum(size, rows))
        updates, moments = optimiser.update(jax.grad(loss)(p, *(column[batch] for column in replay)), moments)
        ends = arrived | (score <= -found["HORIZON"])
        envs_after = jnp.where(ends[:, None], start, after), jnp.where(ends, 0, score)
        return (jax.tree.map(jnp.add, p, updates), moments, replay, size, *envs_after), (score, ends)

    first = found["params"], found["initial"]["optimiser"], found["replay"], 0, jnp.ones((envs, 2)), jnp.zeros(envs)
    (params, _, replay, *_), (scores, ends) = jax.lax.scan(step, first, keys)
    (_, logs), state = found["run"](found["initial"], steps)
    got = fx.split(state, "params/*")[0], state["replay"], logs["return"].trim()
    assert_same(got, (params, replay, scores[ends]), rtol=1e-3, atol=1e-4)


@pytest.mark.sweep
def test_fp8(example):
    found = example("fp8")
    assert found["losses"][-1] < found["losses"][0] / 4
    state, x, formats = found["state"], found["x"], found["FORMATS"]
    most, largest = {kind: float(jnp.finfo(dtype).max) for kind, dtype in formats.items()}, {}

    def rounded(x, kind, layer):
        scale, largest[kind, layer] = state[f"scale/{kind}"][layer], jnp.abs(x).max()
        return jnp.clip(x / scale, -most[kind], most[kind]).astype(formats[kind]).astype(x.dtype) * scale

    saved, slopes = [], []
    for layer, w in enumerate(state["params/w"]):
        inputs = rounded(x, "input", layer)
        x = jnp.tanh(inputs @ w)
        saved.append((layer, w, inputs, x))
    gradient = 2 * (x - found["target"]) / x.size
    for layer, w, inputs, outputs in reversed(saved):
        gradient = rounded(gradient * (1 - outputs**2), "gradient", layer)
        slopes.insert(0, inputs.T @ gradient)
        gradient = gradient @ w.T
    _, new = found["train"](state, 1)
    assert_same(new["params/w"], state["params/w"] - found["RATE"] * jnp.stack(slopes), atol=1e-4)
    for kind in formats:
        want = jnp.stack([largest[kind, layer] for layer in range(found["LAYERS"])]) / most[kind]
        assert_same(new[f"scale/{kind}"], want, rtol=1e-2, atol=0)


def dense(params, name, x, *layer):
    return x @ params[f"params/{name}/w"][layer] + params[f"params/{name}/b"][layer]


def test_early_stopping(example):
    found = example("early_stopping")
    xs, optimiser, params = found["xs"], found["optimiser"], found["params"]

    @jax.jit
    def step(p, moments):
        loss = lambda p: jnp.mean((dense(p, "out", jnp.tanh(dense(p, "hidden", xs))) - jnp.sin(2 * xs)) ** 2)
        value, grads = jax.value_and_grad(loss)(p)
        updates, moments = optimiser.update(grads, moments)
        return value, jax.tree.map(jnp.add, p, updates), moments

    moments, steps = optimiser.init(params), 0
    while (result := step(params, moments))[0] >= found["TOLERANCE"]:
        (_, params, moments), steps = result, steps + 1
    assert (found["steps"], found["bar"].n) == (steps, steps // 20 * 20)
    assert_same(fx.split(found["state"], "params/*")[0], params, atol=1e-3)


@pytest.mark.sweep
def test_early_exit(example):
    found = example("early_exit")
    assert found["accuracy"] > 0.95 and len(np.unique(found["depths"])) > 2

    def by_hand(p):
        """All layers for all examples, and then a choice."""
        x, logits = dense(p, "embed", found["xs"]), []
        for layer in range(found["LAYERS"]):
            x = x + jnp.tanh(dense(p, "block", x, layer))
            logits.append(dense(p, "head", x, layer)[:, 0])
        logits = jnp.stack(logits)
        last = (jnp.abs(logits) > found["MARGIN"]).at[-1].set(True).argmax(0)
        losses = jax.nn.softplus(logits) - found["labels"] * logits
        return jnp.where(jnp.arange(len(logits))[:, None] <= last, losses, 0).sum(0).mean()

    ours = jax.value_and_grad(lambda p: fx.with_state(found["loss"])(p)[0][0])
    assert_same(jax.jit(ours)(found["params"]), jax.jit(jax.value_and_grad(by_hand))(found["params"]), rtol=1e-3)


@pytest.mark.sweep
def test_maml(example):
    found, key = example("maml"), jax.random.key(2)
    assert found["losses"][-100:].mean() < found["losses"][:100].mean() / 2

    def error(p, x, y):
        hidden = jax.nn.relu(dense(p, "second", jax.nn.relu(dense(p, "first", x))))
        return jnp.mean((dense(p, "out", hidden) - y) ** 2)

    def adapted(p, key):
        support, query = found["sine_task"](key)
        return error(jax.tree.map(lambda w, g: w - found["INNER_RATE"] * g, p, jax.grad(error)(p, *support)), *query)

    by_hand = jax.value_and_grad(
        lambda p: jax.vmap(adapted, (None, 0))(p, jax.random.split(key, found["TASKS"])).mean()
    )
    ours, _ = jax.jit(fx.with_state(fx.value_and_grad(found["meta_loss"])))(found["params"], key)
    assert_same(ours, jax.jit(by_hand)(found["params"]), rtol=1e-3, atol=1e-4)


def test_gradient_norms(example):
    found = example("gradient_norms")
    weights, activations = np.asarray(found["state"]["params/linear/w"]), [np.asarray(found["x"])]
    for w in weights:
        activations.append(np.maximum(activations[-1] @ w, 0))
    gradients = [np.ones_like(activations[-1])]
    for w, y in zip(weights[:0:-1], activations[:1:-1], strict=True):
        gradients.append(gradients[-1] * (y > 0) @ w.T)
    assert_same(found["norms"], np.linalg.norm(gradients[::-1], axis=(1, 2)), rtol=1e-3)


@pytest.mark.sweep
def test_distributed():
    def statistics(*args):
        return {name: np.array(values) for name, values in json.loads(python(script, *args).splitlines()[-1]).items()}

    with socket.create_server(("127.0.0.1", 0)) as probe:
        address, script = f"127.0.0.1:{probe.getsockname()[1]}", EXAMPLES / "distributed.py"
    with ThreadPoolExecutor(2) as pool:
        common = "--coordinator", address, "--processes", 2, "--cpu-devices", 2
        two = list(pool.map(lambda rank: statistics(*common, "--rank", rank), range(2)))
    one = statistics("--processes", 1, "--cpu-devices", 4)
    assert_same(two, [one, one], rtol=1e-4, atol=1e-5)
    assert len(one) == 4
