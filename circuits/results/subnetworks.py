"""Subnetworks of one model over sparsities and seeds: what they share beyond chance, and how they generalise."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations, compress
from typing import Annotated, Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from plotly.graph_objects import Figure
from scipy.stats import binomtest, hypergeom
from torch import Tensor

from circuits.results import plots, statistics
from circuits.results.base import Result
from circuits.results.circuit import Circuit, unscored
from circuits.results.members import HasMembers
from interventions.core.errors import check_choice
from interventions.core.sites import listed


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Family(Result, HasMembers):
    """`kept[run]` is the binary mask of the run with that sparsity and seed."""

    names: Annotated[tuple[str, ...], "member"]
    sparsities: Annotated[tuple[float, ...], "run"]
    seeds: Annotated[tuple[int, ...], "run"]
    kept: Bool[Tensor, "run member"]
    over: tuple[str, ...]
    graph: dict[str, Any]
    fingerprint: dict[str, list[float]] | None = None  # by which `extend=` knows the hooks that the model carried

    @property
    def title(self) -> str:
        return f"{len(self.seeds)} subnetworks of {self.subject} on {self.task}"

    def circuit(self, sparsity: float, seed: int = 0) -> Circuit:
        if (sparsity, seed) not in (runs := list(zip(self.sparsities, self.seeds, strict=True))):
            raise ValueError(f"There is no run with sparsity {sparsity} and seed {seed}. There are: {runs}.")
        names = compress(self.names, self.kept[runs.index((sparsity, seed))].tolist())
        return unscored(names, self.over, self.graph, {**self.provenance(), "seed": seed})

    @property
    def core(self) -> list[str]:
        """The members of every subnetwork."""
        return np.array(self.names)[self.kept.all(0).numpy()].tolist()

    @property
    def core_heads(self) -> list[str]:
        return list(compress(self.names, self.kept.all(0).numpy() & self._heads))

    def to_frame(self) -> pd.DataFrame:
        """How many subnetworks keep each member, at each sparsity, and the share of all that do."""
        counts = pd.DataFrame(self.kept.numpy()).groupby(np.array(self.sparsities)).sum().T
        frame = counts.rename(columns=lambda sparsity: f"at {sparsity:g}")
        frame.insert(0, "name", self.names)
        frame = frame.assign(frequency=self.kept.double().mean(0).numpy(), core=self.kept.all(0).numpy())
        return self._with_members(frame)

    @property
    def _heads(self) -> Bool[np.ndarray, " member"]:
        return np.array([member.kind == "head" for member in self.members])

    @property
    def _counted(self) -> Bool[np.ndarray, " member"]:
        """The heads, or if there are none, all members."""
        return self._heads if self._heads.any() else ~self._heads

    def joint_counts(self) -> pd.DataFrame:
        """How many heads are kept so often at the lowest sparsity (rows), and so often at the highest (columns)."""
        counts = self.to_frame()[self._counted]
        return pd.crosstab(counts[f"at {min(self.sparsities):g}"], counts[f"at {max(self.sparsities):g}"])

    def overlap(self) -> pd.DataFrame:
        """The heads that all runs keep and the mean Jaccard index of two runs, at each sparsity and over all.

        Chance lets each run keep as many heads as it did, at random; `by_layer`, as many as it did in each layer.
        `p` is the exact chance of a core this large, by layer.
        """
        kept, shares, rows = self.kept.numpy()[:, self._counted], np.array(self.sparsities), []
        layers = np.array([member.layer if member.kind == "head" else -1 for member in self.members])[self._counted]
        for name, masks in {**{f"{s:g}": kept[shares == s] for s in np.unique(shares)}, "all": kept}.items():
            by_layer = np.ones(1)
            for layer in np.unique(layers):
                by_layer = np.convolve(by_layer, _core_sizes(masks[:, layers == layer]))
            pairs = [(_jaccard(a, b), _jaccard_by_chance(a, b)) for a, b in combinations(masks, 2)] or [(np.nan,) * 2]
            core, chance = int(masks.all(0).sum()), masks.shape[1] * masks.mean(1).prod()
            expected = by_layer @ np.arange(len(by_layer))
            rows.append((name, len(masks), core, chance, expected, min(1, by_layer[core:].sum()), *np.mean(pairs, 0)))
        columns = ["sparsity", "runs", "core", "chance", "by_layer", "p", "jaccard", "jaccard_chance"]
        return pd.DataFrame(rows, columns=columns)

    def summary(self, rows: int = 10) -> pd.DataFrame:
        return self.overlap()

    def finding(self) -> str:
        row = self.overlap().iloc[-1]
        return f"All {row['runs']} subnetworks share {row['core']} heads, where chance gives {row['by_layer']:.1f}."

    def columns_explained(self) -> dict[str, str]:
        return {
            "sparsity": "The share of the model's parts that was removed.",
            "runs": "How many subnetworks there are.",
            "core": "How many heads they all keep.",
            "chance": "How many they would share if each kept as many heads at random.",
            "by_layer": "The same if each also kept as many in every layer.",
            "p": "The chance of a core this large, by layer.",
            "jaccard": "The heads that two subnetworks both keep, over those that either keeps.",
            "jaccard_chance": "The same for random choices.",
        }

    def notes(self) -> list[str]:
        shown = ", ".join(self.core[:60]) + ", ..." * (len(self.core) > 60)
        return [
            f"Every subnetwork keeps: {shown or 'nothing'}.",
            "core counts the heads among those. chance is what random choices of as many heads would share, and "
            "by_layer the same within each layer, for which p is the chance of a core this large.",
        ]

    def plot(self, sparsity: float | None = None) -> Figure:
        """The share of all subnetworks, or of those of one sparsity, that keep each member."""
        runs = [share == sparsity or sparsity is None for share in self.sparsities]
        frame = self.to_frame().assign(score=self.kept.numpy()[runs].mean(0), low=np.nan, high=np.nan)
        title = f"Share of {sum(runs)} subnetworks that keep each"
        if sparsity is not None:
            title += f", at sparsity {sparsity}"
        if (figure := plots.heat_map(frame, title, "share that keep it")) is None:
            return plots.captioned(plots.bars(frame.nlargest(40, "score"), title, "share that keep it"), "")
        return plots.captioned(figure, "The darkest parts are in every subnetwork.").update_traces(
            colorscale="Blues", zmin=0, zmax=1, hovertemplate="%{customdata[0]}: %{z:.0%}<extra></extra>"
        )

    def figures(self) -> list[Figure]:
        return [self.plot(sparsity) for sparsity in dict.fromkeys(self.sparsities)]


def _core_sizes(masks: Bool[np.ndarray, "run member"]) -> Float[np.ndarray, " size"]:
    """The chance of each size of the intersection, if every run keeps as many members at random."""
    first, *others = masks.sum(1)
    sizes = np.arange(first + 1)
    chances = 1.0 * (sizes == first)
    for count in others:
        likely = chances > 1e-300
        chances = chances[likely] @ hypergeom.pmf(sizes, masks.shape[1], sizes[likely, None], count)
    return chances


def _jaccard(a: Bool[np.ndarray, " member"], b: Bool[np.ndarray, " member"]) -> float:
    return float((a & b).sum() / max(1, (a | b).sum()))


def _jaccard_by_chance(a: Bool[np.ndarray, " member"], b: Bool[np.ndarray, " member"]) -> float:
    chances = _core_sizes(np.stack([a, b]))
    shared = np.arange(len(chances))
    return float(chances @ (shared / np.maximum(1, a.sum() + b.sum() - shared)))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Generalisation(Result):
    """The first row of `accuracy` is the full model's. `majority` is the share of each set's commonest answer.

    `margin` is the mean logit difference, which still moves where accuracy is 0 or 1. An older file has none.
    """

    sets: Annotated[tuple[str, ...], "set"]
    sizes: tuple[int, ...]
    majority: tuple[float, ...]
    sparsities: tuple[float, ...]
    achieved: tuple[float, ...]
    seeds: Annotated[tuple[int, ...], "run"]
    accuracy: Float[Tensor, "1+run set"]
    margin: Float[Tensor, "1+run set"] | None = None

    @property
    def title(self) -> str:
        return f"Accuracy of {len(self.seeds)} subnetworks of {self.subject}"

    def to_frame(self) -> pd.DataFrame:
        """A row for each subnetwork and set, with Wilson's 95% interval. The full model has sparsity 0."""
        runs = [(0.0, 0.0, None), *zip(self.sparsities, self.achieved, self.seeds, strict=True)]
        rows = [
            (*run, name, value, *binomtest(round(value * size), size).proportion_ci(method="wilson"))
            for run, values in zip(runs, self.accuracy.tolist(), strict=True)
            for name, size, value in zip(self.sets, self.sizes, values, strict=True)
        ]
        columns = ["sparsity", "achieved", "seed", "set", "accuracy", "low", "high"]
        frame = pd.DataFrame(rows, columns=columns).astype({"seed": "Int64"})
        return frame if self.margin is None else frame.assign(margin=self.margin.flatten().numpy())

    def spread(self) -> pd.DataFrame:
        """The mean, lowest and highest accuracy over the seeds, and its standard deviation."""
        groups = self.to_frame().groupby(["sparsity", "set"], sort=False)["accuracy"]
        return groups.agg(["mean", "min", "max", "std"]).reset_index()

    def summary(self, rows: int = 10) -> pd.DataFrame:
        frame = self.spread()
        frame["text"] = [
            f"{row.mean:.3f}" + f" ({row.min:.2f} to {row.max:.2f})" * bool(np.isfinite(row.std))
            for row in frame.itertuples()
        ]
        table = frame.pivot(index="set", columns="sparsity", values="text").loc[list(self.sets)]
        table = table.rename(columns=lambda share: f"{share:.0%} removed" if share else "full").rename_axis(
            columns=None
        )
        return table.assign(items=self.sizes).reset_index()

    def finding(self) -> str:
        losses = self.accuracy[0] - self.accuracy[1:].mean(0)
        if losses.max() < 0.005:
            return "On average, the subnetworks lose no accuracy."
        if len(self.sets) == 1:
            return f"The subnetworks lose {losses.max():.2f} of accuracy on {self.sets[0]}."
        return f"The subnetworks lose most on {self.sets[int(losses.argmax())]}: {losses.max():.2f} of accuracy."

    def columns_explained(self) -> dict[str, str]:
        removed = {f"{share:.0%} removed": "The accuracy of subnetworks of that sparsity." for share in self.sparsities}
        return {"set": "The test texts.", "full": "The whole model's accuracy.", "items": "How many texts.", **removed}

    def notes(self) -> list[str]:
        return ["Mean accuracy over the seeds, with its range."]

    def _columns(self, sets: str | Iterable[str] | None) -> list[int]:
        for name in (names := list(self.sets) if sets is None else listed(sets)):
            check_choice("set", name, self.sets)
        return [self.sets.index(str(name)) for name in names]

    @property
    def resolution(self) -> float:
        """Half the mean gap between the sizes that were tried, in points. No effective size is known more exactly."""
        return 50 * max(self.achieved) / len(set(self.achieved))

    def effective_sizes(self, sets: str | Iterable[str] | None = None, tolerance: float = 0.03) -> pd.Series:
        """Each seed's own effective size."""
        full, *others = self.accuracy[:, self._columns(sets)].mean(1).tolist()
        passed = np.array(others) > full - tolerance + 1e-12
        return 100 * (1 - pd.Series(self.achieved * passed).groupby(np.array(self.seeds)).max())

    def effective_size(self, sets: str | Iterable[str] | None = None, tolerance: float = 0.03) -> dict[str, Any]:
        """The smallest percentage of members whose mean accuracy on `sets` is within `tolerance` of the full model's.

        It is found for each seed from the achieved sparsities, is 100 if none passes, and is averaged over the seeds.
        `low` and `high` bound a 95% interval over the seeds, which is widened by the grid's `resolution`. `flag` says
        that the size is only an upper bound, or why it would mean nothing, in which case it is NaN.
        """
        columns = self._columns(sets)
        sizes = self.effective_sizes([self.sets[column] for column in columns], tolerance)
        full = float(self.accuracy[0, columns].mean())
        smallest = 100 * (1 - pd.Series(self.achieved).groupby(np.array(self.seeds)).max())
        guess = float(np.mean([self.majority[column] for column in columns]))
        flag = ""
        if full < tolerance:
            flag = "means nothing: the full model scores under the tolerance, so every subnetwork passes"
        elif all(self.majority[column] < 1 for column in columns) and full < guess + tolerance:
            flag = "means nothing: the full model is no better than always giving the commonest answer"
        elif (sizes == smallest).any():
            flag = "an upper bound: the sparsest subnetwork that was tried passes"
        if flag.startswith("means nothing"):
            sizes *= np.nan
        size, low, high = np.clip(statistics.over_runs(sizes, self.resolution), 0, 100).tolist()
        return {
            "size": size,
            "low": low,
            "high": high,
            "min": float(sizes.min()),
            "max": float(sizes.max()),
            "full": full,
            "flag": flag,
        }

    def plot(self) -> Figure:
        """Accuracy against sparsity: a point for each subnetwork, and a line through their means."""
        figure, cells = plots.panels(self.sets, self.title, shared=True)
        marker, seeds = {"color": plots.BLUE, "opacity": 0.6, "size": 8}, ["full", *(f"seed {s}" for s in self.seeds)]
        for at, (_, part) in zip(cells, self.to_frame().groupby("set", sort=False), strict=True):
            x, y, means = part["achieved"], part["accuracy"], part.groupby("achieved")["accuracy"].mean()
            figure.add_scatter(x=means.index, y=means, mode="lines", line_color=plots.GREY, name="mean", **at)
            figure.add_scatter(x=x, y=y, mode="markers", marker=marker, text=seeds, name="", **at)
        figure.update_xaxes(title_text="sparsity", tickformat=".0%").update_layout(showlegend=False)
        return figure.update_yaxes(range=[-0.04, 1.04]).update_yaxes(title="accuracy", col=1)
