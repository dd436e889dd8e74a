"""What lies between a policy's standardised features and its outputs, for NumPy and JAX alike."""
