"""How results show themselves: in a notebook or a terminal, in a report, and as images or LaTeX tables."""
