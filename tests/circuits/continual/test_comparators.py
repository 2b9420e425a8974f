"""MBPA++, IDBR, CTR and L2P: each learns, resumes, and keeps the promise that defines it."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import scipy.stats
import torch
import torch.nn.functional as F

import circuits
from circuits.continual import Comparators, Recipe, Settings, Steady, learn, methods
from circuits.continual.comparators import Comparator
from circuits.continual.idbr import Idbr
from circuits.continual.learner import Learner, own_class_loss
from circuits.results.base import unmeasured
from interventions.model import load_trainable
from tests.support.oracle import close
from tests.support.sequences import TASKS, resumed

NAMES = ["mbpa", "idbr", "idbr_no_replay", "ctr", "l2p"]


def settings(epochs, **changes):
    recipes = {"mbpa": Steady(0.002, epochs, 8), "idbr": Steady(0.002, epochs, 8, rising=2)}
    recipes |= {"ctr": Recipe(0.01, epochs, 8, weight_decay=0), "l2p": Steady(0.05, epochs, 8, weight_decay=0)}
    sizes = {"replay_every": 3, "neighbours": 4, "adaptation_steps": 0, "stored_share": 0.1, "adapter_width": 16}
    return Settings(max_length=16, comparators=Comparators(**recipes | sizes | changes))


def trained(folder, name, epochs=1, tasks=TASKS[:2], **changes):
    learners = []
    options = {"settings": settings(epochs, **changes), "finished": lambda *given: learners.append(given[2])}
    return learn(folder, tasks, name, orders=[range(len(tasks))], **options), learners[0]


def fresh(folder, name, **changes):
    """An untrained learner, and the first two tasks' training texts."""
    encoder, tokenizer = load_trainable(folder)
    learner = methods.METHODS[name].comparator(encoder, tokenizer, TASKS, settings(1, **changes).comparators, 0)
    return learner, methods._examples(tokenizer, TASKS, 16)[0][:2]


@pytest.fixture(scope="module")
def pretrained(encoders, tmp_path_factory):
    """Encoders whose first token tells the tasks' words apart. A frozen random one gives CTR and L2P too little."""
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in encoders}
    for kind, folder in folders.items():

        def save(name, order, learner, folder=folder):
            learner.encoder.save_pretrained(folder)
            learner.tokenizer.save_pretrained(folder)

        learn(
            encoders[kind],
            TASKS[:2],
            "multitask",
            settings=Settings(tune=Recipe(0.004, 7, 8), max_length=16),
            finished=save,
        )
    return folders


@pytest.mark.parametrize("kind", ["bert", "roberta"])
@pytest.mark.parametrize(("name", "stored"), [*zip(NAMES, [64, 8, 0, 0, 0], strict=True)])
@pytest.mark.slow
def test_each_learns_a_task_in_its_turn(pretrained, kind, name, stored):
    state = torch.get_rng_state()
    result, _ = trained(pretrained[kind], name, 3)
    assert torch.equal(state, torch.get_rng_state())
    assert min(result.matrix(name).to_numpy().diagonal()) > 90
    assert result.accuracy[..., 1].isnan().all() == (name == "ctr")
    assert result.costs()["stored_texts"].tolist() == [stored]


@pytest.mark.parametrize(("name", "epochs", "stop"), [("mbpa", 1, 9), ("idbr", 3, 20), ("ctr", 1, 7), ("l2p", 1, 7)])
@pytest.mark.slow
def test_a_resumed_run_repeats_an_unbroken_one(encoders, tmp_path, name, epochs, stop):
    def run(**options):
        found = []
        learn(
            encoders["bert"],
            TASKS[:2],
            name,
            settings=settings(epochs),
            finished=lambda *a: found.append(a[2]),
            **options,
        )
        return list(found[0].state_dict().values())

    found, steps = resumed(run, stop, tmp_path / "run.safetensors")
    assert all(map(torch.equal, found, run())) and steps < 1.5 * stop


