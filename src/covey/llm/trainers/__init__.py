"""The training steps for language models: ES, DAPO, both in turn, and supervised fine-tuning."""
