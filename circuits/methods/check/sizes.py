"""The size of a circuit, in a unit that ordinary and position-aware circuits share."""

import numpy as np

from circuits.results import Circuit
from circuits.results.circuit import check_same_model
from circuits.tasks import Task
from circuits.tasks.encoding import encode
from interventions.core.graph import Graph
from interventions.core.spans import SpanGraph, span_of_tokens, spans_in
from interventions.model import Model, name_of, shape_of


def token_edges(model: Model, task: Task, circuit: Circuit) -> float:
    """How many edges between single tokens a circuit has, on average over the task's clean prompts.

    An ordinary circuit has each edge at every token, and each of its heads has three attention edges for every token
    and every one that it can see (Haklay et al. 2025). An edge into the logits counts once.
    """
    if not isinstance(circuit, Circuit) or not circuit.of_edges:
        raise TypeError("token_edges needs a circuit of edges. Choose one with scores.circuit(size).")
    graph, prompts = Graph.of(shape_of(model)), [pair.clean for pair in encode(model, task)]
    check_same_model(circuit, name_of(model), graph)
    if spans := spans_in(circuit.over):
        whole, tokens = (
            SpanGraph.of(graph, circuit.over),
            [span_of_tokens(spans, len(p.tokens), p.slots) for p in prompts],
        )
        return float(whole.token_edges(tokens)[whole.find(circuit)].sum())
    lengths, final = np.array([len(prompt.tokens) for prompt in prompts]), sum(n.endswith("->logits") for n in circuit)
    attention = 3 * len(circuit.heads) * lengths * (lengths + 1) / 2
    return float(np.mean(final + (len(circuit) - final) * lengths + attention))
