"""Methods that say what a part of the model does."""
