"""Reads a policy that Stable-Baselines3 saved, without PyTorch and without running anything in the file."""
