"""Find a direction, and generate text under hooks."""
