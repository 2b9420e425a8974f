import json

import pytest

from circuits import tasks


@pytest.mark.parametrize("name", tasks.BUILT_IN)
def test_seeded_distinct_and_changed_by_corruption(name):
    build = tasks.BUILT_IN[name]
    task = build(n=200, seed=1)
    assert task == build(n=200, seed=1) != build(n=200, seed=2)
    assert len(set(task.clean)) == 200
    assert all(clean != corrupt for clean, corrupt in zip(task.clean, task.corrupt, strict=True))
    assert task.slot_names and task.name == name
    with pytest.raises(ValueError, match="n must be"):
        build(n=0)


def slot(task, index, name, side=0):
    return (task.clean, task.corrupt)[side][index][slice(*task.slots[index][name][side])]


def test_ioi_corruptions():
    names, subject = tasks.ioi(40), tasks.ioi(40, corruption="subject")
    assert names.clean == subject.clean
    assert sum(pair["io"] < pair["s1"] for pair in names.slots) == 20
    for i in range(40):
        io, s1, s2 = (slot(names, i, name) for name in ("io", "s1", "s2"))
        assert (names.answers[i], names.wrong_answers[i], s2) == (f" {io}", f" {s1}", s1)
        assert len({io, s1} | {slot(names, i, name, 1) for name in ("io", "s1", "s2")}) == 5
        assert [slot(subject, i, name, 1) for name in ("io", "s1", "s2")] == [io, s1, io]


def test_greater_than_answers_are_the_later_years():
    task = tasks.greater_than(20)
    for i in range(20):
        assert list(map(int, task.answers[i])) == list(range(int(slot(task, i, "year")) + 1, 100))
        assert (len(task.wrong_answers[i]) + len(task.answers[i]), slot(task, i, "year", 1)) == (100, "01")


def test_agreement_and_induction_answers():
    task = tasks.agreement(20)
    assert all((" are" in task.answers[i]) == slot(task, i, "subject").endswith("s") for i in range(20))
    task = tasks.induction(20, length=5)
    for prompt, answer in zip(task.clean, task.answers, strict=True):
        words = prompt.split()
        assert answer == f" {words[words.index(words[-1]) + 1]}"


@pytest.mark.parametrize("length", [3, 8])
def test_a_corrupt_prefix_repeats_no_word(length):
    task = tasks.induction(20, length=length, corruption="prefix")
    for clean, corrupt in zip(*(map(str.split, side) for side in (task.clean, task.corrupt)), strict=True):
        assert len(set(corrupt)) == len(corrupt) and clean[length // 2 :] == corrupt[length // 2 :]


def test_professions_from_a_word_file_filtered_for_a_model(tmp_path, model):
    path = tmp_path / "words.json"
    path.write_text(json.dumps([["nurse", -0.1, -0.9], ["old pilot", 0.0, 0.4], ["person", 0.2, -0.2]]))
    task = tasks.professions(words=path, templates=["The {subject} ran"])
    assert task.to_frame().to_numpy().tolist() == [
        ["The nurse ran", "The man ran", " she", " he"],
        ["The old pilot ran", "The woman ran", " he", " she"],
    ]
    assert tasks.professions(words=path, templates=["The {subject} ran"], model=model) == task[0]
    path.write_text('[["nurse", "female"]]')
    with pytest.raises(ValueError, match=r"words\.json: entry 0"):
        tasks.professions(words=path)


def test_the_papers_words_give_its_prompts(data):
    task = tasks.professions(words=data / "professions/professions.json")
    assert len(task) == 5083
    assert "The registered_nurse was fired because" in task.clean


@pytest.mark.parametrize("name", tasks.BUILT_IN)
def test_a_built_in_task_describes_itself_for_as_long_as_that_is_true(name):
    task = tasks.BUILT_IN[name](24)
    assert set(task.about["slots"]) == set(task.slot_names)
    for part in (task[:3], task.sample(4), task.spaced(), *task.split(0.5)):
        assert part.about == task.about
    for changed in (task.swapped(), task.with_answers(" x"), task.against([*range(1, 24), 0])):
        assert changed.about is None
    plain = tasks.Task(task.clean, task.corrupt, task.answers, task.wrong_answers, slots=task.slots)
    assert plain.about is None and plain.digest == task.digest
