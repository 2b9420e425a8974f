"""Bring the files of earlier releases into today's form as they are opened. No other module knows their layouts."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from circuits.results.checksums import weights_identity
from interventions.model import Model, has_user_hooks, unused_parameters

# Each kind of result that has no class any more, and the class that opens its files.
_ABSORBED: dict[str, str] = {}


def result(kind: str, fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The class that opens a saved result today, and its fields under today's names."""
    return _ABSORBED.get(kind, kind), fields


def weights_identities(model: Model) -> Iterator[dict[str, str]]:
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
    if differs and any(each.items() <= theirs.items() for each in weights_identities(model)):
        theirs |= {"weights": ours["weights"], "checksum": ours["checksum"]}
    if "metric_source" in ours:  # a file without this is known by the rest
        theirs.setdefault("metric_source", ours["metric_source"])
    if "test_ahead" in ours:  # continual learning always tested ahead
        theirs.setdefault("test_ahead", True)
    return theirs


def checkpoint_state(state: dict[str, Any]) -> dict[str, Any]:
    """The entries of a checkpoint under today's names."""
    state = dict(state)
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
    elif ranks_by_inputs and run.insertions:
        cause = "computed this run wrongly, since it ranked by rounding noise where a prompt only inserts tokens"
    else:
        return
    raise ValueError(f"{path} is from the first release, which {cause}. Delete it to start again.")
