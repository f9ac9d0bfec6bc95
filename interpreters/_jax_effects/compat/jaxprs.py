"""Making and rearranging jaxprs. Before JAX 0.11, a jaxpr with constants was a class of its own."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import (
    core,
    util,
)
from jax._src import linear_util as lu
from jax._src.interpreters import partial_eval as pe
from jax._src.state.types import AccumEffect, RefEffect, WriteEffect

from .aliases import Aval, Eqn, Function, Jaxpr, untyped_core
from .avals import is_key

ClosedJaxpr: Any = untyped_core.ClosedJaxpr if jax.__version_info__ < (0, 11) else core.Jaxpr
Var: Any = core.Var
Literal: Any = core.Literal
JAXPR_TYPES: frozenset[type] = frozenset([core.Jaxpr, ClosedJaxpr])
#: Caches that last as long as their first argument. JAX's configuration, and so the context, is part of their keys.
cached_per_jaxpr: Function = util.weakref_lru_cache
cached_per_function: Function = functools.partial(util.weakref_lru_cache, maxsize=None)


def trace_flat(fun: Callable[..., Sequence[Any]], avals: Sequence[Aval]) -> Jaxpr:
    debug = core.DebugInfo("with_state", getattr(fun, "__name__", "body"), None, None)
    jaxpr, _, consts = pe.trace_to_jaxpr_dynamic(lu.wrap_init(fun, debug_info=debug), avals)
    return ClosedJaxpr(jaxpr, consts)


def closed(jaxpr: Jaxpr) -> Jaxpr:
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())


def without_constants(jaxpr: Jaxpr) -> Jaxpr:
    """`jaxpr` with its constants as its first inputs."""
    return ClosedJaxpr(pe.convert_constvars_jaxpr(jaxpr.jaxpr), ())


def with_equations(
    jaxpr: Jaxpr, eqns: Sequence[Eqn], invars: Sequence[Any], outvars: Sequence[Any], consts: dict[Any, Any]
) -> Jaxpr:
    """A closed jaxpr made of parts of `jaxpr`."""
    debug = closed(jaxpr).jaxpr.debug_info.with_unknown_names()
    found = pe.make_jaxpr_effects(list(consts), invars, outvars, eqns)
    part = untyped_core.Jaxpr(list(consts), invars, outvars, eqns, found, debug, is_high=closed(jaxpr).jaxpr.is_high)
    return ClosedJaxpr(part, list(consts.values()))


def without_dead_code(jaxpr: Jaxpr, outputs: Sequence[bool]) -> tuple[Jaxpr, list[bool]]:
    """JAX's dead-code elimination, which also looks into bodies. Gives the jaxpr, and which inputs it keeps."""
    count = len(jaxpr.consts)
    live, used = pe.dce_jaxpr(without_constants(jaxpr).jaxpr, outputs)
    consts = dict(zip(live.invars, itertools.compress(jaxpr.consts, used), strict=False))
    return with_equations(live, live.eqns, live.invars[len(consts) :], live.outvars, consts), list(used[count:])


def with_dynamic_key_slices(jaxpr: Jaxpr) -> Jaxpr:
    """For evaluation outside `jit`, where JAX compiles a `slice` for each position, and a `dynamic_slice` only once."""

    def dynamic(eqn: Eqn) -> Eqn:
        is_slice = eqn.primitive is jax.lax.slice_p and set(eqn.params["strides"] or ()) <= {1}
        if not is_slice or not is_key(eqn.invars[0].aval):
            return eqn
        starts = [Literal(start, jax.typeof(start)) for start in map(np.int32, eqn.params["start_indices"])]
        params = {"slice_sizes": eqn.outvars[0].aval.shape}
        return eqn.replace(primitive=jax.lax.dynamic_slice_p, invars=[*eqn.invars, *starts], params=params)

    consts = dict(zip(jaxpr.jaxpr.constvars, jaxpr.consts, strict=True))
    return with_equations(jaxpr, list(map(dynamic, jaxpr.eqns)), jaxpr.jaxpr.invars, jaxpr.jaxpr.outvars, consts)


def writes_refs(jaxpr: Jaxpr) -> bool:
    return any(isinstance(effect, WriteEffect | AccumEffect) for effect in jaxpr.effects)


def has_side_effects(jaxpr: Jaxpr) -> bool:
    """JAX also counts a collective as an effect, but that may be repeated."""
    return not all(isinstance(effect, core.NamedAxisEffect) for effect in jaxpr.effects)


def uses_axis_names(jaxpr: Jaxpr) -> bool:
    return any(isinstance(effect, core.NamedAxisEffect) for effect in jaxpr.effects)


def is_plain_body(jaxpr: Jaxpr) -> bool:
    """False if a primitive with this body would need rules of its own for Refs or `hijax` types."""
    has_refs = any(isinstance(effect, RefEffect | core.InternalMutableArrayEffect) for effect in jaxpr.effects)
    return not (has_refs or any(aval.is_high for aval in (*jaxpr.in_avals, *jaxpr.out_avals)))


def linearized_jaxpr(result: Sequence[Any]) -> Jaxpr:
    return result[2]
