"""Run one study."""

from importlib import import_module
from typing import Any

from circuits import processes
from circuits.cli import inputs
from circuits.results.base import REPORT_FILE, RESULTS_FILE


def run(given: dict[str, Any]) -> None:
    options = {name: value for name, value in given.items() if name not in ("verb", "study")}
    if len(options.get("sequence", ())) == 1:
        options["sequence"] = options["sequence"][0]
    if "columns" in options:
        options["columns"] = inputs.columns(options["columns"])
    result = import_module(f"circuits.studies.{given['study']}").run(**options)
    if processes.is_first():
        print(result, f"Wrote {given['out'] / RESULTS_FILE} and {given['out'] / REPORT_FILE}", sep="\n")
