"""Evolution strategies over a flat vector."""
