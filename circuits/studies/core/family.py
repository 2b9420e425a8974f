"""Subnetworks of one model over sparsities and seeds: what survives, and how far that is beyond chance."""

from dataclasses import dataclass
from itertools import combinations, compress
from typing import Annotated, Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from plotly.graph_objects import Figure
from scipy.stats import hypergeom
from torch import Tensor

from circuits import Circuit
from circuits.results import Result, plots
from circuits.results.circuit import unscored
from circuits.results.members import HasMembers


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
