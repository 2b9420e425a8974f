"""Tasks: pairs of prompts with their answers, your own or built in; and labelled texts."""

from circuits.tasks.builtin import BUILT_IN, agreement, greater_than, induction, ioi, professions
from circuits.tasks.corpus import Corpus, check_split
from circuits.tasks.labelled import (
    Labelled,
    for_classifier,
    outputs_for,
    read_any,
    read_hans,
    read_mnli,
    read_paws,
    read_qqp,
    read_texts,
    spelling,
    unseen,
)
from circuits.tasks.pairing import pair_up
from circuits.tasks.showing import PromptTokens, TaskTokens, tokenize
from circuits.tasks.task import Task
from circuits.tasks.texts import checked_texts

__all__ = [
    "BUILT_IN",
    "Corpus",
    "Labelled",
    "PromptTokens",
    "Task",
    "TaskTokens",
    "agreement",
    "check_split",
    "checked_texts",
    "for_classifier",
    "greater_than",
    "induction",
    "ioi",
    "outputs_for",
    "pair_up",
    "professions",
    "read_any",
    "read_hans",
    "read_mnli",
    "read_paws",
    "read_qqp",
    "read_texts",
    "spelling",
    "tokenize",
    "unseen",
]
