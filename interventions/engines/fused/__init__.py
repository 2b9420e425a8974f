"""The fused engine, which runs a model's own layers on only the tokens and layers that a gate can change."""
