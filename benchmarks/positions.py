"""Position-aware circuits against ordinary ones on GPT-2: the token edges that each needs for one KL, and their cost.

Both are cut from integrated gradients under KL on the same 64 pairs, and KL is on 64 others. For each ordinary
circuit, `sizes` finds the first position-aware one that is as good, on a grid whose steps are a factor of 1.4.
"""

import numpy as np

import circuits
from benchmarks.timing import chosen, machine, spread, timed

ORDINARY = {"greater_than": (100, 400), "ioi": (300, 1200)}
GRID = np.geomspace(100, 25_600, 17).round().astype(int).tolist()
ROUNDS = 5


def sizes():
    model = circuits.load("gpt2")
    for name, counts in ORDINARY.items():
        test, train = getattr(circuits.tasks, name)(128, model=model).split(64, group=True)
        options = {"metric": "kl", "progress": False}
        ordinary, by_span = (
            circuits.attribute(model, train, "edges", positions=p, **options) for p in ("all", "spans")
        )

        def measured(circuit, test=test, options=options):
            return circuits.evaluate(model, test, circuit, **options).mean, circuits.token_edges(model, test, circuit)

        grid, kl = iter(GRID), np.inf
        for count in counts:
            target, edges = measured(ordinary.circuit(count))
            print(f"{name}, {count} ordinary edges: KL {target:.3f}, {edges:,.0f} token edges")
            while kl > target:
                kl, own = measured(circuit := by_span.circuit(next(grid)))
            print(f"  {len(circuit)} by span: KL {kl:.3f}, {own:,.0f} token edges, or {own / edges:.2f}", flush=True)


def cost():
    model, task = circuits.load("gpt2"), circuits.tasks.ioi(32)
    rounds = [
        [timed(circuits.attribute, model, task, "edges", positions=p, progress=False)[0] for p in ("all", "spans")]
        for _ in range(ROUNDS + 1)
    ]
    print(f"{spread([ours / plain for plain, ours in rounds[1:]], 2)} of the time of ordinary EAP")
    print(f"The first call, which also names the edges, took {rounds[0][1]:.1f} s, and the last {rounds[-1][1]:.1f} s")


if __name__ == "__main__":
    print(machine())
    for part in chosen(__doc__, "sizes", "cost"):
        globals()[part]()
