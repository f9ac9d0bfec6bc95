import enum
import gc
import pickle
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import effects as fx
from tests.helpers import XS, F, add, assert_same, compilations, draw, get, make_mesh, put, refused, seeded, tick

SIZES = pytest.mark.parametrize("size", [2, 300_000], ids=["small", "large"])


def bump(by=1.0):
    put("v", get("v") + by * get("rate"))
    return get("v")


def test_it_is_a_mapping_of_arrays():
    store = fx.Store({"n": 0, "opt": {"m": XS}})
    store.copy()["opt"]["m"] = "a copy may be edited"
    store["extra"] = 1.5
    del store["n"]
    assert_same(dict(store), {"opt": {"m": XS}, "extra": 1.5})
    assert_same(dict(pickle.loads(pickle.dumps(store))), dict(store))
    assert ("n" in store, len(store), list(store)) == (False, 2, ["opt", "extra"])
    with pytest.raises(KeyError):
        store["n"]
    with refused("'extra'", "str"):
        store["extra"] = "text"
    assert store["extra"] == 1.5


def test_steps_agree_with_with_state_and_trace_once():
    traces = []

    def f(x):
        traces.append(x)
        return bump(x * draw()) + get("opt")["m"]

    state = seeded() | {"v": XS, "rate": F(2), "opt": {"m": F(1), "empty": ()}, "idle": 0}
    store = fx.Store(state)
    step = store.jit(f)
    got = [step(F(x)) for x in range(3)]
    assert len(traces) == 1
    for x, y in enumerate(got):
        want, state = fx.with_state(f)(state, F(x))
        assert_same(y, want)


@SIZES
def test_arrays_that_the_user_holds_stay_valid(size):
    given, aliased, host = jnp.zeros(size), jnp.zeros(size), np.zeros(size, "f4")
    store = fx.Store(
        {"v": given, "rate": 1.0, "twin": given, "alias": jax.device_put(aliased, jax.devices()[0]), "host": host}
    )
    step = store.jit(lambda: (add("twin", 1), add("alias", 1), add("host", 1), bump())[3])
    returned = step()
    read, view, alias = store["v"], np.asarray(store["twin"]), jax.device_put(store["alias"], jax.devices()[0])
    step(), step()
    assert [a[0] for a in (given, aliased, host, returned, read, view, alias, store["v"])] == [0, 0, 0, 1, 1, 1, 1, 3]


@pytest.mark.parametrize("update", [lambda: add("v", 1), lambda: put("v", jnp.full(300_000, get("rate")[0]))])
def test_a_large_slot_is_copied_once_and_then_updated_in_place(update):
    rate = jnp.ones(300_000)
    store = fx.Store({"v": jnp.full(300_000, 0.0), "rate": rate})
    step = store.jit(update)
    step()
    (array,) = (array for key, array in store._arrays.of.items() if key.endswith("v"))  # a read would lend it
    address = array.unsafe_buffer_pointer()
    step(), step()
    assert (store["v"].unsafe_buffer_pointer(), store["rate"] is rate) == (address, True)


@SIZES
def test_shards_and_key_data_that_the_user_holds_stay_valid(size):
    sharding = jax.NamedSharding(make_mesh(), jax.P("d"))
    keys = jax.random.split(jax.random.key(0), 4 * size)
    store = fx.Store(jax.device_put({"v": jnp.zeros(4 * size), "keys": keys}, sharding))
    step = store.jit(lambda: (add("v", 1), put("keys", get("keys")[::-1])))
    step()
    shard, data = store["v"].addressable_shards[0].data, jax.random.key_data(store["keys"])
    step()
    assert (shard[0], store["v"].sharding) == (1, sharding)
    assert_same(data[0], jax.random.key_data(keys[-1]))


def test_a_slot_in_host_memory_survives_being_read():
    host = jax.NamedSharding(make_mesh(), jax.P(), memory_kind="pinned_host")
    store, space = fx.Store({"v": jax.device_put(XS, host)}), jax.memory.Space
    step = store.jit(lambda: put("v", jax.device_put(2 * jax.device_put(get("v"), space.Device), space.Host)))
    step(), store["v"], step()
    assert_same(np.asarray(store["v"]), 4 * XS)


