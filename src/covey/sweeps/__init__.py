"""Sweeps: train one run for each combination of settings, in parallel, and rank the runs."""
