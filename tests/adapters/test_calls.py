"""What a layer does besides calling its module: its slots, its logs, `unwrap`, and its refusals."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import effects as fx
from tests.helpers import assert_same, compilations, import_nnx, python, refused

pytestmark = pytest.mark.usefixtures("default_types")
KEY, X = jax.random.key(0), np.arange(6, dtype="f4").reshape(2, 3)
#: For each library: a dense layer that makes its own weights, and the slot of those.
DENSE = {
    "nnx": (lambda: fx.from_nnx(lambda k: (n := import_nnx()).Linear(3, 3, rngs=n.Rngs(k)), name="net"), "kernel"),
    "equinox": (lambda: fx.from_equinox(lambda key: eqx.nn.Linear(3, 3, key=key), name="net"), "weight"),
    "linen": (lambda: fx.from_linen(nn.Dense(3), name="net"), "kernel"),
    "haiku": (lambda: fx.from_haiku(lambda x: hk.Linear(3)(x), name="net"), "linear/w"),
}


@pytest.fixture(params=DENSE)
def dense(request):
    make, path = DENSE[request.param]
    return make(), f"params/net/{path}"


@pytest.fixture
def nnx():
    return import_nnx()


def started(f, *args):
    g = fx.with_state(f)
    return g(g.init(KEY, *args), *args)


def test_importing_effects_imports_none_of_the_libraries():
    python("-c", "import sys, effects; assert not {'flax', 'equinox', 'haiku'} & set(sys.modules)")


def test_an_unused_key_is_not_drawn_and_nothing_is_written(dense):
    g = fx.with_state(dense[0])
    assert [row.access for row in g.describe(g.init(KEY, X[0]), X[0]).rows] == ["read", "read"]


def test_each_scope_and_stacked_lane_gets_its_own_weights(dense):
    layer, slot = dense
    stack = fx.vmap(layer, state_axes={"params/*": 0})
    state = fx.with_state(lambda: (stack(X), fx.scope("other")(layer)(X[0]))).init(KEY)
    weights = [*state[slot], state[slot.replace("net", "other/net")]]
    assert len(np.unique(np.reshape(weights, (3, 9)), axis=0)) == 3


def test_a_clause_of_param_reaches_the_module(dense):
    doubled = fx.handle({fx.param: lambda *args: 2 * fx.param(*args)})(dense[0])
    assert_same(started(doubled, X[0])[0], 2 * started(dense[0], X[0])[0])


def test_a_checkpoint_that_does_not_fit_is_refused_and_left_alone(dense):
    layer, slot = dense
    g = fx.with_state(layer)
    state = jax.device_get(g.init(KEY, X[0]))
    renamed = {name + "_" * (name == slot): value for name, value in state.items()}
    misshaped = state | {slot: state[slot][:2]}
    with refused(f"'{slot}' is missing", f"'{slot}_'"):
        g.init_from(renamed)(KEY, X[0])
    with refused(slot, "[2,3]"):
        g.init_from(misshaped)(KEY, X[0])
    with refused(slot):
        g(renamed, X[0])
    with refused(slot, "(3, 3)"):
        g(misshaped, X[0])
    assert slot not in renamed and misshaped[slot].shape == (2, 3)


@pytest.mark.parametrize("adapt", [fx.from_nnx, fx.from_equinox, fx.from_linen, fx.from_haiku])
def test_what_is_no_module_of_that_library_is_refused(adapt):
    if adapt is fx.from_nnx:
        import_nnx()
    for wrong in 3, eqx.nn.Identity() if adapt is fx.from_linen else nn.Dense(3):
        with refused(adapt.__name__, type(wrong).__name__):
            adapt(wrong, name="net")


def test_bad_calls_are_refused():
    layer = fx.from_linen(nn.Dense(3), name="net")
    with refused("has no method 'encode'"):
        layer.method("encode")
    with refused("array or hashable", "set"):
        started(lambda: layer({1}))
    with refused("no slot 'params/net/*'", "scope="):
        layer.unwrap(started(fx.scope("outer")(layer), X)[1])


def test_donating_the_state_leaves_the_module_whole():
    module = eqx.nn.Linear(3, 3, key=KEY)
    before = jax.device_get(module.weight).copy()
    layer = fx.from_equinox(module, name="net")
    jax.jit(lambda state: jax.tree.map(jnp.negative, state), donate_argnums=0)(fx.with_state(layer).init(None, X[0]))
    assert_same(module.weight, before)


def test_lanes_of_jax_vmap_share_the_statistics_of_equinox():
    module, own_state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "batch", mode="ema")
    layer = fx.from_equinox(module, name="norm", state=own_state)
    y, state = started(jax.vmap(layer, axis_name="batch"), X)
    want = jax.vmap(module, (0, None), (0, None), "batch")(X, own_state)
    assert_same(jax.tree.leaves((y, layer.unwrap(state)[1])), jax.tree.leaves(want))
    with refused("state=", "ema_first_time_index"):
        fx.from_equinox(module, name="norm")


def test_linen_sows_into_logs():
    class Sowing(nn.Module):
        @nn.compact
        def __call__(self, x):
            self.sow("intermediates", "seen", x)
            self.sow("intermediates", "seen", 2 * x)

    (_, logs), state = started(fx.with_logs(fx.from_linen(Sowing(), name="net")), X)
    assert_same((logs, state), ({"net/intermediates/seen": np.stack([X, 2 * X])}, {}))


def test_linen_needs_variables_for_a_decode_cache():
    with refused("decode cache", "variables"):
        started(fx.from_linen(nn.MultiHeadDotProductAttention(1, decode=True), name="net"), X[None, :1])


def test_linen_unwraps_a_name_with_a_slash_or_refuses():
    make = lambda: fx.from_linen(nn.SpectralNorm(nn.Dense(5)), name="net")
    state = fx.with_state(make()).init(KEY, X, update_stats=True)
    layer = make()
    with refused("unknown which variable"):
        layer.unwrap(state)
    jax.eval_shape(lambda: fx.with_state(layer)(state, X, update_stats=True))
    want = nn.SpectralNorm(nn.Dense(5)).init(KEY, X, update_stats=True)
    assert jax.tree.structure(layer.unwrap(state)) == jax.tree.structure(want)


def test_linen_may_not_add_a_variable_in_a_call():
    layer = fx.from_linen(nn.BatchNorm(False), name="net", variables={"params": {"scale": X[0], "bias": X[0]}})
    with refused("changes its own structure", "batch_stats/"):
        started(layer, X)


def test_haiku_evaluates_from_a_saved_state_although_its_init_cannot():
    f = lambda x, training: hk.BatchNorm(True, True, 0.5)(x, training)
    trained = fx.from_haiku(f, name="net")
    state = started(trained, X, True)[1]
    fresh = fx.from_haiku(lambda x: f(x, False), name="net")
    want = hk.transform_with_state(f).apply(*trained.unwrap(state), None, X, False)[0]
    assert_same(fx.with_state(fresh)(state, X)[0], want)


def test_nnx_keeps_tied_variables_and_a_view_shares_the_slots(nnx):
    first, second = (nnx.BatchNorm(3, momentum=0.0, rngs=nnx.Rngs(0)) for _ in range(2))
    second.scale = first.scale
    module = nnx.Sequential(first, second)
    view = nnx.clone(module)
    view.eval()
    train, evaluate = (fx.from_nnx(one, name="net") for one in (module, view))
    (trained, evaluated), state = started(lambda: (train(X), evaluate(X)))
    assert_same(evaluated, trained, atol=1e-4)
    unwrapped = train.unwrap(state)
    assert unwrapped.layers[0].scale is unwrapped.layers[1].scale
    assert_same((unwrapped.layers[0].mean[...], first.mean[...]), (X.mean(0), np.zeros(3, "f4")))


def test_nnx_advances_the_streams_in_an_argument(nnx):
    layer = fx.from_nnx(nnx.Dropout(0.5), name="drop")

    def twice(module):
        rngs = nnx.Rngs(0)
        return [module(jnp.ones(64), rngs=rngs) for _ in range(2)]

    assert_same(started(lambda: twice(layer))[0], twice(nnx.Dropout(0.5)))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda nnx, module: setattr(module, "extra", nnx.Variable(1.0)), "'extra' is added"),
        (lambda nnx, module: delattr(module, "w"), "'w' is removed"),
        (lambda nnx, module: setattr(module, "was_called", True), "no Variable"),
    ],
)
def test_nnx_may_not_change_its_structure(nnx, change, cause):
    class Restless(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(jnp.ones(3))

        def __call__(self):
            change(nnx, self)

    module = Restless()
    with refused("changes its own structure", cause):
        started(fx.from_nnx(module, name="net"))
    assert [name for name in vars(module) if name[0] != "_"] == ["w"]


def test_nnx_may_change_a_parameter_unless_it_came_from_a_clause(nnx):
    class Decaying(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(jnp.ones(()))

        def __call__(self):
            self.w[...] /= 2

    layer = fx.from_nnx(Decaying(), name="net")
    assert started(layer)[1] == {"params/net/w": 0.5}
    with refused("clause of fx.param"):
        started(fx.handle({fx.param: lambda *args: fx.param(*args) + 1})(layer))


def test_a_clause_of_param_passes_through_the_transformations_of_nnx(nnx):
    class Recomputed(nnx.Linear):
        def __call__(self, x):
            return nnx.remat(nnx.jit(nnx.Linear.__call__))(self, x)

    module = Recomputed(3, 3, rngs=nnx.Rngs(0))
    doubled = fx.handle({fx.param: lambda *args: 2 * fx.param(*args)})(fx.from_nnx(module, name="net"))
    assert_same(started(doubled, X)[0], 2 * module(X))


def test_a_large_module_has_the_same_gradient_and_state_in_its_first_trace_and_later_ones():
    def f(x):
        for _ in range(6):
            x = jnp.tanh(hk.BatchNorm(True, True, 0.5)(hk.Linear(3)(x), True))
        return x.var()

    params, stats = (own := hk.transform_with_state(f)).init(KEY, X)
    layer = fx.from_haiku(f, name="net", params=params, state=stats)
    want = jax.jit(jax.grad(own.apply, has_aux=True))(params, stats, None, X)
    for _ in range(2):
        g = fx.with_state(fx.value_and_grad(layer))
        (_, grads), state = g.jit()(fx.with_state(layer).init(None, X), X)
        assert_same(layer.unwrap(state | grads), want, rtol=1e-3, atol=1e-4)


def test_init_compiles_no_more_for_more_layers():
    def count(depth):
        layer = fx.from_equinox(lambda key: eqx.nn.MLP(3, 3, 3, depth, key=key), name="net")
        with compilations() as events:
            fx.with_state(layer).init(KEY, X[0])
        return len(events)

    count(1)
    assert count(20) <= count(3) + 1


def test_a_function_that_makes_a_module_runs_once():
    runs = []
    layer = fx.from_equinox(lambda key: (runs.append(1), eqx.nn.Linear(3, 3, key=key))[1], name="net")
    fx.with_state(fx.vmap(layer, state_axes={"params/net/weight": 0, "params/net/bias": None})).init(KEY, X)
    assert runs == [1]
