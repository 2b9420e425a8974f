"""Each part of a site's page, against brute force on the Hugging Face model."""

from dataclasses import replace

import pandas as pd
import pytest
import torch

import circuits
from circuits import Task
from tests.support import toys, writing_oracle as brute
from tests.support.calls import same
from tests.support.families import TASK, FamilyOracle
from tests.support.oracle import close
from tests.support.peak import Peak

pytestmark = pytest.mark.filterwarnings("ignore:The fused engine")


def scores(page, part):
    return page.table(part).set_index("name")["score"]


def direct_effects(oracle, site):
    """The site is patched, and every head and MLP of a later module is held at its clean value."""
    layer = int(site[1])
    later = [f"a{n}.h{head}" for n in range(layer + 1, oracle.config.num_hidden_layers) for head in range(4)]
    later += [f"m{n}" for n in range(layer + (site[0] == "m"), oracle.config.num_hidden_layers)]
    found = []
    for index, (clean, corrupt) in enumerate(zip(TASK.clean, TASK.corrupt, strict=True)):
        values = oracle.activations(clean, later) | oracle.activations(corrupt, [site])
        after, before = (
            oracle.logit_diff(x, TASK, index) for x in (oracle.patched(clean, values), oracle.logits(clean))
        )
        found.append(after - before)
    return torch.stack(found)


def check_page(model, oracle, site, **options):
    page = circuits.describe(model, TASK, site, **options)
    close(page.per_pair[:, :1], oracle.effects(TASK, [site]), 1e-4)
    close(page.per_pair[:, 1], direct_effects(oracle, site), 1e-4)
    logits = torch.cat([brute.added_logits(oracle, tokens, [site]) for tokens in TASK.clean])
    logits -= logits.mean(1, keepdim=True)
    close(scores(page, "promotes").to_numpy(copy=True), logits.mean(0).topk(20).values, 1e-4)
    close(scores(page, "suppresses").to_numpy(copy=True), logits.mean(0).topk(20, largest=False).values, 1e-4)
    changed = (logits[0, 31] + logits[1, [14, 36]].mean()) / 2
    answers = [logits[[0, 1], ids].mean() for ids in (TASK.answers, TASK.wrong_answers)]
    close(scores(page, "writes").tolist(), [*answers, changed], 1e-4)
    ranks = [1 + int((row > row[answer]).sum()) for row, answer in zip(logits, TASK.answers, strict=True)]
    assert page.table("writes")["rank"][0] == sum(ranks) / 2
    return page


@pytest.mark.parametrize(("site", "engine"), [("a1.h2", "fused"), ("m1", "fused"), ("m1.n3", "hooks")])
def test_effects_and_tokens_are_brute_force(model, folder, engine, site):
    page = check_page(model, FamilyOracle(folder("gpt2")), site, engine=engine)
    assert not page.missing and len(page.table("attention")) == 4 * (site[0] == "a")


@pytest.mark.parametrize(("kind", "sites"), [("gemma2", ["a0.h1", "m0.n3"]), ("bloom", ["a1.h1"])])
def test_other_families_are_brute_force(kind, sites, tmp_path_factory):
    model, oracle = brute.tiny(kind, tmp_path_factory.getbasetemp())
    for site in sites:
        assert ("soft cap of 4" in repr(check_page(model, oracle, site))) == (kind == "gemma2")


@pytest.mark.parametrize(("positions", "query"), [("all", -1), ("1+who", None)])
def test_attention_by_slot(toy, folder, task, positions, query):
    page, oracle = circuits.describe(toy("llama"), task, "a1.h3", positions=positions), FamilyOracle(folder("llama"))
    expected, most = [], []
    for text, slots in zip(task.clean, task.slots, strict=True):
        start, stop = (1 + len(text[:end].split()) for end in slots["who"].clean)
        tokens = torch.tensor([[0, *toys.tokenizer().encode(text)]])
        row = oracle.model(tokens, output_attentions=True).attentions[1][0, 3, query or stop - 1]
        named = [row[start:stop].sum(), row[0], row[-1]]
        expected.append([*named, 1 - sum(named)])
        most.append(toys.VOCABULARY[tokens[0, row.argmax()]])
    assert scores(page, "attention").index.tolist() == ["slot who", "first token", "own token", "other tokens"]
    close(scores(page, "attention").tolist(), torch.tensor(expected).mean(0))
    assert page.table("pairs").sort_values("pair")["attends"].tolist() == most


