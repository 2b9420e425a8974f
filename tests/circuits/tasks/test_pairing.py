"""Partners for unpaired prompts, and splits that keep linked pairs together."""

import warnings

import numpy as np
import pytest

import circuits
from circuits import Task
from tests.support import toys

WORDS = [*toys.FEMALE, *toys.MALE, "old", "young"]


def leaks(parts):
    """The clean prompts that another part has too."""
    others = [{text for other in parts if other is not part for text in other.clean + other.corrupt} for part in parts]
    return [text for part, seen in zip(parts, others, strict=True) for text in part.clean if text in seen]


def test_partners_have_another_answer_and_the_nearest_length(model):
    rng, choices = np.random.default_rng(0), [" he", " she", " it", [" he", " they"]]
    for seed in range(30):
        drawn = ("The " + " ".join(rng.choice(WORDS, rng.integers(1, 6))) for _ in range(rng.integers(3, 14)))
        answers = {text: choices[rng.choice(4, p=[0.6, 0.2, 0.1, 0.1])] for text in drawn} | {"The": " Paris"}
        task = circuits.pair_up(model, list(answers), list(answers.values()), seed=seed)
        assert task.clean == list(answers) and task.wrong_answers == [answers[text] for text in task.corrupt]
        for clean, corrupt in zip(task.clean, task.corrupt, strict=True):
            gaps = {
                text: abs(len(text.split()) - len(clean.split()))
                for text, answer in answers.items()
                if not np.isin(answer, answers[clean]).any()
            }
            assert gaps[corrupt] == min(gaps.values())


def test_partners_are_mutual_keep_their_template_and_bring_their_slots_and_prefills(chat_model):
    fields = [{"who": who} for who in toys.FEMALE + toys.MALE] * 2
    templates, answers = ["The {who} ran"] * 8 + ["The {who} went"] * 8, ([" she"] * 4 + [" he"] * 4) * 2
    unpaired = Task.from_template(templates, fields, answers=answers, prefill="The {who} said")
    task = circuits.pair_up(chat_model, unpaired)
    partners = [task.clean.index(text) for text in task.corrupt]
    assert [partners[partner] for partner in partners] == list(range(16))
    theirs = [fields[partner] for partner in partners]
    assert task == Task.from_template(templates, fields, theirs, answers, task.wrong_answers, prefill="The {who} said")
    assert task == circuits.pair_up(chat_model, unpaired) != circuits.pair_up(chat_model, unpaired, seed=1)
    with warnings.catch_warnings(action="error"):
        parts = task.split(0.75, group=True)
    assert [len(part) for part in parts] == [12, 4] and not leaks(parts)


def test_rare_answers_take_turns_and_given_wrong_answers_choose_the_partner(model):
    prompts = [f"The {word}" for word in WORDS]
    task = circuits.pair_up(model, prompts, [" she"] * 8 + [" he"] * 2)
    assert [task.corrupt.count(text) for text in prompts[8:]] == [4, 4]
    task = circuits.pair_up(model, Task(prompts[:3], None, [" she", " he", " it"], [" it", " she", " he"]))
    assert task.corrupt == [prompts[2], prompts[0], prompts[1]]


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (Task(["The man", "The king"], None, [" he", toys.VOCABULARY.index(" he")]), "prompt 0 has no partner"),
        (Task(["The man", "The man"], None, [" he", " she"]), "prompt 0 has no partner"),
        (Task(["The man", "The king"]), "has no answers"),
        (toys.known_task(), "corrupt prompts already"),
    ],
)
def test_what_cannot_be_paired_is_refused(model, task, message):
    with pytest.raises(ValueError, match=message):
        circuits.pair_up(model, task)


def test_a_split_warns_only_if_a_clean_prompt_is_corrupt_elsewhere():
    with pytest.warns(UserWarning, match=r"not held out.*group=True"):
        leaky = toys.known_task().split()
    with warnings.catch_warnings(action="error"):
        assert toys.known_task().split(group=False) == leaky and leaks(leaky)
        for task in (
            Task(list("abcd"), "z"),
            Task(list("aabb")),
            Task(["a"] * 4, ["a"] * 4, prefill="x", corrupt_prefill="y"),
        ):
            task.split()
        assert [len(part) for part in Task(list("abcd"), "z").split(group=True)] == [2, 2]


def test_a_ring_is_cut_at_the_cost_of_two_pairs():
    ring = Task([str(n) for n in range(20)], [str((n + 1) % 20) for n in range(20)])
    with pytest.warns(UserWarning, match="2 of 20 pairs were left out"):
        parts = ring.split(0.7, group=True)
    assert [len(part) for part in parts] == [13, 5] and not leaks(parts)
    with pytest.raises(ValueError, match="a part would be empty"):
        Task(["a", "b"], ["b", "a"]).split(group=True)


def test_random_grouped_splits_never_leak_or_lose_pairs_in_silence():
    rng = np.random.default_rng(0)
    for seed in range(60):
        clean, corrupt = rng.integers(rng.integers(30, 200), size=(2, 40)).astype(str).tolist()
        task = Task(clean, corrupt, list(range(40)))
        with warnings.catch_warnings(record=True, action="always") as caught:
            parts = task.split(0.5, 0.25, seed=seed, group=True)
        kept = [number for part in parts for number in part.answers]
        assert len(parts) == 3 and not leaks(parts) and len(set(kept)) == len(kept)
        assert bool(caught) == (len(kept) < 40)
        assert caught or abs(len(parts[0]) - 20) <= 5
