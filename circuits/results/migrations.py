"""Bring the files of earlier releases into today's form as they are opened. No other module knows their layouts."""

import json
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from circuits import files
from circuits.results.checksums import weights_identity
from circuits.tasks.texts import digest
from interventions.core.graph import is_edge
from interventions.core.sites import FAMILIES, read_site
from interventions.model import Model, has_user_hooks, unused_parameters, without_path

# Each kind of result that has no class any more, and the class that opens its files.
_ABSORBED = {
    "FeatureDescription": "Description",
    "Interaction": "Estimate",
    "Interchange": "Estimate",
    "Resilience": "Degradation",
    "SpanCircuit": "Circuit",
}
# What a score means in the estimates that had a class of their own to say so.
_MEANINGS = {
    "Interaction": "A score is the drop from ablating a set, less the sum of its members' own drops.",
    "Interchange": "A score is the share of pairs that give the target once that part has its corrupt value.",
}


def result(kind: str, fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The class that opens a saved result today, and its fields under today's names."""
    fields = _without_paths(fields)
    settings = fields["settings"]
    if fields["method"] == "diffmask" and "k" in settings:
        settings["size"] = settings.pop("k")
    if kind == "Continual":  # nothing was timed, and no run is known to have only guessed
        settings = {"costs": [], "majority": [0] * len(fields["tasks"]), **settings}
    fields = fields | {"settings": settings}
    if kind == "Selection" and "over" not in fields:
        fields["over"] = _family_of(fields["names"])
    if kind == "AttentionTargets":
        fields.setdefault("targets", ["overlap", "previous", "next", "self", "separators"])
    if kind in _MEANINGS:
        fields["words"] = {"notes": [_MEANINGS[kind]]}
    return _ABSORBED.get(kind, kind), fields


def _without_paths(fields: dict[str, Any]) -> dict[str, Any]:
    """A model was called by its folder's whole path, also in the record of how a result's circuits were found."""
    kept = {}
    for name, value in fields.items():
        if isinstance(value, dict):
            value = _without_paths(value)
        elif name == "parts" and "formula" in fields:
            value = list(map(_without_paths, value))
        elif name in ("model", "found_in") and isinstance(value, str):  # a study may list several
            value = ", ".join(without_path(each, elsewhere=True) for each in value.split(", "))
        kept[name] = value
    return kept


def _family_of(names: Sequence[str]) -> tuple[str, ...]:
    """The `over=` that `greedy` did not record, taken to be the narrowest family that has all that it chose."""
    if all(is_edge(name) and "@" not in name for name in names):
        return ("edges",)
    kinds = {site and site.point.kind for site in map(read_site, names)}
    families = [family for family, members in FAMILIES.items() if kinds <= set(members)]
    return tuple(sorted(families, key=lambda family: len(FAMILIES[family]))[:1])


def _weights_identities(model: Model) -> Iterator[dict[str, str]]:
    """Each way in which a file may know this model, today's first. Some count an encoder's unused head."""
    yield weights_identity(model)
    if unused_parameters(model):
        yield weights_identity(model, unused_too=True)


def checkpoint_identity(theirs: dict[str, Any], ours: Mapping[str, Any], model: Model | str) -> dict[str, Any]:
    """The identity in a checkpoint, as today's code would have written it for that run."""
    theirs = dict(theirs)
    if PureWindowsPath(theirs.get("model", "")).name == PureWindowsPath(ours.get("model", "?")).name:
        theirs["model"] = ours["model"]  # it may have the folder's whole path
    differs = not isinstance(model, str) and theirs.get("checksum") != ours["checksum"]
    if differs and any(each.items() <= theirs.items() for each in _weights_identities(model)):
        theirs |= {"weights": ours["weights"], "checksum": ours["checksum"]}
    # A file without these is known by the rest.
    for name in {"checksum", "metric_source", "means_hash", "hooks_hash"} & ours.keys():
        theirs.setdefault(name, ours[name])
    if theirs.get("method") == "diffmask" and "k" in theirs:
        theirs["size"] = theirs.pop("k")
    if "test_ahead" in ours:  # continual learning always tested ahead
        theirs.setdefault("test_ahead", True)
    return theirs


def checkpoint_state(state: dict[str, Any], identity: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of a checkpoint under today's names."""
    state = dict(state)
    if identity.get("method") == "attention_targets" and "sums" in state and state["sums"].shape[1] == 5:
        return {}  # it lacks induction, which takes the same pass over the texts as all targets do
    if isinstance(state.get("counts"), list):  # attention sinks, in rows of layer, head, token and count
        state["counts"] = {" ".join(map(str, key)): times for *key, times in state["counts"]}
    if "curve" in state:
        _rename_gates(state)
    return state


def _rename_gates(state: dict[str, Any]) -> None:
    """Gates were trained in a loop of their own, whose optimiser had the gates first and then any multipliers."""
    curve = dict(zip(state.pop("columns"), state.pop("curve").T.tolist(), strict=True))
    state["fit losses"], state["fit sizes"] = curve["loss"], curve["size"]
    state["fit validation"] = [loss for loss in curve.get("validation", ()) if not math.isnan(loss)]
    names = [key.removeprefix("now ") for key in state if key.startswith("now ")]
    names.sort(key=lambda name: name.startswith("multiplier"))
    for key in list(state):
        match key.split():
            case ["now", name]:
                state[f"fit weight {name}"] = state.pop(key)
            case ["best", name]:
                state[f"fit best {name}"] = state.pop(key)
            case ["optimiser", index, part]:
                state[f"fit {part} {names[int(index)]}"] = state.pop(key)


def check_without_fingerprint(path: Path, identity: Mapping[str, Any], state: Mapping[str, Any], run: Any) -> None:
    """Refuse a checkpoint of the first release if its sums are wrong, or may be. `run` is the `Run` that opens it."""
    given = identity.get
    restricted = given("positions", "all") not in ("all", "each")
    ranks = given("top") or given("prefilter") or "ranking" in state
    ranks_by_inputs = ranks and (given("source"), given("metric"), given("direction")) == ("corrupt", "kl", "noise")
    if "metric_source" in identity or has_user_hooks(run.model):
        cause = "cannot show whether your hooks or your metric have changed since"
    elif restricted and (given("path") == "inputs" or given("prefilter") or ranks_by_inputs):
        cause = "computed this run wrongly, since it moved only the embeddings at the chosen positions"
    elif given("metric") in ("kl", "diffmask loss") and run.forces:
        cause = "measured the divergence only at the first token of each answer"
    elif ranks_by_inputs and run.insertions:
        cause = "computed this run wrongly, since it ranked by rounding noise where a prompt only inserts tokens"
    else:
        return
    raise ValueError(f"{path} is from the first release, which {cause}. Delete it to start again.")


def run_hash(theirs: str, key: Any, name: str) -> str:
    """The hash in a study's stage or a family of subnetworks, as today's code would have written it for that run.

    `key` is the `RunKey` of the run that opens it, and `name` is what the file may have called the model.
    """
    if theirs == key.hash:
        return theirs
    for weights in _weights_identities(key.model):
        earlier = [digest(weights, key.settings)]
        if isinstance(key.settings, dict):  # a family, which may have known the model by its whole path
            for model in name, key.model.cfg.model_name:
                earlier.append(digest(dict(sorted({**key.settings, "model": model, **weights}.items()))))
        if isinstance(key.settings, tuple):  # the checkpoint of the core study's families
            earlier.append(digest(weights, *key.settings))
        if theirs in earlier:
            return key.hash
    if isinstance(key.settings, tuple) and theirs == digest(None, (name, *key.settings)):
        warnings.warn(
            f"An earlier release trained {name} for this study, and did not record which weights it began with. If "
            "they have changed since, run the study in a new folder.",
            stacklevel=1,
        )
        return key.hash
    return theirs


def stage_checkpoint(stem: Path, key: Any, name: str) -> str:
    """The hash in the names of a stage's checkpoints: an earlier release's, if that began the stage."""
    for path in sorted(stem.parent.glob(f"{stem.name}.*.safetensors")):
        theirs = path.name.removeprefix(f"{stem.name}.").partition(".")[0]
        if run_hash(theirs, key, name) == key.hash:
            return theirs
    return key.hash


def rename_stages(path_of: Callable[[str], Path], names: Mapping[str, str]) -> None:
    """Stages were called after a model's whole path, and held it too. `names` has today's name for each path."""
    for source in names.keys() - names.values():
        for stage in "ranking of", "classes by", "curves of", "sinks of", "learning of":
            old, new = path_of(f"{stage} {source}"), path_of(f"{stage} {names[source]}")
            for checkpoint in old.parent.glob(f"{old.stem}.{'[0-9a-f]' * 16}*.safetensors"):
                checkpoint.replace(new.with_name(new.stem + checkpoint.name.removeprefix(old.stem)))
            if old.exists() and not new.exists():
                files.write(new, old.read_text("utf-8").replace(json.dumps(source), json.dumps(names[source])))
                old.unlink()