def test_mbpa_adapts_to_the_nearest_texts_and_changes_nothing(encoders):
    _, learner = trained(encoders["bert"], "mbpa")
    memory, example = [*learner.seen[0], *learner.seen[1]], learner.seen[1][3]
    before, plain = copy.deepcopy(learner.state_dict()), learner.predict([example])
    close(plain, learner([example]).detach(), 0)

    pretrained = load_trainable(encoders["bert"])[0]
    keys = torch.cat([pretrained(torch.tensor([each.tokens])).last_hidden_state[:, 0] for each in memory]).detach()
    close(learner.keys(memory), keys)
    nearest = (learner.keys(memory) - learner.keys([example])).norm(dim=1).argsort(stable=True)[:4]
    twin = Learner.of(encoders["bert"], TASKS[:2])
    twin.load_state_dict(before)
    optimiser = torch.optim.SGD(twin.parameters(), 0.5, momentum=0.9)
    for _ in range(3):
        pull = sum((value - before[name]).square().sum() for name, value in twin.named_parameters())
        (twin.loss([memory[index] for index in nearest]) + 0.001 * pull).backward()
        optimiser.step()
        optimiser.zero_grad()

    learner.settings = replace(learner.settings, adaptation_steps=3, adaptation_lr=0.5)
    close(adapted := learner.predict([example]), twin([example]).detach(), 1e-4)
    assert not torch.allclose(adapted, plain, atol=0.01)
    assert all(torch.equal(value, before[name]) for name, value in learner.state_dict().items())
    close(learner.keys(memory), keys)


def test_mbpa_adds_its_gain_on_a_sample_to_its_plain_accuracy_on_all(encoders):
    _, learner = trained(encoders["bert"], "mbpa")
    texts = learner.seen[0]
    sample = [texts[index] for index in np.random.default_rng(0).permutation(len(texts))[:8]]
    plain, plain_on_sample = learner.accuracy(texts), learner.accuracy(sample)
    learner.settings = replace(learner.settings, adaptation_steps=2, adaptation_lr=2.0)
    gain = learner.accuracy(sample) - plain_on_sample
    learner.settings = replace(learner.settings, adapted_texts=8)
    assert gain.abs().sum() > 0
    close(learner.accuracy(texts), (plain + gain).clamp(0, 100))


@pytest.mark.parametrize(
    ("name", "sizes"), [("mbpa", [8] * 16), ("idbr", [8] * 10 + [4, 8, 8]), ("idbr_no_replay", [8] * 12)]
)
def test_stored_texts_return_as_often_as_they_should(encoders, monkeypatch, name, sizes):
    plans = []
    monkeypatch.setattr(Comparator, "follow", lambda self, plan, *_: plans.append(plan))
    trained(encoders["bert"], name, 3)
    assert list(map(len, plans[1])) == sizes
    earlier = [index for index, batch in enumerate(plans[1]) if any(0 in each.classes for each in batch)]
    assert earlier == {"mbpa": [3, 7, 11, 15], "idbr": [9, 10], "idbr_no_replay": []}[name]


def test_idbr_has_not_drifted_when_a_task_starts(encoders):
    learner, (first, _) = fresh(encoders["bert"], "idbr")
    before = learner.parts_now(first)

    def drift():
        return learner.drift(
            learner.head.split(learner.encoder(**learner._inputs(first)).last_hidden_state[:, 0]), first, before
        )

    assert drift() < 1e-12
    learner.head.parts.bias.data += 0.5
    assert drift() > 0.01


@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_idbr_frames_two_halves_as_the_tokenizer_frames_a_pair(encoders, kind):
    learner, rng = fresh(encoders[kind], "idbr")[0], np.random.default_rng(0)

    def framed(*texts):
        return tuple(learner.tokenizer(*texts)["input_ids"])

    assert Idbr._cut(learner, framed("old nurse", "ran"), False, rng) == framed("old nurse", "ran")
    assert Idbr._cut(learner, framed("old nurse", "ran"), True, rng) == framed("ran", "old nurse")
    assert Idbr._cut(learner, framed("old nurse"), True, rng) == framed("nurse", "old")


