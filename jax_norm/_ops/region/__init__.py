"""Runs any region on generated kernels. `fuse` makes these calls."""
