"""Plays a language task's episodes through an engine, and scores them."""