def test_ctr_keeps_the_weights_that_an_earlier_task_uses(encoders, monkeypatch):
    states, test = [], methods._test
    monkeypatch.setattr(
        methods, "_test", lambda *given: states.append(copy.deepcopy(given[0].state_dict())) or test(*given)
    )
    _, learner = trained(encoders["bert"], "ctr", 2)
    first, second = states
    inner, outer = (used == 1 for used in learner.plug_ins[1].used([0]))
    protected = {"up.weight": inner, "up.bias": inner, "down.bias": outer, "down.weight": outer[:, None] & inner}
    for name, mask in protected.items():
        before, after = first[f"plug_ins.1.{name}"], second[f"plug_ins.1.{name}"]
        assert mask.any() and torch.equal(before[mask], after[mask]) and not torch.equal(before, after)
    start = load_trainable(encoders["bert"])[0].state_dict()
    changed = [name for name, value in start.items() if not torch.equal(value, second[f"encoder.{name}"])]
    assert changed and all("LayerNorm" in name and "layer" in name for name in changed)


@pytest.mark.parametrize("kind", ["bert", "roberta"])
@pytest.mark.parametrize("name", ["ctr", "l2p"])
def test_a_prediction_ignores_its_batch_and_its_padding(encoders, kind, name):
    _, learner = trained(encoders[kind], name)
    examples = learner.seen[1][:8]
    assert len({len(example.tokens) for example in examples}) > 1
    close(learner.predict(examples), torch.cat([learner.predict([example]) for example in examples]), 1e-4)
    with pytest.raises(ValueError, match="inside its encoder"):
        learner.classifier()


def test_l2p_trains_only_the_chosen_prompts_and_its_keys_only_by_their_cosines(encoders):
    learner, (first, _) = fresh(encoders["bert"], "l2p")
    chosen = set(learner.choose(first[:1])[0][0].tolist())
    own_class_loss(learner(first[:1]), first[:1]).backward()
    assert set(learner.prompts.grad.flatten(1).any(1).nonzero()[:, 0].tolist()) == chosen and learner.keys.grad is None
    learner.loss(first[:1]).backward()
    assert set(learner.keys.grad.any(1).nonzero()[:, 0].tolist()) == chosen

    start = load_trainable(encoders["bert"])[0].state_dict()
    _, learner = trained(encoders["bert"], "l2p", dissimilar=True)
    assert all(torch.equal(start[name], value) for name, value in learner.encoder.state_dict().items())
    untouched = ((learner.prompts >= 0) & (learner.prompts < 0.01)).flatten(1).all(1)
    assert untouched.tolist() == [False] * 8 + [True] * 12


def test_l2p_is_the_encoder_on_its_prompts_and_then_the_embedded_text(encoders):
    learner, (first, _) = fresh(encoders["roberta"], "l2p")
    learner.prompts.data *= 100
    example = first[0]
    query = learner.encoder(tokens := torch.tensor([example.tokens])).last_hidden_state[:, 0]
    prompts = learner.prompts[F.cosine_similarity(query, learner.keys).topk(4).indices].flatten(0, 1)
    hidden = learner.encoder.encoder(torch.cat([prompts[None], learner.encoder.embeddings(tokens)], 1))[0]
    close(learner([example]).detach(), learner.head.classes(hidden[:, :40].mean(1)).detach())


def test_differences_are_paired_by_order(tmp_path):
    accuracy = torch.tensor(np.random.default_rng(0).uniform(50, 100, (2, 3, 2, 2, 2)))
    fields = {"methods": ("l2p", "finetune"), "tasks": ("a", "b"), "orders": torch.zeros(3, 2).long()}
    result = circuits.continual.Continual(accuracy=accuracy, **fields, **unmeasured("continual", "toy"))
    expected = scipy.stats.ttest_rel(*accuracy[:, :, -1, :, 0].mean(2).numpy()).confidence_interval()
    close(result.against()[["low", "high"]].to_numpy(copy=True)[0], expected)
    assert circuits.read(result.save(tmp_path / "untimed.json")).costs().empty
