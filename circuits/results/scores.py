"""A score for each site."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from plotly.graph_objects import Figure
from torch import Tensor

from circuits.files import PathLike
from circuits.results import choosing, effects, mib, plots, traces, words
from circuits.results.circuit import Circuit, paths_of
from circuits.results.estimates import Means
from circuits.results.members import HasMembers
from circuits.results.statistics import without_interval
from interventions.core.errors import check_choice, check_count
from interventions.core.graph import Graph, edge_name, is_edge
from interventions.core.sites import SiteLike, read_site
from interventions.core.spans import spans_in
from interventions.model import Model
from interventions.spaces import Space
from interventions.spaces.features.selecting import bound

_DRAWN = 100  # edges in the figure of edge scores
_TERMS = {
    "input": "input is the embedding.",
    "bias": "bias has the biases of the unembedding, the final norm and the output projections.",
    "rest": "rest is all else that writes to the stream.",
    "entropy": "entropy is the part that is not linear in the logits, for answers that are sets or several tokens.",
}


@dataclass(frozen=True, eq=False, repr=False)
class Scores(Means, HasMembers):
    """The change in the metric that each site causes, as a mean over pairs.

    `orientation` is 1 if the sites that the behaviour needs have high scores, and -1 if they have low ones.
    `importance` marks scores that only rank sites, and are no change in the metric. `exact` tells patched
    scores from estimated ones where both occur. `over` and `graph` say what was scored, in what shape of model.

    The scores of `logit_attribution` end in `terms` that complete their sum, such as `bias`. Those are never ranked.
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
        return {"over": space.over, "graph": space.graph.saved}

    @property
    def terms(self) -> tuple[str, ...]:
        """The last of `names`, if they are not among the sites that were asked for."""
        return tuple(self.settings.get("terms", ())) if self.method == "logit_attribution" else ()

    def without_terms(self) -> "Scores":
        """The scores of the sites alone."""
        if not self.terms:
            return self
        kept = slice(-len(self.terms))
        sums = {name: getattr(self, name)[kept] for name in ("count", "total", "squares")}
        per_pair = None if self.per_pair is None else self.per_pair[:, kept]
        return replace(self, names=self.names[kept], per_pair=per_pair, settings={**self.settings, "terms": []}, **sums)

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
        logits, and then drops likewise. `"connected"` gives `size`: it connects the strongest edges by their best
        paths, and goes as far down the ranking as it takes. The circuit names any of the best `size` that it lacks.
        If the scores are for some positions only, a path may pass through the other tokens, which stay intact.
        """
        check_count("size", size, len(self))
        if self.terms:
            sites = self.without_terms()
            return sites.circuit(min(size, len(sites)), selection=selection, needed=needed)
        check_choice("selection", selection, choosing.RULES)
        by_span = spans_in(self.over) and self.settings.get("positions") == "all"
        if self.graph is None or not self.over or not (by_span or self._one_score_each):
            raise ValueError(
                "A circuit needs one patching score for each site. Score single sites, with a single positions=."
            )
        order = self.order(needed=needed).numpy()
        chosen = order[:size]
        if by_span or self.over == ("edges",):
            chosen = choosing.RULES[selection](paths_of(self), order, size)
        return self._circuit_of(chosen, selection, needed, size)

    def _circuit_of(
        self, chosen: Int[np.ndarray, " member"], selection: str, needed: bool, size: int | None = None
    ) -> Circuit:
        """`size` is the number of members that was asked for, if that is not how many were chosen."""
        ranking = "importance" if self.importance else "needed first" if needed else "absolute score"
        best = self.order(needed=needed).numpy()[: size or len(chosen)]
        left_out = [self.names[index] for index in best[~np.isin(best, chosen)]]
        choice = {"cut": len(best), "selection": selection, "ranking": ranking, "left_out": left_out}
        about = {**self.provenance(), "settings": {**self.settings, **choice}}
        names = tuple(self.names[index] for index in chosen)
        if self.labels:
            about["settings"]["labels"] = {name: self.labels[name] for name in names if name in self.labels}
        shared: dict[str, Any] = {"orientation": self.orientation, "over": self.over, "graph": self.graph}
        return Circuit(names, scores=self.values[torch.from_numpy(chosen)], **shared, **about)

    def _table(self) -> pd.DataFrame:
        frame, tokens = self._annotated(super()._table()), self.settings.get("position_labels", {})
        if tokens and all(text[0] == text[-1] != "{" for text in tokens.values()):  # the prompts agree on every token
            frame.insert(1, "token", [tokens.get(name.partition("@")[2], "") for name in self.names])
        return frame if self.exact is None else frame.assign(exact=self.exact.numpy())

    def _with_members(self, frame: pd.DataFrame) -> pd.DataFrame:
        frame = super()._with_members(frame)
        if self.terms:
            frame.loc[len(self) - len(self.terms) :, ["kind", "layer"]] = "term", pd.NA
        return frame

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[str]:
        return bound(self.names, self.over)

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
        if spelled == "r0" and "input" in self.terms:
            return "input"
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
        return key[: len(self) - len(self.terms)].argsort(descending=True, stable=True)

    def top(self, k: int = 10, *, signed: bool = False, needed: bool = False) -> list[str]:
        """The `k` names of largest absolute score.

        `signed=True` gives the largest values. `needed=True` gives the sites that the behaviour needs most,
        which is the largest or the smallest values according to `orientation`. Importances are always ranked so.
        """
        check_count("k", k)
        return list(bound((self.names[index] for index in self.order(signed, needed)[:k].tolist()), self.over))

    def summary(self, rows: int = 10) -> pd.DataFrame:
        return self._shown(self._best(rows))

    def _best(self, rows: int) -> pd.DataFrame:
        terms = range(len(self) - len(self.terms), len(self))
        frame = self._table().iloc[[*self.order()[:rows].tolist(), *terms]]
        return frame.drop(columns="count") if self.count.min() == self.count.max() else frame

    def finding(self) -> str:
        if "finding" in self.words:
            return self.words["finding"]
        best = int(self.order()[0])
        name, score, (low, high) = self.names[best], float(self.values[best]), self.intervals[:, best].tolist()
        if self.importance:
            return f"{name} is the most important of the {len(self):,} that were ranked."
        value = words.with_interval(score, low, high)
        if self.method == "completeness":
            return f"The circuit and the model differ most without {name}, by {value} in {self.metric}."
        if self.settings.get("effect") == "direct":
            return f"With {name} held at its clean value, corrupting the prompt still changes {self.metric} by {value}."
        if self.method == "logit_attribution":
            found = f"{name} writes most: it adds {value} to {self._split}."
        elif self.method not in ("patch", "knockout", "path_patch", "minimality", "attribute", "feature_edges"):
            return f"{name} has the largest score: {value}."  # what it means is the method's own to say
        else:
            exact = not effects.is_estimate(self.provenance()) and (self.exact is None or self.exact[best])
            verb = {"minimality": "removing", "knockout": "blocking"}.get(self.method, "patching")
            if token := self.settings.get("position_labels", {}).get(name.partition("@")[2]):
                name += f" ({token})" * ("token" in self.summary(1))
            changes = "changes" if exact else "is estimated to change"
            found = f"{name} has the largest effect: {verb} it {changes} {self.metric} by {value}."
        about = self.provenance()
        sentences = found, effects.in_odds(score, about), effects.verdict(score, low, high, self.orientation, about)
        return " ".join(filter(None, sentences))

    def columns_explained(self) -> dict[str, str]:
        names = words.meaning_of_names(self.summary()["name"]) or "The members that were removed from both."
        score = "Higher is more needed." if self.importance else f"The {self._axis[0]}, as a mean over the pairs."
        return {"name": names, "score": score} | self.words.get("columns", {})

    def notes(self) -> list[str]:
        if "notes" in self.words:
            return [*self.words["notes"], *self._served_notes()]
        others = [*super().notes(), *self._served_notes()]
        if (window := self.settings.get("window", 1)) > 1:
            others.insert(0, f"Each score is for a window of {window} layers around the one that it names.")
        if held := self.settings.get("hold"):
            others.insert(0, f"At the patched positions, these kept their unpatched values: {held}.")
        if self.method == "knockout":
            others.insert(0, words.blocked(self.provenance()))
        if self.settings.get("last_column") not in (None, "last"):
            others.append(f"Position {self.settings['last_column']} can also be looked up as @last.")
        if self.importance:
            return [f"These are importances, of {len(self):,} sites: higher is more needed.", *others]
        if self.method == "logit_attribution":
            return [*self._attribution_notes(), *others]
        side = "above" if self.orientation > 0 else "below"
        meaning = f"Sites that the behaviour needs score {side} 0."
        if self.settings.get("effect") == "direct":
            meaning = "These are direct effects: a site matters as far as its score falls short of the total effect."
        if self.method == "completeness":
            meaning = "The circuit is complete as far as every score is near 0."
        return [f"Ranked by absolute score, of {len(self):,}. {meaning}", *others]

    @property
    def _split(self) -> str:
        """What `logit_attribution` has split."""
        if self.metric == "logit_diff":
            return "the logit difference"
        token = self.settings.get("top_token")
        return "the logit of " + ("the answer" if token is None else f"the top token {token}".strip())

    def _attribution_notes(self) -> list[str]:
        sites = len(self) - len(self.terms)
        notes = [f"Ranked by absolute score, of {sites:,}. A site that writes towards the answer scores above 0."]
        if self.terms:
            cap = self.settings["soft_cap"]
            summed = f"before the model's soft cap of {cap:g} on its logits" if cap else "after the clean prompts"
            notes.append(f"All scores add up to {float(self.values.sum()):.4g}, {self._split} {summed}.")
            notes += ["A logit is measured from the mean logit of all tokens."] * (self.metric == "logit")
            notes.append(" ".join(_TERMS[term] for term in self.terms))
        if self.terms and self.settings.get("hooks"):
            notes.append("What your hooks add to the stream or take from it counts in rest, and not against any site.")
        return notes

    def plot(self) -> Figure:
        """A heat map: layer by head, site by position, or for a causal trace, token by layer.

        Edges get a graph of the best, whole layers of attention a line, and the rest bars.
        """
        return self._overview(self.title) or self._bars()

    def figures(self) -> list[Figure]:
        grid = self._overview("")
        return [self._bars("Largest scores" + ", with 95% intervals" * (not self.words)), *([grid] if grid else [])]

    def _overview(self, title: str) -> Figure | None:
        if spans_in(self.over) or (self.over == ("edges",) and self.members[0].position is None):
            return self.circuit(min(_DRAWN, len(self))).plot()
        sites = self.to_frame().iloc[: len(self) - len(self.terms)]
        if traces.is_trace(sites, self.settings):
            return traces.figure(sites, title or "All scores", *self._axis, self.settings, self.rounding, self.signs)
        return plots.heat_map(
            sites, title or "All scores", *self._axis, self.settings.get("position_labels"), self.rounding, self.signs
        )

    def _bars(self, title: str | None = None) -> Figure:
        best = self._best(20)
        if tokens := self.settings.get("position_labels"):
            best["name"] = [f"{name} {tokens.get(name.partition('@')[2], '')}".strip() for name in best["name"]]
        return plots.bars(best, title or self.title, *self._axis, self.rounding, self.signs)

    @property
    def signs(self) -> effects.Signs:
        """What the colours of its figures mean."""
        if self.words:
            return effects.Signs("above 0", "below 0", "Blue is above 0, and red below.")
        return effects.signs(self.provenance(), self.orientation, self.importance)

    @property
    def _axis(self) -> tuple[str, int]:
        if self.importance:
            return self.metric if self.words else "importance", 1
        return effects.score_name(self.provenance()), self.orientation


def _canonical(name: SiteLike) -> str:
    """A name as results spell it: `L9H7@last` is `a9.h7@last`."""
    if not isinstance(name, str):
        return str(read_site(name))
    sites, at, position = name.partition("@")
    parts = [edge_name(part) if is_edge(part) else str(read_site(part) or part) for part in sites.split("+")]
    return "+".join(parts) + at + position
