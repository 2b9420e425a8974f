"""Write files so that a failure leaves nothing half-written and nothing lost."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from circuits.interrupts import uninterrupted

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
    with _partial(path, path.parent) as partial:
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
def whole_folder(path: Path, stale: Callable[[], Sequence[Path]], last: str) -> Iterator[Path]:
    """A folder to fill, whose files move into `path` only once all are written.

    They replace the files that `stale` lists, and no other file is touched. The file named `last` is the first to
    leave and the last to arrive, so that a reader which needs it never sees a mixture of old and new files.
    """
    exists = path.exists()
    with _partial(path, path if exists else path.parent) as partial:
        partial.mkdir()
        yield partial
        for file in filter(Path.is_file, partial.rglob("*")):
            _flush(file)
        if not exists:
            partial.rename(path)
            return
        new = sorted(partial.iterdir(), key=lambda file: file.name == last)
        same_names = [path / file.name for file in new if os.path.lexists(path / file.name)]
        old = sorted({*stale(), *same_names}, key=lambda file: file.name != last)
        replaced = partial.with_suffix(".replaced")
        with uninterrupted():
            replaced.mkdir()
            try:
                _move_all([(file, replaced / file.name) for file in old] + [(file, path / file.name) for file in new])
            except BaseException:
                with suppress(OSError):  # it stays if a file could not be put back
                    replaced.rmdir()
                raise
            shutil.rmtree(replaced)


def _move_all(moves: Sequence[tuple[Path, Path]]) -> None:
    """Make every move, or put back what was moved."""
    with ExitStack() as undo:
        for source, target in moves:
            source.rename(target)
            undo.callback(target.rename, source)
        undo.pop_all()


@contextmanager
def _partial(path: Path, within: Path) -> Iterator[Path]:
    """A hidden name under which to write what will become `path`."""
    partial = within / f".{uuid.uuid4().hex}.partial"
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
