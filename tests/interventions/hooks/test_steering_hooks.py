"""`steer` and `project_out`, against plain PyTorch hooks on the Hugging Face model."""

import numpy as np
import pytest
import torch

import circuits
from interventions import hooks
from interventions.core.errors import UnsupportedModel
from tests.support import tiers, toys
from tests.support.oracle import close

TEXTS = ["The king ran", "The old registered nurse said that"]
STREAM = ["r0", "r1", "r2", "r3"]


@pytest.fixture(scope="module", params=["bridge", *tiers.hooked("hooked")])
def model(request, folder, toy):
    return toy() if request.param == "bridge" else toys.hooked(folder("gpt2"), "gpt2", processed=False)


@pytest.fixture(scope="module")
def hf(oracle):
    return oracle("gpt2")


def drawn(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=shape))


def outside(directions):
    """Removes the span of independent rows."""
    basis = torch.linalg.qr(torch.atleast_2d(directions).T).Q
    return lambda x: x - x @ basis @ basis.T


def check(model, hf, fwd, edits):
    """`edits(row, length)` gives the oracle's edits for one text."""
    for row, logits in enumerate(model.run_with_hooks(TEXTS, fwd_hooks=fwd).detach()):
        tokens = hf.tokens(TEXTS[row])
        close(logits[: len(tokens)], hf.logits(tokens, edits(row, len(tokens))))


@pytest.mark.parametrize(
    ("site", "width", "positions"),
    [("r1", 32, [1, -2]), ("r3", 32, "last"), ("a1.h2", 8, "all"), ("m0", 32, "last"), ("m1.n3", 1, "all")],
)
def test_steering_adds_the_scaled_vector(model, hf, site, width, positions):
    vector, scales = drawn(width), torch.tensor([2.0, -3.0])

    def edits(row, length):
        where = torch.zeros(length, 1)
        where[{"all": slice(None), "last": -1}.get(str(positions), positions)] = 1
        return {site: lambda x: x + where * scales[row] * vector}

    check(model, hf, hooks.steer(model, site, vector, scales, positions=positions), edits)


def test_steering_is_everywhere_by_default_and_adds_up_with_other_hooks(model, hf):
    first, second = drawn(32), drawn(32, seed=1)
    fwd = hooks.steer(model, "r1", first, scale=4) + hooks.project_out(model, "r1", second.numpy())
    fwd += hooks.ablate(model, "m2") + hooks.steer(model, "m2", second.tolist())
    edits = {"r1": lambda x: outside(second)(x + 4 * first), "m2": lambda x: 0 * x + second}
    check(model, hf, fwd, lambda *_: edits)


@pytest.mark.parametrize("count", [1, 3])
def test_a_span_is_projected_out_of_the_whole_stream_whatever_rows_give_it(model, hf, count):
    directions = drawn(count, 32)
    stretched = directions * torch.tensor([1e-25, 1e6, 1.0])[:count, None]
    for given in directions.squeeze(0), stretched, torch.cat([directions, directions.sum(0, keepdim=True) / 3]):
        fwd = hooks.project_out(model, "residual", given)
        check(model, hf, fwd, lambda *_: dict.fromkeys(STREAM, outside(directions)))


def test_a_projection_leaves_the_other_heads_and_positions(model, hf):
    vector = drawn(8)
    edit = {name: lambda x: torch.cat([x[:-1], outside(vector)(x[-1:])]) for name in ("a1.h0", "a1.h3")}
    check(model, hf, hooks.project_out(model, ["a1.h0", "a1.h3"], vector, positions="last"), lambda *_: edit)


@pytest.mark.parametrize(("name", "shape"), [("steer", [32]), ("project_out", [32]), ("project_out", [2, 32])])
def test_gradients_reach_a_vector_that_is_being_trained(model, hf, name, shape):
    ours, theirs, tokens = drawn(*shape).requires_grad_(), drawn(*shape).requires_grad_(), hf.tokens(TEXTS[0])
    fwd = getattr(hooks, name)(model, "r1", ours)
    for _ in range(2):
        edit = theirs.add if name == "steer" else outside(theirs)
        (found,) = torch.autograd.grad(model.run_with_hooks(torch.tensor([tokens]), fwd_hooks=fwd)[0, -1, 5], ours)
        (expected,) = torch.autograd.grad(hf.logits(tokens, {"r1": edit})[-1, 5], theirs)
        close(found, expected, 1e-4)
        with torch.no_grad():
            ours += 5 * expected
            theirs += 5 * expected


