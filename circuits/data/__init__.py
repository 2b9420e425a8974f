"""The project's own word lists, and public data on demand."""

from circuits.data.registry import bundled, catalogue, locate

__all__ = ["bundled", "catalogue", "locate"]
