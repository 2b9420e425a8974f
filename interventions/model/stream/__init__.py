"""A model's residual stream as a sum: what each writer adds to it, and what each reader reads from it."""

from interventions.model.stream.definition import Stream, Writer
from interventions.model.stream.probing import require_edges, stream_of, unembedding_of, writers_of
from interventions.model.stream.unembedding import Unembedding

__all__ = ["Stream", "Unembedding", "Writer", "require_edges", "stream_of", "unembedding_of", "writers_of"]
