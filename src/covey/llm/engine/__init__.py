"""Inference engines, which generate tokens for many members at once: Covey's own in PyTorch, and vLLM."""
