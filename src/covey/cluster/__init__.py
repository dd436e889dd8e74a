"""Evolution strategies over Ray: each worker holds a replica of the trainer."""
