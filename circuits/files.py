"""Read a file's text within limits, and write files so that a failure leaves nothing half-written and nothing lost."""

import json
import os
import re
import shutil
import signal
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import chardet
from safetensors import SafetensorError

PathLike = str | os.PathLike[str]


MOST_BYTES = 2**31  # Yahoo Answers, the largest file of the studies, has 0.8 GB

_REMEDY = "Save the file as UTF-8 ('CSV UTF-8' in Excel), or pass encoding= (--encoding)."


@contextmanager
def errors_in(where: object) -> Iterator[None]:
    """A `ValueError` within this block says which file or pair it is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from error


def check_file(path: Path) -> None:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. Check the path.")
    check_size(path.stat().st_size)


def check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise ValueError(f"it holds {size / 2**30:.1f} GiB, past the limit of {MOST_BYTES >> 30}. Give a sample of it.")


def read_text(path: Path, encoding: str | None = None) -> str:
    """The file's text. Unless an encoding is given, chardet names it. Any but Unicode is a guess, and is refused."""
    check_file(path)
    data = path.read_bytes()
    # UTF-7 and HZ are left out because they would read escapes into ASCII text such as "1+1-2".
    named = encoding or chardet.detect(data, max_bytes=MOST_BYTES, exclude_encodings=["utf-7", "hz"])["encoding"]
    try:
        text = data.decode(named or "utf-8").removeprefix("\ufeff")
    except LookupError:
        raise ValueError(f"{named!r} is no encoding. Give one such as utf-8, cp1252 or shift_jis.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not {error.encoding.upper()}, or is cut short. {_REMEDY}") from error
    if "\0" in text:
        raise ValueError(f"this is not a text file. {_REMEDY}")
    if named and not (encoding or named.lower().startswith("utf") or text.isascii()):
        word = re.findall(r"\w{0,20}[^\0-\x7f]\w{0,20}", text)[0]
        raise ValueError(
            f"the file is not UTF-8, and its encoding can only be guessed: as {named}, it has {word!r}. {_REMEDY} "
            "For Western languages, Excel's plain CSV is cp1252."
        )
    return text


def read_json(text: str) -> Any:
    """One JSON value, or the list of several that follow one another, as in JSON Lines."""
    decoder, space, values, at = json.JSONDecoder(), re.compile(r"\s*"), [], 0
    try:
        while (at := space.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            value, at = decoder.raw_decode(text, at)
            values.append(value)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}, column {error.colno} is not valid JSON ({error.msg}).") from error
    except RecursionError:
        raise ValueError("the JSON is nested too deep. Give a flat list of records.") from None
    return values[0] if len(values) == 1 else values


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


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C or a scheduler's SIGTERM takes effect when the block ends."""
    received: list[int] = []
    try:
        with ExitStack() as stack:
            for number in signal.SIGINT, signal.SIGTERM:
                handler = signal.getsignal(number)  # None if it was not set from Python, and so can't be put back
                if handler is not None and threading.current_thread() is threading.main_thread():
                    stack.callback(signal.signal, number, handler)
                    signal.signal(number, lambda arrived, _: received.append(arrived))
            yield
    finally:
        for arrived in dict.fromkeys(received):
            signal.raise_signal(arrived)