def test_names_of_slots_and_keywords_are_free():
    name = enum.Enum("Name", {"N": "n"}, type=str).N
    store = fx.Store({name: 0})
    assert store.jit(lambda state, _, donated: tick(state + _ + donated, name))(state=1, _=2, donated=3) == 6
    assert store[name] == store["n"] == 1


def test_a_step_can_be_lowered_and_compiled_ahead_of_time():
    store = fx.Store({"v": F(0), "rate": F(2), "idle": XS})
    lowered = store.jit(bump).lower(F(1))
    compiled = lowered.compile()
    assert ("multiply" in lowered.as_text(), compiled.memory_analysis().argument_size_in_bytes) == (True, 12)
    assert (store["v"], compiled(F(3)), compiled(F(1)), store["v"]) == (0, 6, 8, 8)
    store["v"] = XS
    with refused("Lower it again"):
        compiled(F(1))


EDITS_NOTICED_BY = {
    "a step": lambda store: store.jit(lambda: None)(),
    "a read": lambda store: store["opt"],
    "a copy": lambda store: store.copy(),
    "a save": pickle.dumps,
    "flattening": jax.tree.leaves,
}


@pytest.mark.parametrize("use", EDITS_NOTICED_BY)
@pytest.mark.parametrize("read", [lambda store: store["opt"], lambda store: next(iter(store.values()))])
def test_an_edit_that_is_not_written_back_is_refused(read, use):
    store = fx.Store({"opt": optax.inject_hyperparams(optax.sgd)(learning_rate=1.0).init(F(0))})
    read(store).hyperparams["learning_rate"] = F(0.25)
    with refused("'opt'", "store['opt'] = "):
        EDITS_NOTICED_BY[use](store)
    moments = store["opt"]
    moments.hyperparams["learning_rate"] = F(0.5)
    store["opt"] = moments
    assert store.jit(lambda: get("opt").hyperparams["learning_rate"])() == 0.5


def test_what_was_read_stands_for_its_slot_until_a_step_writes_it():
    store = fx.Store({"options": {"rate": 1}, "counts": {"n": 0}})
    step = store.jit(lambda: add("counts", {"n": get("options")["rate"]}))
    options, counts = store["options"], store["counts"]
    step()
    counts["n"] = 100
    step()
    options["rate"] = 5
    with refused("'options'"):
        step()
    assert store["counts"] == {"n": 2}


def test_jit_options():
    sharding = jax.NamedSharding(make_mesh(), jax.P("d"))
    store = fx.Store({"v": F(0), "rate": F(1), "n": 0})
    step = store.jit(lambda x, training: tick(x + bump()) if training else x + get("v"), static_argnames="training")
    assert [step(F(0), False), step(F(0), training=True), step(F(0), False), store["n"]] == [0, 1, 1, 1]
    x = jax.device_put(XS, sharding)
    y = store.jit(lambda x: x + bump(), donate_argnums=0, in_shardings=(sharding,), out_shardings=sharding)(x)
    assert (y.tolist(), y.sharding, x.is_deleted()) == ([3, 4, 5, 6], sharding, True)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_slots(kind):
    sharding = jax.NamedSharding(make_mesh(kind), jax.P("d"))
    store = fx.Store({name: jax.device_put(np.ones(400_000, "f4"), sharding) for name in ("v", "rate", "idle")})
    step = store.jit(bump)
    step(), step()
    assert (np.asarray(store["v"])[0], store["v"].sharding) == (3, sharding)


def test_assigning_a_slot_compiles_nothing():
    store = fx.Store({"v": F(0), "rate": np.float32(1)})
    step = store.jit(bump)
    step()
    with compilations() as compiled:
        store["rate"] = np.float32(5)
        y = step()
    assert (compiled, y) == ([], 6)


def test_a_failed_step_changes_nothing():
    store = fx.Store({"v": F(0), "rate": F(1)})
    step = store.jit(bump)
    with refused("'v'"):
        step(XS)
    with refused("'bump'", "tracing"):
        store.jit(lambda: step())()
    with refused("'bump'", "tracing"):
        jax.vmap(step)(XS)
    assert step() == 1


