"""Without NVRTC, the built kernels and XLA do the work, and one warning gives the remedy."""

import subprocess
import sys

PROGRAM = """
import gc, sys, warnings, weakref
sys.modules["cuda.core"] = None
import jax, numpy as np, jax_norm

def block(x, r):
    return jax.nn.gelu(jax_norm.layer_norm(x + r)).sum()

x, r = np.random.default_rng(0).standard_normal((2, 4, 8), np.float32)
step = jax.jit(jax.value_and_grad(jax_norm.fuse(block)))
with warnings.catch_warnings(record=True) as seen, jax.default_device(jax.devices("cpu")[0]):
    warnings.simplefilter("always")
    np.testing.assert_allclose(step(x, r)[1], jax.grad(block)(x, r), atol=1e-5)
    assert not seen
    for rows in (4, 2):
        text = step.trace(x[:rows], r[:rows]).lower(lowering_platforms=("cuda",)).as_text()
assert "@jax_norm_row_forward" in text and "residual" in text and "row_region" not in text
(warning,) = seen
assert "`cuda13` or `cuda12` extra" in str(warning.message)
(row,) = jax_norm.explain(block, x, r).rows
assert row.fused == ("add",) and "`cuda13` or `cuda12` extra" in row.reason

array = jax.numpy.asarray(x)
jax_norm.fuse(block)(array, r)
reference = weakref.ref(array)
del array
gc.collect()
assert reference() is None, "an exception keeps the call's arrays alive"
"""


def test_the_built_kernel_takes_what_it_can():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
