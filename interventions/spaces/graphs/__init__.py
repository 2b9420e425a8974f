"""The nodes and edges of an attribution graph, over neurons or the features of transcoders."""
