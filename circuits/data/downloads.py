"""Download one file of a public data set. It appears under its name only when it is whole and checked."""

import csv
import errno
import io
import json
import re
import tempfile
import zipfile
from pathlib import Path, PurePosixPath
from typing import Any

import pooch

from circuits import files
from interventions.model.loading.pretrained import HUB_ERRORS


class Unreachable(Exception):
    """The source did not answer, or did not have the file."""


def from_url(url: str, sha256: str, target: Path) -> Path:
    """Fetch `url`, or if it is a zip archive, the member with the target's suffix."""
    files.check_writable(target)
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
            return files.write(target, fetched.read_bytes(), overwrite=True)
        with zipfile.ZipFile(fetched) as archive:
            names = [PurePosixPath(name) for name in archive.namelist()]
            member = next(name for name in names if name.suffix == target.suffix and not name.name.startswith("."))
            return files.write(target, archive.read(str(member)), overwrite=True)


def from_hub(repository: str, config: str | None, split: str, *, target: Path) -> Path:
    """Fetch a split of a Hugging Face data set, and write it in the layout that the target's name stands for."""
    import datasets

    files.check_writable(target)
    try:
        rows = datasets.load_dataset(repository, config, split=split)
    except HUB_ERRORS as error:
        raise _failure(error, target) from error
    return files.write(target, _laid_out(rows, target), overwrite=True)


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
