"""Three easy tasks for the toy encoders to learn in turn."""

import random
from itertools import product

import circuits
from circuits.continual import Split


def split(name, words, flipped=False):
    """The class is the word that a text has, among others that say nothing."""
    rng, filler = random.Random(name), ["the", "old", "young", "said", "that", "ran"]
    labels = [index % 2 for index in range(48)]
    endings = rng.sample([ending for length in (1, 2, 3) for ending in product(filler, repeat=length)], len(labels))
    texts = [" ".join([words[label], *ending]) for label, ending in zip(labels, endings, strict=True)]
    whole = circuits.Labelled(texts, [label ^ flipped for label in labels], name=name)
    return Split(whole[:32], whole[32:])


TASKS = [split("a", ["nurse", "pilot"]), split("b", ["queen", "king"]), split("c", ["Paris", "York"])]
