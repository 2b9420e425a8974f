"""Head patching and EAP on a GPU, beside the peers of the CPU benchmarks, on random weights that need no download."""

import argparse
import tempfile

import torch

import circuits
from benchmarks import attribution, patching, precision, random_models
from benchmarks.timing import machine


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=random_models.SIZES, default=["gpt2", "1b"])
    parser.add_argument("--pairs", type=int, default=32)
    parser.add_argument("--device", default="cuda", help="cpu only tries the script out")
    parser.add_argument("--no-auto-circuit", action="store_true", help="leave out the peer that pip must install")
    options = parser.parse_args()
    if options.device != "cpu" and not torch.cuda.is_available():
        raise SystemExit(
            "torch sees no GPU. Install a CUDA build, or try the script out with --device cpu --sizes tiny."
        )
    print(machine(), "on", "the CPU" if options.device == "cpu" else torch.cuda.get_device_name(options.device))
    task = circuits.tasks.ioi(options.pairs)
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as folder:
            print(f"\n{size}: {random_models.save(size, folder) / 2**20:,.0f} MiB of weights")
            model = circuits.load(folder, device=options.device)
            for positions in "last", "all":
                patching.compare(model, task, positions, "logit_diff", rounds=4)
            # auto-circuit runs on TransformerLens 2, which loads only the models that it knows by name.
            attribution.edges(model, task, folder, with_auto_circuit=size == "gpt2" and not options.no_auto_circuit)
            if options.device != "cpu":
                torch.cuda.reset_peak_memory_stats(options.device)
                attribution.eap(model, task)
                print(f"  peak GPU memory: {torch.cuda.max_memory_allocated(options.device) / 2**20:,.0f} MiB")
            precision.speed(model, task)
            del model
            model = circuits.load(folder, device=options.device, dtype="bfloat16")
            print("With the weights in bfloat16:")
            precision.speed(model, task)
            fast, full = (precision.sweep(model, task, precision=each) for each in ("fast", "full"))
            print(f"  median error, largest error and shared top ten of 'fast': {precision.compared(fast, full)}")
            del model


if __name__ == "__main__":
    main()
