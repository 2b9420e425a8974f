"""What an H100 might take for GPT-2 on 32 IOI pairs. This is arithmetic on counts, and no measurement.

The work runs on the emulated device, which is given a GPU's batches. Each operator takes as long as its arithmetic or
its traffic to memory would at the card's peak, whichever is longer. Python launches operators meanwhile, so the whole
takes at least the longer of those two totals.
"""

import tempfile
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

import circuits
from benchmarks import random_models
from tests.support import second_device

# NVIDIA's data sheet for the H100 SXM, without TF32 or sparsity.
FLOPS = {torch.float32: 67e12, torch.bfloat16: 989e12}
BYTES = 3.35e12
CALL = 10e-6  # an assumption: the seconds that Python and torch take for one operator
_GATHERS = "index", "index_select", "embedding", "gather"  # they read only as much as they write

WORK = {
    "All heads, last token": (circuits.patch, {"positions": "last"}),
    "The same, fast": (circuits.patch, {"positions": "last", "precision": "fast"}),
    "EAP": (circuits.attribute, {"over": "edges"}),
}


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        read, written = (
            [x for x in tree_leaves(each) if isinstance(x, second_device.Elsewhere)] for each in (args, result)
        )
        name = function.overloadpacket.__name__
        self.counts["calls"] += bool(read or written)
        if written and not function.is_view and name not in ("_unsafe_view", "new_empty", "empty"):
            moved = sum(
                min(x.nbytes, x.held.untyped_storage().nbytes())
                for x in written + (written if name in _GATHERS else read)
            )
            formula = flop_registry.get(function.overloadpacket)
            flops = formula(*args, **(kwargs or {}), out_val=result) if formula else 0
            seconds = max(moved / BYTES, flops and flops / FLOPS[written[0].dtype])
            self.counts.update(flops=flops, bytes=moved, seconds=seconds)
        return result


def main():
    task = circuits.tasks.ioi(32)
    with tempfile.TemporaryDirectory() as folder, second_device.Factories():
        random_models.save("gpt2", folder)
        model = circuits.load(folder, device=str(second_device.DEVICE))
        circuits.attribute(model, task[:1], "edges", progress=False)  # the checks that are made once
        print(f"{'':24}{'GFLOP':>8}{'GB':>8}{'calls':>8}{'card ms':>10}{'Python ms':>10}")
        for label, (method, options) in WORK.items():
            with Counting() as counting:
                method(model, task, progress=False, **options)
            found = counting.counts
            totals = f"{found['flops'] / 1e9:8.0f}{found['bytes'] / 1e9:8.1f}{found['calls']:8,}"
            print(f"{label:24}{totals}{1e3 * found['seconds']:10.1f}{1e3 * CALL * found['calls']:10.0f}", flush=True)


if __name__ == "__main__":
    main()
