"""What a model is made of: its kind, its dimensions, its blocks, and copies of its modules that we may change."""
