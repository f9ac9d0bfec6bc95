"""Generated programs against their meaning in plain Python.

For a long run: PROGRAMS=2500 SEED=1 pytest tests/generated -m sweep -k meaning -s
"""

import collections
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import effects as fx
from _jax_effects.core import lanes
from effects._state import slot_requests

from .compiler import Compiler
from .programs import contains, initial_state, programs
from .reference import Dual, NoMeaning, Reference, TooClose

CAPACITY, X = 24, 0.8
CLOSE = {"rtol": 2e-3, "atol": 2e-4}


def run(program, compiled, wrappers=True):
    g = fx.with_logs(fx.with_state(lambda x, lane: Compiler(wrappers).run(program, x, lane)), capacity=CAPACITY)
    state = initial_state() | {"rng": jax.random.key(0)}
    return jax.device_get((jax.jit(g) if compiled else g)(state, jnp.asarray(X, float), jnp.asarray(0, int)))


def check(program, compiled, risky):
    """Gives "exact" or "refused". Raises if the library is wrong."""
    reference = Reference(initial_state())
    try:
        (y, state), logs = run(program, compiled)
    except fx.EffectError:
        if not risky:
            raise
        return "refused"
    try:
        want = reference.run(program, {0: Dual(X)})[0]
        if reference.ambiguous:
            raise NoMeaning
    except TooClose:
        return "undecided"
    except NoMeaning:
        raise AssertionError("a program with no meaning was not refused") from None
    assert_allclose(y, want.value, **CLOSE)
    for name, value in reference.state.items():
        assert_allclose(state[name], value.value, err_msg=name, **(CLOSE if state[name] % 1 else {"atol": 1e-3}))
    for name, table in reference.tables.items():
        assert_allclose(state[name], [value.value for value in table], err_msg=name, **CLOSE)
    keys = logs.pop("keys", None)
    for name in logs.keys() | reference.logs.keys():
        entries = reference.logs.get(name, [])
        assert logs[name].count == len(entries)
        assert_allclose(logs[name].values, (entries + [0] * CAPACITY)[:CAPACITY], err_msg=name, **CLOSE)
    assert (keys.count if keys else 0) == reference.draws
    if reference.draws:
        assert len(np.unique(keys.values[: keys.count], axis=0)) == min(reference.draws, CAPACITY)
        # What follows a throw is a branch, which ends with the jit that the throw is in.
        if contains(program, "jit", "checkpoint", "reuse") and not contains(program, "throw"):
            assert_array_equal(run(program, compiled, wrappers=False)[1]["keys"].values, keys.values)
    return "exact"


def check_many(count, risky, throws=False, **options):
    outcomes = {}

    @seed(int(os.environ.get("SEED", 0)))
    @settings(max_examples=count, deadline=None, database=None, suppress_health_check=list(HealthCheck), **options)
    @given(programs(risky, throws), st.sampled_from([True, True, True, False]))
    def test(program, compiled):
        outcomes[program, compiled] = check(program, compiled, risky)
        if len(outcomes) % 200 == 0:
            jax.clear_caches()

    test()
    return collections.Counter(outcomes.values())


@pytest.mark.parametrize("count", [5, pytest.param(int(os.environ.get("PROGRAMS", 150)), marks=pytest.mark.sweep)])
@pytest.mark.parametrize("risky", [False, True], ids=["never refused", "exact or refused"])
@pytest.mark.parametrize("throws", [False, True], ids=["any", "with throws"])
def test_programs_have_their_meaning(risky, throws, count):
    counts = check_many(count, risky, throws)
    print(dict(counts))
    assert counts["exact"] > counts["refused"]


PLANTED = {
    "lanes add once": (lanes.VmapLanes, "total", lambda self, value: self.gather(value)[0]),
    "writes lose their tangents": (slot_requests.Set, "jvp", slot_requests.Request.jvp),
}


@pytest.mark.sweep
@pytest.mark.parametrize("bug", PLANTED)
def test_a_planted_bug_is_caught(bug, monkeypatch):
    monkeypatch.setattr(*PLANTED[bug])
    with pytest.raises(AssertionError):
        check_many(1000, False, phases=[Phase.generate], report_multiple_bugs=False)
    jax.clear_caches()
