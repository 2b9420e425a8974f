"""Peak resident memory of last-token head patching on GPT-2, at 128 and at 1,280 pairs.

Each size runs in a fresh process. The peak is reset after loading, so that the load cannot hide it. Linux only.
"""

import re
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import circuits
from benchmarks.timing import data, machine, timed


def peak_mib(function, with_result=False):
    """The highest resident memory of this process during a call."""
    Path("/proc/self/clear_refs").write_text("5")
    result = function()
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    return (peak, result) if with_result else peak


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def patching(pairs):
    model = circuits.load("gpt2", device="cpu")
    task = circuits.tasks.professions(pairs, words=data("professions/professions.json"))
    return timed(peak_mib, lambda: circuits.patch(model, task, positions="last", metric="nie", progress=False))


def main():
    print(machine())
    peaks = []
    for pairs in 128, 1280:
        seconds, peak = in_fresh_process(patching, pairs)
        peaks.append(peak)
        print(f"{pairs:>5} pairs: {peak:.0f} MiB, {seconds:.0f} s", flush=True)
    print(f"growth: {100 * (peaks[1] / peaks[0] - 1):+.1f}%")


if __name__ == "__main__":
    main()
