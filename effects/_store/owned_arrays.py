"""The arrays of a `Store`, which it may donate to a step only while nobody else can hold them."""

import collections
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from _jax_effects.core.errors import refusal
from effects._state.touched import LARGE

from .interrupts import run_whole
from .steps import Key, Plan

_DONATED = "It was donated to another function, or deleted."
#: A few arrays that are looked at again and again are copied by a jitted function. That takes a compilation, but each
#: call is then several times quicker than `device_put`.
_FEW = 8
_jitted_copy = jax.jit(jnp.copy)


class OwnedArrays:
    """The leaves of all slots, by key."""

    def __init__(self) -> None:
        self.of: dict[Key, Any] = {}
        #: The arrays that a user may hold, or a part of which, and so must be copied before they are donated.
        self.lent: set[Key] = set()
        #: What the last plan's call gave, from the instant that it returns until its arrays are stored.
        self.finished: list[Any] = []
        self._last_plan: Plan
        #: How often each array has been copied because it was lent.
        self._times_copied: collections.Counter[Key] = collections.Counter()
        #: Why arrays have been deleted.
        self._cause = _DONATED

    def put(self, keys: Sequence[Key], arrays: Sequence[Any]) -> None:
        self.lent.update(keys)
        self.of.update(zip(keys, arrays, strict=True))

    def remove(self, keys: Iterable[Key]) -> None:
        for key in keys:
            del self.of[key]
            self.lent.discard(key)
            del self._times_copied[key]

    def lend(self, keys: Sequence[Key]) -> list[Any]:
        self.check_intact(key for key in keys if key not in self.lent or self.of[key].is_deleted())
        self.lent.update(keys)
        return [self.of[key] for key in keys]

    def check_intact(self, keys: Iterable[Key]) -> None:
        """Waits for the steps that make these arrays, since one that fails has already used up its inputs."""
        for key in keys:
            if cause := self._cause if self.of[key].is_deleted() else _failure_of(self.of[key]):
                raise refusal(
                    f"The slot '{key.partition(':')[2]}' of this Store is lost. {cause} Assign it again, from a "
                    "checkpoint say."
                )

    def run(self, plan: Plan, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return (
                self._run(plan, args, kwargs)
                if plan.written
                else plan.call((), plan.get_read(self.of), *args, **kwargs)[0]
            )
        except Exception as error:
            if "deleted" in str(error):
                self.check_intact(plan.written + plan.read)
            elif any(array.is_deleted() for array in plan.get_written(self.of)):
                self._cause = _failed_with(error)
            raise

    def _run(self, plan: Plan, args: Any, kwargs: dict[str, Any]) -> Any:
        if plan.donates and self.lent and not self.lent.isdisjoint(plan.written):
            self._take_back([key for key in plan.written if key in self.lent])
        written = plan.get_written(self.of)
        call = functools.partial(plan.call, written, plan.get_read(self.of), *args, **kwargs)
        results = map(operator.call, (call,))
        self._last_plan = plan
        # No bytecode runs between a donating call and the append, so no signal handler can.
        run_whole(self.finished.extend, results if plan.donates else map(jax.block_until_ready, results), written)
        return self.settle()

    def settle(self) -> Any:
        """Stores the arrays of the finished step, and gives its result. It can be repeated after an interrupt."""
        (out, arrays), plan = self.finished[0], self._last_plan
        self.of.update(zip(plan.written, arrays, strict=False))
        self.finished.clear()
        if not plan.donates:
            self.lent.difference_update(plan.written)
        if plan.untried:
            # A step that is too large for the device fails on its first run, and only says so when it is awaited.
            plan.untried.clear()
            jax.block_until_ready(arrays)
        return out

    def _take_back(self, keys: list[Key]) -> None:
        """Replaces lent arrays by copies. Large ones go one at a time, so that each can be freed before the next."""
        self._times_copied.update(keys)
        if len(keys) <= _FEW:
            for key in (key for key in keys if self._times_copied[key] > _FEW and _is_small(self.of[key])):
                self.of[key] = _jitted_copy(self.of[key])
                self.lent.discard(key)
            if not (keys := list(self.lent.intersection(keys))):
                return
        large = [[key] for key in keys if self.of[key].nbytes > LARGE]
        for group in [[key for key in keys if self.of[key].nbytes <= LARGE], *large]:
            self.of.update(zip(group, _copies([self.of[key] for key in group]), strict=True))
            self.lent.difference_update(group)
            if len(large) > 1:
                jax.block_until_ready([self.of[key] for key in group])


def _failure_of(array: jax.Array) -> str | None:
    try:
        array.block_until_ready()
    except jax.errors.JaxRuntimeError as error:
        return _failed_with(error)
    return None


def _failed_with(error: Exception) -> str:
    return f"It was donated to a step that failed: {str(error).splitlines()[0].rstrip('.')}."


def _copies(arrays: list[jax.Array]) -> list[jax.Array]:
    """Copies on the same devices. No collective is involved, so one process may copy while the others do not."""
    plain = [array for array in arrays if _is_plain(array)]
    copies = iter(jax.device_put(plain, [a.sharding if a.committed else None for a in plain], may_alias=False))
    return [next(copies) if _is_plain(array) else _copy_of_shards(array) for array in arrays]


def _is_small(array: jax.Array) -> bool:
    return array.nbytes <= LARGE and len(array.sharding.device_set) == 1 and _is_plain(array)


def _is_plain(array: jax.Array) -> bool:
    return array.is_fully_addressable and not _is_on_host(array)


def _is_on_host(array: jax.Array) -> bool:
    """XLA cannot copy such an array to where it already is, so it goes through NumPy."""
    return "host" in (array.sharding.memory_kind or "")


def _copy_of_shards(array: jax.Array) -> jax.Array:
    old = [shard.data for shard in array.addressable_shards]
    shards = [jax.device_put(np.array(shard), shard.sharding) for shard in old] if _is_on_host(array) else _copies(old)
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards, dtype=array.dtype)
