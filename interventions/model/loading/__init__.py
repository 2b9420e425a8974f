"""Open a model as it was trained, check TransformerLens's version of it, and take its weights out for training."""
