"""Time and memory at ten times the pairs and ten times the length, and EAP's memory on a model of 1B parameters.

Prompts are random tokens that differ from the fourth on. Time is counted in the FLOP/s that the machine has at that
moment, so that its drift cancels. Arithmetic is the FLOPs in products and attention. Each size has its own process.
"""

import tempfile
from functools import partial

import numpy as np

import circuits
from benchmarks import random_models
from benchmarks.memory import in_fresh_process, peak_mib
from benchmarks.timing import chosen, flops, machine, matmul_peaks, paced, timed

JOBS = {
    "heads, last token": partial(circuits.patch, over="heads", positions="last"),
    "MLPs, all positions": partial(circuits.patch, over="mlps"),
    "EAP": partial(circuits.attribute, over="edges"),
}


def random_task(pairs, length):
    clean = np.random.default_rng(0).integers(1000, 20_000, (pairs, length))
    corrupt = clean + (np.arange(length) == 3)
    return circuits.Task(clean, corrupt, clean[:, 1], clean[:, 2])


def measured(pairs, length):
    model, task, found = circuits.load("gpt2", device="cpu"), random_task(pairs, length), {}
    for name, job in JOBS.items():
        run = partial(job, model, progress=False)
        run(task[:1])  # the checks that are made once for a model
        work = flops(partial(run, task[:2])) * pairs / 2
        peak, (seconds, units, _) = peak_mib(
            partial(paced, lambda: 1 / matmul_peaks(seconds=0.3)["torch"], partial(run, task), 4), True
        )
        found[name] = seconds, units, work, peak
    return found


def growth():
    usual = None
    for pairs, length in (32, 16), (320, 16), (32, 160):
        found = in_fresh_process(measured, pairs, length)
        usual = usual or found
        for name, (seconds, units, work, peak) in found.items():
            ratios = f"time x{units / usual[name][1]:.1f}, arithmetic x{work / usual[name][2]:.1f}"
            print(f"{pairs} pairs of {length} tokens, {name}: {seconds:.1f} s, {ratios}, {peak:,.0f} MiB", flush=True)


def eap(folder):
    model = circuits.load(folder, device="cpu")
    peak, (seconds, scores) = peak_mib(partial(timed, circuits.attribute, model, circuits.tasks.ioi(16), "edges"), True)
    return peak, seconds, len(scores), scores.engine


def large():
    with tempfile.TemporaryDirectory() as folder:
        weights = in_fresh_process(random_models.save, "1b", folder) / 2**20
        peak, seconds, edges, engine = in_fresh_process(eap, folder)
    print(f"1B, {edges:,} edges, 16 pairs, {engine}: {seconds:.0f} s, {peak:,.0f} MiB", end=", ")
    print(f"{peak / weights:.2f} times its weights of {weights:,.0f} MiB", flush=True)


if __name__ == "__main__":
    parts = chosen(__doc__, "growth", "large")
    print(machine())
    for benchmark in growth, large:
        if benchmark.__name__ in parts:
            benchmark()
