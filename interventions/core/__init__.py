"""The names of sites and edges, batches of tokens, and the one intervention. Nothing here knows a model's modules."""
