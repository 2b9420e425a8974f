import pytest
import torch

import circuits
from interventions import hooks
from tests.support import toys
from tests.support.edge_oracle import logit_diffs, rewired, some_edges
from tests.support.oracle import aligned, close
from tests.support.tiers import slow

STEP = 1e-5
SITES = ["a0.h0", "a2.h1", "m0", "m2", "m1.n3", "r0", "r2", "r3"]


def test_node_scores_are_finite_differences(toy, oracle, family, task):
    up, down = (oracle(family).effects(task, SITES, gate=gate) for gate in (STEP, -STEP))
    for engine, tolerance in ("fused", 1e-6), ("hooks", 2e-5):
        scores = circuits.attribute(toy(family, torch.float64), task, SITES, engine=engine)
        close(scores.per_pair, (up - down) / (2 * STEP), tolerance)


@pytest.mark.parametrize("source", ["corrupt", "zero"])
def test_edge_scores_are_finite_differences(toy, oracle, family, edges, task, source):
    task = task[1:3]
    fused, slow = (
        circuits.attribute(toy(family, torch.float64), task, "edges", source=source, engine=e)
        for e in ("fused", "hooks")
    )
    assert fused.names == edges
    close(fused.per_pair, slow.per_pair, 1e-5)
    for name in ["input->a0.h0<q>", "m0->a2.h1<k>", "a0.h1->m1", "m1->logits", *some_edges(edges, 10)]:
        up, down = (
            logit_diffs(oracle(family), task, lambda e, g=g, n=name: g * (e == n), source) for g in (STEP, -STEP)
        )
        close(fused.per_pair[:, fused.index(name)], (up - down) / (2 * STEP), 1e-6)


def test_any_model_the_user_has_gives_the_same_edge_scores(any_model, toy, family, engine, task):
    expected = circuits.attribute(toy(family), task, "edges", steps=2)
    close(
        circuits.attribute(any_model, task, "edges", steps=2, engine=engine, batch_size=4).per_pair,
        expected.per_pair,
        1e-4,
    )


def test_a_nodes_score_is_the_sum_of_its_edges_at_every_position(toy, family, engine, task):
    options = {"positions": "each", "metric": "log_prob", "engine": engine, "direction": "denoise"}
    edges, nodes = (circuits.attribute(toy(family), task, over, **options).to_frame() for over in ("edges", "nodes"))
    summed = edges.groupby(edges["name"].str.replace(r"->[^@]*", "", regex=True))["score"].sum()
    close(summed[nodes["name"]].tolist(), nodes["score"].tolist())
    close(circuits.attribute(toy(family), task, "m0", **{**options, "positions": "last"})["m0"], summed["m0@last"])


@pytest.mark.slow
def test_answers_of_several_tokens(toy, engine, task):
    task = circuits.Task(task.clean, task.corrupt, [[" New York", " Los Angeles"]] * 6, " Paris")
    exact = circuits.patch(toy(), task, ["m1", "m0"])
    integrated = circuits.attribute(toy(), task, ["m1", "m0"], steps=100, path="activations", engine=engine)
    close(integrated.per_pair, exact.per_pair, 0.02)


def test_integrated_gradients_over_inputs_follow_the_paper(toy, oracle, engine, task):
    hf, task, name = oracle(), task[1], "m0->a1.h2<v>"
    scores = circuits.attribute(toy("gpt2", torch.float64), task, "edges", steps=3, engine=engine)
    clean, corrupt = hf.tokens(task.clean[0]), hf.tokens(task.corrupt[0])
    ours, theirs = rewired(hf, clean)[1], {w: x[aligned(clean, corrupt)] for w, x in rewired(hf, corrupt)[1].items()}
    slopes = []
    for k in range(3):  # k/3 of the way from the corrupt embedding to the clean one

        def moved(gate, k=k):
            return lambda edge: 1 - k / 3 if edge.startswith("input") else gate * (edge == name)

        live = rewired(hf, clean, moved(0), theirs)[1]
        sources = {**theirs, "m0": live["m0"] + theirs["m0"] - ours["m0"]}
        up, down = (hf.logit_diff(rewired(hf, clean, moved(gate), sources)[0], task, 0) for gate in (1e-5, -1e-5))
        slopes.append((up - down) / 2e-5)
    close(scores[name], sum(slopes) / 3, 1e-7)


