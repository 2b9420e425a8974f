"""Every causal family that transformers has, as a tiny random model, against brute force. It prints the docs' table.

Each kind of site is patched by both engines, at all tokens and at the last, and by plain hooks on the Hugging Face
model. Edges must meet the four identities of `tests.support.families.identities` on both engines, and the engines must
agree on their attribution and on a random circuit. All errors are shares of the largest effect.

Give names of families to try only those.
"""

import logging
import sys
import tempfile
import warnings
from collections import defaultdict

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import circuits
from interventions.core.errors import UnsupportedModel
from tests.support.edge_oracle import some_edges
from tests.support.families import TASK, FamilyOracle, error, identities, save, sites_of

LIMIT = 1e-4


class Unchecked(Exception):
    """The oracle does not know a module's name or layout."""


def site_errors(model, oracle, sites, engines):
    for positions in "all", "last":
        ours = [circuits.patch(model, TASK, sites, positions=positions, engine=e, progress=False) for e in engines]
        try:
            theirs = oracle.effects(TASK, ours[0].names, last=positions == "last")
            # One neuron's effect can be as small as float32's rounding, so neurons are measured by their MLPs' effects.
            largest = oracle.effects(TASK, [site.partition(".n")[0] for site in sites], last=positions == "last")
        except (StopIteration, RuntimeError, AttributeError) as failure:
            raise Unchecked from failure
        yield from (error(scores.per_pair, theirs, largest.abs().max()) for scores in ours)


def edge_errors(model, oracle, engines):
    for engine in engines:
        try:
            errors = identities(model, oracle, engine).values()
        except StopIteration as failure:
            raise Unchecked from failure
        yield from errors
    names = circuits.Circuit.of(model, "edges").names
    kept = some_edges(names, len(names) // 2)
    yield error(
        *(circuits.evaluate(model, TASK, kept, engine=e, progress=False).per_pair for e in (engines[0], "hooks"))
    )
    yield error(
        *(circuits.attribute(model, TASK, "edges", engine=e, progress=False).values for e in (engines[0], "hooks"))
    )


def verdict(errors, seen):
    try:
        errors = list(errors)
    except UnsupportedModel:
        return "No"
    except Unchecked:
        return "Unchecked"
    seen += errors
    return "Yes" if max(errors) < LIMIT else f"WRONG by {max(errors):.1g}"


def tried(kind, folder, seen):
    try:
        oracle = FamilyOracle(save(kind, folder))
        oracle.logits([0, 1, 2])
    except Exception:
        return ("Untried",)
    try:
        model = circuits.load(folder, device="cpu")
        engine = circuits.total_effect(model, TASK, progress=False).engine
    except ValueError:
        return ("Refused",)
    engines = list(dict.fromkeys([engine, "hooks"]))
    found = [
        verdict(site_errors(model, oracle, sites, engines), seen) if sites else "No"
        for sites in sites_of(model).values()
    ]
    return engine.capitalize(), *found, verdict(edge_errors(model, oracle, engines), seen)


def main(kinds):
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    transformers.logging.disable_progress_bar()
    groups, seen = defaultdict(list), []
    for kind in kinds or sorted(set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) - {"bert", "roberta"}):
        with tempfile.TemporaryDirectory() as folder:
            outcome = tried(kind, folder, seen)
        print(kind, *outcome, file=sys.stderr)
        groups[outcome].append(kind)
    print("| Families | Count | Engine | Heads | MLPs | Neurons | Stream | Edges |\n" + "|---" * 8 + "|")
    for outcome, found in sorted(groups.items(), key=lambda item: (item[0][0], -item[0].count("Yes"))):
        print("| " + " | ".join([", ".join(found), str(len(found)), *outcome]) + " |")
    print(f"The largest error was {max(seen):.1g} of the largest effect.")


if __name__ == "__main__":
    main(sys.argv[1:])
