"""Find public data: in the user's folder, then in the cache, and otherwise by downloading it."""

import json
import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd
import pooch

from circuits.data import downloads
from circuits.files import PathLike
from interventions.core.errors import check_choice

_PACKAGE = Path(__file__).parents[1]
_BUNDLED = next(folder for folder in (_PACKAGE / "datasets", _PACKAGE.parent / "datasets") if folder.is_dir())


def bundled(name: str) -> dict[str, Any]:
    return json.loads((_BUNDLED / f"{name}.json").read_text(encoding="utf-8"))


def catalogue() -> pd.DataFrame:
    """A row for each file that can be downloaded, with its origin, checksum, licence and credit."""
    rows = [
        (name, file, _origin(about, file), entry.get("sha256"), about["licence"], about["credit"])
        for name, about in bundled("registry").items()
        for file, entry in about["files"].items()
    ]
    return pd.DataFrame(rows, columns=["set", "file", "origin", "sha256", "licence", "credit"])


def locate(name: str, *files: str, data: PathLike | None = None) -> list[Path]:
    """The paths of these files of the set `name`, or of all its files.

    Each is looked for in `data/name/`, where `data` defaults to `CIRCUITS_DATA` and then to `./data`. Such a file is
    used as it is. Any other is downloaded once, to `CIRCUITS_CACHE` or the system's cache, unless `CIRCUITS_OFFLINE`
    is set.
    """
    registry = bundled("registry")
    if not files:
        check_choice("data set", name, registry)
    about = registry.get(name, {"files": {}})
    given = data or os.environ.get("CIRCUITS_DATA")
    folder = Path(given or "data").expanduser() / name
    if given and not folder.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {folder.parent}. Correct --data or CIRCUITS_DATA, or unset it.")
    return [_found(folder, file, about) for file in files or about["files"]]


def _found(folder: Path, file: str, about: dict[str, Any]) -> Path:
    entry = about["files"].get(file)
    cached = Path(os.environ.get("CIRCUITS_CACHE") or pooch.os_cache("lens-circuits")).expanduser() / folder.name / file
    for path in folder / file, folder / (entry or {}).get("instead", file), cached:
        if path.is_file():
            return path
    missing, elsewhere = f"{folder / file} is missing", f"or give the folder that holds {folder.name}/ as --data"
    if entry is None:
        raise FileNotFoundError(f"{missing}. Put the data set's original {file} there, {elsewhere} or CIRCUITS_DATA.")
    origin = _origin(about, file)
    try:
        if os.environ.get("CIRCUITS_OFFLINE", "0") not in ("", "0"):
            raise downloads.Unreachable("CIRCUITS_OFFLINE is set")
        if "hub" in entry:
            return downloads.from_hub(*entry["hub"], target=cached)
        return downloads.from_url(origin, entry["sha256"], cached)
    except downloads.Unreachable as error:
        raise FileNotFoundError(
            f"{missing}, and could not be downloaded ({error}). Put {file} there, from {origin} ({about['credit']}), "
            f"{elsewhere} or CIRCUITS_DATA."
        ) from error


def _origin(about: dict[str, Any], file: str) -> str:
    entry = about["files"][file]
    if "hub" in entry:
        return f"https://huggingface.co/datasets/{entry['hub'][0]}"
    return str(entry.get("url") or about["url"] + quote(file))
