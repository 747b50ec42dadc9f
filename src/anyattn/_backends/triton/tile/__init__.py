"""Device functions that the kernels share. They take index tensors, so one body serves both orientations."""
