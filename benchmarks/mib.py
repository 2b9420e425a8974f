"""CPR and CMD of GPT-2's edges on IOI, beside MIB's (Mueller et al. 2025, arXiv 2504.13151).

Each seed draws 1,000 pairs to score on, and 96 others to evaluate on. As in MIB, the corrupt prompt has the other name
as its second subject. The prompts are our own. Our best estimator was chosen by its CMD on the pairs of another seed.

The results are kept in out/benchmarks/mib, so a run that is stopped goes on where it was.
"""

from dataclasses import replace
from functools import partial

import circuits
from benchmarks.timing import kept, machine

ESTIMATORS = {"EAP": {}, "EAP-IG": {"steps": 5}, "RelP with 3 steps": {"method": "relp", "steps": 3}}
SEEDS, PAIRS, TEST_PAIRS = (0, 1, 2), 1000, 96
FLAT_EDGE = "input->m0"


def with_first(scores, edge):
    """The same scores, but with this edge as the most needed of all."""
    total = scores.total.clone()
    total[scores.index(edge)] = 2 * scores.orientation * total.abs().max()
    return replace(scores, total=total)


def show(model, test, name, scores):
    areas = kept(f"mib/{name} faithfulness", partial(circuits.faithfulness, model, test, scores)).areas()
    cells = [
        f"{row.ranking} {row.area} {row.value:.3f} ({row.low:.3f} to {row.high:.3f})" for row in areas.itertuples()
    ]
    print(f"{name}: {'; '.join(cells)}", flush=True)


def main():
    print(machine())
    model = circuits.load("gpt2")
    for seed in SEEDS:
        train, test = circuits.tasks.ioi(PAIRS + TEST_PAIRS, seed, corruption="subject").split(PAIRS)
        for label, options in ESTIMATORS.items():
            name = f"{label}, seed {seed}"
            scores = kept(f"mib/{name}", partial(circuits.attribute, model, train, "edges", **options))
            show(model, test, name, scores)
            low, high = scores.interval(FLAT_EDGE)
            print(f"  {FLAT_EDGE} scores {scores[FLAT_EDGE]:.3f} ({low:.3f} to {high:.3f})")
            if scores[FLAT_EDGE] * scores.orientation < 0:
                show(model, test, f"{name}, with that edge first", with_first(scores, FLAT_EDGE))


if __name__ == "__main__":
    main()
