"""The kernels that CMake builds. They need no NVRTC, and take only the formula of a norm."""
