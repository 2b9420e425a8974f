"""The files that a verb writes. If writing one fails, no work is lost and the same command can be repeated."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import circuits
from circuits import files
from circuits.results import AttributionGraph, Circuit, Result, images
from circuits.results.base import REPORT_FILE, RESULTS_FILE
from circuits.results.behaviour import Behaviour
from circuits.tasks import Task, spreadsheets
from circuits.tasks.texts import digest
from interventions.core.errors import check_choice, check_count
from interventions.model import Model
from interventions.spaces import space_of

_EXPORTS: dict[str, Callable[..., Path]] = {".graphml": Circuit.to_graphml}
_EXPORTS |= dict.fromkeys((".json", ".pt"), Circuit.to_mib)
_EXPORTS |= dict.fromkeys(spreadsheets.SUFFIXES, Circuit.to_table)
_EXPORTS |= dict.fromkeys(images.SUFFIXES, images.save_figure)
_TASK_FILES: dict[str, Callable[..., Path]] = {".json": Task.save} | dict.fromkeys(spreadsheets.SUFFIXES, Task.to_table)

_NEURONPEDIA_FILE = "neuronpedia.json"

# A second try may differ in these options, which do not change the result.
_PRESENTATION = {"out", "table", "export", "passing", "require", "overwrite", "rows", "progress", "scan"}


def check(given: dict[str, Any], task: Any) -> None:
    """Raise now if a file could not be written at the end."""
    check_count("--rows", given.get("rows", 10))
    if "out" in given:
        for name in RESULTS_FILE, REPORT_FILE, *[_NEURONPEDIA_FILE] * (given["verb"] == "graph"):
            files.check_writable(given["out"] / name, given["overwrite"] or _marker(given).exists())
    for option, suffixes in ("table", (*spreadsheets.SUFFIXES, ".tex")), ("export", _EXPORTS), ("passing", _TASK_FILES):
        if option in given:
            check_choice(f"type of --{option}", given[option].suffix.lower(), suffixes)
            files.check_writable(given[option], given["overwrite"])
    if "require" in given and "passing" not in given:
        raise ValueError("--require chooses the pairs that --passing writes. Give --passing FILE too.")
    if "flips" in given.get("require", ()) and task.corrupt is None and "pair_up" not in given:
        raise ValueError("--require flips looks at the corrupt prompts, but the task has none. Add --pair-up.")
    as_table = "passing" in given and given["passing"].suffix.lower() != ".json"
    if as_table and (any(task.slots) or not task.bos or task.reduce != "logsumexp"):
        raise ValueError("A table would lose this task's slots or settings. Give --passing a .json file.")


def check_table_fits(given: dict[str, Any], model: Model) -> None:
    """Raise now if a table with a row for each site would be too long for a workbook."""
    row_for_each = given["verb"] in ("patch", "attribute", "nested", "logit-attribution") and "together" not in given
    if row_for_each and "table" in given and "over" in given:
        spreadsheets.check_fits(given["table"], len(space_of(model, given["over"])))


def checkpoint(given: dict[str, Any]) -> Any:
    """The path of the run's checkpoint, or None without `--out`."""
    return given["out"].expanduser() / "checkpoint.safetensors" if "out" in given else None


def deliver(
    result: Result, task: object, given: dict[str, Any], circuit: Circuit | None = None, checks: Sequence[Result] = ()
) -> None:
    """The results are written first and stay. The checkpoint is removed last. `checks` are printed and reported."""
    print(*(each.text(given.get("rows", 10)) for each in (result, *checks)), sep="\n\n")
    written = _fill_folder(result, task, given, checks) if "out" in given else []
    export, overwrite = given.get("export"), given["overwrite"]
    passing = given.get("passing")
    with files.undone_on_failure(export), files.undone_on_failure(passing):
        if passing is not None:
            assert isinstance(result, Behaviour)
            kept = result.passing(**dict.fromkeys(given.get("require", ()), True))
            written.append(_TASK_FILES[passing.suffix.lower()](kept, passing, overwrite=overwrite))
            print(f"{len(kept):,} of {result.pairs:,} pairs pass.")
        if export is not None:
            written.append(_EXPORTS[export.suffix.lower()](circuit, export, overwrite=overwrite))
        if "table" in given:
            written.append(result.to_table(given["table"], overwrite=overwrite))
    if "out" in given:
        files.remove(checkpoint(given), _marker(given))
    if written:
        print(f"Wrote {' and '.join(map(str, written))}")


def _fill_folder(result: Result, task: object, given: dict[str, Any], checks: Sequence[Result]) -> list[Path]:
    out, marker = given["out"].expanduser(), _marker(given)
    overwrite = given["overwrite"] or marker.exists()
    with files.undone_on_failure(marker):
        marker.touch()
        saved = result.save(out / RESULTS_FILE, overwrite=overwrite)
    files.remove(*(other for other in out.glob(".unfinished-*") if other != marker))  # their results are replaced
    pairs = task if isinstance(task, Task) and "prompts" not in result.settings else None
    written = [saved, circuits.report(out / REPORT_FILE, result, *checks, task=pairs, overwrite=overwrite)]
    if isinstance(result, AttributionGraph):
        pruned = result.prune(size=given.get("size"))
        written.append(pruned.to_neuronpedia(out / _NEURONPEDIA_FILE, scan=given.get("scan"), overwrite=overwrite))
    return written


def _marker(given: dict[str, Any]) -> Path:
    """An empty file that says: this command wrote the results here but did not finish, so it may replace them."""
    command = sorted((name, str(value)) for name, value in given.items() if name not in _PRESENTATION)
    return Path(given["out"]).expanduser() / f".unfinished-{digest(command)}"
