"""EAP-IG's greater-than files, whose last column is neither the answer nor a token id.

A prompt names a number such as 1641 and ends in its first two digits, 16. The column `label` or `correct_idx` has the
last two digits, 41. The answers are the greater endings, 42 to 99, and the wrong answers are the others.
"""

import re
from collections.abc import Sequence
from typing import Any

COLUMNS = "label", "correctidx"

_ENDINGS = [f"{ending:02}" for ending in range(100)]


def answers(prompts: Sequence[Any], cells: Sequence[Any], name: str) -> dict[str, Any]:
    """The answers and wrong answers, or nothing if the file is of another kind."""
    bounds = [_bound(prompt, cell) for prompt, cell in zip(prompts, cells, strict=True)]
    found = [bound for bound in bounds if bound is not None]
    if 2 * len(found) < len(bounds):
        return {}
    for index, bound in enumerate(bounds):
        if bound is None:
            raise ValueError(
                f"pair {index}: {name} holds {cells[index]!r:.40}. In the other pairs it holds the last two digits of "
                "the year that the answer must pass, as 41 for 'from 1641 to 16'. Correct this pair, or remove it."
            )
        if bound == 99:
            raise ValueError(f"pair {index}: {name} is 99, and no two digits are greater. Remove this pair.")
    return {
        "answers": [_ENDINGS[bound + 1 :] for bound in found],
        "wrong_answers": [_ENDINGS[: bound + 1] for bound in found],
    }


def _bound(prompt: Any, cell: Any) -> int | None:
    """The cell's number, if it ends a year of the century in which the prompt stops."""
    number = re.fullmatch(r"([0-9]{1,2})(\.0)?", str(cell).strip())
    century = re.search(r"(?<![0-9])[0-9]{2}$", str(prompt).rstrip())
    if number is None or century is None:
        return None
    year = f"{century[0]}{int(number[1]):02}"
    return int(number[1]) if year in re.findall(r"[0-9]+", str(prompt)) else None
