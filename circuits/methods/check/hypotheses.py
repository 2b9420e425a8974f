"""Is a circuit more than chance? The five tests of Shi et al. 2024 (arXiv 2410.13032).

Write s(X) for each pair's metric when only X is kept, M for the model, C for the circuit, and D(X, Y) for the mean of
(s(X) - s(Y))^2. A random circuit R unites random walks from the input to the logits until it is as large as C.
For sites, it is a random set of them.

Each reference costs one evaluation for sufficiency, one for necessity and two for minimality, which also takes one
for each member.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Unpack

import numpy as np
import torch
from jaxtyping import Float
from scipy.spatial.distance import pdist
from scipy.stats import binom

from circuits.methods.check.evaluation import Evaluator, Kept, Without, each_left_out, evaluates
from circuits.results import Found, Hypotheses
from circuits.results.statistics import by_prompt
from circuits.runs import Options
from circuits.tasks import Task
from interventions.core.errors import check_choice, check_count
from interventions.core.graph import Intact
from interventions.core.paths import Walks
from interventions.core.sites import Sites
from interventions.model import Model
from interventions.spaces import Space

TESTS = ("equivalence", "independence", "sufficiency", "necessity", "minimality")
_TIE = 1e-4  # a difference under this share of the whole model's effect is rounding
_PERMUTATIONS = 1000
_MOST_PAIRS = 1000  # in the test of independence, whose cost grows with their square
_DRAWS = 100  # rounds of walks in which to find paths that add an edge

Values = Float[np.ndarray, " pair"]
Runs = Float[np.ndarray, "circuit pair"]


class _Row(NamedTuple):
    statistic: float
    p: float
    passed: bool
    verdict: str
    distance: float = np.nan
    chance: Sequence[float] = ()


@evaluates
def hypothesis_tests(
    model: Model,
    task: Task,
    circuit: Found | Sites,
    *,
    tests: str | Iterable[str] = TESTS,
    references: int = 100,
    alpha: float = 0.05,
    quantile: float = 0.9,
    margin: float = 0.1,
    **options: Unpack[Options],
) -> Hypotheses:
    """Test a circuit on pairs that it was not found on.

    Args:
        tests: Which of equivalence, independence, sufficiency, necessity and minimality to run.
        references: How many random circuits, or random members, each of the last three compares with.
        alpha: The level at which each test rejects.
        quantile: The share of the references that the circuit, or a member, should beat.
        margin: How far from a half the chance may be that the circuit scores above the model, for equivalence.
    """
    asked = [tests] if isinstance(tests, str) else list(tests)
    for name in asked or [""]:
        check_choice("tests", name, TESTS)
    _check_levels(asked, references, alpha, quantile, margin)
    evaluator = Evaluator("hypothesis_tests", model, task, circuit, options)
    space, kept, seed = evaluator.space, evaluator.kept, evaluator.run.seed
    if not kept:
        raise ValueError("The circuit has no members to test. Give a larger one.")
    if len(task) < 2:
        raise ValueError("The tests compare pairs, and the task has only one. Give a few dozen or more.")

    draws = _Draws(space, kept, Intact.of(evaluator.run.settings), references, seed)
    groups: dict[str, Sequence[Kept | Without]] = {"own": [kept, Without(kept), [], Without([])]}
    if "sufficiency" in asked:
        groups["sufficiency"] = draws.circuits(apart=False)
    if "necessity" in asked:
        groups["necessity"] = list(map(Without, draws.circuits(apart=True)))
    if "minimality" in asked:
        groups["members"] = each_left_out(kept)
        groups["minimality"] = draws.additions()
    (values,) = evaluator.measure([each for group in groups.values() for each in group])
    values = by_prompt(values.T, evaluator.run.noise).T
    found = dict(zip(groups, map(np.asarray, values.split(list(map(len, groups.values())))), strict=True))
    evaluator.check_contrast(values[:4])

    judge = _Judge(found["own"], alpha, quantile)
    rows = {"equivalence": judge.equivalence(margin)}
    if "independence" in asked:
        rows["independence"] = judge.independence(seed)
    rows |= {name: getattr(judge, name)(found[name]) for name in ("sufficiency", "necessity") if name in asked}
    members: tuple[str, ...] = ()
    distances, member_p = np.empty((2, 0))
    if "minimality" in asked:
        members = tuple(space.names[member] for member in kept)
        rows["minimality"], distances, member_p = judge.minimality(members, found["members"], found["minimality"])
    rows = {name: row for name, row in rows.items() if name in asked}

    def column(values: object) -> torch.Tensor:
        return torch.from_numpy(np.array(values))

    statistics, p, passed, verdicts, own, chance = zip(*rows.values(), strict=True)
    levels = {
        "references": int(references),
        "alpha": float(alpha),
        "quantile": float(quantile),
        "margin": float(margin),
    }
    return Hypotheses(
        tuple(rows),
        statistic=column(statistics).double(),
        p=column(p).double(),
        passed=column(passed),
        verdicts=verdicts,
        distances=column(own),
        chance=column([[*each, *[np.nan] * (references - len(each))] for each in chance]),
        members=members,
        member_distances=column(distances),
        member_p=column(member_p),
        **evaluator.run.provenance(size=len(kept), **levels),
    )


def _check_levels(tests: Sequence[str], references: int, alpha: float, quantile: float, margin: float) -> None:
    check_count("references", references)
    for name, value, most in ("alpha", alpha, 1), ("quantile", quantile, 1), ("margin", margin, 0.5):
        if not (isinstance(value, float) and 0 < value < most):
            raise ValueError(f"{name} must lie between 0 and {most}, not be {value!r}.")
    if {"sufficiency", "necessity"} & {*tests} and quantile**references >= alpha:
        needed = int(np.log(alpha) / np.log(quantile)) + 1
        raise ValueError(f"With {references} references, even a perfect circuit would fail. Give at least {needed}.")


class _Draws:
    """The random references. Each test has a generator of its own, so that it does not depend on the others."""

    def __init__(self, space: Space, kept: Kept, intact: Intact, count: int, seed: int) -> None:
        self.kept, self.count, self.seed, self.paths = list(kept), count, seed, space.paths(intact)
        self.others = ~np.isin(np.arange(len(space)), kept)

    def circuits(self, apart: bool) -> list[Kept]:
        """Circuits of the same size. If they are `apart`, they share no member with it, and there may be none."""
        rng, size = np.random.default_rng([self.seed, apart]), len(self.kept)
        allowed = self.others | (not apart)
        if self.paths is None:
            found = [rng.permutation(allowed.nonzero()[0])[:size] for _ in range(self.count)]
        else:
            walks = Walks(self.paths, allowed)
            found = [walks.united(size, rng) for _ in range(self.count)]
        return [each.tolist() for each in found if len(each)]

    def additions(self) -> list[Kept]:
        """In turn: the circuit with a random path added, and that without one of the new members."""
        rng = np.random.default_rng([self.seed, 2])
        if not self.others.any():
            return []
        if self.paths is None:
            added = list(rng.choice(self.others.nonzero()[0], (self.count, 1)))
        else:
            walks = Walks(self.paths, np.ones_like(self.others)).draw(_DRAWS * self.count, rng)
            is_new = (walks >= 0) & self.others[walks]
            added = [walks[row, is_new[row]] for row in is_new.any(1).nonzero()[0][: self.count]]
        shuffled = [rng.permutation(new).tolist() for new in added]
        return [[*self.kept, *some] for new in shuffled for some in (new, new[1:])]


class _Judge:
    """The tests themselves, on each pair's metric under the circuit, the rest, nothing, and the whole model."""

    def __init__(self, own: Runs, alpha: float, quantile: float) -> None:
        self.circuit, self.rest, self.empty, self.model = own
        self.alpha, self.quantile = alpha, quantile
        self.tie = _TIE * np.sqrt(np.mean((self.model - self.empty) ** 2))

    def _gaps(self, first: Runs, second: Runs) -> Runs:
        return np.where(abs(first - second) > self.tie, first - second, 0)

    def _distance(self, first: Runs, second: Runs) -> Float[np.ndarray, "..."]:
        return np.mean(self._gaps(first, second) ** 2, -1)

    def _above(self, first: Float[np.ndarray, "..."], second: Float[np.ndarray, "..."]) -> np.ndarray:
        """Whether one distance is larger than another by more than rounding."""
        return np.sqrt(first) > np.sqrt(second) + self.tie

    def equivalence(self, margin: float) -> _Row:
        gaps = self._gaps(self.circuit, self.model)
        above, count = int((gaps > 0).sum()), int((gaps != 0).sum())
        if not count:
            return _Row(0.5, 1.0, True, "The circuit gives the model's own score on every pair.")
        outcomes = np.arange(count + 1)
        extreme = abs(outcomes - count / 2) >= abs(above - count / 2)
        p = min(1.0, binom.pmf(outcomes[extreme], count, 0.5 + margin).sum())
        seen = f"it scores above the model on {above:,} of the {count:,} pairs where they differ."
        claim = (
            "Nothing shows that the circuit differs from the model"
            if p >= self.alpha
            else "The circuit is not like the model"
        )
        return _Row(above / count, p, p >= self.alpha, f"{claim}: {seen}")

    def independence(self, seed: int) -> _Row:
        """What the rest adds to the fully ablated run is tested, since that run alone can follow the model's score."""
        rng, added = np.random.default_rng([seed, 3]), self._gaps(self.rest, self.empty)
        if np.ptp(self.model) <= self.tie < np.ptp(added):
            verdict = "The model's score is the same on every pair, so nothing can follow it. Use another metric."
            return _Row(np.nan, np.nan, False, verdict)
        order = np.lexsort([added, self.model])  # so that the order of the task does not matter
        chosen = rng.permutation(order)[:_MOST_PAIRS]
        statistic, p = hsic(added[chosen], self.model[chosen], self.tie, rng)
        if p >= self.alpha:
            return _Row(statistic, p, True, "Nothing shows that the rest of the model still follows the model's score.")
        return _Row(
            statistic, p, False, "Without the circuit, the rest still follows the model's score, so it is incomplete."
        )

    def sufficiency(self, others: Runs) -> _Row:
        own, chance = self._distance(self.circuit, self.model), self._distance(others, self.model)
        seen = "it is closer to the model than {} of {} random circuits of its size"
        return self._beats("sufficient", seen, self._above(chance, own), own, chance)

    def necessity(self, others: Runs) -> _Row:
        own, chance = self._distance(self.rest, self.model), self._distance(others, self.model)
        seen = "removing it does more harm than removing {} of {} random circuits from elsewhere"
        return self._beats("necessary", seen, self._above(own, chance), own, chance)

    def _beats(self, claim: str, seen: str, wins: np.ndarray, own: np.ndarray, chance: np.ndarray) -> _Row:
        if not len(wins):
            return _Row(np.nan, np.nan, False, "There is no random circuit to compare with. Test a smaller circuit.")
        p = binom.sf(wins.sum() - 1, len(wins), self.quantile)
        verdict = f"The circuit is {'' if p < self.alpha else 'not shown to be '}{claim}: "
        verdict += seen.format(wins.sum(), len(wins)) + "."
        return _Row(wins.mean(), p, p < self.alpha, verdict, float(own), chance.tolist())

    def minimality(self, names: Sequence[str], without: Runs, added: Runs) -> tuple[_Row, np.ndarray, np.ndarray]:
        """The row, and each member's distance and its p, with Bonferroni's correction."""
        own, chance = self._distance(without, self.circuit), self._distance(added[::2], added[1::2])
        if not len(chance):
            verdict = "There is no member outside the circuit to compare with. Test a smaller circuit."
            return _Row(np.nan, np.nan, False, verdict), own, own * np.nan
        wins = self._above(own[:, None], chance).sum(1)
        p = np.minimum(1, binom.cdf(wins, len(chance), self.quantile) * len(names))
        rejected, least = int((p < self.alpha).sum()), names[int(own.argmin())]
        verdict = f"No member is shown to be superfluous. The one that matters least is {least}."
        if rejected:
            verdict = (
                f"Of {len(names):,} members, {rejected:,} matter no more than one added at random, such as {least}."
            )
        return _Row(wins.min() / len(chance), p.min(), not rejected, verdict, own.min(), chance.tolist()), own, p


def hsic(x: Values, y: Values, tie: float, rng: np.random.Generator) -> tuple[float, float]:
    """The Hilbert-Schmidt independence criterion with Gaussian kernels, and its p by permutation.

    A kernel's bandwidth is the median distance between two values that differ by more than `tie`.
    """
    kernels = []
    for values in x, y:
        distances = pdist(values[:, None])
        if not (distances > tie).any():
            return 0.0, 1.0
        kernels.append(np.exp(-0.5 * (np.subtract.outer(values, values) / np.median(distances[distances > tie])) ** 2))
    first, second = kernels
    first = (first - first.mean(0) - first.mean(1)[:, None] + first.mean()) / (len(x) - 1) ** 2
    statistic, orders = np.vdot(first, second), (rng.permutation(len(x)) for _ in range(_PERMUTATIONS))
    as_large = sum(np.vdot(first, second[order][:, order]) >= statistic * (1 - 1e-9) for order in orders)
    return float(statistic), float((1 + as_large) / (1 + _PERMUTATIONS))
