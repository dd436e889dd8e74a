"""Compares run folders, as a page, a table or a figure. Nothing that a run names is imported."""
