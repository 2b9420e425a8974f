"""The things that a method gates: some sites, some edges, or edges by span."""

from interventions.spaces.base import Group, Space
from interventions.spaces.edges import Edges
from interventions.spaces.naming import parts, space_of
from interventions.spaces.nodes import Nodes
from interventions.spaces.span_edges import SpanEdges
