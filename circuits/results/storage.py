"""The saved format: plain fields and named tensors, as JSON or as safetensors. Neither can run code."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from circuits import files
from interventions.core.errors import check_choice

FORMAT = 1
_MARK = "lens-circuits"
_REMEDY = (
    "Give a file written by .save(); for prompts, use Task.read, and for an EAP-IG or MIB graph, Circuit.from_mib."
)
_DTYPES = ("float64", "float32", "int64", "bool")


def check_suffix(path: files.PathLike) -> str:
    suffix = Path(path).suffix.lower()
    check_choice("file type", suffix, (".json", ".safetensors"))
    return suffix


def save(path: files.PathLike, kind: str, values: dict[str, Any], overwrite: bool) -> Path:
    if check_suffix(path) == ".json":
        return files.write(path, as_json(kind, values), overwrite)
    header, tensors = _split(kind, values)
    separate = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    return files.write(path, safetensors.torch.save(separate, {_MARK: json.dumps(header)}), overwrite)


def as_json(kind: str, values: dict[str, Any]) -> str:
    header, tensors = _split(kind, values)
    content = {**header, "tensors": {name: _as_json(tensor) for name, tensor in tensors.items()}}
    return json.dumps(content, allow_nan=False)


def _split(kind: str, values: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
    fields = {name: value for name, value in values.items() if name not in tensors}
    return {"library": _MARK, "format": FORMAT, "kind": kind, "fields": fields}, tensors


def load(path: Path, remedy: str = _REMEDY) -> tuple[str, dict[str, Any]]:
    """The kind of result that a file holds, and its fields."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. Give one written by .save(), or an --out folder.")
    try:
        if path.suffix.lower() == ".safetensors":
            with safetensors.safe_open(path, "pt", device="cpu") as file, torch.device("cpu"):
                header = json.loads(file.metadata()[_MARK])
                # Copies, since Windows cannot replace or delete a file while a tensor is mapped onto it.
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        else:
            header, tensors = json.loads(path.read_bytes()), {}
        if header["library"] != _MARK:
            raise KeyError(_MARK)
        if header["format"] <= FORMAT:
            tensors.update({name: _from_json(**saved) for name, saved in header.get("tensors", {}).items()})
            return str(header["kind"]), {**header["fields"], **tensors}
    except (
        AttributeError,
        KeyError,
        TypeError,
        ValueError,
        OverflowError,
        RecursionError,
        safetensors.SafetensorError,
    ) as error:
        raise damaged(path, error, remedy) from error
    raise ValueError(
        f"{path} has format {header['format']}, but this version reads up to {FORMAT}. Upgrade lens-circuits."
    )


def damaged(path: Path, error: Exception, remedy: str = _REMEDY) -> ValueError:
    cause = f"{type(error).__name__}: {error!s:.200}"
    return ValueError(f"{path} is not a lens-circuits result, or is cut short or damaged ({cause}). {remedy}")


def _as_json(tensor: Tensor) -> dict[str, Any]:
    values = [None if value != value else value for value in tensor.flatten().tolist()]  # JSON has no NaN
    return {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape), "values": values}


def _from_json(dtype: str, shape: list[int], values: list[Any]) -> Tensor:
    check_choice("dtype", dtype, _DTYPES)
    return torch.from_numpy(np.array(values, dtype=dtype).reshape(shape))
