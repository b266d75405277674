"""Puts a transpose of whole rows before a row norm, so that the region can grow past it.

A QK norm, a transpose that puts the heads first, and RoPE then become one region with one move.
"""

import dataclasses
import math
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jax_norm._primitive import marker
from jax_norm._region.from_jaxpr import have_one_context, inside_shard_map_of
from jax_norm._region.geometry import Rows
from jax_norm._region.region import Placement, Region
from jax_norm._rewrite import steps
from jax_norm._rewrite.annotations import AnnotatedGraph
from jax_norm._rewrite.inlined import instantiate
from jax_norm._rewrite.steps import StepKind, shape
from jax_norm._rewrite.translate import result_for


def hoist_transpose(graph: AnnotatedGraph, norm: JaxprEqn) -> JaxprEqn | None:
    """Returns the new marker, or None if no transpose lies between it and further steps.

    It needs one operand and one result of x's size, so that there is still just one transpose.
    """
    region, y = norm.params["region"], norm.outvars[0]
    if not _may_be_transposed(graph, norm) or not graph.has_one_use(y) or graph.is_annotated(y):
        return None
    (transpose,) = graph.users(y)
    if transpose.primitive.name != "transpose" or not have_one_context(transpose, norm):
        return None
    order, (moved,) = tuple(transpose.params["permutation"]), transpose.outvars
    if order[-1] != len(order) - 1 or not _leads_to_work(graph, moved):
        return None

    def permuted(placement: Placement) -> Placement:
        return Placement.of(tuple(placement.shape[axis] for axis in order))

    new = dataclasses.replace(
        region,
        operands=tuple((name, permuted(placement)) for name, placement in region.operands),
        results=(result_for(moved, region.results[0].name),),
    )

    def call(*arrays: jax.Array) -> list[jax.Array]:
        pairs = zip(arrays, region.operands, strict=True)
        placed = (array.reshape(p.shape).transpose(order) for array, (_, p) in pairs)
        return marker.primitive.bind(*placed, region=new)

    types = [var.aval for var in norm.invars]
    jaxpr = inside_shard_map_of(moved.aval, lambda: jax.make_jaxpr(call)(*types).jaxpr)
    eqns = [eqn.replace(ctx=norm.ctx) for eqn in instantiate(jaxpr, norm.invars, [moved], norm)]
    is_same = steps.have_one_type(jaxpr.outvars[0], moved)
    return eqns[-1] if is_same and graph.replace([norm, transpose], eqns) else None


def _may_be_transposed(graph: AnnotatedGraph, norm: JaxprEqn) -> bool:
    region: Region = norm.params["region"]
    step, sizes = steps.step_of(graph, norm), region.shape
    if not step or region.geometry != Rows((len(sizes) - 1,)) or len(norm.outvars) > 1:
        return False
    wholes = sum(math.prod(placed.shape) == math.prod(sizes) for _, placed in region.operands)
    is_plain = not any(map(steps.split_axes, norm.invars))
    return wholes == 1 and is_plain and not region.computation.program.pairing


def _leads_to_work(graph: AnnotatedGraph, var: Any) -> bool:
    """Returns whether the value is cut into columns, or meets a step that is more than a cast."""
    for user in graph.users(var):
        step = steps.step_of(graph, user)
        if step and (step.kind == StepKind.RESHAPE or step.only_op() in ("widen", "narrow")):
            if shape(user.outvars[0])[: len(shape(var)) - 1] == shape(var)[:-1] and _leads_to_work(
                graph, user.outvars[0]
            ):
                return True
        elif step and step.kind in (StepKind.ELEMENTWISE, StepKind.COLUMNS):
            return True
    return False
