"""One run for each combination of some settings, side by side, and their ranking."""
