"""The model, and the task or the texts, that the command's options stand for."""

import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import circuits
from circuits.tasks import BUILT_IN, Task, pair_up
from circuits.tasks.labelled import read_texts
from circuits.tasks.reading import read_task
from circuits.tasks.tables import Source
from interventions.core.errors import check_count, unknown
from interventions.model import Model

OPTIONS = {"task", "n", "part", "group", "pair_up", "spaced", "column", "columns", "encoding", "sheet"}
_SETTINGS = "words", "corruption", "bos", "chat", "prefill", "as_written"  # those that go to whatever builds the task
OPTIONS |= set(_SETTINGS)
_POOL = 2048  # the pairs of a built-in task that --part halves, whatever --n and --seed are


def columns(pairs: Iterable[str]) -> dict[str, Any]:
    return {field: name or None for field, _, name in (pair.partition("=") for pair in pairs)}


def texts(given: dict[str, Any], model: Model = None) -> list[Any]:
    if given["task"].replace("-", "_") in BUILT_IN or not Path(given["task"]).expanduser().is_file():
        return task(given).clean
    found = file_texts(given["task"], given)
    check_count("--n", given.get("n", 1), len(found))
    return random.Random(given["seed"]).sample(found, given["n"]) if "n" in given else found


def file_texts(path: str, given: dict[str, Any]) -> list[Any]:
    return read_texts(path, given.get("column"), given.get("encoding"), given.get("sheet"), "as_written" in given)


def task(given: dict[str, Any], model: Model = None) -> Task:
    name, seed, usual = given["task"], given["seed"], 16 if given["verb"] == "acdc" else 128
    builder = BUILT_IN.get(name.replace("-", "_"))
    for option, owner in ("words", "professions"), ("corruption", "ioi"):
        if option in given and name != owner:
            raise ValueError(f"--{option} belongs to --task {owner}. Leave it out.")
    if "group" in given and not given.keys() & {"part", "validation"}:
        raise ValueError("--group says how --part or --validation splits the pairs. Give one, or leave it out.")
    options = {option: value for option, value in given.items() if option in _SETTINGS}
    reading = {option: given[option] for option in ("columns", "encoding", "sheet") if option in given}
    if builder is not None:
        for option in sorted(given.keys() & {*reading, "spaced", "chat", "prefill", "pair_up", "as_written"})[:1]:
            raise ValueError(f"--{option.replace('_', '-')} belongs to a task from a file. Leave it out.")
        if name != "professions" and "part" not in given:
            return builder(given.get("n", usual), seed, model=model, **options)
        found = _part(builder(**options) if name == "professions" else builder(_POOL, model=model, **options), given)
        return found.sample(given.get("n", min(usual, len(found))), seed)
    if not Path(name).expanduser().is_file():
        raise unknown("task", name, BUILT_IN, ", or the path of a file")
    with Source(name, given.get("encoding"), given.get("sheet"), "as_written" in given).named() as source:
        names = {"corrupt": None} if "pair_up" in given else {}
        names |= columns(given.get("columns", ()))
        found = Task(**read_task(source, names, options, as_words="spaced" in given))
    if "spaced" in given:
        found = found.spaced()
    if "pair_up" in given:
        if model is None:  # partners depend on the tokenizer, so for now the file has only been checked
            return found
        found = pair_up(model, found)  # not by --seed, so that the halves of --part stay the same
    found = _part(found, given)
    return found.sample(given["n"], seed) if "n" in given else found


def _part(whole: Task, given: dict[str, Any]) -> Task:
    if "part" not in given:
        return whole
    return whole.split(group=given.get("group", True))[given["part"] == "test"]


def load_model(given: dict[str, Any]) -> Model:
    """The model that `--model` and the options beside it name."""
    place = {"device_map": "auto"} if given["device"] == "auto" else {"device": given["device"]}
    source: dict[str, Any] = {"revision": given.get("revision"), "trust_remote_code": "trust_remote_code" in given}
    return circuits.load(given["model"], dtype=given["dtype"], **source, **place)
