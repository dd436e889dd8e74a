"""Writes a trained language model as a folder that transformers and PEFT can load."""
