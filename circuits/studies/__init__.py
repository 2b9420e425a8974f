"""Published studies, each a short script over the public API."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["bias", "continual", "core", "reserve"])
