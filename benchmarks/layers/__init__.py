"""Single layers, beside Flax, PyTorch and Liger."""
