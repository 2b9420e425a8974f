"""Read a checkpoint from the hub or a folder, and refuse it if a weight that we use would be drawn at random."""

import contextlib
import io
import logging
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import errors, try_to_load_from_cache

from interventions.core.errors import UnsupportedModel

# The hub passes a proxy's error on as its HTTP library raised it, which is no OSError. That library differs by version.
HUB_ERRORS = (OSError, errors.HTTPError)


def commit_of(name: str, revision: str | None, file: str) -> dict[str, str]:
    """The hub name, and the commit from which this file has just been read. For a folder, this is empty."""
    if Path(name).is_dir():
        return {}
    path = try_to_load_from_cache(name, file, revision=revision)
    return {name: Path(path).parent.name} if isinstance(path, str) else {}


def pretrained(kind: Any, name: str, new_head: bool = False, **options: Any) -> tuple[Any, list[str]]:
    """The module that `kind.from_pretrained` gives, and the names of its weights that were drawn at random.

    transformers draws each weight that the checkpoint lacks or has in another shape. With `new_head`, we accept that
    for the weights of the head, which is then about to be trained or left out. BERT's pooler is a part of its head.
    """
    with quietly():
        module, report = kind.from_pretrained(name, ignore_mismatched_sizes=True, output_loading_info=True, **options)
    faults = dict.fromkeys(report["missing_keys"], "is missing")
    for key, saved, needed in report["mismatched_keys"]:
        faults[key] = f"has the shape {list(saved)} in place of {list(needed)}"
    body = f"{module.base_model_prefix}."
    of_the_head = {key for key in faults if not key.startswith(body) or key.startswith(f"{body}pooler.")}
    needed = sorted(faults.keys() - of_the_head if new_head else faults)
    if needed:
        others = f" So would {len(needed) - 1} more." if len(needed) > 1 else ""
        raise UnsupportedModel(
            f"{name} is not a whole {type(module).__name__}: its weight {needed[0]} {faults[needed[0]]}, and would be "
            f"drawn at random.{others} Give a checkpoint that was saved with all its weights, and with its own "
            "config.json. If you mean to study random weights, load it with transformers and give load that object."
        )
    _fit_experts(module)
    return module, sorted(faults)


def _fit_experts(module: Any) -> None:
    """torch multiplies by all experts at once only if their rows fill whole blocks of 16 bytes. A toy's may not."""
    if getattr(module.config, "_experts_implementation", None) == "grouped_mm":
        stacked = [weight for name, weight in module.named_parameters() if weight.ndim == 3 and "experts" in name]
        if any(size * weight.itemsize % 16 for weight in stacked for size in weight.shape[1:]):
            module.set_experts_implementation("eager")


@contextlib.contextmanager
def unannounced() -> Iterator[None]:
    """TransformerLens draws initial weights before it overwrites them, and announces every load and short name."""
    from transformers.utils.logging import set_tqdm_hook

    def wanted(record: logging.LogRecord) -> bool:
        return "model_name alias" not in record.getMessage()

    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(warnings.catch_warnings(action="ignore", category=DeprecationWarning))
        logging.root.addFilter(wanted)
        stack.callback(logging.root.removeFilter, wanted)
        if not bars_are_watched():  # transformers' bars would flood a log
            before = set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **{**kwargs, "disable": True}))
            stack.callback(set_tqdm_hook, before)
        yield


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Load without Hugging Face's reports on heads that are missing or left over."""
    from transformers.utils import logging as reports

    level = reports.get_verbosity()
    reports.set_verbosity_error()
    try:
        yield
    finally:
        reports.set_verbosity(level)


def bars_are_watched() -> bool:
    """Whether progress bars go to a terminal or a notebook, where they can be drawn over, and not to a log."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


def write_pretrained(module: Any, folder: str | Path) -> None:
    """A quiet `save_pretrained`, in whichever process calls it. transformers itself writes only in a job's first."""
    module.should_save_on_this_rank = lambda is_main_process: True
    try:
        with unannounced(), quietly():
            module.save_pretrained(folder)
    finally:
        del module.should_save_on_this_rank
