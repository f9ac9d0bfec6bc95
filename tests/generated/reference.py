"""What a program means: a Python dict, NumPy arrays, Python control flow and dual numbers. No JAX."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from .programs import CUSTOM_SLOPE, LANE_FACTORS, THROW_FREQUENCY


class TooClose(Exception):
    """Rounding could decide whether the program throws."""


class NoMeaning(Exception):
    """The library must refuse the program."""


class Dual:
    """A polynomial in infinitesimals whose squares are zero, as {set of infinitesimals: coefficient}."""

    def __init__(self, terms):
        self.terms = terms if isinstance(terms, dict) else {frozenset(): terms}

    @property
    def value(self):
        return self.terms.get(frozenset(), 0.0)

    def __add__(self, other):
        other = other if isinstance(other, Dual) else Dual(other)
        return Dual({key: self.terms.get(key, 0) + other.terms.get(key, 0) for key in self.terms | other.terms})

    def __mul__(self, other):
        other, terms = other if isinstance(other, Dual) else Dual(other), {}
        for (left, a), (right, b) in itertools.product(self.terms.items(), other.terms.items()):
            if not left & right:
                terms[left | right] = terms.get(left | right, 0) + a * b
        return Dual(terms)

    def sin(self):
        small, power, result = self + -self.value, Dual(1.0), Dual(0.0)
        for order in range(max(map(len, self.terms)) + len(self.terms)):
            result += power * (math.sin(self.value + order * math.pi / 2) / math.factorial(order))
            power *= small
        return result

    def without(self, *tags):
        return Dual({key: value for key, value in self.terms.items() if key.isdisjoint(tags)})

    def derivative(self, tag):
        return Dual({key - {tag}: value for key, value in self.terms.items() if tag in key})


def infinitesimal(tag):
    return Dual({frozenset([tag]): 1.0})


class Catch(NamedTuple):
    name: str
    lanes: int
    first_inner_tag: int
    #: The value for each of its lanes that has left.
    values: dict


class Reference:
    """Runs all lanes in lockstep: `xs` maps the number of each running lane to its `x`."""

    def __init__(self, state):
        self.state = {name: Dual(value) for name, value in state.items() if not np.ndim(value)}
        self.tables = {name: np.array(list(map(Dual, value))) for name, value in state.items() if np.ndim(value)}
        self.logs, self.draws = {}, 0
        self.ambiguous = set()  # slots that lanes wrote differently: harmless only if overwritten before any read
        self.scope, self.lanes, self.tags = "", 1, itertools.count()
        self.levels = []  # for each enclosing derivative, the infinitesimal that measures cotangents
        self.catches, self.throws = [], 0

    def run(self, program, xs):
        for kind, *fields in program:
            if xs := self.still_running(xs):
                xs = getattr(self, kind.replace(" ", "_") + "_")(xs, *fields) or xs
        return self.still_running(xs)

    def still_running(self, xs):
        has_left = lambda lane: any(lane * catch.lanes // self.lanes in catch.values for catch in self.catches)
        return {lane: x for lane, x in xs.items() if not has_left(lane)}

    def throw_(self, xs, option):
        name, source = option
        catch = next(catch for catch in reversed(self.catches) if catch.name == name)
        for lane, x in sorted(xs.items()):
            margin = math.sin(THROW_FREQUENCY * x.value) - 0.5 if source == "x" else self.get("n").value % 2 - 0.5
            if abs(margin) < 0.01:
                raise TooClose
            if margin > 0:
                inner_tags = range(catch.first_inner_tag, next(self.tags))
                catch.values.setdefault(lane * catch.lanes // self.lanes, (x * 0.5).without(*inner_tags))
                self.throws += 1
        return {lane: x * 0.9 + 0.2 for lane, x in xs.items()}

    def catch_(self, xs, name, body, clause):
        self.catches.append(Catch(name, self.lanes, next(self.tags), {}))
        results = self.run(body, xs)
        values = {lane: value + 0.3 for lane, value in sorted(self.catches.pop().values.items())}
        return dict(sorted((results | self.run(clause, values)).items()))

    def get(self, name):
        if self.scope + name in self.ambiguous:
            raise NoMeaning
        return self.state[self.scope + name]

    def add(self, name, deltas):
        self.state[name] = sum(deltas, start=self.state[name])

    def set(self, name, xs, values):
        differs = len(xs) < self.lanes or max(v.value for v in values) - min(v.value for v in values) > 1e-3
        (self.ambiguous.add if differs else self.ambiguous.discard)(self.scope + name)
        self.state[self.scope + name] = values[0]

    def read_(self, xs, name):
        return {lane: x * 0.6 + (x * self.get(name)).sin() * 0.5 for lane, x in xs.items()}

    def read_sum_(self, xs, _):
        return self.read_(xs, "sum")

    def write_(self, xs, name):
        self.set(name, xs, [(x + self.get(name)).sin() for x in xs.values()])

    def write_mean_(self, xs, name):
        self.set(name, xs, [sum((x.sin() for x in xs.values()), start=Dual(0.0)) * (1 / len(xs))])

    def decay_(self, xs, name):
        self.set(name, xs, [self.get("a") * 0.5 + self.get("b") * 0.25 + 0.1])

    def tick_(self, xs, _):
        self.set("n", xs, [self.get("n") + 1])

    def add_(self, xs, _):
        self.add(self.scope + "sum", [x.sin() * 0.125 for x in xs.values()])

    def count_(self, xs, _):
        self.add(self.scope + "k", [1] * len(xs))

    def count_once_(self, xs, _):
        self.set("k", xs, [self.get("k") + 1000])

    def table(self, name):
        return self.tables[self.scope + name]

    def add_at_(self, xs, _):
        for lane in xs.keys() & range(len(self.table("sums"))):
            self.table("sums")[lane] += xs[lane].sin() * 0.125

    def count_at_(self, xs, _):
        np.add.at(self.table("counts"), [place for lane in xs for place in (lane % 2, -lane)], 1)

    def max_(self, xs, _):
        self.state[self.scope + "high"] = Dual(max(x.value for x in [self.get("high"), *xs.values()]))

    def min_at_(self, xs, _):
        for lane, x in xs.items():
            self.table("lows")[lane % 2] = Dual(min(self.table("lows")[lane % 2].value, x.value - 1))

    def add_to_lows_(self, xs, _):
        np.add.at(self.table("lows"), list(xs), 0.5)

    def set_at_(self, xs, name):
        for lane, x in sorted(xs.items()):
            self.table("cells")[lane % 2 if name == "a" else lane // 2] = x.sin()

    def read_rows_(self, xs, name):
        rows = self.table("sums" if name == "a" else "cells")
        return {lane: x * 0.6 + (x * rows[lane % 2]).sin() * 0.5 for lane, x in xs.items()}

    def read_extremes_(self, xs, name):
        extreme = self.get("high") if name == "a" else self.table("lows")[0]
        return {lane: x * 0.6 + (x * extreme).sin() * 0.5 for lane, x in xs.items()}

    def log_once_(self, xs, name):
        if len(xs) < self.lanes:
            raise NoMeaning
        self.logs.setdefault(self.scope + name, []).append(self.get("a").value)

    def log_(self, xs, name):
        self.logs.setdefault(self.scope + name, []).extend(x.value for x in xs.values())

    def draw_(self, xs, _):
        self.draws += len(xs)

    def tap_(self, xs, _):
        return {lane: sum(map(infinitesimal, self.levels), start=x) for lane, x in xs.items()}

    def rule_only_(self, xs, _):
        self.add("forward", [len(self.levels)] * len(xs))

    def jit_(self, xs, _, body):
        return self.run(body, xs)

    checkpoint_ = jit_

    def scope_(self, xs, name, body):
        outer, self.scope = self.scope, f"{self.scope}{name}/"
        xs, self.scope = self.run(body, xs), outer
        return xs

    def reuse_(self, xs, _, body):
        return self.scope_(self.scope_(xs, "p", body), "q", body)

    def scan_(self, xs, length, body):
        for _ in range(length):
            xs = self.run(body, xs)
        return xs

    fori_ = checkpointed_scan_ = scan_

    def decider(self, source, lane):
        return lane if source == "lane" else int(self.get("n").value)

    def cond_(self, xs, source, if_false, if_true):
        taken = {lane: self.decider(source, lane) % 2 for lane in xs}
        results = self.run(if_false, {lane: x for lane, x in xs.items() if not taken[lane]})
        results |= self.run(if_true, {lane: x for lane, x in xs.items() if taken[lane]})
        return dict(sorted(results.items()))

    def while_(self, xs, source, body):
        trips = {lane: (self.decider(source, lane) + 1) % 3 for lane in xs}
        for step in range(2):
            xs = xs | self.run(body, {lane: x for lane, x in xs.items() if step < trips[lane]})
        return xs

    lax_while_ = bounded_while_ = checkpointed_while_ = while_

    def vmap_(self, xs, _, body):
        self.lanes *= 2
        ys = self.run(body, {2 * lane + i: x * c for lane, x in xs.items() for i, c in enumerate(LANE_FACTORS)})
        self.lanes //= 2
        return {lane: ys[2 * lane] * 0.75 + ys[2 * lane + 1] * 0.25 for lane in self.still_running(xs)}

    shard_map_ = vmap_

    def grad_(self, xs, _, body):
        tag, cotangent = next(self.tags), next(self.tags)
        self.levels.append(cotangent)
        ys = self.run(body, {lane: x + infinitesimal(tag) for lane, x in xs.items()})
        self.levels.pop()
        self.state = {name: value.without(tag, cotangent) for name, value in self.state.items()}
        for table in self.tables.values():
            table[:] = [value.without(tag, cotangent) for value in table]
        self.add("seen", [y.derivative(cotangent).without(tag) for y in ys.values()])
        ys = {lane: y.without(cotangent) for lane, y in ys.items()}
        return {lane: y.without(tag) * 0.5 + y.derivative(tag).sin() * 0.5 for lane, y in ys.items()}

    jvp_ = jacfwd_ = grad_

    def custom_jvp_(self, xs, reads, body):
        extra = self.get("a") * 0.25 if reads else 0.0
        levels, self.levels = self.levels, []
        self.run(body, xs)
        self.levels = levels
        return {lane: (x + -x.value) * CUSTOM_SLOPE + x.value * 0.9 + extra for lane, x in xs.items()}

    custom_vjp_ = custom_jvp_
