"""The parameters of JAX's control-flow primitives: taking them apart, and binding them again with another body."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
from jax._src import (
    ad_checkpoint,
    config,
    core,
    util,
)
from jax._src import linear_util as lu
from jax._src.lax.control_flow import conditionals

from .aliases import Eqn, Function, Jaxpr, Params, Values
from .hijax import bind_hijax_like, construct_name, is_hijax, is_hijax_checkpoint, own_params
from .jaxprs import JAXPR_TYPES, without_constants
from .jit import UNSPECIFIED, jit_p


def switch(index: Any, branches: Sequence[Function], params: Params) -> Any:
    """`lax.switch` on an index that is in range, keeping the platforms of `lax.platform_dependent`."""
    return conditionals._switch_internal(index, branches, (), branches_platforms=params.get("branches_platforms"))


def bind_checkpoint(jaxpr: Jaxpr, args: Sequence[Any], params: Params) -> Any:
    """Binds a `checkpoint` with another body, which has further inputs and outputs after the original ones."""
    changes = {"jaxpr": without_constants(jaxpr)}
    if isinstance(flags := own_params(params).get("prevent_cse"), tuple):
        changes["prevent_cse"] = (False,) * len(jaxpr.consts) + flags + (True,) * (len(args) - len(flags))
    if is_hijax(params):
        return bind_hijax_like(params, [*jaxpr.consts, *args], **changes)
    return ad_checkpoint.remat_p.bind(*jaxpr.consts, *args, **params | changes | {"jaxpr": changes["jaxpr"].jaxpr})


def bind_call(fun: Function, x: Any) -> Any:
    """Binds the `call` primitive that JAX had before 0.11, for the self-check."""
    debug = core.DebugInfo("call", "self-check", None, None)
    return vars(core)["call_p"].bind(x, subfuns=(lu.wrap_init(lambda x: [fun(x)], debug_info=debug),))[0]


def checkpoint_policy(params: Params) -> Any:
    return own_params(params)["policy"]


def is_recomputation(params: Params) -> bool:
    """Whether these are the parameters of the copy of a `checkpoint` that the backward pass runs."""
    if is_hijax_checkpoint(params):
        return own_params(params)["jaxpr"].jaxpr.debug_info.func_name == "make_bwd"
    return params.get("differentiated") is True


def bind_jit_with(body: Jaxpr, args: Values, params: Params) -> Values:
    """Binds a `jit` with another body, which has further inputs and outputs after the original ones."""

    def padded(name: str, count: int, filler: Any) -> tuple[Any, ...]:
        return params[name] + (filler,) * (count - len(params[name]))

    inputs, outputs = len(args), len(body.out_avals)
    changes = {
        "jaxpr": body,
        "in_shardings": padded("in_shardings", inputs, UNSPECIFIED),
        "in_layouts": padded("in_layouts", inputs, None),
        "donated_invars": padded("donated_invars", inputs, False),
        "out_shardings": padded("out_shardings", outputs, UNSPECIFIED),
        "out_layouts": padded("out_layouts", outputs, None),
    }
    return jit_p.bind(*args, **params | changes)


#: The primitives that run their first body once, on all their operands.
CALL_PRIMITIVES = (
    "jit",
    "remat2",
    "closed_call",
    "eval_jaxpr",
    "shard_map",
    "custom_jvp_call",
    "custom_vjp_call",
    "two_forms",
)


def name_of(eqn: Eqn) -> str:
    return construct_name(eqn.primitive, eqn.params)


def can_be_inlined(eqn: Eqn) -> bool:
    """Whether it is a `jit` that says nothing of where its arrays are."""
    shardings = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
    return eqn.primitive is jit_p and all(sharding is UNSPECIFIED for sharding in shardings)


def updates_first_operand(eqn: Eqn) -> bool:
    return eqn.primitive.name in ("dynamic_update_slice", "scatter", "scatter-add", "scatter-max", "scatter-min")


class Scan(NamedTuple):
    """The parts of a `scan` equation."""

    body: Jaxpr
    consts: list[Any]
    init: list[Any]
    xs: list[Any]
    length: Any
    reverse: bool
    unroll: Any


def scan_parts(params: Params, operands: Values) -> Scan:
    consts, carry = (
        map(len, params["ft_in"].unpack()[:2]) if "ft_in" in params else (params["num_consts"], params["num_carry"])
    )
    return Scan(params["jaxpr"], *util.split_list(operands, [consts, carry]), *map(params.get, Scan._fields[4:]))  # type: ignore


def scan(step: Function, init: Any, xs: Any, length: Any, reverse: bool, unroll: Any) -> Any:
    """`lax.scan` with the options of an equation. It takes a symbolic length only from `xs`."""
    with config.scan3(False):  # the equation is of the other kind, and `scan3` ignores `reverse`
        return jax.lax.scan(step, init, xs, None if jax.tree.leaves(xs) else length, reverse, unroll)


class While(NamedTuple):
    """The parts of a `while` equation."""

    test: Jaxpr
    body: Jaxpr
    test_consts: list[Any]
    body_consts: list[Any]
    init: list[Any]


def while_parts(params: Params, operands: Values) -> While:
    parts = util.split_list(operands, [params["cond_nconsts"], params["body_nconsts"]])
    return While(params["cond_jaxpr"], params["body_jaxpr"], *parts)


def deciding_operands(params: Params, operands: Values) -> Values:
    """The operands of a `cond` or a `while_loop` that can decide what runs."""
    return operands[:1] if "branches" in params else operands


def linear_solve_parts(params: Params, operands: Values) -> tuple[list[tuple[Jaxpr, list[Any]]], list[Any]]:
    """Each of the four functions with its constants, and the right-hand side. A function may be None."""
    *consts, rhs = util.split_list(operands, list(params["const_lengths"]))
    return list(zip(params["jaxprs"], consts, strict=True)), rhs


def bind_linear_solve(primitive: Any, params: Params, functions: list[tuple[Jaxpr, list[Any]]], rhs: Values) -> Values:
    bodies, consts = zip(*functions, strict=True)
    jaxprs, lengths = type(params["jaxprs"])(*bodies), type(params["const_lengths"])(*map(len, consts))
    return primitive.bind(*itertools.chain(*consts), *rhs, **params | {"jaxprs": jaxprs, "const_lengths": lengths})


class ShardMap(NamedTuple):
    """The parts of a `shard_map` equation. The body and the specs are None until the call has been staged."""

    body: Jaxpr
    in_specs: Any
    out_specs: Any
    mesh: Any
    check_vma: bool
    axes: list[Hashable]


def shard_map_parts(params: Params) -> ShardMap:
    axes = [name for name in params["mesh"].axis_names if name in params["newly_manual_axes"]]
    return ShardMap(*map(params.get, ("jaxpr", "in_specs", "out_specs")), params["mesh"], params["check_vma"], axes)  # type: ignore


def collective_axes(eqn: Eqn) -> tuple[Any, bool]:
    """The axis names that an equation communicates along, and whether its result is the same all along them."""
    reduces = eqn.primitive.name in ("psum", "psum_invariant", "pmax", "pmin")
    is_common = reduces or eqn.primitive.name in ("all_gather", "all_gather_invariant")
    return eqn.params.get("axes" if reduces else "axis_name"), is_common and eqn.params.get("axis_index_groups") is None


def bodies_in(params: Params) -> list[Jaxpr]:
    """The jaxprs among a primitive's parameters. This runs for every operation under a handler."""
    found = []
    for value in own_params(params).values():
        if type(value) in JAXPR_TYPES:
            found.append(value)
        elif isinstance(value, tuple) and value and type(value[0]) in JAXPR_TYPES:
            bodies = [body for body in value if body is not None]
            found += bodies if all(type(body) in JAXPR_TYPES for body in bodies) else []
    return found
