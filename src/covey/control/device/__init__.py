"""Environments that run on the device, and the compiled path that plays them."""
