"""What every method shares: the loop, the run folder, diagnostics and progress."""
