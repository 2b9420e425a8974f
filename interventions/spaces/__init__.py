"""The things that a method gates: some sites, edges, edges by span, or features. `over=` says which."""

from interventions.core.graph import Graph, is_edge
from interventions.core.sites import FAMILIES, listed, select
from interventions.core.spans import spans_in
from interventions.model import Model, shape_of
from interventions.model.stream import require_edges
from interventions.spaces.base import Group, Space
from interventions.spaces.edges import Edges, SpanEdges
from interventions.spaces.features.links import FeatureEdges
from interventions.spaces.features.selecting import is_feature
from interventions.spaces.features.space import Features
from interventions.spaces.nodes import Nodes


def space_of(model: Model, over: object) -> Space:
    """The space that a method's `over=` means: families, sites, `"edges"`, some edges, or features."""
    if isinstance(over, Space):
        return over
    shape, items = shape_of(model), listed(over)
    names = [
        part.strip() if isinstance(part, str) and not is_feature(part) else part
        for item in items
        for part in parts(item)
    ]
    if not names:
        raise ValueError(f"over is empty. Give {', '.join(FAMILIES)}, edges, or some sites.")
    if any(map(is_feature, names)):
        if any(map(is_edge, names)):
            raise ValueError("over mixes edges with features. For the edges between features, use feature_edges.")
        return Features(model, names)
    if spans_in(names):
        require_edges(model)
        return SpanEdges(shape, tuple(map(str, names)))
    whole = all(isinstance(name, str) and name in (*FAMILIES, "edges") for name in names)
    space: Space
    if any(map(is_edge, names)):
        if not all(map(is_edge, names)):
            raise ValueError("over mixes edges with other sites. Score them in two calls.")
        require_edges(model)
        space = Edges(shape, Graph.of(shape).find(names), ())
    else:
        space = Nodes(shape, select(names, shape), ())
    space.over = tuple(map(str, names)) if whole else tuple(space.names)
    return space


def parts(name: object) -> list[object]:
    """The members of a name such as `a9.h7+a10.h9`."""
    return list(name.split("+")) if isinstance(name, str) and "+" in name else [name]
