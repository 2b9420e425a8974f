"""Methods that search for a circuit, or learn a subspace."""
