"""Metrics on a site inside the model, against plain hooks on the Hugging Face model."""

from functools import cache

import pytest
import torch

import circuits
from circuits import metrics
from tests.support import toys
from tests.support.oracle import Oracle, aligned, close

TASK = toys.mixed_task()
OVER = ["r0", "a0.h1", "m0", "a1.h2", "m1", "a2.h0"]


def size(activation, batch):
    return activation.tanh().sum(1)


@pytest.fixture(scope="module")
def eager(folder):
    @cache
    def made(family):
        oracle = Oracle(folder(family))
        oracle.model.set_attn_implementation("eager")
        return oracle

    return made


def who(oracle, text):
    """The positions of the slot, which follows "The" or "The old", and comes before the verb."""
    words = ["<s>", *text.split()]
    return range(2 + (words[2] == "old"), next(i for i, word in enumerate(words) if word in ("said", "went", "ran")))


def measured(oracle, text, site, positions, edits):
    """The metric in one run."""
    seen, tokens = [], oracle.tokens(text)
    where = list(who(oracle, text)) if positions == "who" else [-1]
    if "pattern" not in site:
        own = edits.get(site, lambda x: x)
        oracle.logits(tokens, {**edits, site: lambda x: seen.append(own(x)) or seen[0]})
        return size(seen[0][where].mean(0)[None], None)[0]
    attentions = [module for module in oracle.model.modules() if type(module).__name__.endswith("Attention")]
    with attentions[int(site[1])].register_forward_hook(lambda _, args, output: seen.append(output[1][0])):
        oracle.logits(tokens, edits)
    return seen[0][int(site[4])][where].mean(0)[list(who(oracle, text))].sum()


def effects(oracle, site, positions, gate=1.0, last=False, denoise=False):
    rows = []
    for prompts in zip(TASK.clean, TASK.corrupt, strict=True):
        text, other = prompts[::-1] if denoise else prompts
        run, source = oracle.tokens(text), oracle.tokens(other)
        ours, theirs = who(oracle, text), who(oracle, other)
        slot = [theirs.start + pos for pos in aligned(run[ours.start : ours.stop], source[theirs.start : theirs.stop])]
        places = [*range(ours.start), *slot, *range(theirs.stop, len(source))]
        weights = gate * ((torch.arange(len(run)) == len(run) - 1) | (not last))[:, None].double()
        values = {name: x[places] for name, x in oracle.activations(source, OVER).items()}
        patches = [{name: lambda x, v=values[name], w=weights: x + w * (v - x)} for name in OVER]
        found = torch.stack([measured(oracle, text, site, positions, edits) for edits in [{}, *patches]])
        rows.append(found[1:] - found[0])
    return torch.stack(rows)


def metric_of(site, positions):
    if "pattern" in site:
        return metrics.attention(site, "who", positions)
    return metrics.at(site, size, positions=positions)


SITES = ["a1.h2<pattern>", "a2.h3<pattern>", "a1.h2", "m1", "m2.n3", "r1", "r3"]


@pytest.mark.both_versions
@pytest.mark.parametrize("options", [{}, {"positions": "last"}, {"direction": "denoise"}], ids=str)
@pytest.mark.parametrize("positions", ["last", "who"])
@pytest.mark.parametrize("site", SITES)
def test_patching(toy, eager, engine, site, positions, options):
    family = toys.FAMILIES[SITES.index(site) % 3]
    found = circuits.patch(toy(family), TASK, OVER, metric=metric_of(site, positions), engine=engine, **options)
    close(found.per_pair, effects(eager(family), site, positions, 1, "positions" in options, "direction" in options))


@pytest.mark.parametrize(("site", "positions"), [("a1.h2<pattern>", "last"), ("m1", "who"), ("r3", "who")])
def test_attribution_is_the_derivative(model, eager, engine, site, positions):
    found = circuits.attribute(model, TASK, OVER, metric=metric_of(site, positions), engine=engine)
    steps = [effects(eager("gpt2"), site, positions, gate) for gate in (1e-4, -1e-4)]
    close(found.per_pair, (steps[0] - steps[1]) / 2e-4, 1e-3)


def test_edges_and_paths_add_up(model, engine):
    options = {"metric": metrics.attention("a2.h1", "who"), "engine": engine}
    edges, nodes = (circuits.attribute(model, TASK, over, **options) for over in ("edges", "nodes"))
    frame = edges.to_frame()
    close(frame.groupby("writer")["score"].sum()[list(nodes.names)].to_numpy(), nodes.values)
    assert edges["a0.h1->a2.h1<k>"] != 0 == edges["a0.h1->a2.h1<v>"] == edges["a0.h1->logits"]

    edge = circuits.patch(model, TASK, ["m0->a2.h1<k>", "m0->a2.h0<k>"], **options)
    path = circuits.path_patch(model, TASK, "m0", "a2.h1<k>", through_mlps=False, **options)
    close(edge.values, [path["m0"], 0])
    steps = circuits.attribute(model, TASK, "heads", steps=2, path="activations", **options)
    assert steps["a0.h1"] != 0 == steps["a2.h1"]


def test_the_total_effect_reads_each_prompt_at_its_own_slot(model, eager, engine):
    site = "a1.h2<pattern>"
    found = circuits.total_effect(model, TASK, metric=metric_of(site, "last"), engine=engine)
    sides = [[measured(eager("gpt2"), text, site, "last", {}) for text in side] for side in (TASK.clean, TASK.corrupt)]
    close(found.per_pair[:, 0], torch.tensor(sides).diff(dim=0)[0])


def test_each_position_and_a_mean_and_a_checkpoint(model, tmp_path):
    options = {"metric": metrics.attention("a2.h1", "who"), "positions": "each", "source": "mean"}
    fused = circuits.patch(model, TASK[:2], "mlps", checkpoint=tmp_path / "run.safetensors", **options)
    close(fused.values, circuits.patch(model, TASK[:2], "mlps", engine="hooks", **options).values)


def test_refusals(model):
    with pytest.raises(ValueError, match="Unknown site"):
        circuits.patch(model, TASK, metric=metrics.at("m7", size))
    with pytest.raises(ValueError, match="who"):
        circuits.patch(model, TASK, metric=metrics.attention("a1.h1", "whom"))
    with pytest.raises(ValueError, match="needs the logits"):
        circuits.faithfulness(model, TASK, circuits.Circuit.of(model, "m0"), metric=metrics.at("m1", size))
    with pytest.raises(ValueError, match="not a head"):
        metrics.attention("m1", "who")


def test_an_encoder_and_half_precision(toy):
    task = circuits.Task(["The nurse said [MASK] ran"], ["The old pilot said [MASK] ran"], "she", "he")
    metric = metrics.attention("a2.h1", 2)
    close(*(circuits.patch(toy("bert"), task, metric=metric, engine=each).values for each in ("fused", "hooks")))
    half, full = (circuits.patch(toy("llama", dtype), TASK, metric=metric) for dtype in (torch.bfloat16, torch.float32))
    close(half.values, full.values, 0.05 * float(full.values.abs().max()))


def test_acdc_keeps_the_edges_that_the_site_needs(model, task):
    looks = metrics.attention("a2.h1", "who")
    circuit = circuits.acdc(model, task, 1e-7, metric=looks, absolute=True)
    assert len(circuit) and not any(name.endswith("->logits") for name in circuit)
    kept, whole = (circuits.evaluate(model, task, each, metric=looks).mean for each in (circuit, None))
    close(kept, whole)
