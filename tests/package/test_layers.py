"""Each layer of the code depends only on those below it."""

import ast
import pathlib
import re

import pytest

pytestmark = pytest.mark.once

ROOT = pathlib.Path(__file__).parents[2]
PACKAGE, DEVICE = ROOT / "jax_norm", ROOT / "src" / "device"

# From the bottom. `jax_norm` itself re-exports the public functions for the frameworks' modules.
LAYERS = [
    "_native",
    "_region",
    "_runtime",
    "_cost",
    "_backends",
    "_primitive",
    "_norms",
    "_rewrite",
    "__init__",
    "_frameworks",
]


def height(module):
    """`module` is a name inside the package. The public modules are above all layers."""
    name = module.partition(".")[0] or "__init__"
    return LAYERS.index(name) if name in LAYERS else len(LAYERS)


def upward_imports(module, source):
    imported = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            imported += [f"{node.module}.{alias.name}" for alias in node.names]
    own = [name.partition(".")[2] for name in imported if name.partition(".")[0] == "jax_norm"]
    return [name for name in own if height(name) > height(module)]


def foreign_includes(source):
    includes = re.findall(r"(?m)^\s*#\s*include\s*(\S+)", source)
    return [name for name in includes if not re.fullmatch(r'"device(/\w+)+\.\w+"', name)]


def test_no_python_layer_imports_from_above():
    files = sorted(PACKAGE.rglob("*.py"))
    modules = {".".join(file.relative_to(PACKAGE).with_suffix("").parts): file for file in files}
    private = {name.partition(".")[0] for name in modules if re.match("_[a-z]", name)}
    assert private == set(LAYERS) - {"_native", "__init__"}
    found = {name: upward_imports(name, file.read_text()) for name, file in modules.items()}
    assert {name: imports for name, imports in found.items() if imports} == {}


def test_device_code_includes_only_device_code_and_launches_nothing():
    sources = {file.name: file.read_text() for file in DEVICE.rglob("*") if file.is_file()}
    assert sources
    for name, source in sources.items():
        assert not foreign_includes(source), name
        assert not re.search(r"<<<|\bcuda[A-Z]|\bstd::", source), name


@pytest.mark.parametrize(
    "line", ["import jax_norm", "from jax_norm import fuse", "from jax_norm._norms import row"]
)
def test_an_upward_import_is_noticed(line):
    assert upward_imports("_primitive.kernel", line)


@pytest.mark.parametrize("name", ["<cstdint>", '"host/cuda/device.h"', '"device/../host/a.h"'])
def test_a_foreign_include_is_noticed(name):
    assert foreign_includes(f"#include {name}") == [name]
