"""Three easy tasks for the toy encoders to learn in turn, and a way to interrupt that."""

import random
from itertools import product

import pytest

import circuits
from circuits.continual import Split, methods
from circuits.tuning import weights


def split(name, words, flipped=False):
    """The class is the word that a text has, among others that say nothing."""
    rng, filler = random.Random(name), ["the", "old", "young", "said", "that", "ran"]
    labels = [index % 2 for index in range(48)]
    endings = rng.sample([ending for length in (1, 2, 3) for ending in product(filler, repeat=length)], len(labels))
    texts = [" ".join([words[label], *ending]) for label, ending in zip(labels, endings, strict=True)]
    whole = circuits.Labelled(texts, [label ^ flipped for label in labels], name=name)
    return Split(whole[:32], whole[32:])


TASKS = [split("a", ["nurse", "pilot"]), split("b", ["queen", "king"]), split("c", ["Paris", "York"])]


def resumed(run, stop, checkpoint):
    """What `run` gives once it is interrupted at the step `stop` and called again, and the steps of both calls."""
    steps, schedule = [], weights._schedule

    def interrupted(*arguments):
        steps.append(1)
        if len(steps) == stop:
            raise KeyboardInterrupt
        schedule(*arguments)

    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(weights, "_schedule", interrupted)
        patched.setattr(methods, "_SAVE_EVERY", 0)
        with pytest.raises(KeyboardInterrupt):
            run(checkpoint=checkpoint)
        return run(checkpoint=checkpoint), len(steps)
