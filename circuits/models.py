"""Load a model, and say which engine and which sites it gets, and why it does not get the others."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pandas as pd

from interventions.core.errors import UnsupportedModel
from interventions.core.rows import Rows
from interventions.core.sites import FAMILIES, select
from interventions.engines.base import Engine
from interventions.engines.choice import checked_fused
from interventions.engines.hooks import HooksEngine
from interventions.model import Classifier, Model, load, name_of, probe_tokens, shape_of
from interventions.tensors.devices import own_turn

__all__ = ["Classifier", "Support", "load", "support"]

_SITES = "heads", "mlps", "neurons", "qkv", "residual"


@dataclass(frozen=True, repr=False)
class Support:
    """What the methods can do with one model. Print it for a summary.

    Attributes:
        model: The model's name.
        engine: `"fused"` or `"hooks"`, whichever `engine="auto"` takes.
        edges: Whether the edge methods work.
        sites: The values of `over=` that work.
        layers: For each of those that only some layers have, these layers.
        why_not: The reason for each thing that does not work, under `"fused"` or its value of `over=`.
    """

    model: str
    engine: str
    edges: bool
    sites: tuple[str, ...]
    layers: dict[str, tuple[int, ...]]
    why_not: dict[str, str]

    def to_frame(self) -> pd.DataFrame:
        """A row for the fused engine and for each kind of site: its `name`, whether it `works`, and a `note`."""
        notes = {name: f"Only in layers {', '.join(map(str, layers))}." for name, layers in self.layers.items()}
        notes |= self.why_not
        rows = [(name, name not in self.why_not, notes.get(name, "")) for name in ("fused", *_SITES, "edges")]
        return pd.DataFrame(rows, columns=["name", "works", "note"])

    def __repr__(self) -> str:
        lines = [f"{self.model} runs on the {self.engine} engine."]
        for name, works, note in self.to_frame().itertuples(index=False):
            lines.append(f"  {name:<9}{'yes' if works else 'no':<4}{note}".rstrip())
        return "\n".join(lines)


@own_turn()
def support(model: Model) -> Support:
    """Which engine and which sites a model gets, with any hooks that it carries now.

    This runs the same probes of a few tokens as the methods do, so it takes seconds.
    """
    shape, why_not = shape_of(model), {}
    engine: Engine
    try:
        engine = checked_fused(model)
    except UnsupportedModel as error:
        engine, why_not["fused"] = HooksEngine(model), f"{str(error)[0].upper()}{str(error)[1:]}."
    rows = Rows.of([tuple(probe_tokens(model)[0].tolist())], engine.device, read=() if shape.causal else [0])

    def try_sites(name: str) -> None:
        engine.record(rows, {site.point for site in select(name, shape)}, None)

    def try_edges() -> None:
        engine.stream  # noqa: B018  (it raises if there are no edges)
        engine.check_edges(rows, differentiated=True)

    probes: dict[str, Callable[[], None]] = {**{name: partial(try_sites, name) for name in _SITES}, "edges": try_edges}
    for name, probe in probes.items():
        try:
            probe()
        except UnsupportedModel as error:
            why_not[name] = str(error)
    sites = tuple(name for name in probes if name not in why_not)
    having = {
        name: sorted({point.layer for point in shape.points(*FAMILIES[name])}) for name in _SITES if name in sites
    }
    layers = {name: tuple(found) for name, found in having.items() if len(found) < shape.n_layers}
    return Support(name_of(model), engine.name, "edges" in sites, sites, layers, why_not)
