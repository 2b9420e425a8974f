import re

import pytest
import torch

import circuits
from circuits.methods.find.acdc import _Search
from tests.support import toys
from tests.support.oracle import close
from tests.support.tiers import slow


def naive(model, task, edges, threshold, metric="kl", absolute=False, **options):
    """The published algorithm, with a whole run on the hooks engine for every test."""
    group = model.cfg.n_heads // (model.cfg.n_key_value_heads or model.cfg.n_heads)

    def loss(kept):
        value = circuits.evaluate(model, task, kept, metric=metric, engine="hooks", **options).mean
        return value if metric == "kl" else -value

    def rank(end):
        """Later layers first; within one, the MLP, then v, k and q, with heads descending."""
        if end in ("input", "logits"):
            return (99 if end == "logits" else -1,)
        layer, head, letter = re.fullmatch(r"[am](\d+)(?:\.h(\d+))?(?:<(.)>)?", end).groups()
        return int(layer), head is None, "qkv".find(letter or "q"), int(head or 0)

    def nodes(reader):
        if not reader.endswith(("<k>", "<v>")):
            return [reader.removesuffix("<q>")]
        return [f"{reader[:4]}{int(reader[4]) * group + offset}" for offset in range(group)]

    kept = list(edges)
    for reader in sorted({edge.split("->")[1] for edge in edges}, key=rank, reverse=True):
        into = sorted(
            (e for e in kept if e.endswith(f"->{reader}")), key=lambda e: rank(e.split("->")[0]), reverse=True
        )
        if reader != "logits" and not any(edge.split("->")[0] in nodes(reader) for edge in kept):
            kept = [edge for edge in kept if edge not in into]
            continue
        current = loss(kept)
        for edge in into:
            without = [other for other in kept if other != edge]
            value = loss(without)
            if (abs(value - current) if absolute else value - current) < threshold:
                kept, current = without, value
    return set(kept)


@pytest.mark.parametrize(
    ("kind", "layers", "threshold", "options"),
    [
        ("gpt2", 2, 0.002, {}),
        ("neox", 2, 0.002, {}),
        ("llama", 2, 0.04, {"metric": "logit_diff", "absolute": True, "source": "mean"}),
    ],
)
@pytest.mark.slow
def test_fused_acdc_keeps_what_a_naive_one_keeps(task, kind, layers, threshold, options):
    model = circuits.load(toys.random_model(kind, num_hidden_layers=layers).double(), tokenizer=toys.tokenizer())
    edges = circuits.Circuit.of(model, "edges").names
    circuit = circuits.acdc(model, task, threshold, engine="fused", batch_size=4, **options)
    assert 10 < len(circuit) < 0.75 * len(edges)
    assert set(circuit) == naive(model, task, edges, threshold, **options)


@pytest.mark.parametrize("positions", ["last", "who"])
@pytest.mark.slow
def test_at_some_positions_both_engines_agree(model, task, positions):
    fused, slow = (circuits.acdc(model, task, 0.003, positions=positions, engine=e) for e in ("fused", "hooks"))
    assert fused == slow and len(fused) > 2
    kept, none = (circuits.evaluate(model, task, c, metric="kl", positions=positions).mean for c in (fused, []))
    assert kept < none
    close(fused.scores, slow.scores)


@pytest.mark.parametrize(
    "options", [{}, {"prefilter": 12}, {"metric": "logit_diff"}, {"metric": "nie", "absolute": True}]
)
def test_recovers_the_known_circuit(toy, engine, options):
    threshold = 1.0 if options.get("metric") == "nie" else 0.1
    circuit = circuits.acdc(toy("known"), toys.known_task(), threshold, engine=engine, **options)
    assert set(circuit) == toys.KNOWN_EDGES
    assert ("Approximate" in repr(circuit)) == ("prefilter" in options)
    assert (circuit.scores * circuit.orientation > 0).all()


@pytest.mark.slow
def test_a_prefilter_widens_until_it_holds_the_circuit(model, task, tmp_path, monkeypatch):
    options = {"threshold": 1e-4, "metric": "logit_diff", "absolute": True}
    exact, capped = (circuits.acdc(model, task[:2], prefilter=prefilter, **options) for prefilter in (False, 200))
    assert len(capped) <= 200 < len(exact) and "probably larger" in repr(capped)

    test, readers = _Search._test, []

    def interrupted(*given):
        readers.append(1)
        if len(readers) == 50:  # the model has 40 readers, so this is in the second search
            raise KeyboardInterrupt
        return test(*given)

    monkeypatch.setattr(_Search, "_test", interrupted)
    options |= {"prefilter": True, "checkpoint": tmp_path / "acdc.safetensors"}
    with pytest.raises(KeyboardInterrupt):
        circuits.acdc(model, task[:2], **options)
    widened = circuits.acdc(model, task[:2], **options)
    assert widened == exact and "Approximate" not in repr(widened) and len(readers) <= 2 * 40 + 1


def test_a_sweep_is_one_run_for_each_threshold(model, task):
    loose, tight = circuits.acdc_sweep(model, task, [0.001, 0.02])
    assert tight == circuits.acdc(model, task, 0.02) and len(tight) < len(loose)


@pytest.mark.parametrize("suffix", [".safetensors", *slow(".json")])
def test_resumes_to_the_same_circuit(model, task, tmp_path, suffix):
    calls, limit = [], [None]

    def margin(logits, batch):
        calls.append(1)
        if len(calls) == limit[0]:
            raise KeyboardInterrupt
        return (logits.gather(1, batch.answers) - logits.gather(1, batch.wrong_answers))[:, 0]

    options = {"metric": margin, "absolute": True, "prefilter": 150, "checkpoint": tmp_path / f"acdc{suffix}"}
    whole = circuits.acdc(model, task, 0.02, **{**options, "checkpoint": None})
    needed, limit[0] = len(calls), len(calls) * 7 // 4
    with pytest.raises(KeyboardInterrupt):
        circuits.acdc(model, task, 0.02, **options)
    resumed = circuits.acdc(model, task, 0.02, **options)
    assert resumed == whole and torch.equal(resumed.scores, whole.scores) and resumed.settings == whole.settings
    assert len(calls) - limit[0] < needed / 2
    with pytest.raises(ValueError, match="another run: its thresholds"):
        circuits.acdc(model, task, 0.03, **options)
    with pytest.raises(ValueError, match="another run: its task_hash"):
        circuits.acdc(model, task.swapped(), 0.02, **options)


def test_bad_arguments(model, task, tmp_path):
    saved = circuits.total_effect(model, task).save(tmp_path / "result.json")
    for options, message in [
        ({"threshold": -1}, "at least 0"),
        ({"threshold": [0.1, 0.2]}, "acdc_sweep"),
        ({"prefilter": 9999}, "from 1 to 262"),
        ({"positions": "each"}, "Join them"),
        ({"checkpoint": saved}, "not a checkpoint"),
    ]:
        with pytest.raises(ValueError, match=message):
            circuits.acdc(model, task, **options)
