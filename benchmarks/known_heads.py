"""GPT-2's known heads by their attention and their weights, and a tuned lens of Pythia-70m on held-out text."""

import pandas as pd

import circuits
from benchmarks.timing import chosen, data, machine, timed

INDUCTION = "a5.h1", "a5.h5", "a6.h9", "a7.h2", "a7.h10"


def heads():
    model = circuits.load("gpt2", device="cpu")
    found = circuits.attention_targets(model, circuits.tasks.induction(16, length=50), progress=False)
    for target, count in ("induction", 7), ("previous", 2):
        print(found.of(found.top(count, target))[["name", target]].round(2).to_string(index=False))
    for corruption in "target", "prefix":
        task = circuits.tasks.induction(32, corruption=corruption)
        print(corruption, circuits.patch(model, task, ["a4.h11", "a5.h5"], progress=False).summary().round(2))

    seconds, scores = timed(circuits.composition, model, "k", progress=False)
    frame = scores.to_frame()
    print(f"K-composition in {seconds:.1f} s, beside {scores.settings['baseline']}")
    for head in INDUCTION:
        print(frame[frame["reader"] == f"{head}<k>"].nlargest(2, "score")[["name", "score"]].round(3).values.tolist())
    seconds, scores = timed(circuits.copying, model)
    movers = "a9.h6", "a9.h9", "a10.h0", "a10.h7", "a11.h10"
    print(f"Copying in {seconds:.1f} s", {head: round(scores[head], 2) for head in movers}, scores.settings["baseline"])
    scores = circuits.copying(model, through_mlp=False, progress=False)
    print("Without the first MLP", {head: round(scores[head], 2) for head in movers})


def lenses():
    model = circuits.load("EleutherAI/pythia-70m", device="cpu")
    texts = [line for line in data("wikitext/wiki.test.raw").read_text("utf-8").splitlines() if len(line) > 300]
    seconds, lens = timed(circuits.fit_lens, model, texts, progress=False)
    with pd.option_context("display.width", 200):
        print(f"Tuned in {seconds:.0f} s", lens.to_frame().round(2), sep="\n")


if __name__ == "__main__":
    parts = chosen(__doc__, "heads", "lenses")
    print(machine())
    for benchmark in heads, lenses:
        if benchmark.__name__ in parts:
            benchmark()
