"""Put off Ctrl-C and SIGTERM during work that must not be left half done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C or a scheduler's SIGTERM takes effect when the block ends."""
    received: list[int] = []
    try:
        with ExitStack() as stack:
            for number in signal.SIGINT, signal.SIGTERM:
                handler = signal.getsignal(number)  # None if it was not set from Python, and so can't be put back
                if handler is not None and threading.current_thread() is threading.main_thread():
                    stack.callback(signal.signal, number, handler)
                    signal.signal(number, lambda arrived, _: received.append(arrived))
            yield
    finally:
        for arrived in dict.fromkeys(received):
            signal.raise_signal(arrived)
