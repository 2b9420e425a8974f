"""Three easy tasks for the toy encoders to learn in turn."""

import random

import circuits
from circuits.continual import Split


def split(name, words, flipped=False):
    """The class is the word that a text has, among others that say nothing."""
    rng, filler = random.Random(name), ["the", "old", "young", "said", "that", "ran"]
    labels = [index % 2 for index in range(48)]
    texts = [" ".join([words[label], *rng.choices(filler, k=rng.randint(1, 3))]) for label in labels]
    whole = circuits.Labelled(texts, [label ^ flipped for label in labels], name=name)
    return Split(whole[:32], whole[32:])


TASKS = [split("a", ["nurse", "pilot"]), split("b", ["queen", "king"]), split("c", ["Paris", "York"])]
