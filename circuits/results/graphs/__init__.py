"""Attribution graphs as results: their influence and pruning, their page and figure, and Neuronpedia's file."""
