"""What running a kernel needs from the machine: the extension, NVRTC and its cache."""
