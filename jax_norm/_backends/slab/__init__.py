"""Generated kernels on the slab skeleton, which runs batch, group and instance norm."""
