"""Language models: tasks, the PyTorch engine, search spaces, the trainers and export."""

import os

# Set before any Hugging Face library is imported, since they read these once.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
