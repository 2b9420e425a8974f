"""Linear probes: their accuracies, and the directions that they found."""

from dataclasses import dataclass
from typing import Annotated

import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float
from torch import Tensor

from circuits.results import plots
from circuits.results.tables import Table
from interventions.core.errors import check_choice
from interventions.core.sites import Kind, SiteLike, read_site

_IN_ORDER = 40  # the most sites that are all shown, and not ranked


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Probes(Table):
    """A row for each site: its `name`, its held-out `accuracy`, that of the `control`, and their difference.

    `directions` is filled out with zeros after each site's own width. Use `vector` to get one.
    """

    classes: Annotated[tuple[str, ...], "class"]
    widths: Annotated[tuple[int, ...], "site"]
    directions: Float[Tensor, "site class width"]

    def vector(self, site: SiteLike, label: object = None) -> Float[Tensor, "*class width"]:
        """The probe's direction towards a label, for `hooks.steer`. Without a label, those of all, for `project_out`.

        A direction is as long as that label's texts lie from the others along it. So steering by a scale of 1 moves
        an average text of the others to where the probe sees an average one of that label.
        """
        name = str(read_site(site) or site)
        check_choice("site", name, self.columns["name"])
        index = self.columns["name"].index(name)
        own = self.directions[index, :, : self.widths[index]].clone()
        if label is None:
            return own
        check_choice("label", str(label), self.classes)
        return own[self.classes.index(str(label))]

    def summary(self, rows: int = 10) -> pd.DataFrame:
        frame = super().summary()
        return frame if len(frame) <= _IN_ORDER else frame.nlargest(rows, "accuracy")

    def plot(self) -> go.Figure:
        """The accuracy and the control by site. Heads get a heat map of their accuracy."""
        frame = self.to_frame()
        heads = [site for site in map(read_site, frame["name"]) if site and site.point.kind is Kind.HEAD]
        if len(heads) < len(frame) or len(frame) == 1:
            return super().plot()
        frame = frame.assign(layer=[site.point.layer for site in heads], head=[site.unit for site in heads])
        chance = min(self.settings["majority"], frame["accuracy"].min())
        return plots.shaded(frame, "accuracy", self.title, "accuracy").update_traces(zmin=chance)
