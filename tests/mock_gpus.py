"""Compiles each sharded case for as many mock GPUs as the argument says, and checks the HLO."""

import math
import re
import sys

import jax
import numpy as np
from jax.sharding import AxisType, Mesh
from sharded_cases import BOTH, SPLIT, collectives, shardings, step_of

gpus = int(sys.argv[1])
jax.config.update("jax_mock_gpu_topology", f"{gpus}x1x1")
for kind in (AxisType.Auto, AxisType.Explicit):
    mesh = Mesh(np.reshape(jax.devices(), (2, gpus // 2)), BOTH, (kind, kind))
    for name, (case, spec) in SPLIT.items():
        inputs = case.draw()
        places = shardings(inputs, mesh, spec)
        types = {
            n: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=places[n]) for n, a in inputs.items()
        }
        with jax.set_mesh(mesh):
            text = step_of(case.function("cuda")).lower(types).compile().as_text()

        shard = math.prod(places["x"].shard_shape(case.shape))
        shapes = re.findall(
            r'target="jax_norm_\w+", operand_layout_constraints=\{\w+\[([\d,]+)\]', text
        )
        sizes = [math.prod(map(int, shape.split(","))) for shape in shapes]
        assert len(sizes) >= 2 and set(sizes) == {shard}, (name, kind, shapes)
        moves = collectives(text)
        assert all(k == "all-reduce" and n <= inputs["x"].size / 16 for k, n in moves), (
            name,
            moves,
        )
        print(f"{name}, {kind}, on {gpus} GPUs: {len(sizes)} calls, {moves}")
