"""A policy and its parts: the normaliser, the networks and the action heads, for both NumPy and JAX."""

import os

# This must be set before onnxruntime is imported, or onnxruntime reports its use to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
