"""A video of a policy, made with no display."""
