"""Save a model for Hugging Face, or only the rows and columns in which it differs from another."""

import hashlib
from pathlib import Path

import torch
from torch import Tensor

from circuits.io import files
from circuits.results import storage
from interventions.adapter import Model, model_of, module_of, name_of, quietly, tokenizer_of
from interventions.layers import widen


def export(model: Model, folder: files.PathLike, *, overwrite: bool = False) -> Path:
    """Write a folder that `transformers` and `circuits.load` both open. It appears only once it is complete.

    `overwrite=True` replaces the model that is there, and keeps the folder's other files.
    """
    folder = Path(folder).expanduser().resolve()
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. Give the name of a folder.")
    if folder.exists() and any(folder.iterdir()) and not overwrite:
        raise FileExistsError(f"{folder} is not empty. Choose another folder, or pass overwrite=True.")
    if Path.cwd().is_relative_to(folder):
        raise ValueError(f"{folder} holds the working directory, so it cannot be replaced. Give a folder inside it.")
    files.check_writable(folder.with_name(f".{folder.name}.partial"), overwrite=True)
    module = module_of(model)
    for parameter in module.parameters():
        parameter.data = parameter.data.contiguous()
    with files.whole_folder(folder, stale=("model*.safetensors*", "pytorch_model*.bin*")) as partial, quietly():
        module.save_pretrained(partial)
        if (tokenizer := tokenizer_of(model)) is not None:
            tokenizer.save_pretrained(partial)
    return folder


def export_changes(model: Model, path: files.PathLike, *, base: Model, overwrite: bool = False) -> Path:
    """Write the rows or columns in which `model` differs from `base`. For ten heads of GPT-2 that is 6 MB."""
    storage.check_suffix(path)
    files.check_writable(path, overwrite)
    ours, theirs = (dict(module_of(each).named_parameters()) for each in (model, base))
    if {name: (p.shape, p.dtype) for name, p in ours.items()} != {n: (p.shape, p.dtype) for n, p in theirs.items()}:
        raise ValueError(
            f"{name_of(model)} and its base {name_of(base)} differ in shape or type. Give the model that was tuned."
        )
    changes: dict[str, object] = {"model": name_of(base), "base": _mark(theirs)}
    for name, values in ours.items():
        differs = values != theirs[name].to(values.device)
        if differs.any():
            lines = [differs.movedim(axis, 0).reshape(size, -1).any(1) for axis, size in enumerate(differs.shape)]
            axis = min(range(values.ndim), key=lambda axis: float(lines[axis].float().mean()))
            indices = lines[axis].nonzero()[:, 0]
            changes[f"axis {name}"], changes[f"indices {name}"] = axis, indices.cpu()
            changes[f"values {name}"] = widen(values.data.index_select(axis, indices)).cpu()
    return storage.save(path, "Changes", changes, overwrite)


def apply_changes(model: Model, path: files.PathLike) -> Model:
    """A new model: `model`, which must be their base, with the changes that `export_changes` wrote."""
    kind, changes = storage.load(path := Path(path).expanduser())
    if kind != "Changes":
        raise ValueError(f"{path} holds a {kind}, not changed weights. Give a file from circuits.export_changes.")
    module = module_of(model)
    parameters = dict(module.named_parameters())
    if changes.get("base") != _mark(parameters):
        raise ValueError(
            f"{path} changes other weights than these of {name_of(model)}. Give the {changes.get('model')} that was "
            "tuned, in the same dtype."
        )
    try:
        for name in (key.removeprefix("values ") for key in changes if key.startswith("values ")):
            old = parameters[name].data
            indices, values = changes[f"indices {name}"].to(old.device), changes[f"values {name}"].to(old)
            parameters[name].data = old.index_copy(changes[f"axis {name}"], indices, values)
    except (IndexError, KeyError, RuntimeError, TypeError) as error:
        raise storage.damaged(path, error) from error
    return model_of(module, model)


def _mark(parameters: dict[str, Tensor]) -> str:
    """A hash of every value."""
    mark = hashlib.sha256()
    for name in sorted(parameters):
        mark.update(parameters[name].data.cpu().contiguous().view(torch.uint8).numpy().data)
    return mark.hexdigest()
