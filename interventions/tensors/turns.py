"""Keep a call apart from other threads' calls, and from any `torch.autocast` around it.

A call puts hooks on the model for a while, and changes torch's settings and random state, which all models share.
So there is one lock for the whole process. To work on several models at once, use several processes.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

_turn = threading.RLock()


@contextmanager
def own_turn() -> Iterator[None]:
    """Wait until no other thread is in a call, and then compute in the type that the model was loaded in."""
    with _turn, ExitStack() as stack:
        for device in "cpu", "cuda", "mps", "xpu":
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        yield
