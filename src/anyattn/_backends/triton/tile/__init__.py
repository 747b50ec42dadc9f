"""Device functions that the kernels share. They take index tensors, so they also work on transposed tiles."""
