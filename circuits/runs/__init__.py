"""What a method is written with. A `Run` gives it checks, batches, progress, checkpoints and many processes."""

from circuits.files import PathLike
from circuits.runs.batch import PairBatch
from circuits.runs.options import Options, takes_options
from circuits.runs.pairs import Chunk, PairRun, start
from circuits.runs.run import Run
from circuits.runs.stages import Stages
from circuits.runs.texts import Passages, continuation, seconds_per_token
from circuits.tasks.texts import digest
from interventions.core.errors import UnsupportedModel, check_choice, check_count
from interventions.model import Model
from interventions.tensors.devices import own_turn

__all__ = [
    "Chunk",
    "Model",
    "Options",
    "PairBatch",
    "PairRun",
    "Passages",
    "PathLike",
    "Run",
    "Stages",
    "UnsupportedModel",
    "check_choice",
    "check_count",
    "continuation",
    "digest",
    "own_turn",
    "seconds_per_token",
    "start",
    "takes_options",
]
