"""Read text and tables as people save them, and write files without losing any."""
