"""A model's residual stream: what each writer adds to it, and what each reader reads from it."""

from interventions.model.stream.chain import Chain
from interventions.model.stream.definition import Stream, Term
from interventions.model.stream.probing import neuron_writers, require_edges, stream_of, unembedding_of, writers_of
from interventions.model.stream.unembedding import Unembedding
from interventions.model.stream.writers import Writer
