"""Saves each of `cases.CASES`, with its VJP, into `programs/0.1.0/`.

The committed files came from 0.1.0 under jax 0.10.2, and they show that its programs still
run. Do not save them again with a later jax_norm. With that commit installed, the command was:

    PYTHONPATH=tests python -P -m release.save
"""

import jax
from release.cases import CASES, FOLDER, TARGETS

# Source locations would put this machine's paths into the files.
jax.config.update("jax_traceback_in_locations_limit", 0)

allowed = [jax.export.DisabledSafetyCheck.custom_call(target) for target in sorted(TARGETS)]
for name, case in CASES.items():
    function = jax.jit(case.function("cuda"))
    exported = jax.export.export(function, platforms=["cuda"], disabled_checks=allowed)(case.draw())
    (FOLDER / f"{name}.jaxexport").write_bytes(exported.serialize(vjp_order=1))
