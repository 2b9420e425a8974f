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
        parts = task.split(0.75)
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


def test_a_split_shares_no_prompt_unless_told_to():
    a, b = [f"The nurse {n}" for n in range(20)], [f"The man {n}" for n in range(20)]
    for task in toys.known_task(), Task(a + a, "z"), Task(a + b + a, b + a + b[::-1]):
        parts = task.split()
        assert not leaks(parts) and sum(map(len, parts)) == len(task)
        assert leaks(task.split(group=False))
    with pytest.raises(ValueError, match=r"a part would be empty.*group=False"):
        Task(["a"] * 4).split()


def test_pairs_that_share_only_a_corrupt_prompt_are_split_one_by_one():
    task = Task(list("abcdefgh"), "z")
    assert task.split(3) == task.split(3, group=False)


@pytest.mark.parametrize("name", circuits.tasks.BUILT_IN)
def test_built_in_tasks_split_into_the_sizes_asked_for(name):
    parts = circuits.tasks.BUILT_IN[name](448).split(128, 64)
    assert [len(part) for part in parts] == [128, 64, 256] and not leaks(parts)


def test_labelled_texts_are_split_with_their_copies_and_their_premise():
    texts = circuits.Labelled([f"text {n % 10}" for n in range(30)], "ab" * 15)
    train, test = texts.split(0.8)
    assert (len(train), len(test)) == (24, 6) and not {*train.texts} & {*test.texts}
    pairs = circuits.Labelled([(f"premise {n // 3}", f"hypothesis {n}") for n in range(30)], "abc" * 10)
    train, test = ({premise for premise, _ in part.texts} for part in pairs.split(0.8))
    assert (len(train), len(test)) == (8, 2) and not train & test


def test_a_ring_is_cut_at_the_cost_of_two_pairs():
    ring = Task([str(n) for n in range(20)], [str((n + 1) % 20) for n in range(20)])
    with pytest.warns(UserWarning, match="2 of 20 pairs were left out"):
        parts = ring.split(0.7)
    assert [len(part) for part in parts] == [13, 5] and not leaks(parts)
    with pytest.raises(ValueError, match="a part would be empty"):
        Task(["a", "b"], ["b", "a"]).split()


def test_random_grouped_splits_never_leak_or_lose_pairs_in_silence():
    rng = np.random.default_rng(0)
    for seed in range(60):
        clean, corrupt = rng.integers(rng.integers(30, 200), size=(2, 40)).astype(str).tolist()
        task = Task(clean, corrupt, list(range(40)))
        with warnings.catch_warnings(record=True, action="always") as caught:
            parts = task.split(0.5, 0.25, seed=seed)
        kept = [number for part in parts for number in part.answers]
        assert len(parts) == 3 and not leaks(parts) and len(set(kept)) == len(kept)
        assert bool(caught) == (len(kept) < 40)
        assert caught or abs(len(parts[0]) - 20) <= 5
