"""Every long method as a small call, to be interrupted, starved of memory, shared out, or moved to another device."""

import re
from dataclasses import fields
from pathlib import Path

import numpy as np
import torch

import circuits
from circuits import evals
from circuits.studies import reserve
from tests.support import feature_oracle, language, toys
from tests.support.tiers import slow

TASK, TEXTS = toys.mixed_task()[:5], language.texts(7, 9)
TEXTS += TEXTS[:1]
# The example of the architecture page, which has to pass all that the library's own methods do.
(NEW_METHOD,) = re.findall(
    r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/architecture.md").read_text("utf-8"), re.S
)
exec(NEW_METHOD, _defined := {})
activation_change = _defined["activation_change"]
_STEPS = {"steps": 4, "batch_size": 3}

_ATTENTION = circuits.metrics.attention("a2.h1", "who")
_LABELLED = circuits.Labelled(language.SENTENCES[:16], "ab" * 8)
_FEATURES = [feature_oracle.random_dictionary(site, count=6, k=2) for site in ("r1", "m2")]


def _edges(model):
    return circuits.Circuit.of(model, circuits.Circuit.of(model, "edges").names[::7])


def _subnetworks(model, **options):
    subnetworks = circuits.Subnetworks(model, TASK)
    return subnetworks.family([0.5], 3, **_STEPS, **options)


def _interaction(model, **options):
    return circuits.Subnetworks(model, TASK).interaction(["a0.h1", "a1.h2"], TASK, pairs=1, controls=1, **options)


