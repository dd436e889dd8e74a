"""Inference engines, which generate tokens for many members at once.

`protocol` defines `Engine`. `TorchEngine` implements it with `scheduler` and `model_runner`, and `VllmEngine`
with `vllm_client` and `vllm_server`. `rollout/runner.py` chooses between them.
"""
