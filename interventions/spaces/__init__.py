"""The things that a method gates: some sites, some edges, edges by span, or features."""

from interventions.spaces.base import Group, Scored, Space
from interventions.spaces.edges import Edges
from interventions.spaces.features.links import FeatureEdges
from interventions.spaces.features.space import Features
from interventions.spaces.naming import parts, space_of
from interventions.spaces.nodes import Nodes
from interventions.spaces.span_edges import SpanEdges
