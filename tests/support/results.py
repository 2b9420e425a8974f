"""One small result of every kind, from the toys."""

from dataclasses import replace

import circuits
from circuits import evals
from circuits.continual import Settings, Split, learn
from circuits.studies import reserve
from circuits.studies.bias.mitigation import Mitigation
from circuits.studies.reserve.study import combined
from circuits.tuning.weights import Recipe
from tests.support import dense_graphs, feature_oracle, language, toys

HOSTILE = "</script><img src=x onerror=alert(1)>"
QUICK = Settings(Recipe(0.01, 1, 8), Recipe(0.01, 1, 8), max_length=16)
SPLITS = [
    Split(*(circuits.Labelled(language.SENTENCES[first::4], "ab" * 6, name=name) for first in (0, 1))) for name in "ab"
]


def every_kind(model, encoder, name="task"):
    """`model` is the toy with a known circuit, `encoder` a BERT's folder, and `name` is the text of a user."""
    task, texts = toys.known_task()[::3], language.SENTENCES[::4]
    task.name = name
    edges, heads = circuits.attribute(model, task, "edges"), circuits.patch(model, task)
    circuit, subnetworks = edges.circuit(8), circuits.Subnetworks(model, task)
    family = subnetworks.family([0.3, 0.6], 2, steps=3)
    tuned = circuits.finetune(model, texts, "a1.h2", epochs=2, lr=0.03, batch_size=4, validation=0.2)
    before, after = (evals.minimal_pairs(each, task) for each in (model, tuned))
    corpus = circuits.Corpus(texts, [name, "b"] * 6, name=name)
    classes = reserve.classify(model, corpus, shares=[0.5])
    curves = reserve.degradation({name: model}, corpus, kinds=["top", "random"], shares=[0.5, 0.8], prompt=name)
    labelled = [circuits.Labelled(texts, "ab" * 6, name=each) for each in (name, "b")]
    features = feature_oracle.random_dictionary("r1", model.cfg.d_model, k=3).labelled({0: name, 1: name})
    found = [
        replace(found := circuits.describe(model, task, "a1.h2"), examples=({**found.examples[0], "clean": name},)),
        circuits.feature_edges(model, task, [*features[:6], features.error]),
        replace(
            found := circuits.describe(model, task, features[0]),
            contexts=({"tokens": [name, " b"], "activations": [0.0, 1.5], "peak": 1},),
        ),
        subspace := circuits.align(model, task, "r1", steps=3),
        subspace.accuracy(model, task),
        heads,
        circuit,
        circuits.total_effect(model, task),
        replace(found := circuits.behaviour(model, task), labels=dict.fromkeys(found.labels, name)),
        replace(found := circuits.logit_lens(model, task), tokens=(name, *found.tokens[1:])),
        replace(found := circuits.generate(model, texts[:2], max_new_tokens=2), prompts=(name, "b"), texts=("a", name)),
        circuits.greedy(model, task, size=2),
        circuits.prune(model, task, "nodes", 3, steps=4, validation=task),
        circuits.stability(circuits.patch, model, task, 2, size=2),
        circuits.faithfulness(model, task, edges, sizes=[4, 16, 64]),
        replace(found := circuits.explore(model, task, edges, sizes=[4, 30]), tokens=(name, *found.tokens[1:])),
        dense_graphs.random_graph(tokens=("The", name, " said"), word=name),
        replace(circuits.attribution_graph(model, "The nurse said", max_nodes=8).check(model, top=4), target=name),
        circuits.roc(edges, circuit),
        circuits.attribute(model, task, "edges", positions="spans").circuit(14),
        circuits.hypothesis_tests(model, task, circuit, references=8, quantile=0.5),
        circuits.compare(model, task, {name: edges, "b": circuit}),
        replace(found := circuits.sinks(model, texts), words=(name, *found.words[1:])),
        circuits.interference(model, {name: task, "b": task.swapped()}),
        circuits.attention_targets(model, texts),
        learn(
            encoder, [Split(each[:8], each[8:]) for each in labelled], ["probe", "finetune"], orders=2, settings=QUICK
        ),
        after - before,
        tuned.finetuning,
        Mitigation.of({"nothing": [before], "nie": [after]}, {"nie": 792}, runs=1),
        classes,
        combined(curves, [classes], classified=name),
        family,
        subnetworks.generalisation(family, {name: task}),
        circuits.behaviour(model, task, judge=lambda text: "she" in text, max_new_tokens=1),
        circuits.steering(
            model, [texts[0]] * 2, task, "r1", judge=lambda text: "she" in text, texts=texts[:2], max_new_tokens=1
        ),
        circuits.probe(model, labelled[0]),
        circuits.fit_lens(model, texts, steps=2),
        circuits.composition(model),
        circuits.copying(model),
        circuits.compare(model, {name: task, "b": task.swapped()}, {name: edges, "b": circuit}),
        subnetworks.interaction(["a0.h1", "a1.h2"], task, pairs=1, controls=1),
    ]
    named = {}
    for index, result in enumerate(found):  # the first of each class goes by the class's name
        kind = type(result).__name__
        named[f"{kind} {index}" if kind in named else kind] = result
    return named
