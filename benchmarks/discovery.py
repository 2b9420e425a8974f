"""`discover` against EAP-IG and ACDC, by KL on test pairs at the same number of edges.

All methods get the same pairs, 32 by default. EAP-IG is run with KL and with the task's metric, and with both ways of
choosing edges; the best of the four on the test pairs is its figure. ACDC's threshold is one that keeps about
as many edges. The validation pairs served only to choose discover's recipe.
"""

import argparse

import circuits
from benchmarks.timing import machine

# The model, task, task metric, edges, and ACDC's threshold.
CASES = {
    "agreement": ("EleutherAI/pythia-70m", circuits.tasks.agreement, "logit_diff", 60, 0.0018),
    "greater_than": ("gpt2", circuits.tasks.greater_than, "prob_diff", 100, 0.002),
    "ioi": ("gpt2", circuits.tasks.ioi, "logit_diff", 300, 0.006),
}


def eap_ig(model, train, test, size, metric):
    found = []
    for scores in (circuits.attribute(model, train, "edges", steps=5, metric=each) for each in ("kl", metric)):
        found += [scores.circuit(size), scores.circuit(size, selection="greedy")]
    return min(found, key=lambda circuit: circuits.evaluate(model, test, circuit, "kl").mean)


def run(name, pairs, alone):
    model, build, metric, size, threshold = CASES[name]
    model = circuits.load(model)
    test, _validation, rest = build(448, model=model).split(128, 64)
    train = rest[:pairs]
    found = {"discover": circuits.discover(model, train, size)}
    if not alone:
        found["EAP-IG"] = eap_ig(model, train, test, size, metric)
        found["ACDC"] = circuits.acdc(model, train, threshold).pruned()
    for label, circuit in found.items():
        circuit.save(f"out/benchmarks/{name}_{label}.json", overwrite=True)
    comparison = circuits.compare(model, test, found, metric=metric)
    frame = comparison.to_frame()
    comparison.save(f"out/benchmarks/{name}.json", overwrite=True)
    print(f"{name}\n{frame.iloc[:, :9].round(4).to_string(index=False)}")
    if not alone:
        print(f"KL over the better peer's: {frame['kl'][0] / frame['kl'][1:].min():.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES))
    parser.add_argument("--pairs", type=int, default=32, help="at most 256")
    parser.add_argument("--alone", action="store_true", help="leave out the other methods")
    given = parser.parse_args()
    print(machine())
    for name in given.names:
        run(name, given.pairs, given.alone)


if __name__ == "__main__":
    main()
