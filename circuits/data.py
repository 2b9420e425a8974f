"""The project's own word lists, and public data: from the user's folder, from the cache, or else downloaded.

A download appears under its name only when it is whole and checked.
"""

import csv
import errno
import io
import json
import os
import re
import tempfile
import zipfile
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote

import pandas as pd
import pooch

from circuits.files import PathLike, check_writable, write
from interventions.core.errors import check_choice
from interventions.model.loading.pretrained import HUB_ERRORS

__all__ = ["bundled", "catalogue", "locate"]

_PACKAGE = Path(__file__).parent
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
            raise Unreachable("CIRCUITS_OFFLINE is set")
        if "hub" in entry:
            return from_hub(*entry["hub"], target=cached)
        return from_url(origin, entry["sha256"], cached)
    except Unreachable as error:
        raise FileNotFoundError(
            f"{missing}, and could not be downloaded ({error}). Put {file} there, from {origin} ({about['credit']}), "
            f"{elsewhere} or CIRCUITS_DATA."
        ) from error


def _origin(about: dict[str, Any], file: str) -> str:
    entry = about["files"][file]
    if "hub" in entry:
        return f"https://huggingface.co/datasets/{entry['hub'][0]}"
    return str(entry.get("url") or about["url"] + quote(file))


class Unreachable(Exception):
    """The source did not answer, or did not have the file."""


def from_url(url: str, sha256: str, target: Path) -> Path:
    """Fetch `url`, or if it is a zip archive, the member with the target's suffix."""
    check_writable(target)
    with tempfile.TemporaryDirectory(".partial", ".", target.parent) as folder:
        try:
            download = pooch.HTTPDownloader(timeout=30)
            fetched = Path(pooch.Pooch(folder, "", {"file": sha256}, {"file": url}).fetch("file", downloader=download))
        except OSError as error:
            raise _failure(error, target) from error
        except ValueError as error:
            raise ValueError(
                f"{url} does not have the SHA-256 {sha256}, so it was discarded. Try again, in case the transfer was "
                f"damaged, or put a copy that you trust in {target.parent.name}/ under --data or CIRCUITS_DATA."
            ) from error
        if not url.endswith(".zip"):
            return write(target, fetched.read_bytes(), overwrite=True)
        with zipfile.ZipFile(fetched) as archive:
            names = [PurePosixPath(name) for name in archive.namelist()]
            member = next(name for name in names if name.suffix == target.suffix and not name.name.startswith("."))
            return write(target, archive.read(str(member)), overwrite=True)


def from_hub(repository: str, config: str | None, split: str, *, target: Path) -> Path:
    """Fetch a split of a Hugging Face data set, and write it in the layout that the target's name stands for."""
    import datasets

    check_writable(target)
    try:
        rows = datasets.load_dataset(repository, config, split=split)
    except HUB_ERRORS as error:
        raise _failure(error, target) from error
    return write(target, _laid_out(rows, target), overwrite=True)


def _failure(error: Exception, target: Path) -> Exception:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return OSError(f"Could not write {target} ({error.strerror}). Free some space, or set CIRCUITS_CACHE.")
    return Unreachable(f"{type(error).__name__}: {str(error)[:200]}")


def _laid_out(rows: Any, target: Path) -> str:
    if target.name == "classes.txt":
        return "\n".join(rows.features["label"].names) + "\n"
    if target.suffix == ".json":
        return json.dumps([_named(row, rows.features) for row in rows])
    if target.suffix == ".tsv":  # GLUE's layout, which has no quoting
        lines = [rows.column_names, *(_named(row, rows.features).values() for row in rows)]
        return "".join("\t".join(re.sub(r"[\t\r\n]", " ", str(cell)) for cell in line) + "\n" for line in lines)
    if target.suffix == ".csv":  # Zhang et al.'s: a class from 1, and then the texts
        csv.writer(text := io.StringIO()).writerows([row.pop("label") + 1, *row.values()] for row in rows)
        return text.getvalue()
    return "".join(line or " \n" for line in rows["text"])  # WikiText, whose blank lines are empty rows


def _named(value: Any, feature: Any) -> Any:
    """The value with the names of its class labels, in place of their numbers."""
    if isinstance(value, dict):
        fields = getattr(feature, "feature", feature)
        return {name: _named(part, fields[name]) for name, part in value.items()}
    if isinstance(value, list):
        return [_named(part, getattr(feature, "feature", feature)) for part in value]
    return feature.names[value] if hasattr(feature, "names") and value >= 0 else value
