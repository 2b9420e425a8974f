"""Write files so that a failure leaves nothing half-written and nothing lost."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

PathLike = str | os.PathLike[str]


def check_writable(path: PathLike, overwrite: bool = False) -> Path:
    """Make the folder, and raise now if writing `path` later would fail or replace a file unasked."""
    path = Path(path).expanduser()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file.")
    if path.exists() and not overwrite:
        shared = " Of several processes, let one write: see circuits.processes.once." * ("WORLD_SIZE" in os.environ)
        raise FileExistsError(f"{path} exists. Choose another path, or pass overwrite=True (--overwrite).{shared}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise OSError(f"Cannot write in {path.parent} ({error.strerror}). Choose another folder.") from error
    return path


def write(path: PathLike, content: str | bytes, overwrite: bool = False) -> Path:
    """Write the whole file, or leave what was there."""
    path = check_writable(path, overwrite)
    with _beside(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        _flush(partial)
        partial.replace(path)
    return path


def remove(*paths: Path | None) -> None:
    """Delete those of the files that exist."""
    for path in filter(None, paths):
        path.unlink(missing_ok=True)


@contextmanager
def undone_on_failure(*paths: Path | None) -> Iterator[None]:
    """If the block fails, delete those of the files that it made, so that they do not stop a second try."""
    new = [path.expanduser() for path in paths if path is not None and not path.expanduser().exists()]
    try:
        yield
    except BaseException:
        remove(*new)
        raise


@contextmanager
def whole_folder(path: Path, stale: Sequence[str] = ()) -> Iterator[Path]:
    """A folder to fill, which takes the place of `path` only once it is complete.

    What was in `path` is kept, unless it is written anew or matches a `stale` pattern.
    """
    with _beside(path) as partial:
        partial.mkdir()
        yield partial
        for file in filter(Path.is_file, partial.rglob("*")):
            _flush(file)
        old = partial.with_suffix(".replaced")
        try:
            if path.exists():
                path.rename(old)
            partial.rename(path)
        finally:
            if old.exists() and not path.exists():
                old.rename(path)
            elif old.exists():
                for entry in list(old.iterdir()):
                    if not (path / entry.name).exists() and not any(map(entry.match, stale)):
                        entry.rename(path / entry.name)
                shutil.rmtree(old)


@contextmanager
def _beside(path: Path) -> Iterator[Path]:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise OSError(f"Could not write {path} ({cause}). Free some space, or save elsewhere.") from error
    finally:
        shutil.rmtree(partial) if partial.is_dir() else partial.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
