"""The first release had `Recipe` here. New programs take it from `circuits.continual`."""

from circuits.methods.training.weights import Recipe

__all__ = ["Recipe"]
