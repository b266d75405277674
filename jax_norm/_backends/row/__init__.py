"""Generated kernels on the row skeleton, which runs layer and RMS norm."""