@pytest.mark.parametrize("disabled", [False, True])
def test_a_step_cannot_use_its_own_store(disabled):
    store = fx.Store({"v": F(0), "rate": F(1)})
    inner = store.jit(bump)
    for f in lambda: store["rate"], lambda: store.update(rate=2), lambda: (bump(), inner()):
        with jax.disable_jit(disabled), refused("Store"):
            store.jit(f)()
    assert dict(store) == {"v": 0, "rate": 1}


def test_disable_jit_runs_on_the_real_values():
    store = fx.Store({"v": F(0), "rate": F(2)})
    with jax.disable_jit():
        assert store.jit(lambda: float(bump()))() == 2
    assert store["v"] == 2


def test_steps_see_handlers_and_logs():
    rate = fx.operation(lambda: 1.0)
    store = fx.Store({"v": F(0), "rate": F(1)})
    step = store.jit(lambda: fx.log("v", bump(rate())))
    step()
    assert fx.handle({rate: lambda: 10.0})(fx.with_logs(step))()[1] == {"v": 11}
    assert store["v"] == 11


def test_threads_lose_no_update_and_see_whole_states():
    store = fx.Store({"a": 0, "b": 0})
    step = store.jit(lambda: (add("a", 1), add("b", 1)))

    def work(_):
        step()
        snapshot = store.copy()
        return snapshot["a"] == snapshot["b"]

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(400)))
    assert dict(store) == {"a": 400, "b": 400}


@pytest.mark.parametrize("callback", [False, True], ids=["fast path", "python path"])
def test_ctrl_c_leaves_the_store_whole(callback, request, failing_callbacks):
    gc.disable()  # Python ignores an interrupt that lands in a collector callback
    request.addfinalizer(gc.enable)
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    names, delays = [f"slot{i}" for i in range(30)], random.Random(0)
    store = fx.Store(dict.fromkeys(names, 0))
    step = store.jit(lambda: [add(name, 1) for name in names] + [callback and jax.debug.callback(lambda: None)])
    step()
    main = threading.get_ident()
    for _ in range(60):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(delays.uniform(0.001, 0.003), signal.pthread_kill, (main, signal.SIGINT)).start()
            deadline = time.monotonic() + 10
            while time.monotonic() < deadline:
                step()
        assert len({int(value) for value in store.values()}) == 1
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_run_gives_plain_python_concrete_values_and_keeps_nothing_of_a_failure():
    def count(limit):
        while fx.get_state("n") < 3:
            fx.add_state("n", 1)
        return 1 / limit

    store = fx.Store({"n": 0})
    with pytest.raises(ZeroDivisionError):
        store.run(count, 0)
    assert (store["n"], store.run(count, limit=2), store["n"]) == (0, 0.5, 3)
    with refused("tracing"):
        jax.jit(lambda: store.run(count, 1))()


def test_a_slot_that_is_looked_at_after_each_step_keeps_all_its_values_and_its_type():
    store = fx.Store({"n": 0, "key": jax.random.key(0)})
    step = store.jit(lambda: (add("n", 1), fx.set_state("key", jax.random.split(fx.get_state("key"))[0])))
    seen = [(step(), store["n"], store["key"])[1:] for _ in range(12)]
    with compilations() as compiled:
        seen += [(step(), store["n"], store["key"])[1:] for _ in range(3)]
    assert ([int(n) for n, _ in seen], compiled) == ([*range(1, 16)], [])
    assert len({tuple(jax.random.key_data(key).tolist()) for _, key in seen}) == 15


def test_a_notebook_shows_a_table_in_which_names_stay_text():
    page = fx.Store({"<b>$x$": np.zeros((2, 3), "f4"), "moments": {f"layer{n}": XS for n in range(9)}})._repr_html_()
    cells = [[cell.text for cell in row] for row in ElementTree.fromstring(page).iter("tr")]
    assert cells == [["slot", "type", "size"], ["<b>$x$", "float32[2,3]", "6"], ["moments", "dict of 9 arrays", "36"]]
