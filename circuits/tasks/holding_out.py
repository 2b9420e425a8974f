"""Keep the texts that a model is trained on out of its tests."""

import warnings
from typing import TypeVar

from circuits.tasks.labelled import Labelled
from circuits.tasks.task import Task

T = TypeVar("T", bound=Labelled | Task)


def spelling(text: object) -> str:
    """The same for two copies of a text, or of a pair of texts, that differ only in their case or spaces."""
    return "".join(str(text).casefold().split())


def unseen(test: T, train: Labelled | Task) -> T:
    """The test texts that are not among the training texts. A warning counts any others."""
    seen = set(_spellings(train))
    kept = [index for index, text in enumerate(_spellings(test)) if text not in seen]
    if not kept:
        raise ValueError(
            f"Every test text of {test.name} is also a training text, so none is held out. Give other texts to test on."
        )
    if len(kept) == len(test):
        return test
    warnings.warn(
        f"{len(test) - len(kept):,} of the {len(test):,} test texts of {test.name} are also training texts. The test "
        f"uses only the other {len(kept):,}.",
        stacklevel=2,
    )
    return test[kept]  # type: ignore[return-value]


def _spellings(texts: Labelled | Task) -> list[str]:
    return [spelling(text) for text in (texts.texts if isinstance(texts, Labelled) else texts.prompts("clean"))]
