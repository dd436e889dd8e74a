"""The host backend, which plays episodes in worker processes with NumPy."""
