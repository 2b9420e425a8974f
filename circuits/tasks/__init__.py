"""Tasks: pairs of prompts with their answers, your own or built in."""

from circuits.tasks.builtin import BUILT_IN, agreement, greater_than, induction, ioi, professions
from circuits.tasks.corpus import Corpus
from circuits.tasks.labelled import Labelled
from circuits.tasks.task import Task

__all__ = ["BUILT_IN", "Corpus", "Labelled", "Task", "agreement", "greater_than", "induction", "ioi", "professions"]
