"""What one head, MLP, neuron or feature does on a task."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from circuits.results.base import Result
from circuits.results.pages import Section
from circuits.views import description, features
from interventions.core.errors import check_choice

PARTS = "effect", "attention", "writes", "promotes", "suppresses", "inputs", "outputs"
_VALUES, _RANKS = ["score", "low", "high"], ["rank", "top", "bottom"]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Description(Result):
    """One page on a site. It prints as text, shows in a notebook, and `circuits.report` writes it as HTML.

    Attributes:
        parts: The table that each row belongs to. `table` lists them.
        values: Each row's mean over pairs, and the low and high ends of its 95% interval.
        ranks: In the part `writes`, the median rank in the vocabulary, and the shares of pairs at its top and bottom.
        per_pair: Each pair's total effect and, if that was measured, its direct effect.
        examples: The pairs where the site matters most and least, with their texts.
        missing: The reason for each part that this model cannot give.
    """

    _PARTS: ClassVar[tuple[str, ...]] = (*PARTS, "pairs")

    site: str
    parts: Annotated[tuple[str, ...], "row"]
    names: Annotated[tuple[str, ...], "row"]
    values: Float[Tensor, "row 3"]
    ranks: Float[Tensor, "row 3"]
    per_pair: Float[Tensor, "pair effect"]
    examples: tuple[dict[str, Any], ...]
    missing: dict[str, str]
    orientation: int

    @property
    def title(self) -> str:
        return f"{self.site} of {self.subject} on {self.task} ({self.pairs:,} pairs)"

    def to_frame(self) -> pd.DataFrame:
        """Every part's rows, with the columns `part`, `name`, `score`, `low`, `high`, `rank`, `top` and `bottom`."""
        frame = pd.DataFrame({"part": self.parts, "name": self.names})
        frame[_VALUES], frame[_RANKS] = self.values.numpy(), self.ranks.numpy()
        return frame

    def table(self, part: str) -> pd.DataFrame:
        """One part of the page. It is empty if the site or the model does not have it.

        Args:
            part: `"effect"` has the total, direct and indirect effect. `"attention"` and `"writes"` have a row for each
                slot, and `"promotes"` and `"suppresses"` one for each token. `"inputs"` and `"outputs"` have the
                edges, strongest first. `"pairs"` has the pairs where the site matters most and least.
        """
        check_choice("part", part, self._PARTS)
        if part == "pairs":
            frame = pd.DataFrame(list(self.examples))
            for column, (name, values) in enumerate(zip(("total", "direct"), self.per_pair.T, strict=False), 1):
                frame.insert(column, name, values.numpy()[frame["pair"]])
            return frame
        frame = self.to_frame()
        frame = frame.loc[frame["part"] == part, ["name", *_VALUES, *(_RANKS if part == "writes" else [])]]
        if part in ("inputs", "outputs"):
            frame = frame.sort_values("score", key=abs, ascending=False, kind="stable")
        return frame.reset_index(drop=True)

    def summary(self, rows: int = 10) -> pd.DataFrame:
        return self.table("effect")

    def notes(self) -> list[str]:
        return self._page().findings()

    def plot(self) -> Figure:
        """A panel of bars for each part, with 95% intervals."""
        return self._page().figure(self.title)

    def figures(self) -> list[Figure]:
        return [self._page().figure("")]

    def sections(self) -> list[Section]:
        """The findings with the figure, and then each table with its notes."""
        return [replace(section, columns=None) for section in self._page().sections(figures=self.figures())]

    def text(self, rows: int = 10) -> str:
        return description.as_text(self._page().sections(rows))

    def _repr_html_(self) -> str:
        return "".join(section.cell() for section in self._page().sections())

    def panel(self) -> dict[str, Any]:
        """The findings and the main tables, as the explorer shows them beside a node."""
        return self._page().panel()

    def _page(self) -> description.Page:
        tables = {part: self.table(part) for part in self._PARTS}
        return description.Page(self.title, self.site, tables, self.missing, self.orientation, self.provenance())


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FeatureDescription(Description):
    """The page of a feature. It has the tables `"contexts"` and `"activation"` too, and no attention or edges.

    Attributes:
        contexts: The strongest ones. Each has its `tokens`, their `activations`, and the index of the strongest as
            `peak`.
        density: The share of the texts' tokens on which the feature is active.
        label: The user's, if there is one.
        link: To its page on Neuronpedia, if the dictionary has an id there.
    """

    _PARTS: ClassVar[tuple[str, ...]] = (*PARTS, "pairs", "activation", "contexts")

    contexts: tuple[dict[str, Any], ...]
    density: float
    label: str
    link: str

    def table(self, part: str) -> pd.DataFrame:
        if part != "contexts":
            return super().table(part)
        rows = [
            (max(each["activations"]), each["tokens"][each["peak"]], features.marked(each)) for each in self.contexts
        ]
        return pd.DataFrame(rows, columns=["activation", "token", "context"])

    def _page(self) -> description.Page:
        own = {"contexts": self.contexts, "density": self.density, "label": self.label, "link": self.link}
        return features.FeaturePage(**vars(super()._page()), **own)  # type: ignore[arg-type]
