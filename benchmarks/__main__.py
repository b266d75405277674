"""Runs the benchmarks, whose tables and methods docs/performance.md has."""

import argparse
import importlib
import os

# Each module has a `main(options)`. The last two write files, so they run only if they are named.
_MODULES = {
    "models": "models.run",
    "startup": "models.startup",
    "rewriting": "models.rewriting",
    "regions": "regions.run",
    "instructions": "regions.instructions",
    "layers": "layers.run",
    "margin": "layers.margin",
    "choices": "cost.run",
    "profile": "cost.fit",
    "chart": "models.chart",
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(_MODULES)}")
    parser.add_argument(
        "--only", nargs="+", default=[""], help="keep the tables or rows whose names contain one"
    )
    parser.add_argument("--kernels", action="store_true", help="list a model's slowest kernels")
    parser.add_argument("--seeds", type=int, nargs="+", help="those of the random calls")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in _MODULES]:
        parser.error(f"there is no benchmark {unknown[0]}. Choose from {', '.join(_MODULES)}")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Several processes share the GPU.
    for name in options.names or [*_MODULES][:-2]:
        print(f"\n# {name}\n", flush=True)
        importlib.import_module(f"benchmarks.{_MODULES[name]}").main(options)


if __name__ == "__main__":
    main()
