"""Tasks: pairs of prompts with their answers, your own or built in; and labelled texts."""

from circuits.tasks.builtin import BUILT_IN, agreement, greater_than, induction, ioi, professions
from circuits.tasks.corpus import Corpus
from circuits.tasks.labelled import Labelled, for_classifier, read_hans, read_mnli, read_paws, read_qqp
from circuits.tasks.pairing import pair_up
from circuits.tasks.showing import PromptTokens, TaskTokens, tokenize
from circuits.tasks.task import Task

__all__ = [
    "BUILT_IN",
    "Corpus",
    "Labelled",
    "PromptTokens",
    "Task",
    "TaskTokens",
    "agreement",
    "for_classifier",
    "greater_than",
    "induction",
    "ioi",
    "pair_up",
    "professions",
    "read_hans",
    "read_mnli",
    "read_paws",
    "read_qqp",
    "tokenize",
]
