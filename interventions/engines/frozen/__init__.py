"""One prompt's run as a linear model, which attribution graphs are read from."""
