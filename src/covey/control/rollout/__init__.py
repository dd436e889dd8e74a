"""What the host and device backends have in common: their interface, and the types of their results."""
