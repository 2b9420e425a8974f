"""Save a model for Hugging Face, or only the rows and columns in which it differs from another."""

import copy
import hashlib
import re
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from circuits import files
from circuits.results import storage
from interventions.model import Model, model_of, module_of, name_of, tokenizer_of
from interventions.model.loading.pretrained import quietly, write_pretrained
from interventions.model.loading.trainable import is_tied, same_logits, tie
from interventions.tensors.devices import own_turn
from interventions.tensors.layers import widen

_CONFIG = "config.json"
# What transformers and PEFT save of a model and its tokenizer. Any of these that stayed could change what loads.
_MODEL_FILE = re.compile(
    r"(model|pytorch_model|tf_model|flax_model|adapter_model)(-\d+-of-\d+)?\.(safetensors|bin|h5|msgpack)(\.index\.json)?"
    r"|(generation_|adapter_|tokenizer_)?config\.json"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab|tekken|chat_template)\.json"
    r"|(tokenizer|spiece|sentencepiece\.bpe)\.model|(vocab|merges)\.txt|chat_template\.jinja|additional_chat_templates"
)


@own_turn()
def export(model: Model, folder: files.PathLike, *, overwrite: bool = False) -> Path:
    """Write a folder that `transformers` and `circuits.load` both open, with the tokenizer and generation settings.

    `overwrite=True` replaces the model, tokenizer and adapter that are there, and keeps the folder's other files.
    If the call fails, the folder is as it was. A model that carries hooks is refused.
    """
    folder = Path(folder).expanduser().resolve()
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. Give the name of a folder.")
    if folder.exists() and any(folder.iterdir()) and not overwrite:
        raise FileExistsError(f"{folder} is not empty. Choose another folder, or pass overwrite=True.")
    model_files(folder)
    files.check_writable((folder if folder.exists() else folder.parent) / ".partial", overwrite=True)
    save_model(module_of(model), tokenizer_of(model), folder)
    return folder


def save_model(module: Any, tokenizer: Any, folder: Path) -> None:
    """Put a Hugging Face model and its tokenizer in the place of any that the folder holds."""
    for part in vars(module.config).values():
        if hasattr(part, "name_or_path"):  # transformers leaves a path out only at the top of a configuration
            part.name_or_path = ""
    with replacing_model(folder) as partial, quietly():
        write_pretrained(module, partial)
        if tokenizer is not None:
            tokenizer = copy.deepcopy(tokenizer)
            tokenizer("")  # this clears the padding and truncation of its last call, which would be saved too
            for key in [key for key in tokenizer.init_kwargs if key.endswith("_file")]:  # the paths it was read from
                del tokenizer.init_kwargs[key]
            tokenizer.save_pretrained(partial)


def replacing_model(folder: Path) -> AbstractContextManager[Path]:
    """A folder to fill with a model, which then takes the place of any in `folder`."""
    return files.whole_folder(folder, lambda: model_files(folder), last=_CONFIG)


def model_files(folder: Path) -> list[Path]:
    """The files of the model in a folder. This raises if files there have such names, but belong to something else."""
    found = sorted(path for path in folder.glob("*") if _MODEL_FILE.fullmatch(path.name))
    if (folder / _CONFIG).is_file():
        is_model = b'"model_type"' in (folder / _CONFIG).read_bytes()
    else:
        is_model = (folder / "adapter_config.json").is_file() or (folder / "tokenizer_config.json").is_file()
    if found and not is_model:
        raise FileExistsError(
            f"{folder} holds no Hugging Face model, but saving one would replace its "
            f"{', '.join(path.name for path in found)}. Move that away, or choose another folder."
        )
    return found


