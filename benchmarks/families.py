"""Every causal family that transformers has, as a tiny random model, against brute force. It prints the docs' table.

Each kind of site is patched by both engines, at all tokens and at the last, and by plain hooks on the Hugging Face
model. Edges must meet the identities of `tests.support.families.identities` on both engines, their attribution must
match finite differences, and the engines must agree on it and on a random circuit. All errors are shares of the
largest effect.

Each family's outcome is kept in a file. A second run tries only those that are missing there or went wrong, or else
the families that you name.
"""

import argparse
import json
import logging
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import circuits
from interventions.core.errors import UnsupportedModel
from interventions.model.stream import require_edges
from tests.support.edge_oracle import some_edges
from tests.support.families import SLOPES, TASK, FamilyOracle, error, identities, save, sites_of, slopes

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


def verdict(errors, seen, limit=LIMIT):
    try:
        errors = list(errors)
    except UnsupportedModel:
        return "No"
    except Unchecked:
        return "Unchecked"
    seen += errors
    return "Yes" if all(each < limit for each in errors) else f"WRONG by {max(errors):.1g}"


def edge_verdict(model, oracle, engines, errors, slope_errors):
    try:
        require_edges(model)
    except UnsupportedModel as refusal:
        return "No: " + str(refusal).partition(": ")[2].partition(". ")[0]
    found = verdict(edge_errors(model, oracle, engines), errors)
    return verdict(slopes(model, oracle, engines[0]), slope_errors, SLOPES) if found == "Yes" else found


def tried(kind, folder):
    """A family's cells in the table, and its largest errors."""
    try:
        oracle = FamilyOracle(save(kind, folder))
        oracle.logits([0, 1, 2])
    except Exception:
        return {"cells": ["Untried"]}
    try:
        model = circuits.load(folder, device="cpu")
        engine = circuits.total_effect(model, TASK, progress=False).engine
    except ValueError as refusal:
        return {"cells": ["Refused"], "reason": str(refusal)}
    engines, errors, slope_errors = list(dict.fromkeys([engine, "hooks"])), [0.0], [0.0]
    cells = [engine.capitalize()]
    for sites in sites_of(model).values():
        cells.append(verdict(site_errors(model, oracle, sites, engines), errors) if sites else "No")
    cells.append(edge_verdict(model, oracle, engines, errors, slope_errors))
    return {"cells": cells, "error": max(errors), "slope": max(slope_errors)}


def went_wrong(outcome):
    return any(cell.startswith("WRONG") for cell in outcome["cells"])


def label(kind):
    """Of an encoder-decoder, transformers' causal model is the decoder alone."""
    return f"{kind} (decoder alone)" if transformers.AutoConfig.for_model(kind).is_encoder_decoder else kind


def table(outcomes):
    groups = defaultdict(list)
    for kind, outcome in sorted(outcomes.items()):
        groups[tuple(outcome["cells"])].append(label(kind) if len(outcome["cells"]) > 1 else kind)
    print("| Families | Count | Engine | Heads | MLPs | Neurons | Stream | Edges |\n" + "|---" * 8 + "|")
    for cells, found in sorted(
        groups.items(), key=lambda item: (item[0][-1] != "Yes", item[0][0], -item[0].count("Yes"))
    ):
        print("| " + " | ".join([", ".join(found), str(len(found)), *cells]) + " |")
    loaded = [outcome for outcome in outcomes.values() if "error" in outcome]
    print(f"{sum(each['cells'][-1] == 'Yes' for each in loaded)} of the {len(loaded)} families that load have edges.")
    error, slope = (max((each[name] for each in loaded), default=0) for name in ("error", "slope"))
    print(f"The largest error was {error:.1g} of the largest effect, and {slope:.1g} for finite differences.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="try only these, whether or not they have been tried")
    parser.add_argument("--file", type=Path, default=Path("out/families.json"), help="where the outcomes are kept")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    transformers.logging.disable_progress_bar()
    outcomes = json.loads(options.file.read_text()) if options.file.exists() else {}
    causal = sorted(set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) - {"bert", "roberta"})
    if unknown := [kind for kind in options.families if kind not in causal]:
        parser.error(f"{unknown[0]} is no causal family of this version of transformers.")
    options.file.parent.mkdir(parents=True, exist_ok=True)
    for kind in options.families or [kind for kind in causal if kind not in outcomes or went_wrong(outcomes[kind])]:
        with tempfile.TemporaryDirectory() as folder:
            try:
                outcomes[kind] = tried(kind, folder)
            except Exception as failure:
                outcomes[kind] = {"cells": [f"WRONG: {failure!r:.200}"]}
        print(kind, *outcomes[kind]["cells"], file=sys.stderr)
        options.file.write_text(json.dumps(outcomes, indent=1))
    table(outcomes)
    return any(map(went_wrong, outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