def test_tokens_are_read_at_the_patched_position(model, oracle):
    page = circuits.describe(model, TASK, "a1.h2", positions=2)
    logits = torch.cat([brute.added_logits(oracle(), tokens[:3], ["a1.h2"]) for tokens in TASK.clean])
    close(scores(page, "writes")["answer"], logits[[0, 1], TASK.answers].mean() - logits.mean(), 1e-4)
    assert page.per_pair[:, 0].abs().min() > 1e-4 > page.per_pair[:, 1].abs().max()


@pytest.mark.parametrize(
    "options", [{}, {"source": "mean", "positions": "last", "metric": "log_prob", "engine": "hooks", "batch_size": 4}]
)
def test_the_edges_are_those_of_attribute(model, task, options):
    page, edges = (
        circuits.describe(model, task, "a1.h2", **options),
        circuits.attribute(model, task, "edges", **options),
    )
    for part, start, end in ("inputs", "", ("a1.h2<q>", "a1.h2<k>", "a1.h2<v>")), ("outputs", "a1.h2->", ""):
        found = scores(page, part)
        assert set(found.index) == {name for name in edges if name.startswith(start) and name.endswith(end)}
        close(found.tolist(), [edges[name] for name in found.index])
        assert found.abs().is_monotonic_decreasing
    close(page.per_pair[:, :1], circuits.patch(model, task, "a1.h2", **options).per_pair)


def test_heads_share_the_edges_of_their_key_and_neurons_those_of_their_mlp(toy, folder, engine):
    model = toy("llama")
    edges = circuits.attribute(model, TASK, "edges")
    shares = [
        scores(circuits.describe(model, TASK, f"a1.h{h}", engine=engine), "inputs")["m0->a1.h1<k>"] for h in (2, 3)
    ]
    close(sum(shares), edges["m0->a1.h1<k>"])
    assert min(map(abs, shares)) > 1e-3

    # Moving a writer or the neuron a little shows the derivative through the neuron alone.
    page, oracle = circuits.describe(model, TASK, "m0.n3", engine=engine), FamilyOracle(folder("llama"))
    oracle.model.double()
    close(scores(page, "outputs").sum(), oracle.effects(TASK, ["m0.n3"], gate=1e-3).mean() / 1e-3, 2e-3)
    slopes = []
    for index, (clean, corrupt) in enumerate(zip(TASK.clean, TASK.corrupt, strict=True)):
        moved = {}
        head = oracle.activations(corrupt, ["a0.h1"])["a0.h1"]
        oracle.logits(clean, {"a0.h1": lambda x, to=head: x.lerp(to, 1e-3), "m0.n3": lambda x, m=moved: m.update(x=x)})
        runs = oracle.patched(clean, {"m0.n3": moved["x"]}), oracle.logits(clean)
        slopes.append(torch.sub(*(oracle.logit_diff(logits, TASK, index) for logits in runs)) / 1e-3)
    close(scores(page, "inputs")["a0.h1->m0.n3"], sum(slopes) / 2, 2e-3)
    assert abs(sum(slopes) / 2) > 0.01


def test_under_kl_the_edges_share_the_total_effect(toy, engine):
    known = toys.known_task()[::6]
    page = circuits.describe(toy("known"), Task(known.clean, known.corrupt), "m0", metric="kl", engine=engine)
    total = scores(page, "effect")["total"]
    for part, edge in ("inputs", "a0.h1->m0"), ("outputs", "m0->a1.h2<v>"):
        assert scores(page, part).index[0] == edge and scores(page, part)[edge] == pytest.approx(total, rel=0.3)
    assert scores(page, "writes").index.tolist() == ["changed tokens"] and "half patched" in page._repr_html_()


def test_the_page_of_a_known_head(toy):
    task = toys.known_task()
    page = circuits.describe(toy("known"), task, (1, 2))
    answer, wrong = (page.table("writes").iloc[row] for row in (0, 1))
    assert answer["top"] == wrong["bottom"] == 1 and answer["bottom"] == wrong["top"] == 0
    assert "So it contributes to" in (notes := " ".join(page.notes())) and "token in 100% of the pairs" in notes
    pairs, sizes = page.table("pairs"), page.per_pair[:, 0].abs().sort(descending=True).values
    close(pairs["total"].abs().tolist(), torch.cat([sizes[:5], sizes[-5:]]))
    assert pairs["clean"].tolist() == [task.clean[index] for index in pairs["pair"]]
    assert pairs["promotes"].tolist() == pairs["answer"].tolist()


