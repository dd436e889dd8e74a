"""Compares run folders, and writes the report page. Nothing that a run names is imported."""