CALLS = {
    "patch": lambda m, **o: circuits.patch(m, TASK, "mlps", positions=["who", "last"], batch_size=2, **o),
    "one pair": lambda m, **o: circuits.patch(m, TASK[0], "mlps", positions="each", source="mean", **o),
    "screening": lambda m, **o: circuits.patch(m, TASK, top=2, source="position_mean", batch_size=3, **o),
    "a new method": lambda m, **o: activation_change(m, TASK, "nodes", positions=["who", -1], batch_size=2, **o),
    "total_effect": lambda m, **o: circuits.total_effect(m, TASK, metric="kl", batch_size=1, **o),
    "behaviour": lambda m, **o: circuits.behaviour(m, TASK, top=2, batch_size=2, **o),
    "patterns": lambda m, **o: circuits.patch(m, TASK, ["a0.h1<pattern>", "a1.h2<pattern>"], batch_size=2, **o),
    "tracing": lambda m, **o: circuits.patch(
        m,
        TASK[:2].noised("who", samples=3),
        "mlps",
        positions="who[-1]",
        direction="denoise",
        window=2,
        batch_size=2,
        **o,
    ),
    "knockout": lambda m, **o: circuits.knockout(m, TASK, keys="who", window=2, batch_size=2, **o),
    "logit_attribution": lambda m, **o: circuits.logit_attribution(m, TASK, batch_size=2, **o),
    "logit_lens": lambda m, **o: circuits.logit_lens(m, TASK, batch_size=2, **o),
    "describe": lambda m, **o: circuits.describe(m, TASK, "a1.h2", batch_size=3, **o),
    "greedy": lambda m, **o: circuits.greedy(m, TASK, "mlps", 2, batch_size=3, **o),
    "path_patch": lambda m, **o: circuits.path_patch(m, TASK, "mlps", "a2.h1", batch_size=2, **o),
    "attribute": lambda m, **o: circuits.attribute(m, TASK, "edges", steps=2, batch_size=2, **o),
    "expected": lambda m, **o: circuits.attribute(m, TASK, "mlps", method="expected", steps=2, batch_size=2, **o),
    "atp*": lambda m, **o: circuits.attribute(m, TASK, "qkv", method="atp*", batch_size=2, **o),
    "acdc": lambda m, **o: circuits.acdc(m, TASK[:3], 0.02, prefilter=25, batch_size=2, **o),
    "diffmask": lambda m, **o: circuits.diffmask(m, TASK, size=2, **_STEPS, **o),
    "prune": lambda m, **o: circuits.prune(
        m, TASK, "nodes", 5, constraint="lagrangian", validation=TASK[:3], **_STEPS, **o
    ),
    "nested_masks": lambda m, **o: circuits.nested_masks(m, TASK, steps=4, **o),
    "discover": lambda m, **o: circuits.discover(m, TASK, "nodes", 3, swaps=1, **_STEPS, **o),
    "evaluate": lambda m, **o: circuits.evaluate(m, TASK, _edges(m), metric="kl", batch_size=2, **o),
    "faithfulness": lambda m, **o: circuits.faithfulness(m, TASK, circuits.Circuit.of(m, "mlps"), batch_size=2, **o),
    "hypothesis_tests": lambda m, **o: circuits.hypothesis_tests(
        m, TASK, ["a0.h1", "m1"], references=2, quantile=0.1, batch_size=2, **o
    ),
    "features": lambda m, **o: circuits.patch(m, TASK, _FEATURES, source="mean", batch_size=3, **o),
    "feature_edges": lambda m, **o: circuits.feature_edges(m, TASK, _FEATURES, batch_size=3, **o),
    "align": lambda m, **o: circuits.align(m, TASK, "r2", 2, **_STEPS, **o),
    "family": _subnetworks,
    "interaction": _interaction,
    "sinks": lambda m, **o: circuits.sinks(m, TEXTS, batch_size=3, **o),
    "attention_targets": lambda m, **o: circuits.attention_targets(m, TEXTS, **o),
    "an inner metric": lambda m, **o: circuits.patch(m, TASK, "mlps", metric=_ATTENTION, batch_size=2, **o),
    "probe": lambda m, **o: circuits.probe(m, _LABELLED, ["r1", "a1.h2"], batch_size=4, **o),
    "tuned lens": lambda m, **o: circuits.fit_lens(m, TEXTS, steps=4, **o),
    "jacobian lens": lambda m, **o: circuits.fit_lens(m, TEXTS[:4], "jacobian", skip=1, **o),
    "steering": lambda m, **o: circuits.steering(
        m,
        TASK[:2],
        TASK,
        ["r1", "m1"],
        [1, 3],
        judge=lambda text: len(text) / 40,
        texts=TEXTS[:2],
        max_new_tokens=2,
        **o,
    ),
    "interference": lambda m, **o: circuits.interference(m, {"a": TASK, "b": TASK.swapped()}, batch_size=2, **o),
    "rank_heads": lambda m, **o: reserve.rank_heads(m, TEXTS, batch_size=3, **o),
    "minimal_pairs": lambda m, **o: evals.minimal_pairs(m, TASK, engine="hooks", **o),
    "perplexities": lambda m, **o: reserve.perplexities(m, TEXTS, [[], reserve.mask(m, "heads", 0.4)], **o),
}
# Between them, these go through each loop and each kind of site.
_USUAL = "patch", "attribute", "acdc", "prune", "features", "sinks", "perplexities"


def names(but=()):
    """The names of the calls, for `parametrize`. `make test` makes the usual ones, and CI all of them."""
    chosen = [name for name in CALLS if name not in but]
    return [name for name in chosen if name in _USUAL] + slow(*(name for name in chosen if name not in _USUAL))


def contents(result):
    """The names and the numbers of a result."""
    if isinstance(result, np.ndarray):
        return {"values": torch.from_numpy(result)}
    found = {field.name: getattr(result, field.name) for field in fields(result)}
    if isinstance(result, circuits.results.Table):
        found["values"] = torch.tensor(result.to_frame().select_dtypes(float).fillna(0).to_numpy(), device="cpu")
    return {name: value for name, value in found.items() if isinstance(value, torch.Tensor | tuple)}


def numbers(result):
    """What was measured, without counts and choices."""
    measured = "total", "values", "sums", "dots", "margins", "logit_diff", "member_distances", "bases"
    found = [x for name, x in contents(result).items() if name in measured]
    return torch.cat([(x[1] if x.ndim == 4 else x).flatten() for x in found])


def same(ours, theirs, tolerance=0.0):
    ours, theirs = contents(ours), contents(theirs)
    assert ours.keys() == theirs.keys()
    for name, value in ours.items():
        if isinstance(value, tuple):
            assert value == theirs[name], name
        else:
            torch.testing.assert_close(value, theirs[name], atol=tolerance, rtol=tolerance, equal_nan=True)
