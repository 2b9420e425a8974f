"""Figures and pages. A view is given tables and numbers, and does not know how they were measured."""