@pytest.mark.parametrize("source", ["corrupt", *slow("mean")])
def test_integrated_gradients_over_activations_approach_the_exact_effect(model, task, source):
    options = {"source": source, "metric": "kl"}
    exact = circuits.patch(model, task, "mlps", **options)
    nodes, edges = (
        circuits.attribute(model, task, over, steps=40, path="activations", **options) for over in ("mlps", "edges")
    )
    assert ((nodes.values / exact.values - 1).abs() < 0.06).all()
    for node in nodes:  # an edge uses only the path of its own writer
        close(sum(edges[edge] for edge in edges if edge.startswith(f"{node}->")), nodes[node])


def test_one_step_under_kl_is_refused(model, task):
    for options in {"steps": 1}, {"method": "atp*"}:
        with pytest.raises(ValueError, match="rounding noise"):
            circuits.attribute(model, task, metric="kl", **options)
    assert circuits.attribute(model, task, metric="kl").settings["steps"] == 5


def test_nie_is_estimated_with_the_sign_of_patching(toy):
    estimated, exact = (
        method(toy("known"), toys.known_task(), "nodes", metric="nie")
        for method in (circuits.attribute, circuits.patch)
    )
    assert all(estimated[node] > 0 < exact[node] for node in toys.KNOWN_NODES)
    assert estimated.orientation == exact.orientation


def test_attribution_finds_the_known_circuit(toy, engine):
    for options in {}, {"steps": 5}, {"metric": "kl"}:
        scores = circuits.attribute(toy("known"), toys.known_task(), "edges", engine=engine, **options)
        assert set(scores.circuit(4, needed=True)) == toys.KNOWN_EDGES


def test_the_qk_fix_is_exact_up_to_the_heads_output(toy, oracle, family, engine, task):
    model = toy(family, torch.float64)
    sites = ["a0.h1<q>", "a1.h1<k>", "a2.h0<k>", "a1.h0<v>"]
    scores = circuits.attribute(model, task[1], sites, method="qk_fix", positions=["who", "all"], engine=engine)
    clean, corrupt = (torch.tensor([oracle(family).tokens(prompts[1])]) for prompts in (task.clean, task.corrupt))
    source = hooks.record(model, "qkv", tokens=corrupt)
    model.run_with_hooks(corrupt, fwd_hooks=source)
    she, he = (toys.VOCABULARY.index(word) for word in (" she", " he"))
    for site in sites[:3]:
        for place, positions in ("who", [2, 3]), ("all", "all"):
            where = torch.isin(torch.arange(clean.shape[1]), torch.tensor(positions)) if place == "who" else "all"
            heads = [f"{site[:2]}.h{head}" for head in range(4)]
            patched, gate = hooks.record(model, heads), torch.zeros((), dtype=torch.float64, requires_grad=True)
            model.run_with_hooks(
                clean, fwd_hooks=hooks.patch(model, site, source.result, tokens=clean, positions=where) + patched
            )
            logits = model.run_with_hooks(
                clean, fwd_hooks=hooks.gate(model, dict.fromkeys(heads, gate), patched.result)
            )
            close(scores[f"{site}@{place}"], torch.autograd.grad(logits[0, -1, she] - logits[0, -1, he], gate)[0], 1e-5)
    close(scores["a1.h0<v>@all"], circuits.attribute(model, task[1], "a1.h0<v>")["a1.h0<v>"], 1e-5)


