"""How each MLP's neurons make its output."""

import torch

from interventions.core.sites import Kind
from interventions.model.anatomy.outline import Model, name_of
from interventions.model.loading.verifying import faithful
from interventions.model.stream.probing import _explained, _parts_of, _writers
from interventions.model.stream.routes import routes_of
from interventions.model.stream.writers import Writer


@torch.no_grad()
def neuron_writers(model: Model) -> dict[int, Writer]:
    """How the neurons of each layer that has some make its MLP's output, whatever then becomes of that."""
    with _explained(f"The MLPs of {name_of(model)} cannot be split into what each neuron writes"):
        parts = _parts_of(faithful(model))
        writers = _writers(parts, routes_of(parts, Kind.NEURON))
    return {point.layer: writer for point, writer in writers.items() if point.kind is Kind.NEURON}
