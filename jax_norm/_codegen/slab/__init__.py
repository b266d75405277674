"""Generates Ops for the slab skeleton, which runs batch, group and instance norm."""
