"""`discover` against EAP-IG and ACDC, by KL on test pairs at the same number of edges.

All methods get the same pairs. ACDC cannot be given a size, so it runs first, and the others are asked for as many
edges as it kept. EAP-IG is run with KL and with the task's metric, and with both ways of choosing edges; the best of
the four on the test pairs is its figure. The validation pairs served only to choose discover's recipe.

The circuits are kept in out/benchmarks/discovery, so a run that is stopped goes on where it was.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import circuits
from benchmarks.timing import kept, machine

LONGER = {"steps": 1200, "swaps": 32}  # four times the default search


class Case(NamedTuple):
    model: str
    task: str
    metric: str
    thresholds: tuple[float, ...]
    prefilter: int | bool  # the exact search would take hours on so many pairs, except on Pythia-70m


CASES = {
    "ioi": Case("gpt2", "ioi", "logit_diff", (0.006,), 1200),
    "greater_than": Case("gpt2", "greater_than", "prob_diff", (0.002, 0.0004), 2000),
    "agreement": Case("EleutherAI/pythia-70m", "agreement", "logit_diff", (0.0018, 0.0003), False),
    "smollm2": Case("HuggingFaceTB/SmolLM2-135M", "agreement", "logit_diff", (0.002,), 1200),
}


def eap_ig(model, train, test, size, metric):
    found = []
    for scores in (circuits.attribute(model, train, "edges", steps=5, metric=each) for each in ("kl", metric)):
        found += [scores.circuit(size), scores.circuit(size, selection="greedy")]
    return min(found, key=lambda circuit: circuits.evaluate(model, test, circuit, metric="kl").mean)


def run(case, threshold, pairs, longer):
    model = circuits.load(case.model)
    test, _validation, rest = getattr(circuits.tasks, case.task)(448, model=model).split(128, 64)
    train, name = rest[:pairs], f"{Path(case.model).name} {case.task} {pairs} {threshold}"

    def acdc():
        return circuits.acdc(model, train, threshold, prefilter=case.prefilter).pruned()

    found = {"ACDC": kept(f"discovery/{name} ACDC {case.prefilter}", acdc)}
    size = len(found["ACDC"])
    found["EAP-IG"] = kept(f"discovery/{name} EAP-IG {size}", lambda: eap_ig(model, train, test, size, case.metric))
    found["discover"] = kept(f"discovery/{name} discover {size}", lambda: circuits.discover(model, train, size=size))
    if longer:
        found["longer"] = kept(
            f"discovery/{name} longer {size}", lambda: circuits.discover(model, train, size=size, **LONGER)
        )
    frame = circuits.compare(model, test, found, metric=case.metric).to_frame()
    print(f"{name}\n{frame.iloc[:, :9].round(4).to_string(index=False)}")
    print(f"discover's KL over the better peer's: {frame['kl'][2] / frame['kl'][:2].min():.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES))
    parser.add_argument("--pairs", type=int, default=128, help="at most 256")
    parser.add_argument("--thresholds", type=float, nargs="+", help="ACDC's, which decide the sizes")
    parser.add_argument("--longer", action="store_true", help="also run a search that is four times as long")
    given = parser.parse_args()
    print(machine())
    for name in given.names:
        for threshold in given.thresholds or CASES[name].thresholds:
            run(CASES[name], threshold, given.pairs, given.longer)


if __name__ == "__main__":
    main()
