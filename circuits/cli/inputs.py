"""The model, and the task or the texts, that the command's options stand for."""

import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import circuits
from circuits.io.tables import Source
from circuits.tasks import BUILT_IN, Task
from circuits.tasks.labelled import read_texts
from circuits.tasks.reading import read_task
from interventions.adapter import Model
from interventions.errors import check_count, unknown

OPTIONS = "task", "n", "words", "corruption", "bos", "column", "columns", "encoding", "sheet", "part", "spaced"


def columns(pairs: Iterable[str]) -> dict[str, Any]:
    return {field: name or None for field, _, name in (pair.partition("=") for pair in pairs)}


def texts(given: dict[str, Any], model: Model = None) -> list[Any]:
    if given["task"].replace("-", "_") in BUILT_IN or not Path(given["task"]).expanduser().is_file():
        return task(given).clean
    found = read_texts(given["task"], given.get("column"), given.get("encoding"), given.get("sheet"))
    check_count("--n", given.get("n", 1), len(found))
    return random.Random(given["seed"]).sample(found, given["n"]) if "n" in given else found


def task(given: dict[str, Any], model: Model = None) -> Task:
    name, seed, usual = given["task"], given["seed"], 16 if given["verb"] == "acdc" else 128
    builder = BUILT_IN.get(name.replace("-", "_"))
    for option, owner in ("words", "professions"), ("corruption", "ioi"):
        if option in given and name != owner:
            raise ValueError(f"--{option} belongs to --task {owner}. Leave it out.")
    options = {option: given[option] for option in ("words", "corruption", "bos") if option in given}
    reading = {option: given[option] for option in ("columns", "encoding", "sheet") if option in given}
    if builder is not None:
        for option in sorted(given.keys() & {*reading, "part", "spaced"})[:1]:
            raise ValueError(f"--{option} belongs to a task from a file. Leave it out.")
        if name != "professions":
            return builder(given.get("n", usual), seed, model=model, **options)
        found = builder(**options)
        return found.sample(given.get("n", min(usual, len(found))), seed)
    if not Path(name).expanduser().is_file():
        raise unknown("task", name, BUILT_IN, ", or the path of a file")
    with Source(name, given.get("encoding"), given.get("sheet")).named() as source:
        arguments = read_task(source, columns(given.get("columns", ())), as_words="spaced" in given)
        arguments.setdefault("name", source.name)
        found = Task(**(arguments | options))
    if "spaced" in given:
        found = found.spaced()
    if "part" in given:
        found = found.split()[given["part"] == "test"]
    return found.sample(given["n"], seed) if "n" in given else found


def load_model(given: dict[str, Any]) -> Model:
    """The model that `--model` and the options beside it name."""
    place = {"device_map": "auto"} if given["device"] == "auto" else {"device": given["device"]}
    source: dict[str, Any] = {"revision": given.get("revision"), "trust_remote_code": "trust_remote_code" in given}
    return circuits.load(given["model"], dtype=given["dtype"], **source, **place)
