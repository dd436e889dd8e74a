"""Environments of the verifiers library, played as language tasks."""
