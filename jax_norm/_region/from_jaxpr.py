"""Translates element-wise equations into nodes.

An equation's arrays may have any shapes that broadcast against each other as in NumPy.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.sharding import AbstractMesh, AxisType

from jax_norm._region import rounding
from jax_norm._region.arrays import FLOAT32, FLOAT64
from jax_norm._region.elementwise import TABLE
from jax_norm._region.inverse_root import rsqrt_p
from jax_norm._region.narrow import round_p
from jax_norm._region.program import Builder, Custom, Node, Program, numbered, without_rules

HALVES = np.dtype(jnp.bfloat16), np.dtype(jnp.float16)
FLOATS: tuple[np.dtype, ...] = (FLOAT64, FLOAT32, *HALVES)
FLOAT8S = np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e5m2)
_BOOL = np.dtype(bool)

# By a region's arithmetic: the dtypes that its steps may compute in, and those of its arrays.
COMPUTED: dict[np.dtype, tuple[np.dtype, ...]] = {FLOAT32: (FLOAT32, *HALVES), FLOAT64: (FLOAT64,)}
DTYPES: dict[np.dtype, tuple[np.dtype, ...]] = {
    FLOAT32: (FLOAT32, *HALVES, *FLOAT8S, _BOOL),
    FLOAT64: (*FLOATS, _BOOL),
}

# A derivative rule often calls its own function, as ReLU's does. That is confirmed by following the
# rules so many levels deep, which proves the derivatives equal up to this order.
_RULE_DEPTH = 4

REMAT3 = "RematTraced"  # What `jax.checkpoint` leaves under `jax_remat3`.

# A function of more equations than this, with those of the `jit`s in it, is not translated.
_MAX_EQNS = 512

# The commonest primitives, whose parameters need no search.
_WITHOUT_JAXPRS = {*TABLE, "broadcast_in_dim", "convert_element_type", "reduce_sum", "reshape"}

_IDENTITIES = ("copy", "pvary")
_TABLE_NAMES = {"add_any": "add", rsqrt_p.name: "rsqrt"}
_ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and"}


class Unsupported(Exception):
    """A region cannot hold this equation."""


class _Scope(NamedTuple):
    arithmetic: np.dtype
    depth: int = _RULE_DEPTH  # It follows derivative rules so many levels deep.


def arithmetic_of(eqn: JaxprEqn) -> np.dtype | None:
    """Returns that of a region which can hold the equation, or None if it only has booleans."""
    dtypes = [_dtype(var) for var in (*eqn.invars, *eqn.outvars) if not isinstance(var, Literal)]
    if all(_is_one_of(dtype, [_BOOL]) for dtype in dtypes) and not inner_jaxprs(eqn):
        return None
    return FLOAT64 if any(_is_one_of(dtype, [FLOAT64]) for dtype in dtypes) else FLOAT32


def program_of(eqn: JaxprEqn) -> Program | None:
    """Returns a program from the equation's inputs "0", "1", ... to its result "y", or None.

    It has the marks that rounding.py describes.
    """
    scope = _Scope(FLOAT64 if arithmetic_of(eqn) is FLOAT64 else FLOAT32)
    try:
        return _program(lambda builder, args: _apply(builder, eqn, args, scope), eqn.invars)
    except Unsupported:
        return None


def trace(function: Callable[..., Any], are_bool: Sequence[bool]) -> Program:
    """Returns the program of a function of scalars, with its results named "0", "1", ...

    It traces in float64, so that the program's constants serve any arithmetic.
    """
    types = [jax.ShapeDtypeStruct((), bool if is_bool else FLOAT64) for is_bool in are_bool]
    builder = Builder()
    with jax.enable_x64(), without_a_mesh():  # Under a mesh, a derivative reshards its scalars.
        jaxpr = jax.make_jaxpr(function)(*types).jaxpr
        results = _call(builder, jaxpr, _operands(builder, jaxpr.invars), _Scope(FLOAT64))
    return rounding.settled(builder.finish(numbered(results)))


def without_a_mesh() -> Any:
    return jax.sharding.use_abstract_mesh(AbstractMesh((), ()))


def as_jaxpr(value: Any) -> Jaxpr | None:
    """Returns the value as a jaxpr, or None. Before jax 0.11, one with constants is a wrapper."""
    jaxpr = value if isinstance(value, Jaxpr) else getattr(value, "jaxpr", None)
    return jaxpr if isinstance(jaxpr, Jaxpr) else None


def name_of(eqn: JaxprEqn) -> str:
    """Returns its primitive's name. Under `jax_remat3`, that may be an object's class."""
    return type(eqn.params["_prim"]).__name__ if "_prim" in eqn.params else eqn.primitive.name


def params_of(eqn: JaxprEqn) -> dict[str, Any]:
    return eqn.params["_prim"].params if name_of(eqn) == REMAT3 else eqn.params


def inner_jaxprs(eqn: JaxprEqn) -> list[Jaxpr]:
    if eqn.primitive.name in _WITHOUT_JAXPRS:
        return []
    return [
        jaxpr
        for param in params_of(eqn).values()
        for value in (param if type(param) is tuple else (param,))
        if hasattr(value, "eqns") and (jaxpr := as_jaxpr(value)) is not None
    ]


_counts: weakref.WeakKeyDictionary[Jaxpr, int] = weakref.WeakKeyDictionary()


def count_eqns(jaxpr: Jaxpr) -> int:
    """Returns the number of its equations, counting those of a function once for each call."""
    if jaxpr not in _counts:
        _counts[jaxpr] = sum(1 + sum(map(count_eqns, inner_jaxprs(eqn))) for eqn in jaxpr.eqns)
    return _counts[jaxpr]


def is_plain_jit(eqn: JaxprEqn) -> bool:
    """Returns whether it is a `jit` that promises nothing more than its body does."""
    if eqn.primitive.name != "jit":
        return False
    params = eqn.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    has_sharding = any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
    others = (*params["in_layouts"], *params["out_layouts"], *params["compiler_options_kvs"])
    return not (has_sharding or any(others) or is_offloaded(eqn))


def is_offloaded(eqn: JaxprEqn) -> bool:
    """Returns whether `compute_on` has placed it. From jax 0.12 on, that is a primitive."""
    return getattr(eqn.ctx, "compute_type", None) is not None


def have_one_context(a: JaxprEqn, b: JaxprEqn) -> bool:
    """Returns whether `set_xla_metadata` and `compute_on` say the same of two equations."""
    return a.ctx is b.ctx or all(
        (getattr(a.ctx, name, None) or None) == (getattr(b.ctx, name, None) or None)
        for name in ("xla_metadata", "compute_type")
    )


def has_default_accuracy(eqn: JaxprEqn) -> bool:
    return eqn.params.get("accuracy") is None


def _dtype(var: Any) -> Any:
    return getattr(var.aval, "dtype", None)


def _operands(builder: Builder, variables: Sequence[Any], prefix: str = "") -> list[int]:
    named = numbered(variables, prefix).items()
    return [builder.operand(name, is_bool=_dtype(var) == np.bool_) for name, var in named]


def _program(build: Callable[[Builder, list[int]], list[int]], variables: Sequence[Any]) -> Program:
    builder = Builder()
    results = build(builder, _operands(builder, variables))
    if len(results) != 1:
        raise Unsupported
    return builder.finish({"y": results[0]})


def _call(builder: Builder, jaxpr: Jaxpr, args: Sequence[int], scope: _Scope) -> list[int]:
    if jaxpr.constvars or len(jaxpr.invars) != len(args) or count_eqns(jaxpr) > _MAX_EQNS:
        raise Unsupported
    known = dict(zip(jaxpr.invars, args, strict=True))

    def read(var: Any) -> int:
        if not isinstance(var, Literal):
            return known[var]
        if np.ndim(var.val) or jnp.issubdtype(_dtype(var), jnp.complexfloating):
            raise Unsupported
        return builder.constant(
            var.val, FLOAT32 if _dtype(var) in COMPUTED[FLOAT32] else scope.arithmetic
        )

    for eqn in jaxpr.eqns:
        results = _apply(builder, eqn, [*map(read, eqn.invars)], scope)
        known.update(zip(eqn.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def _apply(builder: Builder, eqn: JaxprEqn, args: list[int], scope: _Scope) -> list[int]:
    """Adds the equation's nodes, and returns its results."""
    if eqn.effects or not eqn.outvars or not has_default_accuracy(eqn):
        raise Unsupported
    if not all(have_one_context(eqn, e) for jaxpr in inner_jaxprs(eqn) for e in jaxpr.eqns):
        raise Unsupported
    if is_plain_jit(eqn):
        return _call(builder, inner_jaxprs(eqn)[0], args, scope)
    if _keeps_values(eqn):
        return args
    if eqn.primitive.name == "custom_jvp_call":
        return _apply_custom(builder, eqn, args, scope)
    if len(eqn.outvars) != 1 or not _is_one_of(
        _dtype(eqn.outvars[0]), (*DTYPES[scope.arithmetic], *FLOAT8S)
    ):
        raise Unsupported
    if eqn.primitive.name == "convert_element_type":
        return [
            _cast(builder, args[0], _dtype(eqn.invars[0]), _dtype(eqn.outvars[0]), scope.arithmetic)
        ]
    if eqn.primitive is round_p:
        return [builder.apply("narrow", *args, param=eqn.params["dtype"].name)]
    return [_apply_from_table(builder, eqn, args, scope)]


