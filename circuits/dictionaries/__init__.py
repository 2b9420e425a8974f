"""Sparse autoencoders and transcoders, from files, the hub, or other libraries' objects."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import huggingface_hub

from circuits.dictionaries import formats
from circuits.dictionaries.quality import Reconstruction, measured
from circuits.files import PathLike, errors_in
from circuits.results import storage
from circuits.tasks import Task
from circuits.tasks.tables import Labels, read_labels
from interventions.core.sites import read_feature, read_place
from interventions.model import Model
from interventions.model.loading.pretrained import HUB_ERRORS
from interventions.spaces.features import dictionary
from interventions.tensors.devices import own_turn

_LISTED = 6  # folders in a message


class Dictionary(dictionary.Dictionary):
    """A sparse autoencoder or a transcoder at one site of a model. `Dictionary.load` opens one.

    Give it as `over=` for all its features and its error. `dictionary[123]` is the name of one feature,
    `dictionary[[1, 5]]` a list of names, and `dictionary.error` the name of what the features leave out.

    For weights of your own, a feature is `encoder . x + bias` wherever that is above `threshold`, and else zero. The
    reconstruction is `features . decoder + offset`. The weights are copied, in at least float32.

    Args:
        site: `"r6"` for the stream, `"m3"` for an MLP's output, `"a3"` for attention's, or `"z3"` for all heads'
            outputs.
        skip: A matrix whose product with the input is added to the reconstruction.
        k: Keep only the `k` largest features of a token, or with `grouped`, the largest in each of `k` equal stretches.
        normalise: How SAELens scales each token before encoding: `"constant_norm_rescale"` or `"layer_norm"`.
        centred: Take each token's mean over the width away first, as TransformerLens's `center_writing_weights` does.
            By default, each model is tried both ways, and the one that fits is kept.
        reads: Makes it a transcoder of the MLP at `site`. It reads the `"mlp_input"` after the norm, that norm's
            `"normalised"` value before its gain and bias, or the `"stream"` before the norm.
        neuronpedia: Its id there, such as `"gpt2-small/6-res-jb"`.
        allow_poor_fit: Use it even where it explains less of the site than the site's mean does.
    """

    @classmethod
    def load(
        cls,
        source: PathLike | Any,
        site: str | None = None,
        *,
        centred: bool | None = None,
        reads: str | None = None,
        neuronpedia: str | None = None,
        labels: Labels | None = None,
        revision: str | None = None,
        allow_poor_fit: bool = False,
    ) -> Self:
        """Open a dictionary of ours, SAELens, sparsify or Gemma Scope. Given options replace what its files say.

        Args:
            source: Its folder, its place on the hub such as `"EleutherAI/sae-pythia-70m-32k/layers.3"`, or a SAELens
                `SAE` or sparsify `SparseCoder`.
            site: Ours, such as `"r4"`, or a TransformerLens hook or Hugging Face module. Needed where the files name
                none. A hook or a module is refused in a model where it is none of our sites.
            labels: What `labelled` takes.
            revision: The branch or commit on the hub.
        """
        is_path = isinstance(source, str | os.PathLike)
        folder = _folder(source, revision) if is_path else None
        with errors_in(source if is_path else f"The {type(source).__name__}"):
            found = formats.read_object(source) if folder is None else formats.read_folder(folder, _site(site))
            saved, own_labels = found.pop("trained_on", None), found.pop("labels", {})
            given = {"site": site, "reads": reads, "neuronpedia": neuronpedia}
            found |= {name: value for name, value in given.items() if value is not None}
            name, found["site"] = found["site"], _site(found["site"] or "")
            after_norm = found.pop("after_norm", False) and reads is None
            trained_on = formats.trained_on(name, found.pop("processing", {}), after_norm)
            if saved is not None and site is None:
                trained_on = saved._replace(after_norm=saved.after_norm and reads is None)
            processing, allow_poor_fit = (
                dict(trained_on.processing),
                found.pop("allow_poor_fit", False) or allow_poor_fit,
            )
            if centred is not None:
                processing.pop("center_writing_weights", None)
            elif "centred" in found:
                centred = found["centred"]
            elif not found.get("reads"):  # a transcoder gets its centring once it is in a model
                centred = processing.get("center_writing_weights")
            if found.get("reads") == "unknown":
                raise ValueError(
                    "it is a transcoder, but its input is none that we know of the MLP that it predicts. If it does "
                    "read that MLP's input, say which, with reads=."
                )
            found["centred"] = centred
            loaded = cls(**found, allow_poor_fit=allow_poor_fit)
            loaded.trained_on, loaded.labels = trained_on._replace(processing=processing), own_labels
        return loaded if labels is None else loaded.labelled(labels)

    @classmethod
    def load_all(cls, folder: PathLike, **options: Any) -> list[Self]:
        """The dictionaries in all the folders under this one, in forward order. The options are those of `load`."""
        folders = _folders_under(Path(folder).expanduser()) or [_folder(folder, None)]
        return sorted((cls.load(each, **options) for each in folders), key=lambda each: each.point)

    def labelled(self, labels: Labels, columns: Mapping[str, str] | None = None) -> Self:
        """The same dictionary with your labels, which then show in tables and figures.

        `labels` maps features' numbers or names to words. It may also be a table, or its file, with a column `feature`,
        `index` or `name` and a column `label`, `description` or `explanation`. Rows for other sites are left out.
        `columns={"label": "my notes"}` takes other columns.
        """
        given = read_labels(labels, self.site, columns)
        features = {name: read_feature(name) for name in given}
        own = {name: feature for name, feature in features.items() if feature and feature.point == self.point}
        if beyond := [name for name, feature in own.items() if feature.unit >= len(self)]:
            raise ValueError(
                f"There is a label for {beyond[0]}, but the dictionary has only {len(self):,} features. "
                "Use its own labels."
            )
        return self.with_labels({str(feature): given[name] for name, feature in own.items()})

    def save(self, folder: PathLike, *, overwrite: bool = False) -> Path:
        """Write it into a folder that `Dictionary.load` opens, with its labels. It keeps its hash."""
        settings = "site", "k", "grouped", "normalise", "centred", "reads", "neuronpedia", "allow_poor_fit"
        values = {name: getattr(self, name) for name in settings} | self.weights._asdict()
        values |= {"trained_on": self.trained_on._asdict(), "labels": dict(self.labels)}
        folder = Path(folder).expanduser()
        if others := [name for name in formats.WEIGHT_FILES if name != formats.OURS and (folder / name).exists()]:
            raise FileExistsError(
                f"{folder} holds another library's dictionary, in {others[0]}. Choose another folder."
            )
        storage.save(folder / formats.OURS, "Dictionary", values, overwrite)
        return folder

    @own_turn()
    def reconstruction(
        self, model: Model, texts: Task | Iterable[str], *, max_length: int | None = None, progress: bool = True
    ) -> Reconstruction:
        """How good it is on some texts, or on a task's clean prompts: the variance and the loss that it recovers.

        Longer texts are read in passages of `max_length` tokens, by default 128. Each one's first token is left out
        and left alone, since its huge activations would be most of the variance.
        """
        return measured(model, self, texts, max_length, progress)


def _site(name: object) -> str | None:
    if name is None:
        return None
    if isinstance(name, str) and (site := name if read_place(name) else formats.site_named(name)):
        return site
    raise ValueError(
        f"{f'{name!r:.80} is no site that a dictionary can stand at' if name else 'it does not name its site'}. Give "
        "site= the hook or the module that it was trained on, such as 'layers.6.mlp'. Our own names are 'r6' for the "
        "stream that enters layer 6, 'm6' or 'a6' for what its MLP or attention adds to that, and 'z6' for its heads."
    )


def _folders_under(folder: Path) -> list[Path]:
    return sorted({path.parent for name in formats.WEIGHT_FILES for path in folder.rglob(name)})


def _folder(source: PathLike, revision: str | None) -> Path:
    """The local folder that holds a dictionary's files. From the hub, only that dictionary is downloaded."""
    path = Path(source).expanduser()
    if not path.exists():
        path = downloaded(source, revision, formats.FILES)
    if path.is_file() and path.name in formats.FILES:
        path = path.parent
    if any((path / name).is_file() for name in formats.WEIGHT_FILES):
        return path
    if inner := [each.relative_to(path).as_posix() for each in _folders_under(path)]:
        more = ", ..." * (len(inner) > _LISTED)
        raise ValueError(
            f"{source} holds its dictionaries in the folders {', '.join(inner[:_LISTED])}{more}. Give one of those, or "
            "use Dictionary.load_all."
        )
    raise FileNotFoundError(
        f"{source} has none of {', '.join(formats.WEIGHT_FILES)}. Give the folder of one dictionary. For another "
        "layout, load it with SAELens, and give that object."
    )


def downloaded(source: PathLike, revision: str | None, names: Sequence[str]) -> Path:
    """A folder on the hub, with those of its files that match `names`."""
    match = re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)((?:/\w[\w.-]*)*)/?", source) if isinstance(source, str) else None
    if match is None:
        raise FileNotFoundError(
            f"There is no folder {source}. Give one, or an id on the hub: 'owner/repository/folder'."
        )
    inner = Path(match[2].lstrip("/"))
    inner = inner.parent if inner.name in names else inner
    wanted = [(inner / name).as_posix() for name in names]
    try:
        return Path(huggingface_hub.snapshot_download(match[1], revision=revision, allow_patterns=wanted)) / inner
    except (*HUB_ERRORS, ValueError) as error:
        raise FileNotFoundError(
            f"There is no folder {source}, and the hub did not give {match[1]} ({type(error).__name__}). Check the "
            "path or the id, and for a private or gated repository, log in with `hf auth login`."
        ) from error
