"""A score for each site."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from plotly.graph_objects import Figure
from torch import Tensor

from circuits.io.files import PathLike
from circuits.results import choosing, mib
from circuits.results.circuit import Circuit
from circuits.results.estimates import Means
from circuits.results.members import HasMembers
from circuits.results.statistics import without_interval
from circuits.views import plots
from interventions.adapter import Model
from interventions.errors import check_choice, check_count
from interventions.graph import Graph, Intact, edge_name, is_edge
from interventions.sites import SiteLike, read_site
from interventions.spaces import Space

_DRAWN = 100  # edges in the figure of edge scores


@dataclass(frozen=True, eq=False, repr=False)
class Scores(Means, HasMembers):
    """The change in the metric that each site causes, as a mean over pairs.

    `orientation` is 1 if the sites that the behaviour needs have high scores, and -1 if they have low ones.
    `importance` marks scores that only rank sites, and are no change in the metric. `exact` tells patched
    scores from estimated ones where both occur. `over` and `graph` say what was scored, in what shape of model.
    """

    _: KW_ONLY
    orientation: int
    importance: bool = False
    exact: Bool[Tensor, " name"] | None = None
    over: tuple[str, ...] = ()
    graph: dict[str, Any] | None = None

    @staticmethod
    def scope(space: Space) -> dict[str, Any]:
        """The fields that describe a space."""
        return {"over": space.over, "graph": asdict(space.graph)}

    @classmethod
    def from_mib(cls, path: PathLike, *, model: Model = None, helpful: str | None = None) -> "Scores":
        """The edge or node scores of an EAP-IG or MIB graph file, in our sign. `Circuit.from_mib` has the arguments."""
        saved = mib.read_scores(path, model, helpful)
        return cls(saved.names, orientation=-1, **without_interval(saved.scores), **saved.fields)

    def to_mib(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Write edge scores as an EAP-IG or MIB graph file, in which an edge that helps is positive."""
        graph = Circuit.graph_of(self, "to_mib")
        return mib.write(path, graph, graph.find(self.names), self.values * self.orientation, False, overwrite)

    def circuit(self, size: int, *, selection: str = "connected", needed: bool = False) -> Circuit:
        """The best `size` edges or sites, ranked by absolute score, or with `needed=True` by orientation.

        Every edge of the result lies on a path from the input to the logits. `"top"` takes the best `size` and
        drops those that do not, so it gives fewer, as EAP-IG does. `"greedy"` grows the circuit back from the
        logits, and then drops likewise. `"connected"` goes as far down the ranking as it takes to give `size`.
        If the scores are for some positions only, a path may pass through the other tokens, which stay intact.
        """
        check_count("size", size, len(self))
        check_choice("selection", selection, choosing.RULES)
        if self.graph is None or not self.over or not self._one_score_each:
            raise ValueError(
                "A circuit needs one patching score for each site. Score single sites, with a single positions=."
            )
        order = self.order(needed=needed).numpy()
        chosen = order[:size]
        if self.over == ("edges",):
            rule = choosing.RULES[selection]
            chosen = rule(Graph.sized(**self.graph), order, size, Intact.of(self.settings))
        return self._circuit_of(chosen, selection, needed)

    def _circuit_of(self, chosen: Int[np.ndarray, " member"], selection: str, needed: bool) -> Circuit:
        ranking = "importance" if self.importance else "needed first" if needed else "absolute score"
        about = {**self.provenance(), "settings": {**self.settings, "selection": selection, "ranking": ranking}}
        names = tuple(self.names[index] for index in chosen)
        shared: dict[str, Any] = {"orientation": self.orientation, "over": self.over, "graph": self.graph}
        return Circuit(names, scores=self.values[torch.from_numpy(chosen)], **shared, **about)

    def _table(self) -> pd.DataFrame:
        frame = self._with_served(super()._table())
        return frame if self.exact is None else frame.assign(exact=self.exact.numpy())

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __contains__(self, name: SiteLike) -> bool:
        return self._spelled(name) in self.lookup

    def __getitem__(self, name: SiteLike) -> float:
        return float(self.values[self.index(name)])

    def interval(self, name: SiteLike) -> tuple[float, float]:
        """The 95% interval of one score."""
        low, high = self.intervals[:, self.index(name)].tolist()
        return low, high

    def index(self, name: SiteLike) -> int:
        """Where a site is in `names`, `values` and `per_pair`."""
        if name not in self:
            shown = self.names if len(self) <= 8 else [*self.names[:3], "...", self.names[-1]]
            try:
                if self.graph is not None:
                    Graph.sized(**self.graph).check_keys_and_values(name)
            except ValueError as error:
                raise KeyError(str(error)) from None
            raise KeyError(f"No score for {name!r}. There are scores for {', '.join(shown)}.")
        return self.lookup[self._spelled(name)]

    def _spelled(self, name: SiteLike) -> str:
        """A name as it is in `names`. Under `positions="each"`, `@last` also finds a column that has an index."""
        spelled, column = _canonical(name), self.settings.get("last_column")
        if column is not None and spelled.endswith("@last"):
            return spelled.removesuffix("last") + column
        return spelled

    @cached_property
    def lookup(self) -> dict[str, int]:
        """The index of each name, as results spell it."""
        return {name: index for index, name in enumerate(self.names)}

    @property
    def strengths(self) -> Float[Tensor, " name"]:
        """What `top` ranks by unless it is told otherwise: the absolute score, or the importance."""
        return self.values * self.orientation if self.importance else self.values.abs()

    def order(self, signed: bool = False, needed: bool = False) -> Int[Tensor, " name"]:
        """Indices into `names`, best first, ranked as in `top`."""
        if signed and needed:
            raise ValueError("Choose one ranking: signed=True for the largest values, or needed=True.")
        key = self.strengths
        if needed:
            key = self.values * self.orientation
        elif signed and not self.importance:
            key = self.values
        return key.argsort(descending=True, stable=True)

    def top(self, k: int = 10, *, signed: bool = False, needed: bool = False) -> list[str]:
        """The `k` names of largest absolute score.

        `signed=True` gives the largest values. `needed=True` gives the sites that the behaviour needs most,
        which is the largest or the smallest values according to `orientation`. Importances are always ranked so.
        """
        check_count("k", k)
        return [self.names[index] for index in self.order(signed, needed)[:k].tolist()]

    def summary(self, rows: int = 10) -> pd.DataFrame:
        frame = self._table().iloc[self.order()[:rows].tolist()]
        return frame.drop(columns="count") if self.count.min() == self.count.max() else frame

    def notes(self) -> list[str]:
        others = [*super().notes(), *self._served_notes()]
        if self.settings.get("last_column") not in (None, "last"):
            others.append(f"Position {self.settings['last_column']} can also be looked up as @last.")
        if self.importance:
            return [f"These are importances, of {len(self):,} sites: higher is more needed.", *others]
        side = "above" if self.orientation > 0 else "below"
        meaning = f"Sites that the behaviour needs score {side} 0."
        if self.settings.get("effect") == "direct":
            meaning = "These are direct effects: a site matters as far as its score falls short of the total effect."
        if self.method == "completeness":
            meaning = "The circuit is complete as far as every score is near 0."
        return [f"Ranked by absolute score, of {len(self):,}. {meaning}", *others]

    def plot(self) -> Figure:
        """A heat map: layer by head, or site by position. Edges get a graph of the best, and the rest bars."""
        return self._overview(self.title) or self._bars()

    def figures(self) -> list[Figure]:
        grid = self._overview("")
        return [self._bars("Largest scores, with 95% intervals"), *([grid] if grid else [])]

    def _overview(self, title: str) -> Figure | None:
        if self.over == ("edges",) and self.members[0].position is None:
            return self.circuit(min(_DRAWN, len(self))).plot()
        return plots.heat_map(self.to_frame(), title or "All scores", *self._axis)

    def _bars(self, title: str | None = None) -> Figure:
        return plots.bars(self.summary(20), title or self.title, *self._axis)

    @property
    def _axis(self) -> tuple[str, int]:
        return ("importance", 1) if self.importance else (self.metric, self.orientation)


def _canonical(name: SiteLike) -> str:
    """A name as results spell it: `L9H7@last` is `a9.h7@last`."""
    if not isinstance(name, str):
        return str(read_site(name))
    sites, at, position = name.partition("@")
    parts = [edge_name(part) if is_edge(part) else str(read_site(part) or part) for part in sites.split("+")]
    return "+".join(parts) + at + position