@own_turn()
def export_changes(model: Model, path: files.PathLike, *, base: Model, overwrite: bool = False) -> Path:
    """Write the rows or columns in which `model` differs from `base`. For ten heads of GPT-2 that is 6 MB.

    The two may differ only in their weights and buffers, since the file holds nothing else.
    """
    storage.check_suffix(path)
    files.check_writable(path, overwrite)
    module, start = module_of(model), module_of(base)
    changes: dict[str, object] = {"model": name_of(base), **_marks(start), "tied": is_tied(module)}
    tie(start, is_tied(module))
    ours, theirs = _tensors(module), _tensors(start)
    if {name: (t.shape, t.dtype) for name, t in ours.items()} != {n: (t.shape, t.dtype) for n, t in theirs.items()}:
        raise ValueError(
            f"{name_of(model)} and its base {name_of(base)} differ in shape or type. Give the model that was tuned."
        )
    for name, tensor in ours.items():
        values = torch.atleast_1d(tensor.data)
        differs = values != theirs[name].to(values.device)
        if differs.any():
            lines = [differs.movedim(axis, 0).reshape(size, -1).any(1) for axis, size in enumerate(differs.shape)]
            axis = min(range(values.ndim), key=lambda axis: float(lines[axis].float().mean()))
            indices = lines[axis].nonzero()[:, 0]
            changed = values.index_select(axis, indices).cpu()
            changes[f"axis {name}"], changes[f"indices {name}"] = axis, indices.cpu()
            changes[f"values {name}"] = widen(changed) if changed.is_floating_point() else changed.long()

    own_settings, base_settings = _settings(module, model), _settings(start, base)
    differing = [name for name in own_settings if own_settings[name] != base_settings[name]]
    _apply(changes, start)
    if differing or not same_logits(start.to(module.device), model):
        raise ValueError(
            f"{name_of(model)} and its base {name_of(base)} differ in their "
            f"{' and '.join(differing) or 'configuration'}, which a file of changed weights does not hold. "
            "Use circuits.export, or give a base with the same settings."
        )
    return storage.save(path, "Changes", changes, overwrite)


@own_turn()
def apply_changes(model: Model, path: files.PathLike) -> Model:
    """A new model: `model`, which must be their base, with the changes that `export_changes` wrote."""
    kind, changes = storage.load(path := Path(path).expanduser())
    if kind != "Changes":
        raise ValueError(f"{path} holds a {kind}, not changed weights. Give a file from circuits.export_changes.")
    module = module_of(model)
    marks = _marks(module)
    if changes.get("base") != marks["base"] or changes.get("buffers", marks["buffers"]) != marks["buffers"]:
        raise ValueError(
            f"{path} changes other weights than these of {name_of(model)}. Give the {changes.get('model')} that was "
            "tuned, in the same dtype."
        )
    try:
        _apply(changes, module)
    except (IndexError, KeyError, RuntimeError, TypeError) as error:
        raise storage.damaged(path, error) from error
    return model_of(module, model)


def _apply(changes: dict[str, Any], module: Any) -> None:
    """Give the module new tensors where they change, since it shares the old ones with the user's model."""
    tie(module, changes.get("tied", is_tied(module)))
    tensors = _tensors(module)
    for name in (key.removeprefix("values ") for key in changes if key.startswith("values ")):
        old = tensors[name].data
        indices, values = changes[f"indices {name}"].to(old.device), changes[f"values {name}"].to(old)
        tensors[name].data = torch.atleast_1d(old).index_copy(changes[f"axis {name}"], indices, values).view(old.shape)


def _settings(module: Any, model: Model) -> dict[str, object]:
    """What decides the text that a model writes, besides its logits."""
    generation = {key: value for key, value in module.generation_config.to_diff_dict().items() if key[0] != "_"}
    generation.pop("transformers_version", None)
    tokenizer = model.tokenizer
    return {
        "generation settings": generation,
        "tokenizer": None if tokenizer is None else (tokenizer.get_vocab(), tokenizer.chat_template),
    }


def _saved_buffers(module: Any) -> dict[str, Tensor]:
    saved = module.state_dict()
    return {name: buffer for name, buffer in module.named_buffers() if name in saved}


def _tensors(module: Any) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | _saved_buffers(module)


def _marks(module: Any) -> dict[str, str]:
    return {"base": _mark(dict(module.named_parameters())), "buffers": _mark(_saved_buffers(module))}


def _mark(tensors: dict[str, Tensor]) -> str:
    """A hash of every value."""
    mark = hashlib.sha256()
    for name in sorted(tensors):
        mark.update(tensors[name].data.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return mark.hexdigest()
