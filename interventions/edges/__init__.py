"""What an edge of the graph means in a real model. Both engines and the hook functions use this one definition."""
