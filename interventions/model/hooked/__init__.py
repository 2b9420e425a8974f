"""What only TransformerLens 3's `HookedTransformer` and `HookedEncoder` need.

They have no Hugging Face model behind them, so their layers are read from their weights, and computed from those.
"""
