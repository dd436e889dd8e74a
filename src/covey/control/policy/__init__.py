"""What lies between a policy's standardised features and its outputs, for NumPy and JAX alike."""

import os

# Before onnxruntime is imported, which would otherwise report its use to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
