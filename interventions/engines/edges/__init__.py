"""Running a model as a graph of edges, and scoring those edges by gradients, on either engine."""
