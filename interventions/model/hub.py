"""What we need to know of the Hugging Face hub: how it fails, and which commit it gave us."""

from pathlib import Path

from huggingface_hub import errors, try_to_load_from_cache

# The hub passes a proxy's error on as its HTTP library raised it, which is no OSError. That library differs by version.
HUB_ERRORS = (OSError, errors.HTTPError)


def commit_of(name: str, revision: str | None, file: str) -> dict[str, str]:
    """The hub name, and the commit from which this file has just been read. For a folder, this is empty."""
    if Path(name).is_dir():
        return {}
    path = try_to_load_from_cache(name, file, revision=revision)
    return {name: Path(path).parent.name} if isinstance(path, str) else {}
