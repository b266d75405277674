"""Runs a region in JAX: one primitive with all of its rules, and the marker that precedes it."""
