"""Sparse dictionaries, whose features are one more kind of site."""
