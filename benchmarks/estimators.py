"""How well each estimator of `attribute` agrees with exact patching, and what it costs.

`published` repeats the comparison of Rezaei Jafari et al. 2025 (arXiv 2508.21258) on eight IOI prompts.
`table` patches all heads and MLPs, and the edges that any estimator has among its forty largest.
`cost` times each estimator on all edges of GPT-2, in turns with the plain gradient.
"""

import warnings

import numpy as np

import circuits
from benchmarks.timing import chosen, machine, spread, timed
from circuits.runs.sanity import BehaviourWarning

ESTIMATORS = {
    "gradient": {},
    "relp": {"method": "relp"},
    "gim": {"method": "gim"},
    "expected": {"method": "expected"},
    "steps=5": {"steps": 5},
}
TASKS = {"ioi": "logit_diff", "greater_than": "prob_diff", "agreement": "logit_diff"}
PAIRS, LEADERS, ROUNDS = 16, 40, 5
STORIES = [
    ("When John and Mary went to the shops,{} gave the bag to", " Mary", " John"),
    ("When Tom and James went to the park,{} gave the ball to", " Tom", " James"),
    ("When Dan and Sid went to the shops,{} gave an apple to", " Dan", " Sid"),
    ("After Martin and Amy went to the park,{} gave a drink to", " Martin", " Amy"),
]


def correlation(ours, exact):
    return np.corrcoef(ours, exact)[0, 1]


def published():
    rows = [(text.format(b), text.format(a), a, b) for text, *names in STORIES for a, b in (names, names[::-1])]
    model, task = circuits.load("gpt2"), circuits.Task(*zip(*rows, strict=True))
    layers = range(12)
    groups = {
        "residual": [f"r{layer}" for layer in layers],
        "attention": ["+".join(f"a{layer}.h{head}" for head in range(12)) for layer in layers],
        "MLP": [f"m{layer}" for layer in layers],
    }
    options = {"positions": "each", "direction": "denoise", "progress": False}
    for name, sites in groups.items():
        exact = circuits.patch(model, task, sites, **options).values
        for method in "gradient", "relp":
            values = circuits.attribute(model, task, "+".join(sites), method=method, **options).values
            summed = values.view(12, -1, len(exact) // 12).sum(1).flatten()
            print(f"{name}, {method}: {correlation(summed, exact):.3f}", flush=True)


def table():
    print("model, task, members:", *ESTIMATORS)
    for name in "EleutherAI/pythia-70m", "gpt2":
        model = circuits.load(name)
        for label, metric in TASKS.items():
            task, options = getattr(circuits.tasks, label)(PAIRS, model=model), {"metric": metric, "progress": False}
            for over in "nodes", "edges":
                found = [circuits.attribute(model, task, over, **each, **options) for each in ESTIMATORS.values()]
                count = LEADERS if over == "edges" else len(found[0])
                members = sorted({int(index) for each in found for index in each.values.abs().topk(count).indices})
                exact = circuits.patch(model, task, [found[0].names[index] for index in members], **options).values
                scores = [f"{correlation(each.values[members], exact):.3f}" for each in found]
                print(f"{name}, {label}, {len(members)} {over}:", *scores)
                leaders = set(exact.abs().topk(10).indices.tolist())
                hits = [len(leaders & set(each.values[members].abs().topk(15).indices.tolist())) for each in found]
                print("  of the exact top ten, in its top fifteen:", *hits, flush=True)


def cost():
    model, task = circuits.load("gpt2"), circuits.tasks.ioi(PAIRS)
    seconds = [
        [timed(circuits.attribute, model, task, "edges", progress=False, **each)[0] for each in ESTIMATORS.values()]
        for _ in range(ROUNDS + 1)
    ]
    for column, name in enumerate(ESTIMATORS):
        print(f"{name}: {spread([row[column] / row[0] for row in seconds[1:]], 2)} of the plain gradient's time")


if __name__ == "__main__":
    print(machine())
    warnings.simplefilter("ignore", BehaviourWarning)
    for part in chosen(__doc__, "published", "table", "cost"):
        globals()[part]()
