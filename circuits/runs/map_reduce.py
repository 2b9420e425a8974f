"""The one loop over batches that can be resumed, and the progress bar that it and the training loop show."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from tqdm import std
from tqdm.auto import tqdm

from circuits import processes
from circuits.runs.checkpoints import Checkpoint
from interventions.memory import Budget

Item = TypeVar("Item")
Part = TypeVar("Part")
Advance = Callable[[float], object]  # moves the progress bar on by so much work

_LOG_EVERY = 60  # seconds


def map_reduce(
    items: Sequence[Item],
    work: Callable[[Sequence[Item], Advance], Iterable[Part]],
    add: Callable[[Part], None],
    state: Callable[[], dict[str, Any]],
    *,
    batches: Callable[[Sequence[Item]], Iterable[Sequence[Item]]],
    cost: Callable[[Item], float],
    budget: Budget,
    checkpoint: Checkpoint,
    label: str | None,
    neighbours: bool = False,
) -> None:
    """Work through some items in all processes, so that every process ends with the whole result.

    If memory runs out, the batch is tried again in halves. If anything else ends the loop, the checkpoint gets all the
    parts that were finished.

    Args:
        items: Those that the checkpoint does not have yet.
        work: Yields the parts of the result for one batch. A part is the most work that an interruption can lose.
        add: Adds a part, from any process, to the caller's result.
        state: Gives a copy of that result, for the checkpoint.
        batches: Cuts a process's share of the items into batches.
        cost: How far `work` advances the progress bar for an item.
        neighbours: Give each process a stretch of the items, in place of one in every few.
    """
    own, consistent = processes.share(items, together=neighbours), False
    with progress_bar(label, sum(map(cost, own))) as bar, checkpoint.saving():
        try:
            for finished in processes.rounds(budget.each(batches(own), lambda batch: work(batch, bar.update))):
                consistent = False
                for part in finished:
                    add(part)
                consistent = True
                if checkpoint.due():
                    checkpoint.update(**state())
        finally:
            if consistent and checkpoint.path is not None:
                checkpoint.update(**state())


def progress_bar(label: str | None, total: float, done: float = 0) -> tqdm:
    """A bar with the time left, or none without a label. It appears only once the work has taken a second.

    Where the output goes to a file, a line is written every minute instead.
    """
    options = {"desc": label, "total": total, "initial": done, "leave": False, "smoothing": 0.05}
    options["disable"] = label is None or not processes.is_first()
    times = "{elapsed} done, {remaining} left{postfix}"
    if "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty()):
        return tqdm(bar_format="{desc}: {percentage:3.0f}%|{bar}| " + times, delay=1, mininterval=0.5, **options)
    layout = "{desc}: {percentage:.0f}%, " + times
    return _Lines(bar_format=layout, delay=_LOG_EVERY, mininterval=_LOG_EVERY, miniters=0, **options)


class _Lines(std.tqdm):
    """Progress for a log, where a line cannot be drawn over."""

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg is None:  # a message is given only to wipe the bar
            print(self, file=self.fp, flush=True)
        return False
