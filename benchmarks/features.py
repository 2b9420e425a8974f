"""Circuits of features: what attribution over them costs, and how few of them carry a behaviour.

`cost` scores random dictionaries of 32,768 features at every layer of GPT-2, in turns with encoding them and a plain
pass. `agreement` repeats the faithfulness curves of Marks et al. 2024 (arXiv 2403.19647) on Pythia-70m. It needs the
dictionaries that `train_dictionaries` writes.
"""

import resource

import psutil
import torch
from plotly.graph_objects import Figure

import circuits
from benchmarks.peers import plain_pass
from benchmarks.timing import OUT, chosen, machine, spread, timed
from circuits.results import plots

FEATURES, ACTIVE, PAIRS, ROUNDS = 32768, 32, 128, 3
SIZES = 10, 30, 100, 300, 1000, 3000


def random_dictionary(site, width):
    weights = torch.randn(FEATURES, width) / width**0.5
    return circuits.Dictionary(site, weights, weights, k=ACTIVE, centred=False, allow_poor_fit=True)


def cost():
    torch.manual_seed(0)
    model, task = circuits.load("gpt2"), circuits.tasks.ioi(PAIRS)
    dictionaries = [random_dictionary(f"r{layer}", model.cfg.d_model) for layer in range(model.cfg.n_layers)]
    circuits.attribute(model, task[:2], "mlps", progress=False)  # so that the model's weights are in memory
    before = psutil.Process().memory_info().rss
    scores = circuits.attribute(model, task, dictionaries, progress=False)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"{len(scores):,} scores, {int(scores.values.count_nonzero()):,} of them not 0")
    print(f"Peak memory beyond the weights: {(peak - before) / 2**20:.0f} MiB")

    # The corrupt prompts have as many tokens as the clean ones. Their values do not change the time.
    tokens = sum(1 + len(row) for row in model.tokenizer(task.clean, add_special_tokens=False)["input_ids"])
    stream, plain = torch.randn(2 * tokens, model.cfg.d_model), plain_pass(task)

    @torch.no_grad()
    def encode():
        for dictionary in dictionaries:
            for some in stream.split(256):
                torch.nn.functional.linear(some, dictionary.weights.encoder, dictionary.weights.bias).topk(
                    ACTIVE, sorted=False
                )

    def ours(seed):  # on new prompts, so that each round also checks the dictionaries
        circuits.attribute(model, circuits.tasks.ioi(PAIRS, seed), dictionaries, progress=False)

    rounds = [(timed(ours, 1 + n)[0], timed(encode)[0], plain(repeats=1)) for n in range(ROUNDS)]
    for name, seconds in zip(("Attribution", "Encoding", "A plain pass"), zip(*rounds, strict=True), strict=True):
        print(f"{name}: {spread(seconds)} s")
    print(f"Over twice the encoding and four plain passes: {spread([a / (2 * b + 4 * c) for a, b, c in rounds], 2)}")


def agreement():
    model = circuits.load("EleutherAI/pythia-70m")
    train, test = circuits.tasks.agreement(200, model=model).split(100)
    features = circuits.Dictionary.load_all(OUT / "dictionaries")
    for each in features:
        print(
            each.site,
            "explains {:.2f} of the variance, with {:.0f} features".format(*each.reconstruction(model, test)[:2]),
        )
    # The paper's neurons are the coordinates of the same sites.
    axes = torch.eye(model.cfg.d_model)
    neurons = [circuits.Dictionary(each.site, axes, axes, threshold=-torch.inf) for each in features]
    rankings = {}
    for name, over in ("features and errors", features), ("neurons", neurons):
        scores = circuits.attribute(model, train, over, steps=10, path="activations")
        rankings[name] = over, scores.top(2 * SIZES[-1])
    rankings["features alone"] = features, [name for name in rankings["features and errors"][1] if "error" not in name]

    figure = plots.styled(Figure(), "Subject-verb agreement in Pythia-70m", "members kept", "faithfulness")
    for series, (name, (over, ranked)) in enumerate(rankings.items()):
        found = {size: circuits.Circuit.of(model, ranked[:size], over) for size in SIZES}
        frame = circuits.compare(model, test, found, source="position_mean").to_frame()
        frame["errors"] = [sum(member.endswith("error") for member in circuit) for circuit in found.values()]
        print(
            f"{name}\n{frame[['size', 'errors', 'faithfulness', 'low', 'high']].round(2).to_string(index=False)}",
            flush=True,
        )
        figure.add_traces(
            plots.band(frame["size"], frame["faithfulness"], frame["low"], frame["high"], name=name, series=series)
        )
    circuits.save_figure(figure.update_xaxes(**plots.log_axis(SIZES)), OUT / "features.png", width=700, overwrite=True)


if __name__ == "__main__":
    print(machine())
    for part in chosen(__doc__, "cost", "agreement"):
        globals()[part]()
