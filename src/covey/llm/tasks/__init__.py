"""Language tasks. They see only text, and import no framework until they are opened."""
