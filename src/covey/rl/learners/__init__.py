"""The RL algorithms, one in each file, and what the on-policy and off-policy ones share."""
