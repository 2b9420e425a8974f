"""DAS on GPT-2's IOI, beside pyvene's tutorial (Wu et al. 2024, arXiv 2403.07809).

The variable is whether the indirect object is named first or second. The source prompt has two other names. If its
order differs from the clean prompt's, the target is the subject, and otherwise it is still the indirect object. The
test pairs all differ in their order, and have names and templates that training never saw.
"""

import random

import circuits
from benchmarks.timing import machine
from circuits.data import bundled

PUBLISHED = {"r7": 0, "r8": 0.11, "r9": 0.70, "r10": 0.44, "r11": 0.04}
SEEDS, BEST = (0, 1, 2), "r9"  # only the first seed tries the other sites


def pairs(count, half, differing, seed):
    """A task from one half of the names and templates. Its answers are the targets."""
    data, rng, rows = bundled("ioi"), random.Random(seed), []
    for index in range(count):
        io, subject, other_io, other_subject = rng.sample(data["names"][half::2], 4)
        template = rng.choice(data["templates"][half::2])
        setting = {"place": rng.choice(data["places"]), "object": rng.choice(data["objects"])}
        first, differs = index % 2, index // 2 < differing * count / 2

        def prompt(io, subject, io_first, template=template, setting=setting):
            both = f"{io} and {subject}" if io_first else f"{subject} and {io}"
            return template.format(both=both, s2=subject, **setting)

        source = prompt(other_io, other_subject, first != differs)
        rows.append((prompt(io, subject, first), source, f" {subject if differs else io}"))
    return circuits.Task(*zip(*rows, strict=True), name="ioi order")


def main():
    print(machine())
    model = circuits.load("gpt2")
    for seed in SEEDS:
        train, test = pairs(200, 0, 0.5, seed), pairs(100, 1, 1, seed)
        for site, published in PUBLISHED.items() if seed == SEEDS[0] else [(BEST, PUBLISHED[BEST])]:
            subspace = circuits.align(model, train, site, target="answers", seed=seed, progress=False)
            found = subspace.accuracy(model, test, seed=seed, progress=False)
            controls = ", ".join(
                f"{name} {value:.2f}" for name, value in zip(found.names[1:], found.values[1:], strict=True)
            )
            print(
                f"seed {seed}, {site}: {found.mean:.2f} ({found.low:.2f} to {found.high:.2f}), published {published}; "
                f"{controls}; {subspace.seconds:.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
