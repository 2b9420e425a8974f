"""Two ways to run interventions, with the same results: `hooks` defines them, and `fused` is fast.

`choice` picks one of them, and `edges` runs the graph of edges on either.
"""
