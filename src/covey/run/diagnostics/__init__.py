"""Warnings that a run cannot learn, drawn from its metrics: the monitor, and each family's checks."""
