"""The `circuits` command. Each verb prints a short table, and writes `results.json` and `report.html`."""

import sys
import warnings
from collections.abc import Sequence
from functools import cache, partial

from circuits.cli.arguments import parser


def main(arguments: Sequence[str] | None = None) -> int:
    given = vars(parser().parse_args(arguments))
    once = cache(partial(print, file=sys.stderr))
    from circuits.cli import verbs  # imported only now, so that --help does not wait for torch
    from circuits.processes import Stopped

    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: once(f"circuits: warning: {message}")
            verbs.run(given)
    except (ValueError, OSError, FloatingPointError, MemoryError, Stopped) as error:
        print(f"circuits: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("circuits: interrupted. A run with a checkpoint resumes when its command is repeated.", file=sys.stderr)
        return 130
    return 0
