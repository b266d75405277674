"""Saves each of `generated_cases.CASES`, with its VJP, into `programs/0.2.0/`.

The committed files came from 0.2.0, under jax 0.10.2 with NVRTC 13.0. Do not save them
again with a later jax_norm. With that commit installed, the command was:

    PYTHONPATH=tests python -P -m release.save_generated
"""

import lzma

import jax
from oracles.region import fused
from release.cases import TARGETS
from release.generated_cases import CASES, FOLDER

# Source locations would put this machine's paths into the files.
jax.config.update("jax_traceback_in_locations_limit", 0)

allowed = [jax.export.DisabledSafetyCheck.custom_call(target) for target in sorted(TARGETS)]
for name, case in CASES.items():
    function = jax.jit(fused(case.function, "cuda"))
    export = jax.export.export(function, platforms=["cuda"], disabled_checks=allowed)
    data = export(*case.draw()).serialize(vjp_order=1)
    (FOLDER / f"{name}.jaxexport.xz").write_bytes(lzma.compress(data))
