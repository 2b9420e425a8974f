"""What a method is written with. A `Run` gives it checks, batches, progress, checkpoints and many processes."""

from circuits.runs.batch import PairBatch
from circuits.runs.options import Options, takes_options
from circuits.runs.pairs import Chunk, PairRun, start
from circuits.runs.run import Run

__all__ = ["Chunk", "Options", "PairBatch", "PairRun", "Run", "start", "takes_options"]