def _keeps_values(eqn: JaxprEqn) -> bool:
    """Returns whether the equation gives its arguments, at most broadcast as NumPy would."""
    name = eqn.primitive.name
    if name == "broadcast_in_dim":
        axes, rank = tuple(eqn.params["broadcast_dimensions"]), len(eqn.params["shape"])
        return len(eqn.invars) == 1 and axes == tuple(range(rank - len(axes), rank))
    # On a mesh, the derivatives of jax 0.12 have sums over no axes.
    return name in _IDENTITIES or (name == "reduce_sum" and not eqn.params["axes"])


def _dtype_of_arithmetic(eqn: JaxprEqn, scope: _Scope) -> np.dtype:
    """Returns the dtype of its last result. Arithmetic on FP8 would have to round at each step."""
    dtypes = [_dtype(var) for var in (*eqn.invars, *eqn.outvars)]
    if not all(_is_one_of(dtype, (*COMPUTED[scope.arithmetic], _BOOL)) for dtype in dtypes):
        raise Unsupported
    return dtypes[-1]


def _apply_custom(builder: Builder, eqn: JaxprEqn, args: list[int], scope: _Scope) -> list[int]:
    coarse = _dtype_of_arithmetic(eqn, scope) == jnp.bfloat16
    custom, nodes = _custom(eqn, scope), []
    is_exact = all(_is_exact(node.op) for node in custom.value.nodes)
    for index, var in enumerate(eqn.outvars):
        param = dataclasses.replace(custom, index=index)
        node = builder.apply("custom", *args, param=param, coarse=coarse)
        nodes.append(node if is_exact else rounding.marked(builder, node, _dtype(var).name))
    return nodes


