"""Tasks: pairs of prompts with their answers, your own or built in; and labelled texts."""

from circuits.tasks.benchmarks import for_classifier, read_hans, read_mnli, read_paws, read_qqp
from circuits.tasks.builtin import BUILT_IN, agreement, greater_than, induction, ioi, professions
from circuits.tasks.corpus import Corpus
from circuits.tasks.labelled import Labelled
from circuits.tasks.task import Task

__all__ = [
    "BUILT_IN",
    "Corpus",
    "Labelled",
    "Task",
    "agreement",
    "for_classifier",
    "greater_than",
    "induction",
    "ioi",
    "professions",
    "read_hans",
    "read_mnli",
    "read_paws",
    "read_qqp",
]
