"""Host reads, copies to the device and operator calls, for a unit of each method's work.

A GPU idles whenever Python waits for one of its values, and on small models it is only as fast as Python can launch
operators. These counts show both without a GPU, on an emulated device. The model has GPT-2's layers and heads.

Each method runs twice, with less work and with more. The difference leaves out what a call does only once.
"""

import tempfile
from collections import Counter

import circuits
from benchmarks import random_models
from benchmarks.timing import chosen
from tests.support import second_device

TASK = circuits.tasks.ioi(2)
SHARED = {"engine": "fused", "progress": False}


def repeated(times):
    """Pairs for so many equal batches of two."""
    return TASK[[0, 0] * times]


def sweep(model, n, **options):
    circuits.patch(model, repeated(n), batch_size=2, **SHARED, **options)


def attribution(model, n, **options):
    circuits.attribute(model, repeated(n), batch_size=2, **SHARED, **options)


def pruning(model, steps, **options):
    circuits.prune(model, repeated(2), steps=steps, batch_size=2, warm_start=False, **SHARED, **options)


def diffmask(model, steps):
    circuits.diffmask(model, repeated(2), size=2, steps=steps, batch_size=2, **SHARED)


def nested(model, steps):
    circuits.nested_masks(model, TASK, "heads", steps=steps, **SHARED)


# Each unit's method, the two amounts of work, and the method's options.
UNITS = {
    "a batch of a last-token sweep": (sweep, (1, 2), {"positions": "last"}),
    "a batch of a sweep at all positions": (sweep, (1, 2), {}),
    "a batch of attribution to heads": (attribution, (1, 2), {}),
    "a batch of EAP": (attribution, (1, 2), {"over": "edges"}),
    "a batch of integrated gradients": (attribution, (1, 2), {"over": "edges", "steps": 3}),
    "a step of pruning heads": (pruning, (2, 10), {"over": "heads", "size": 2}),
    "a step of pruning edges": (pruning, (2, 10), {"size": 10}),
    "a step of DiffMask+": (diffmask, (2, 10), {}),
    "a step of nested masks": (nested, (2, 10), {}),
}


def counted(model, unit):
    """The counts for one unit of work."""
    method, (less, more), options = UNITS[unit]
    found = []
    for amount in 1, less, more:  # the first call checks the engine
        second_device.COUNTS.clear()
        method(model, amount, **options)
        found.append(Counter(second_device.COUNTS))
    return {name: (found[2][name] - found[1][name]) / (more - less) for name in ("reads", "copies", "calls")}


def main():
    units = chosen(__doc__, *UNITS)
    with tempfile.TemporaryDirectory() as folder, second_device.Factories():
        random_models.save("narrow", folder)
        model = circuits.load(folder, device=str(second_device.DEVICE))
        print(f"{'':40}{'reads':>10}{'copies':>10}{'calls':>10}")
        for unit in units:
            print(f"{unit:40}" + "".join(f"{count:10,.1f}" for count in counted(model, unit).values()), flush=True)


if __name__ == "__main__":
    main()