def test_grad_drop_cuts_each_layer_out_of_the_backward_pass(toy, oracle, engine, task):
    hf, site = oracle(), "a0.h2"
    scores = circuits.attribute(toy("gpt2", torch.float64), task, "heads", method="atp*", engine=engine)
    for index, (clean, corrupt) in enumerate(
        zip(map(hf.tokens, task.clean), map(hf.tokens, task.corrupt), strict=True)
    ):
        source, slopes = hf.activations(corrupt, [site])[site][aligned(clean, corrupt)], []
        for layer in 1, 2:  # cutting the site's own layer gives 0
            frozen = hf.activations(clean, [f"m{layer}", *(f"a{layer}.h{head}" for head in range(4))])
            edits = {name: lambda x, v=value: v for name, value in frozen.items()}
            runs = (hf.logits(clean, {**edits, site: lambda x, g=g, s=source: x + g * (s - x)}) for g in (1e-5, -1e-5))
            up, down = (hf.logit_diff(logits, task, index) for logits in runs)
            slopes.append(abs(up - down) / 2e-5)
        close(scores.per_pair[index, scores.index(site)], sum(slopes) / 2, 1e-7)
    assert scores.importance and scores.orientation == 1


@pytest.mark.parametrize(
    ("over", "options"),
    [("heads", {"metric": "nie"}), ("edges", {"metric": "kl"}), ("nodes", {"positions": ["who", "last"]})],
)
def test_screening_marks_what_is_exact(model, engine, task, over, options):
    screened = circuits.patch(model, task, over, top=3, engine=engine, **options)
    exact = circuits.patch(model, task, over, **options)
    assert 3 <= screened.exact.sum() < len(exact) / 1.5
    close(screened.per_pair[:, screened.exact], exact.per_pair[:, screened.exact])
    assert screened.summary(3)["exact"].all() and screened.top(1) == exact.top(1)


def test_gradients_leave_the_model_alone_in_any_mode(folder, engine, task):
    model = circuits.load(folder("neox"), device="cpu").train()
    expected = circuits.attribute(model, task, "edges", engine=engine)
    assert all(p.grad is None and p.requires_grad for p in model.parameters())
    model.requires_grad_(False)
    for mode in torch.no_grad(), torch.inference_mode(), torch.device("meta"):
        with mode:
            close(circuits.attribute(model, task, "edges", engine=engine).values, expected.values)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps must be"),
        ({"path": "line"}, "inputs, activations"),
        ({"steps": 2, "path": "inputs", "source": "zero"}, "use path='activations'"),
        ({"method": "atp*", "over": "edges"}, "defined for nodes"),
        ({"method": "atp*", "steps": 3}, "takes one step"),
        ({"over": ["edges", "heads"]}, "mixes edges"),
        ({"metric": lambda logits, batch: logits.argmax(-1).float()}, "no gradient"),
    ],
)
def test_bad_arguments(model, task, options, message):
    with pytest.raises(ValueError, match=message):
        circuits.attribute(model, task, **options)


def _undefined_on_pair_2(logits, batch):
    return logits[:, 0] + torch.tensor([torch.nan if pair == 2 else 0 for pair in batch.pairs])


@pytest.mark.parametrize("options", [{}, {"steps": 3, "over": "edges"}, {"method": "atp*"}, {"source": "mean"}])
def test_a_metric_that_is_not_a_number_is_refused_though_its_gradient_is(model, task, options):
    with pytest.raises(FloatingPointError, match=r"pair 2: .* is not finite"):
        circuits.attribute(model, task, metric=_undefined_on_pair_2, **options)


def test_a_metric_that_is_not_a_number_further_along_the_path_is_refused(model, task):
    def undefined_once_moved(logits, batch):
        return logits[:, 0] + torch.where((logits - batch.logits).abs().amax(1) > 1e-3, torch.nan, 0)

    with pytest.raises(FloatingPointError, match="is not finite"):
        circuits.attribute(model, task, metric=undefined_once_moved, steps=2)


def test_a_metric_that_is_not_a_number_on_a_validation_pair_is_refused(model, task):
    with pytest.raises(FloatingPointError, match=r"pair 2: .* is not finite"):
        circuits.prune(model, task[:2], "nodes", 3, steps=2, validation=task, metric=_undefined_on_pair_2)
