"""`scope` and `handle` in generators, coroutines and other context managers."""

import asyncio
import contextlib
import gc
import inspect
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

import effects as fx
from tests.helpers import refused


@fx.operation
def temperature():
    return 1


JITTED = jax.jit(lambda: temperature())
ASK = pytest.mark.parametrize("ask", [temperature, JITTED], ids=["plain", "jitted"])


def at(value):
    return fx.handle({temperature: lambda: value})


def stream(value, ask):
    with at(value):
        while True:
            yield [ask() for _ in range(12)][-1]  # often enough for JAX's fast path


@pytest.fixture(autouse=True)
def nothing_stays_installed():
    yield
    gc.collect()
    assert (temperature(), JITTED(), fx.current_scope()) == (1, 1, "")


@ASK
def test_a_suspended_generators_block_does_not_apply_to_its_caller(ask):
    with contextlib.closing(stream(2, ask)) as values:
        assert (next(values), next(values), jax.jit(abs)(-3)) == (2, 2, 3)
        with refused("'stream'", "decorator"):
            ask()
        assert next(values) == 2


def test_a_generator_cannot_keep_its_block_beyond_the_one_around_it():
    for around in at(5), fx.with_logs:
        with contextlib.closing(stream(2, temperature)) as values, refused("'stream'", "would end together"):
            around(lambda: next(values))()  # noqa: B023
    with contextlib.closing(stream(2, temperature)) as values, refused("'stream'"), at(5):
        next(values)


def test_a_generator_that_moves_to_another_thread_is_refused():
    def twice():
        with at(2):
            yield temperature()
            yield temperature()

    values = twice()
    next(values)
    with ThreadPoolExecutor(1) as pool, refused("thread"):
        pool.submit(list, values).result()


def test_blocks_between_suspensions_are_free():
    def names():
        for name in "ab":
            with fx.scope(name):
                found = fx.current_scope()
            yield found

    assert [(name, fx.current_scope()) for name in names()] == [("a", ""), ("b", "")]


@ASK
def test_tasks_do_not_see_each_others_blocks(ask):
    async def request(value):
        with at(value):
            await asyncio.sleep(0)
            return ask()

    async def both():
        return await asyncio.gather(request(2), request(3), return_exceptions=True)

    first, second = asyncio.run(both())
    assert (first, type(second)) == (2, fx.EffectError)


@ASK
def test_a_decorator_covers_each_stretch_of_a_generator(ask):
    def echo():
        try:
            received = yield ask()
            yield received * ask()
        except KeyError:
            yield -ask()
        return ask()

    two, three = at(2)(echo)(), at(3)(echo)()
    assert [next(two), next(three), ask(), two.send(10), three.throw(KeyError)] == [2, 3, 1, 20, -3]
    with pytest.raises(StopIteration) as stop:
        next(two)
    assert stop.value.value == 2


@ASK
def test_a_decorator_covers_each_stretch_of_a_coroutine(ask):
    async def request():
        await asyncio.sleep(0)
        return ask()

    async def tokens():
        for _ in range(2):
            yield await request()

    async def collect(value):
        return [(token, ask()) async for token in at(value)(tokens)()]

    async def everything():
        return await asyncio.gather(at(2)(request)(), at(3)(request)(), request(), collect(4), collect(5))

    assert asyncio.run(everything()) == [2, 3, 1, [(4, 1)] * 2, [(5, 1)] * 2]
    assert inspect.iscoroutinefunction(at(2)(request))


@contextlib.contextmanager
def hot():
    with at(9), fx.scope("hot"):
        yield


@pytest.fixture
def hot_fixture():
    with hot():
        yield


def test_a_context_manager_may_keep_a_block_open_for_its_caller():
    with hot(), contextlib.ExitStack() as stack:
        stack.enter_context(fx.scope("inner"))
        assert (temperature(), fx.current_scope()) == (9, "hot/inner")


def test_so_may_a_fixture(hot_fixture):
    assert temperature() == 9


def test_a_block_from_a_context_manager_belongs_to_the_generator_that_uses_it():
    def values():
        with hot():
            yield

    with contextlib.closing(values()) as generator, refused("values"):
        next(generator)
        temperature()
