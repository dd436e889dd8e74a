"""Playing a language task's episodes through an engine, and scoring them."""
