"""Methods under hooks that the model carries: which stay fused, and what they do to edges."""

import warnings

import pytest
import torch

import circuits
from interventions import hooks
from interventions.core.errors import UnsupportedModel
from tests.support import families, toys
from tests.support.calls import CALLS, same
from tests.support.families import TASK, error
from tests.support.oracle import close
from tests.support.tiers import slow

VECTOR = torch.linspace(-1, 1, 32)
STREAM = "blocks.1.hook_resid_pre"


@pytest.fixture
def model(toy):
    return toy("llama")


def mean_ablation(model):
    recorder = hooks.record(model, "nodes")
    model.run_with_hooks(torch.tensor(TASK.clean[:1]), fwd_hooks=recorder)
    return hooks.ablate(model, ["a1.h0", "m0"], "mean", cache=recorder.result)


SOUND = {
    "zero": lambda model: hooks.ablate(model, ["a1.h2", "a2.h0", "m0.n3"]),
    "last token": lambda model: hooks.ablate(model, ["a0.h2", "m1"], positions="last"),
    "mean": mean_ablation,
    "gate": lambda model: hooks.gate(model, {"a1.h1<v>": 0.5, "m1": 0.3}),
    "silence": lambda model: hooks.silence(model, ["a1.h2"]),
    "steering": lambda model: [(STREAM, lambda x, hook: x + VECTOR)],
    "own, on an MLP": lambda model: [("blocks.1.hook_mlp_out", lambda x, hook: x.tanh())],
}


@pytest.mark.parametrize("name", ["last token", *slow("steering", "zero", "mean", "gate", "silence", "own, on an MLP")])
def test_sound_hooks_stay_fused_and_give_what_whole_runs_do(model, task, name):
    plain = circuits.patch(model, task, "nodes")
    with model.hooks(fwd_hooks=SOUND[name](model)):
        for options in {"positions": "last"}, {"over": ["nodes", "residual"], "source": "zero"}, {"over": "nodes"}:
            scores = circuits.patch(model, task, **options)
            assert scores.engine == "fused"
            close(scores.per_pair, circuits.patch(model, task, engine="hooks", **options).per_pair, 1e-4)
        for call in "evaluate", "path_patch", "atp*", *["attribute"] * (name != "gate"):
            same(CALLS[call](model, engine="fused"), CALLS[call](model, engine="hooks"), 1e-3)
    assert error(scores.values, plain.values) > 0.01


def test_a_hook_function_counts_when_it_is_permanent(folder, task):
    model = circuits.load(folder("llama"), device="cpu")  # its own, since the hook stays on it
    ablation = hooks.ablate(model, "m0")
    with model.hooks(fwd_hooks=ablation):
        expected = circuits.patch(model, task, engine="hooks")
    for name, function in ablation:
        model.hook_dict[name].add_hook(function, is_permanent=True)
    assert hooks.described(model) == ["ablate(m0; source=zero; positions=all)"]
    for engine in "fused", "hooks":
        close(circuits.patch(model, task, engine=engine).per_pair, expected.per_pair, 1e-4)


def test_a_sweep_under_an_ablation_is_brute_force(model, folder, task):
    oracle = families.FamilyOracle(folder("llama"))
    oracle.model.model.layers[1].self_attn.o_proj.weight[:, 16:24] = 0
    with model.hooks(fwd_hooks=hooks.ablate(model, "a1.h2")):
        scores = circuits.patch(model, TASK, positions="last", engine="fused")
    assert error(scores.per_pair, oracle.effects(TASK, scores.names, last=True)) < 1e-4


UNSOUND = {
    "later tokens": lambda model: [(STREAM, lambda x, hook: x + x.flip(1))],
    "edges": lambda model: hooks.ablate(model, "a0.h1->m1"),
    "only looks": lambda model: [(STREAM, lambda x, hook: None)],
    "a pattern": lambda model: [("blocks.1.attn.hook_pattern", lambda x, hook: x / 2)],
}


@pytest.mark.parametrize("name", UNSOUND)
def test_other_hooks_get_whole_runs_and_one_warning(folder, name):
    model = circuits.load(folder("llama"), device="cpu")  # the reason is given once for each model
    with model.hooks(fwd_hooks=UNSOUND[name](model)):
        with pytest.warns(UserWarning, match="hooks of yours"):
            assert circuits.patch(model, TASK, "mlps").engine == "hooks"
        with warnings.catch_warnings(action="error"):
            circuits.patch(model, TASK, "m0")
        with pytest.raises(UnsupportedModel, match="engine='hooks'"):
            circuits.patch(model, TASK, engine="fused")
    assert circuits.patch(model, TASK, "m0").engine == "fused"


@pytest.mark.filterwarnings("ignore:The fused engine cannot run")
@pytest.mark.parametrize("engine", ["auto", "hooks"])
@pytest.mark.parametrize("name", [STREAM, "blocks.0.hook_resid_post", "blocks.1.hook_attn_out"])
def test_edges_are_refused_under_a_hook_that_rewrites_the_stream(model, engine, name):
    with model.hooks(fwd_hooks=[(name, lambda x, hook: x.tanh())]):
        for call in "attribute", "acdc", "evaluate":
            with pytest.raises(UnsupportedModel, match="rewrites the activation"):
                CALLS[call](model, engine=engine)
        assert circuits.patch(model, toys.mixed_task(), "nodes", engine=engine).values.any()


@pytest.mark.parametrize("name", ["zero", "steering", "own, on an MLP"])
def test_a_nodes_edges_do_what_it_does_under_hooks_that_keep_the_sum(model, engine, name):
    with model.hooks(fwd_hooks=SOUND[name](model)):
        for node in "a0.h1", "m1":
            edges = circuits.patch(model, TASK, families.edges_from(model, node), together=True, engine=engine)
            assert error(edges.per_pair, circuits.patch(model, TASK, node, engine="hooks").per_pair) < 1e-4


def test_edge_hook_functions_refuse_a_hook_that_may_rewrite_the_stream_between_their_ends(model):
    tokens, edge = torch.tensor(TASK.clean[:1]), hooks.ablate(model, "a0.h1->m1")
    own = [(name, lambda x, hook: x.tanh()) for name in (STREAM, "blocks.0.hook_resid_post", "blocks.1.hook_attn_out")]
    for other in *([hook] for hook in own), hooks.ablate(model, "r1", positions="last"):
        with pytest.raises(UnsupportedModel, match="Edges are gated across the hook"):
            model.run_with_hooks(tokens, fwd_hooks=other + edge)


def test_edge_hook_functions_are_right_beside_other_hooks_on_the_stream(model):
    tokens, others = torch.tensor(TASK.clean[:1]), hooks.steer(model, "r2", VECTOR) + hooks.record(model, "residual")
    others.append((STREAM, lambda x, hook: x.tanh()))  # it comes before the edges' writer
    ways = hooks.ablate(model, families.edges_from(model, "a1.h1")), hooks.ablate(model, "a1.h1")
    close(*(model.run_with_hooks(tokens, fwd_hooks=others + fwd).detach() for fwd in ways), 1e-4)