def _apply_from_table(builder: Builder, eqn: JaxprEqn, args: list[int], scope: _Scope) -> int:
    name = _TABLE_NAMES.get(eqn.primitive.name, eqn.primitive.name)
    dtype = _dtype_of_arithmetic(eqn, scope)
    if name not in TABLE or (name == "select_n" and len(args) != 3):
        raise Unsupported
    is_bool, coarse = dtype == np.bool_, dtype == jnp.bfloat16
    name = _ON_BOOLS.get(name, name) if is_bool else name
    key = TABLE[name].param
    node = builder.apply(
        name, *args, param=key and int(eqn.params[key]), is_bool=is_bool, coarse=coarse
    )
    return node if _is_exact(name) else rounding.marked(builder, node, dtype.name)


def _is_exact(op: str) -> bool:
    """Returns whether such a node's value needs no rounding in its arguments' dtype."""
    return TABLE[op].is_exact if op in TABLE else op in ("operand", "constant")


def _is_one_of(dtype: Any, dtypes: Sequence[np.dtype]) -> bool:
    return isinstance(dtype, np.dtype) and dtype in dtypes


def _cast(builder: Builder, value: int, source: Any, target: np.dtype, arithmetic: np.dtype) -> int:
    """Adds a cast. A value of an unsupported dtype is a constant, since no step computes one."""
    if source == target:
        return value
    zero, one = builder.constant(0), builder.constant(1)
    if target == np.bool_:
        return builder.apply("ne", value, zero, is_bool=True)
    if source == np.bool_:
        return builder.apply("select_n", value, zero, one)
    if not _is_one_of(source, (*DTYPES[arithmetic], *FLOAT8S)) and target == arithmetic:
        return value
    if source in FLOAT8S:  # JAX would round the gradient to FP8 here.
        return builder.apply("narrow", value, param=source.name)
    if target == arithmetic:
        return builder.apply("widen", value)
    return builder.apply("narrow", value, param=target.name)


