"""Programs that 0.1.0 exported still load, and give the right values and gradients."""

import re
import subprocess
import sys

import jax
import pytest
from oracles import batch, row
from release.cases import CASES, FOLDER, TARGETS


def load(name):
    return jax.export.deserialize(bytearray((FOLDER / f"{name}.jaxexport").read_bytes()))


def check(name, function):
    case = CASES[name]
    oracle = batch if isinstance(case, batch.Case) else row
    oracle.check(case, None, function=function)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_a_saved_program_gives_the_right_values_and_gradients(name):
    check(name, load(name).call)


@pytest.mark.parametrize("name", ["batch_shortcut", "batch_synced"])
def test_the_oracles_that_only_these_cases_use(name):
    check(name, CASES[name].function(None))


@pytest.mark.parametrize("name", CASES)
def test_a_saved_program_loads_and_takes_its_oracles_inputs(name):
    program, inputs = load(name), CASES[name].draw()
    outputs = jax.eval_shape(CASES[name].function(None), inputs)
    text = batch.lower_for_cuda(lambda *a: batch.pull_back(program.call, *a), inputs, outputs)
    assert re.search(r"@jax_norm_\w+_backward", text)
    assert re.search(r"@jax_norm_\w+_(forward|apply)", text)


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("batch_flat_gate", r'_backward\(.*operands = "[^"]*\bgate\b.*tiled_gate = false'),
        ("batch_tiled_gate", r'_backward\(.*operands = "[^"]*\bgate\b.*tiled_gate = true'),
        ("batch_synced", r'_backward_apply\(.*operands = "[^"]*\bgate\b'),
        ("batch_shortcut", r'_forward\(.*operands = "[^"]*\bresidual_scale\b'),
        ("group", r'_forward\(.*operands = "[^"]*\bpre_bias\b'),
        ("add_layer_dropout", r'_forward\(.*operands = "[^"]*\bpre_bias\b'),
        ("add_layer_dropout", r'_backward\(.*operands = "[^"]*\bseeds\b'),
    ],
)
def test_the_saved_programs_have_the_optional_operands(name, pattern):
    assert re.search(pattern, load(name).vjp().mlir_module())


def test_importing_registers_every_target_that_the_saved_programs_call():
    text = "".join(load(name).vjp().mlir_module() for name in CASES)
    assert set(re.findall(r"custom_call @(jax_norm_\w+)", text)) == TARGETS

    code = """
import jax
jax.ffi.register_ffi_target = lambda target, _, platform, **more: print(f"{platform}:{target}")
import jax_norm
"""
    registered = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {f"CUDA:{target}" for target in TARGETS} <= set(registered)
