"""What every method needs and none should write: options, batches, map-reduce, training and checkpoints."""
