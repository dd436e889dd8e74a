"""The training steps for language models: ES, DAPO, and both in turn."""
