"""Benchmarks. `python -m benchmarks`, in the repository's root, runs them."""