def _custom(eqn: JaxprEqn, scope: _Scope) -> Custom:
    if eqn.params["num_consts"] or any(_dtype(v) == np.bool_ for v in (*eqn.invars, *eqn.outvars)):
        raise Unsupported
    # A function need not use all of its arguments, so those may have any shapes.
    if not all(_broadcasts_to(arg, result) for arg in eqn.invars for result in eqn.outvars):
        raise Unsupported
    (body,) = inner_jaxprs(eqn)
    builder = Builder()
    values = numbered(
        _call(builder, body, _operands(builder, eqn.invars), scope._replace(depth=0)), "y"
    )
    value = rounding.settled(without_rules(builder.finish(values).exact()))
    if scope.depth == 0:
        return Custom(value, None)

    builder = Builder()
    args = _operands(builder, eqn.invars) + _operands(builder, eqn.invars, "t")
    results, count = (
        _call(builder, _rule_of(eqn), args, scope._replace(depth=scope.depth - 1)),
        len(values),
    )
    rule = builder.finish(numbered(results[:count], "y") | numbered(results[count:], "dy")).exact()
    rule = rounding.settled(rule)
    if not _same_value(without_rules(rule.only(values)), value):
        raise Unsupported

    # Where the rule calls the function itself, it becomes a reference to the function.
    inner = [node.param for node in rule.nodes if isinstance(node.param, Custom)]
    nodes = (
        node._replace(param=Custom(value, None, node.param.index))
        if isinstance(node.param, Custom) and node.param.value == value
        else node
        for node in rule.nodes
    )
    builder = Builder()
    rule = builder.finish(builder.inline(Program(tuple(nodes), rule.results), {}))
    for custom in inner:
        if custom.rule not in (None, rule) if custom.value == value else custom.rule is None:
            raise Unsupported
    return Custom(value, rule)


def _broadcasts_to(var: Any, other: Any) -> bool:
    shape, target = var.aval.shape, other.aval.shape
    sizes = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in sizes)


def _same_value(*programs: Program) -> bool:
    """Returns whether the programs compute the same, apart from their roundings."""
    builder = Builder()
    unrounded = (dataclasses.replace(p, nodes=tuple(map(_as_mark, p.nodes))) for p in programs)
    results = (builder.inline(rounding.settled(p, decides=False), {}) for p in unrounded)
    return len({(*values.values(),) for values in results}) == 1


def _as_mark(node: Node) -> Node:
    is_to_half = node.op == "narrow" and np.dtype(str(node.param)) in HALVES
    return node._replace(op="may_round") if is_to_half else node


def _rule_of(eqn: JaxprEqn) -> Jaxpr:
    """Returns a custom_jvp's rule, from arguments and tangents to the value and its tangent."""
    (body,) = inner_jaxprs(eqn)
    outvars = [Var(var.aval) for var in eqn.outvars]  # Its own may be dropped ones.
    call = eqn.replace(invars=[*body.invars], outvars=outvars)
    alone = body.replace(invars=body.invars, outvars=outvars, eqns=[call])

    def differentiate(primals: Any, tangents: Any) -> Any:
        return jax.jvp(functools.partial(jax.core.eval_jaxpr, alone, ()), primals, tangents)

    types = [var.aval for var in body.invars]
    try:
        return inside_shard_map_of(
            eqn.outvars[0].aval, lambda: jax.make_jaxpr(differentiate)(types, types).jaxpr
        )
    except Exception:  # The rule is the user's code, which a forward pass would not have run.
        raise Unsupported from None


def inside_shard_map_of(aval: Any, function: Callable[[], Jaxpr]) -> Jaxpr:
    """Calls `function` with the mesh axes bound as they were where an array of this type arose.

    JAX keeps the first trace of a rule, so that trace must see what a later gradient would.
    """
    mesh = aval.sharding.mesh
    unbound = {*mesh.manual_axes} - {*jax.sharding.get_abstract_mesh().manual_axes}
    if not unbound:
        return function()
    results = []
    outside = mesh.update_axis_types(dict.fromkeys(unbound, AxisType.Auto))
    with jax.sharding.use_abstract_mesh(outside):
        inside = jax.shard_map(
            lambda: results.append(function()),
            in_specs=(),
            out_specs=None,
            axis_names=unbound,
            check_vma=bool(aval.manual_axis_type.varying),
        )
        jax.eval_shape(inside)
    return results[0]
