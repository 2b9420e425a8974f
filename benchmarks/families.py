"""Every causal family that TransformerLens has an adapter for, as a tiny random model, against brute force.

Each kind of site is patched on the hooks engine and by plain hooks on the Hugging Face model. All of a node's
edges together must do what the node does. Families whose tiny configuration cannot be built from the usual size fields
are listed as such.
"""

import logging
import tempfile
import warnings
from collections import defaultdict

import transformers
from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import circuits
from tests.support.families import SITES, TASK, FamilyOracle, edges_from, save


def verdict(model, oracle, site, by_edges=False):
    try:
        sites = edges_from(model, site) if by_edges else [site]
        ours = circuits.patch(model, TASK, sites, together=True, engine="hooks", progress=False)
    except ValueError:
        return "refused"
    try:
        theirs = oracle.effects(TASK, [site])
    except (StopIteration, AttributeError):  # a module whose name the oracle does not know
        return "runs"
    return "exact" if (ours.per_pair - theirs).abs().max() < 1e-4 + 1e-3 * theirs.abs().max() else "WRONG"


def tried(kind, folder):
    try:
        oracle = FamilyOracle(save(kind, folder))
        oracle.logits([0, 1, 2])
    except Exception:
        return "no tiny model"
    model = circuits.load(folder, device="cpu")
    found = {over: verdict(model, oracle, site) for over, site in SITES.items()}
    found["edges"] = "/".join(sorted({verdict(model, oracle, node, by_edges=True) for node in ("a0.h1", "m0")}))
    engine = circuits.total_effect(model, TASK).engine if "exact" in found.values() else "none"
    return ", ".join([engine, *(f"{over} {outcome}" for over, outcome in found.items())])


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    transformers.logging.disable_progress_bar()
    groups = defaultdict(list)
    for kind, architecture in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
        if architecture in SUPPORTED_ARCHITECTURES and kind != "bert":
            with tempfile.TemporaryDirectory() as folder:
                groups[tried(kind, folder)].append(kind)
    for outcome, kinds in groups.items():
        print(f"{outcome}: {' '.join(kinds)}")


if __name__ == "__main__":
    main()
