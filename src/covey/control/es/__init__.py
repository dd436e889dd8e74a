"""Training a policy with an evolution strategy."""
