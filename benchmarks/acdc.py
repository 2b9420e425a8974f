"""ACDC on GPT-2 with 16 IOI pairs at threshold 0.01: exact, pre-filtered, and in auto-circuit.

Times are counted in plain forward passes, which are timed throughout, so that the machine's drift cancels.
auto-circuit would take many hours, so its total is extrapolated from evenly spaced edge tests, taken before,
between and after our runs.
"""

import statistics
from functools import partial

import circuits
from benchmarks.peers import auto_circuit, plain_pass
from benchmarks.timing import machine, paced, spread


def main():
    print(machine())
    model, (task, held_out) = circuits.load("gpt2", device="cpu"), circuits.tasks.ioi(144).split(16)
    plain, hours, theirs, runs = plain_pass(task), [], [], {}
    circuits.patch(model, task[:1], "input->logits")  # the checks that are made once for a model
    with auto_circuit() as ask:
        for index, label in enumerate(["pre-filtered", "exact", None]):
            seconds = ask("acdc", task, offset=(index + 0.5) / 3, samples=8)["seconds"]
            hours.append(seconds / 3600)
            theirs.append(seconds / plain())
            if label:
                run = partial(circuits.acdc, model, task, 0.01, prefilter=label != "exact")
                runs[label] = paced(partial(plain, 1), run)
    peer = statistics.median(theirs)
    print(f"auto-circuit, extrapolated: {spread(hours)} hours, {peer:,.0f} plain passes")
    for label, (seconds, passes, circuit) in runs.items():
        kl = circuits.evaluate(model, held_out, circuit, metric="kl", progress=False)
        print(
            f"{label}: {seconds:.0f} s, {passes:.0f} plain passes, {peer / passes:.0f} times faster than auto-circuit"
        )
        print(f"  {circuit.settings['tests']:,} tests, {len(circuit)} edges")
        print(f"  held-out KL {kl.mean:.3f} ({kl.low:.3f} to {kl.high:.3f})")
    print(f"the pre-filter is {runs['exact'][1] / runs['pre-filtered'][1]:.1f} times faster")


if __name__ == "__main__":
    main()
