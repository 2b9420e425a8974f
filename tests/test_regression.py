"""Every method's values on the toys, pinned. The other tests check them against independent computations.

After a deliberate change, and once those tests pass, rewrite the pins with `UPDATE_PINS=1 pytest -k pinned`.
"""

import json
import os
from pathlib import Path

import pytest

import circuits
from tests.support.oracle import close

pytestmark = pytest.mark.both_versions
FIXTURES = Path(__file__).parent / "fixtures"
EDGES = ["input->a0.h1<k>", "input->m0", "m0->a2.h0<v>", "a0.h1->m1", "m1->logits", "a2.h0->logits"]
CASES = {
    "heads": lambda *given, **options: circuits.patch(*given, **options),
    "nie": lambda *given, **options: circuits.patch(*given, positions="last", metric="nie", **options),
    "denoise": lambda *given, **options: circuits.patch(*given, "mlps", direction="denoise", metric="kl", **options),
    "zero": lambda *given, **options: circuits.patch(*given, ["m0.n1", "m2.n2"], source="zero", **options),
    "mean": lambda *given, **options: circuits.patch(*given, "mlps", source="mean", metric="log_prob", **options),
    "position_mean": lambda *given, **options: circuits.patch(*given, "mlps", source="position_mean", **options),
    "each": lambda *given, **options: circuits.patch(*given, "r1", positions="each", metric="prob_diff", **options),
    "direct": lambda *given, **options: circuits.patch(*given, "mlps", effect="direct", **options),
    "total": circuits.total_effect,
    "paths": lambda *given, **options: circuits.path_patch(*given, "heads", ["a2.h1<k>", "m2"], **options),
    "edges": lambda *given, **options: circuits.patch(*given, EDGES, **options),
    "eap": lambda *given, **options: circuits.attribute(*given, EDGES, **options),
    "ig": lambda *given, **options: circuits.attribute(*given, EDGES, metric="kl", **options),
    "ig_activations": lambda *given, **options: circuits.attribute(*given, EDGES, steps=3, source="mean", **options),
    "atp*": lambda *given, **options: circuits.attribute(*given, ["m0", "a1.h1<k>"], method="atp*", **options),
    "evaluate": lambda *given, **options: circuits.evaluate(*given, EDGES, metric="kl", **options),
    "acdc": lambda *given, **options: circuits.acdc(*given, 0.02, prefilter=60, **options),
    "diffmask": lambda *given, **options: circuits.diffmask(*given, "mlps", 2, steps=8, **options),
    "prune": lambda *given, **options: circuits.prune(*given, "mlps", 2, steps=8, **options),
    "nested": lambda *given, **options: circuits.nested_masks(*given, "mlps", steps=8, **options),
    "greedy": lambda *given, **options: circuits.greedy(*given, size=3, **options),
}


@pytest.mark.parametrize("case", CASES)
def test_pinned_values(toy, family, engine, task, case):
    result = CASES[case](toy(family), task, engine=engine)
    values = result.scores if isinstance(result, circuits.Circuit) else result.values
    path = FIXTURES / f"pinned_{family}.json"
    pins = json.loads(path.read_text())
    if os.environ.get("UPDATE_PINS") and engine == "fused":
        pins[case] = [float(f"{value:.6g}") for value in values]
        path.write_text("{\n" + ",\n".join(f' "{name}": {pin}' for name, pin in pins.items()) + "\n}\n")
    close(values, pins[case], 5e-5)


@pytest.mark.parametrize("suffix", [".json", ".safetensors"])
def test_scores_saved_in_format_1_open(suffix):
    scores = circuits.read(FIXTURES / f"scores_format_1{suffix}")
    close(scores.values, json.loads((FIXTURES / "pinned_gpt2.json").read_text())["heads"])
    assert (scores.metric, scores.orientation, scores.per_pair.shape) == ("logit_diff", -1, (6, 12))
