import numpy as np
import pandas as pd
import pytest
import torch

from circuits import Task
from tests.support import toys


@pytest.mark.filterwarnings("ignore:.*not held out")
def test_split_is_disjoint_whole_and_seeded():
    task = toys.known_task()
    assert [len(part) for part in task.split(0.75)] == [18, 6]
    assert [len(part) for part in task.split(0.5, 0.25, 0.25)] == [12, 6, 6]
    parts = task.split(10, 4, seed=3)
    assert sorted(prompt for part in parts for prompt in part.clean) == sorted(task.clean)
    assert parts == task.split(10, 4, seed=3) != task.split(10, 4, seed=4)
    assert parts[0].slot_names == ["who"]
    for sizes in (1.0,), (30,), (0.01,):
        with pytest.raises(ValueError, match="cannot be split"):
            task.split(*sizes)


def test_the_digest_ignores_order_and_nothing_else(task):
    assert task[::-1].digest == task.digest
    assert len({task.digest, task[1:].digest, task.swapped().digest, toys.mixed_task(bos=False).digest}) == 4
    assert task.swapped().swapped() == task


def test_arrays_and_series_are_lists():
    task = Task(torch.tensor([[1, 2], [3, 4]]), pd.Series(["a", "b"]), np.array([5, 6]), [{" y", " x"}, (7, " z")])
    assert (task.clean, task.corrupt, task.answers) == ([[1, 2], [3, 4]], ["a", "b"], [5, 6])
    assert task.wrong_answers == [[" x", " y"], [7, " z"]]


def test_a_repeated_field_gives_numbered_slots():
    task = Task.from_template("{a} and {a:>3}", [{"a": "x"}], [{"a": "yy"}])
    assert task.slots == [{"a": ((0, 1), (0, 2)), "a_2": ((6, 9), (7, 10))}]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Task([], [], [], []), "The task is empty"),
        (lambda: Task(["a", "b"], ["c"]), "2 clean prompts but 1 corrupt"),
        (lambda: Task(["a", float("nan")]), "pair 1: the clean prompt is nan"),
        (lambda: Task(["a"], ["b"], [[]]), r"pair 0: answers is \[\]"),
        (lambda: Task(["a"], reduce="sum"), "logsumexp, max"),
        (lambda: Task.from_template("{a} {b}", [{"a": "x"}]), "needs 'b'"),
        (lambda: Task.from_template("{a}.", [{"a": ""}]), "slot 'a' is empty"),
        (lambda: Task.from_template("{last}", [{"last": "x"}]), "cannot be called 'last'"),
        (lambda: Task(["a"]).sample(2), "from 1 to 1"),
    ],
)
def test_bad_tasks_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_spaced_makes_words_of_answers_and_leaves_ids():
    task = Task(["a  ", [1, 2]], ["b", " c"], [["x", "  y "], 7], " z").spaced()
    assert task == Task(["a", [1, 2]], ["b", " c"], [[" x", " y"], 7], " z") == task.spaced()
