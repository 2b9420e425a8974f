"""Timing on a noisy machine: the sides take turns, and the figure is the median of the rounds' ratios."""

import argparse
import os
import platform
import signal
import statistics
import time
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from unittest import mock

import torch
from torch.utils.flop_counter import FlopCounterMode

DATA = Path(os.environ.get("CIRCUITS_DATA", Path(__file__).parents[2] / "shared" / "data"))
OUT = Path("out/benchmarks")


def data(name):
    if not (DATA / name).exists():
        raise SystemExit(f"{DATA / name} is missing. Set CIRCUITS_DATA as docs/benchmarks.md describes.")
    return DATA / name


def kept(name, find):
    """The result that an earlier run saved under this name, or else a new one."""
    import circuits  # the peers' virtualenvs have this module, but not our library

    path = OUT / f"{name}.safetensors"
    if not path.exists():
        find().save(path)
    return circuits.read(path)


def chosen(description, *parts):
    """The parts of a benchmark to run: all, or the one that `--only` names."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    return [only] if only else parts


def timed(function, *arguments, **options):
    """Seconds, and the result."""
    start = time.perf_counter()
    result = function(*arguments, **options)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def paced(unit, function, every=8):
    """Seconds, the same in multiples of `unit()`, and the result, for a call too long for the machine to stay steady.

    The call is paused every few seconds to time the unit, and each stretch is divided by the unit at its two ends.
    """
    stretches, units = [], [unit()]

    def pause(*_):
        nonlocal start
        stretches.append(time.perf_counter() - start)
        units.append(unit())
        signal.alarm(every)
        start = time.perf_counter()

    previous, start = signal.signal(signal.SIGALRM, pause), time.perf_counter()
    signal.alarm(every)
    try:
        result = function()
        signal.alarm(0)
        pause()
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)
    return sum(stretches), sum(2 * t / (a + b) for t, (a, b) in zip(stretches, pairwise(units), strict=True)), result


def matmul_peaks(device="cpu", seconds=1.0):
    """The FLOP/s that each back end sustains at this moment, on a large float32 product of GPT-2's width.

    They take turns. These are the libraries' own calls, with nothing of ours around them.
    """
    x, weight, out = (torch.ones(shape, device=device) for shape in ((2048, 768), (768, 3072), (2048, 3072)))
    products = {"torch": lambda: torch.mm(x, weight, out=out)}
    if x.is_cpu and torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.T.contiguous(), len(x))
        products["oneDNN"] = lambda: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], "")
    times = {name: [] for name in products}
    while sum(map(sum, times.values())) < seconds:
        for name, product in products.items():
            times[name].append(timed(product)[0])
    return {name: 2 * len(x) * weight.numel() / statistics.median(each) for name, each in times.items()}


def flops(function):
    """The FLOPs in the matrix products and the attention of one call. Torch has no formula for a CPU's attention."""

    def attention(q, k, *_, **__):
        return 4 * q.numel() * k[-2]

    forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    formulas = {forward: attention, backward: lambda _, *shapes, **__: 5 * attention(*shapes) // 2}
    # Torch's own products are counted, which fill out no rows.
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    with mock.patch.dict(os.environ, CIRCUITS_PRODUCTS="torch"), counter:
        function()
    return counter.get_total_flops()


def spread(values, digits=1):
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def machine():
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    processor = names[0].split(": ")[1] if names else platform.processor()
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformer-lens"))
    return f"{processor}, {torch.get_num_threads()} threads, {libraries}"
