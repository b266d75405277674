"""The choice between the kernels and XLA, and the estimates that it rests on."""
