"""The edge circuits of negation in a DistilBERT for sentiment, and of subject-verb agreement in BERT-base.

Edges are scored by integrated gradients on 64 pairs. The size is the first of `SIZES` that is 90% faithful on 32
others. The circuit is then tested on 128 more, beside as many random edges. The test's adjectives and nouns occur in
neither of the other parts.
"""

import itertools

import circuits
from benchmarks.timing import OUT, chosen, machine

SIZES = 25, 50, 100, 200, 400, 800, 1600, 3200, 6400
GOOD = "good funny interesting clever beautiful exciting enjoyable convincing great charming impressive pleasant"
BAD = "bad boring dull stupid ugly annoying awful tedious terrible silly disappointing painful"
THINGS = "film story acting script ending music plot dialogue movie book cast show"
NOUNS = "key door girl boy car tree book farmer house dog teacher road doctor window horse pilot"


def half(words, held_out):
    return words.split()[held_out::2]


def negation(held_out):
    """'The film was not good.' against 'The film was very good.' In half of the pairs, the adjective is a bad one."""
    templates = "The {} was {} {}.", "I think the {} is {} {}.", "This {} is {} {}, to be honest."
    adjectives = [(word, "NEGATIVE", "POSITIVE") for word in half(GOOD, held_out)]
    adjectives += [(word, "POSITIVE", "NEGATIVE") for word in half(BAD, held_out)]
    rows = [
        (template.format(thing, "not", word), template.format(thing, "very", word), right, wrong)
        for template, thing, (word, right, wrong) in itertools.product(templates, half(THINGS, held_out), adjectives)
    ]
    return circuits.Task(*map(list, zip(*rows, strict=True)), name="negation")


def agreement(held_out):
    """'The keys near the door [MASK] here.' against 'The key near the door [MASK] here.'"""
    nouns, rows = itertools.permutations(half(NOUNS, held_out), 2), []
    for (subject, other), place, many, others in itertools.product(nouns, ("near", "behind"), (0, 1), (0, 1)):
        clean, corrupt = (
            f"The {subject}{'s' * plural} {place} the {other}{'s' * others} [MASK] here." for plural in (many, 1 - many)
        )
        rows.append((clean, corrupt, ("is", "are")[many], ("are", "is")[many]))
    return circuits.Task(*map(list, zip(*rows, strict=True)), name="agreement")


STUDIES = {
    "negation": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", negation),
    "agreement": ("bert-base-uncased", agreement),
}


def study(name, pairs):
    model, test = circuits.load(name), pairs(held_out=True).sample(128)
    train, validation, _ = pairs(held_out=False).split(64, 32)
    scores = circuits.attribute(model, train, "edges", steps=5, progress=False)
    for size in SIZES:
        circuit = scores.circuit(size)
        if circuits.faithfulness(model, validation, circuit, progress=False).size_for(0.9):
            break
    print(f"{test.name}: {len(circuit)} of {len(scores):,} edges, with {len(circuit.heads)} heads")
    print(f"The model's accuracy is {circuits.evaluate(model, test, 'edges', metric='accuracy').mean:.0%}")
    tested = circuits.faithfulness(model, test, circuit, progress=False)
    print(tested.to_frame().round(3).to_string(index=False), tested.notes()[0], sep="\n")
    print("The strongest edges:", *scores.top(8), flush=True)
    scores.save(OUT / f"{test.name}.safetensors", overwrite=True)


if __name__ == "__main__":
    print(machine())
    for part in chosen(__doc__, *STUDIES):
        study(*STUDIES[part])
