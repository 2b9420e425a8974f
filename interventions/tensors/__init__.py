"""Plain tensors: projections and norms, memory, devices and precision."""
