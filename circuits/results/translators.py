"""A fitted lens: for each layer, a map from its residual stream to the last one. The published files are read here."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.files import PathLike, errors_in, read_json, read_text
from circuits.results.base import read, unmeasured
from circuits.results.tables import Table
from interventions.model import Model, name_of

_TUNED, _CONFIG = "params.pt", "config.json"
_LAYOUTS = f"Give a saved result of fit_lens, a tuned lens's folder with its {_TUNED}, or a Jacobian lens's .pt file."


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Translators(Table):
    """The lens reads the stream `names[i]` as `stream @ weights[i].T + biases[i]`. Give it as `lens=` of `logit_lens`.

    The table has each layer's KL divergence from the model's prediction on held-out texts, beside the logit lens's.
    That of a published file has only the size of each map.
    """

    names: Annotated[tuple[str, ...], "name"]
    weights: Float[Tensor, "name d_model d_model"]
    biases: Float[Tensor, "name d_model"]

    @staticmethod
    def load(path: PathLike) -> "Translators":
        """Open a lens that was saved here, by the `tuned-lens` package, or by the Jacobian lens's reference code."""
        return _opened(path)

    def for_model(self, model: Model) -> "Translators":
        """The same lens for another model of the same shape, such as a fine-tuned one."""
        return replace(self, model=name_of(model), settings={"found_in": self.model, **self.settings})


def _opened(path: PathLike) -> Translators:
    path = Path(path).expanduser()
    path = path / _TUNED if (path / _TUNED).is_file() else path
    if not path.is_file():
        raise FileNotFoundError(f"There is no lens at {path}. {_LAYOUTS}")
    if path.suffix.lower() in (".json", ".safetensors"):
        if not isinstance(found := read(path), Translators):
            raise ValueError(f"{path} holds a {type(found).__name__}, and no lens. {_LAYOUTS}")
        return found
    with errors_in(path):
        try:
            saved = torch.load(path, map_location="cpu", weights_only=True)  # this runs no code of the file's
            return _jacobian(saved) if "J" in saved else _tuned(saved, path.with_name(_CONFIG))
        except (pickle.UnpicklingError, EOFError, RuntimeError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(
                f"it is no lens, or is cut short ({type(error).__name__}: {error!s:.80}). {_LAYOUTS}"
            ) from error


def _tuned(saved: Mapping[str, Tensor], config: Path) -> Translators:
    """Translator l reads the stream that enters block l, and is added to it."""
    weights = torch.stack([saved[f"{layer}.weight"].float() for layer in range(sum(".weight" in key for key in saved))])
    biases = torch.stack([saved.get(f"{layer}.bias", 0 * each[0]).float() for layer, each in enumerate(weights)])
    if not config.is_file():
        raise ValueError(f"there is no {_CONFIG} beside it, which names its model. Copy the lens's whole folder.")
    about = read_json(read_text(config))
    if about.get("lens_type", "linear_tuned_lens") != "linear_tuned_lens":
        raise ValueError(f"its lens_type is {about['lens_type']!r:.80}. Use one that is a linear_tuned_lens.")
    weights = weights + torch.eye(weights.shape[1], device="cpu")
    model = about["base_model_name_or_path"]
    return _published("tuned", model, list(range(len(weights))), weights, biases, layers=len(weights))


def _jacobian(saved: Mapping[str, Any]) -> Translators:
    """Matrix l reads the stream that leaves block l."""
    matrices, about = {int(layer) + 1: each.float() for layer, each in saved["J"].items()}, saved.get("metadata") or {}
    weights = torch.stack([matrices[layer] for layer in sorted(matrices)])
    known = {"layers": about["target_layer"] + 1} if "target_layer" in about else {}
    return _published("jacobian", about.get("model_name") or "", sorted(matrices), weights, 0 * weights[:, 0], **known)


def _published(
    kind: str, model: str, streams: list[int], weights: Tensor, biases: Tensor, **settings: int
) -> Translators:
    if not (weights.isfinite().all() and biases.isfinite().all()):
        raise ValueError("its weights hold NaN or infinity. Download it again.")
    names = [f"r{layer}" for layer in streams]
    about = unmeasured("fit_lens", model, kind=kind, folded=False, **settings)
    distances = (weights - torch.eye(weights.shape[1], device="cpu")).norm(dim=(1, 2)) / weights.shape[1] ** 0.5
    meaning = "How far the map is from the logit lens: the root mean square of its change to a unit vector."
    return Translators(
        names=tuple(names),
        weights=weights,
        biases=biases,
        columns={"name": names, "distance": distances.tolist()},
        words={"title": f"A published {kind} lens", "finding": "", "notes": [], "columns": {"distance": meaning}},
        drawn={"x": "name", "y": ["distance"], "axes": ["stream", "distance from the logit lens"], "caption": meaning},
        **about,
    )
