"""A transformers model in memory: loading it, its chat template, adapters, attention and quantization."""
