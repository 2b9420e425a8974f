"""Run one study."""

from importlib import import_module
from typing import Any


def run(given: dict[str, Any]) -> None:
    options = {name: value for name, value in given.items() if name not in ("verb", "study")}
    if len(options.get("sequence", ())) == 1:
        options["sequence"] = options["sequence"][0]
    if "columns" in options:
        options["columns"] = {field: name for field, _, name in (pair.partition("=") for pair in options["columns"])}
    print(import_module(f"circuits.studies.{given['study']}").run(**options))
    print(f"Wrote {given['out'] / 'results.json'} and {given['out'] / 'report.html'}")