def test_a_head_that_copies_a_slot_is_seen_to_write_the_slot_and_not_the_answer(tmp_path):
    """Its values and its output are the identity on the columns that tell the slot's words apart."""
    module = toys.random_model("gpt2", num_hidden_layers=1).requires_grad_(False)
    body, words = module.transformer, [toys.VOCABULARY.index(f" {word}") for word in toys.FEMALE + toys.MALE]
    for name, weight in module.named_parameters():
        if weight.ndim == 1:
            weight.fill_(name.endswith("weight"))
    body.wpe.weight.zero_()
    body.wte.weight[:, :8] = 0
    body.wte.weight[words, range(8)] = 3
    body.h[0].attn.c_attn.weight.zero_().view(32, 3, 4, 8)[:8, 2, 0] = torch.eye(8)
    body.h[0].attn.c_proj.weight[:8] = torch.eye(8, 32)
    page = circuits.describe(circuits.load(toys.save(module, tmp_path)), toys.known_task(), "a0.h0")
    assert page.table("writes").set_index("name")["top"].to_dict() == {"answer": 0, "wrong answer": 0, "slot who": 1}
    assert "promotes the slot who most" in " ".join(page.notes())


def test_answers_of_several_tokens_and_pairs_without_a_change(model, oracle):
    clean = ["The nurse went home", "The old king said that"]
    task = Task(
        clean, ["The man went home", clean[1]], [" New York", [" Paris", " Los Angeles"]], [" Los Angeles", " he"]
    )
    page, hf = circuits.describe(model, task, "a2.h0"), oracle()
    close(page.per_pair[:, :1], circuits.patch(model, task, "a2.h0").per_pair)
    close(page.per_pair[:, 1:], circuits.path_patch(model, task, "a2.h0", through_mlps=False).per_pair)
    first, second = (brute.added_logits(hf, hf.tokens(text), ["a2.h0"])[0] for text in clean)
    first, second = first - first.mean(), second - second.mean()
    new, paris, los, nurse = hf.tokens(" New Paris Los nurse", False)
    close(scores(page, "writes")["answer"], (first[new] + second[[paris, los]].mean()) / 2, 1e-4)
    close(scores(page, "writes")["changed tokens"], first[nurse], 1e-4)


def test_what_a_model_cannot_give_is_said(toy, model):
    task = Task(["The nurse said [MASK] ran"], ["The man said [MASK] ran"], "she", "he")
    page = circuits.describe(toy("bert"), task, "a1.h2")
    assert page.missing.keys() == {"tokens"} and "is not linear" in repr(page)
    assert "From the token that gives the answer" in " ".join(repr(page).split())
    assert scores(page, "attention").sum() == pytest.approx(1) and len(page.plot().data) > 2
    close(page.per_pair[:, :1], circuits.patch(toy("bert"), task, "a1.h2").per_pair)
    with model.hooks(fwd_hooks=[("blocks.1.hook_resid_post", lambda stream, hook: stream.tanh())]):
        assert "rewrites the activation" in circuits.describe(model, TASK, "m0").missing["edges"]


@pytest.mark.parametrize(
    ("site", "options", "message"),
    [
        ("heads", {}, "one head, MLP or neuron"),
        ("r1", {}, "use logit_lens"),
        (["a0.h1"], {}, r"top\(1\)\[0\]"),
        ("a7.h0", {}, "Unknown site"),
        ("m0", {"positions": "each"}, "several scores"),
    ],
)
def test_bad_arguments_are_refused(model, site, options, message):
    with pytest.raises(ValueError, match=message):
        circuits.describe(model, TASK, site, **options)


def test_it_is_saved_and_shown_with_text_kept_as_text(model, task, tmp_path):
    page, text = circuits.describe(model, task, "a1.h2"), "=<img src=x>"
    for suffix in "json", "safetensors":
        same(again := circuits.read(page.save(tmp_path / f"page.{suffix}")), page)
        assert repr(again) == repr(page)
    names = tuple(text if part in ("promotes", "writes") else name for part, name in zip(page.parts, page.names))  # noqa: B905
    page = replace(page, task=text, names=names, examples=({**page.examples[0], "clean": text, "promotes": text},))
    report = circuits.report(tmp_path / "page.html", page).read_text().partition("<body>")[2]
    for shown in report, page._repr_html_():
        assert "<img" not in shown and shown.count("=&lt;img src=x&gt;") > 10
    assert report.count("<h1>") == report.count("<figure>") == 1 and report.count("<h3>") == 8
    assert not any("<img" in name for trace in page.plot().data for name in trace.y)
    assert not pd.read_csv(page.to_table(tmp_path / "page.csv"))["name"].str.startswith("=").any()


def test_memory_is_flat(model):
    task, peaks = toys.known_task()[:4], []
    circuits.describe(model, task[0], "a2.h2")
    for copies in 1, 2:
        with Peak() as peak:
            circuits.describe(model, task[list(range(4)) * copies], "a2.h2", batch_size=4)
        peaks.append(peak.bytes)
    assert peaks[1] < 1.25 * peaks[0]
