"""Run a model under hooks, and tell those hooks what is running."""
