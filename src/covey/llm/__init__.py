"""Language models: tasks, the PyTorch engine, search spaces, the trainers and export."""

import logging
import os

# Hugging Face libraries read these variables once, so they must be set before any is imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")

# transformers imports torchao, which then warns of GPU kernels and deprecations that do not concern a run.
for _name in ("torchao", "torch.utils._pytree"):
    logging.getLogger(_name).addFilter(lambda record: record.levelno > logging.WARNING)
