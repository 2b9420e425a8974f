"""The progress bar that every long method shows."""

from tqdm.auto import tqdm

from circuits import processes


def progress_bar(label: str | None, total: float, done: float = 0) -> tqdm:
    """A bar with the time left, or none without a label. It appears only once the work has taken a second."""
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} done, {remaining} left{postfix}"
    options = {"bar_format": layout, "delay": 1, "leave": False, "mininterval": 0.5, "smoothing": 0.05}
    return tqdm(desc=label, total=total, initial=done, disable=label is None or not processes.is_first(), **options)
