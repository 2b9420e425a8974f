"""How accurate and how fast half precision is, on all heads at the last token of IOI pairs, and on EAP.

The truth is the same call in float64, on the same weights: for a model in bfloat16, on its rounded ones. An error is
given as a share of that head's true effect. Products in bfloat16 are used even if this processor is slow at them.
"""

import statistics
from unittest import mock

import torch

import circuits
from benchmarks.timing import chosen, machine, spread, timed
from interventions.tensors import products

MODELS = "gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"
PAIRS = 4
_EDGES = 1000  # the errors of EAP are those of so many of the largest edges


def sweep(model, task, **options):
    return circuits.patch(model, task, positions="last", progress=False, **options).values


def eap(model, task, **options):
    return circuits.attribute(model, task, "edges", progress=False, **options).values


def compared(found, truth):
    largest = truth.abs().argsort(descending=True)[:_EDGES]
    shares = ((found - truth).abs() / truth.abs())[largest]
    shared = len({*found.abs().topk(10).indices.tolist()} & {*largest[:10].tolist()})
    return f"{100 * shares.median():8.3f}% {(found - truth).abs().max():8.1e} {shared:3}"


def accuracy(name):
    print(f"{name}: the median error, the largest error and how many of the top ten are found, for heads and for EAP")
    for dtype in "float32", "bfloat16":
        model = circuits.load(name, device="cpu", dtype=dtype)
        task = circuits.tasks.ioi(PAIRS, model=model)
        with mock.patch.object(products, "gains_from", return_value=True):
            found = {each: [f(model, task, precision=each) for f in (sweep, eap)] for each in ("full", "fast")}
        if dtype == "bfloat16":
            with mock.patch("interventions.engines.base.can_widen", return_value=False):
                found["all in bfloat16"] = [method(model, task, precision="full") for method in (sweep, eap)]
        model.to(torch.float64)
        truths = [method(model, task) for method in (sweep, eap)]
        tenth, eleventh = truths[0].abs().topk(11).values[-2:].tolist()
        print(f"  The tenth and the eleventh head differ by {tenth - eleventh:.1e}.")
        for label, results in found.items():
            print(f"  {dtype:9}{label:16}", *map(compared, results, truths), flush=True)


def speed(model, task, rounds=4):
    device = next(model.parameters()).device
    if not products.gains_from(torch.bfloat16, device):
        print("This processor is no faster in bfloat16, so precision='fast' computes in float32 on it.")
        return
    for label, method in ("Heads", sweep), ("EAP", eap):
        times = [
            [timed(method, model, task, precision=each)[0] for each in ("full", "fast")] for _ in range(rounds + 1)
        ]
        ratios = [full / fast for full, fast in times[1:]]
        seconds = statistics.median(fast for _, fast in times[1:])
        print(f"{label} with precision='fast': {seconds:.3g} s, {spread(ratios, 2)} times faster than in float32")


def main():
    parts = chosen(__doc__, "speed", *MODELS)
    print(machine())
    for part in parts:
        if part == "speed":
            speed(circuits.load("gpt2", device="cpu"), circuits.tasks.ioi(32))
        else:
            accuracy(part)


if __name__ == "__main__":
    main()