def test_half_precision_is_rounded_once(toy):
    model, vector = toy("gpt2", torch.bfloat16), drawn(32).float()
    before, after = hooks.record(model, "r1"), hooks.record(model, "r1")
    model.run_with_hooks(TEXTS[0], fwd_hooks=before + hooks.steer(model, "r1", vector, 0.5) + after)
    assert torch.equal(after.result["r1"], (before.result["r1"].float() + 0.5 * vector).bfloat16())


@pytest.mark.filterwarnings("error:The fused engine")
@pytest.mark.parametrize("positions", ["all", "last"])
def test_the_methods_run_them_on_both_engines(model, hf, task, engine, positions, monkeypatch):
    vector, plain = drawn(32), hf.logits

    def hooked(x, change):
        return change(x) if positions == "all" else torch.cat([x[:-1], change(x[-1:])])

    carried = {"r1": lambda x: hooked(x, lambda y: y + 2 * vector), "r2": lambda x: hooked(x, outside(vector))}
    monkeypatch.setattr(hf, "logits", lambda tokens, edits=None: plain(tokens, {**carried, **(edits or {})}))
    fwd = hooks.steer(model, "r1", vector, 2, positions=positions)
    with model.hooks(fwd_hooks=fwd + hooks.project_out(model, "r2", vector, positions=positions)):
        scores = circuits.patch(model, task, ["a0.h1", "m1", "a2.h3"], engine=engine)
    close(scores.per_pair, hf.effects(task, scores.names))


def test_edges_take_in_steering_and_refuse_a_projection_of_the_stream(model, task):
    vector, edges = drawn(32), [edge for edge in circuits.Circuit.of(model, "edges") if edge.startswith("m0->")]
    with model.hooks(fwd_hooks=hooks.steer(model, ["r1", "m0"], vector)):
        close(circuits.patch(model, task, edges, together=True).per_pair, circuits.patch(model, task, "m0").per_pair)
    steered = hooks.steer(model, "m0", vector)
    by_edges, by_node = (steered + hooks.ablate(model, sites) for sites in (edges, "m0"))
    close(*(model.run_with_hooks(TEXTS[0], fwd_hooks=fwd).detach() for fwd in (by_edges, by_node)), 1e-4)
    with model.hooks(fwd_hooks=hooks.project_out(model, "r1", vector)):
        with pytest.raises(UnsupportedModel, match="rewrites the activation"):
            circuits.attribute(model, task, "edges")
        with pytest.raises(UnsupportedModel, match="edges are not defined"):
            model.run_with_hooks(TEXTS[0], fwd_hooks=hooks.ablate(model, edges))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("steer", ("r1", torch.ones(8)), r"shape \(8,\), but r1 has a width of 32"),
        ("steer", ("a1.h2", torch.ones(32)), r"a1.h2 has a width of 8"),
        ("steer", ("r1", torch.ones(2, 32)), r"Give a vector of shape \(32,\), as"),
        ("steer", ("r1", torch.full([32], torch.nan)), "not finite"),
        ("steer", ("r1", torch.ones(32), float("inf")), "scale must be finite"),
        ("steer", ("r1", torch.ones(32), "4"), "scale must be a number"),
        ("steer", ("r1", "r6"), "must be a tensor"),
        ("steer", ("m0->m1", torch.ones(32)), "holds no vector"),
        ("project_out", ([], torch.ones(32)), "empty"),
        ("project_out", ("nodes", torch.ones(32)), "a0.h0 has a width of 8"),
        ("project_out", ("r1", torch.ones(32, 2)), r"matrix of shape \(directions, 32\)"),
        ("project_out", ("r1", torch.zeros(32)), "zeros has no direction"),
        ("project_out", ("r1", torch.eye(33, 32)), "zeros has no direction"),
    ],
)
def test_a_bad_vector_is_refused_at_once(toy, name, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(hooks, name)(toy(), *arguments)


def test_unknown_positions_are_refused_at_once(toy):
    with pytest.raises(ValueError, match="Did you mean 'generated'"):
        hooks.steer(toy(), "r1", torch.ones(32), positions="generate")
